"""Resampling, one axis at a time. Positions and weights are worked out in NumPy while tracing."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from funcnn.core.precision import accumulator
from funcnn.ops.dispatch import kernel
from funcnn.ops.windows import along

Taps = tuple[np.ndarray, np.ndarray]
"""For each output position, the input positions that it reads and their weights: both `(new, taps)`."""


class Grid(NamedTuple):
    """How `new` output positions lie over `old` input positions."""

    old: int
    new: int
    factor: float | None
    align_corners: bool

    def step(self, dtype: DTypeLike) -> np.ndarray:
        """The distance between two outputs, in input pixels, rounded to `dtype` as PyTorch rounds it."""
        if self.align_corners:
            return np.asarray((self.old - 1) / (self.new - 1) if self.new > 1 else 0, dtype)
        return np.asarray(self.old / self.new if self.factor is None else 1 / self.factor, dtype)

    def centres(self, dtype: DTypeLike) -> np.ndarray:
        """The centre of each output pixel, measured from the input's edge."""
        return self.step(dtype) * (np.arange(self.new, dtype=dtype) + 0.5)

    def positions(self, dtype: DTypeLike) -> np.ndarray:
        """The position of each output pixel, where input pixel `i` is at `i`."""
        if self.align_corners:
            return self.step(dtype) * np.arange(self.new, dtype=dtype)
        return self.centres(dtype) - 0.5


@kernel
def resize(x: Array, *, grids: tuple[Grid, ...], mode: str, antialias: bool) -> Array:
    """`(N, C, *spatial)` resampled onto a grid for each spatial dimension."""
    return by_axis(x, 2, weighted_sum, grids, mode, antialias)


def by_axis(
    x: Array, first: int, weigh: Callable[..., Array], grids: tuple[Grid, ...], mode: str, antialias: bool
) -> Array:
    """`resize` of the axes from `first` on. `weigh` is `weighted_sum`."""
    nearest = mode.startswith("nearest")
    y = x if nearest else x.astype(accumulator(x.dtype))
    # From the last dimension back, so that the costliest one to index is read while the array is small.
    for axis, grid in reversed(list(enumerate(grids, first))):
        if nearest:
            y = _nearest(y, axis, grid, exact=mode == "nearest-exact")
        # At an unchanged size, PyTorch disregards the scale factor in all modes but one.
        elif grid.new != grid.old or (mode == "bicubic" and not antialias):
            indices, weights = (_antialiasing_taps if antialias else _interpolating_taps)(grid, mode, y.dtype)
            y = weigh(y, axis, np.clip(indices, 0, grid.old - 1), weights.astype(y.dtype))
    return y.astype(x.dtype)


def weighted_sum(x: Array, axis: int, indices: np.ndarray, weights: np.ndarray) -> Array:
    """Makes each output pixel a weighted sum of the input pixels around it."""
    return (jnp.take(x, indices, axis, mode="clip") * along(weights, axis, x.ndim + 1)).sum(axis + 1)


def _nearest(x: Array, axis: int, grid: Grid, exact: bool) -> Array:
    """Copies the input pixel under each output pixel's centre if `exact`, and else under its left edge."""
    if exact:
        sources = grid.centres(np.float32)
    elif grid.new in (grid.old, 2 * grid.old):
        # PyTorch disregards the scale factor at these two sizes.
        sources = np.arange(grid.new) * grid.old // grid.new
    else:
        sources = grid.step(np.float32) * np.arange(grid.new, dtype=np.float32)
    indices = np.minimum(sources.astype(int), grid.old - 1)
    repeats = grid.new // grid.old
    if np.array_equal(indices, np.arange(grid.old).repeat(repeats)):
        # A broadcast, whose gradient is a sum; that of a gather is a much slower scatter.
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, indices, axis, mode="clip")


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray, a: float = -0.5) -> np.ndarray:
    """Keys's cubic convolution kernel, whose slope at distance 1 is `a`."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance <= 1, distance < 2], [near, far])


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)


# Each mode's filter, and how far it reaches.
_FILTERS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2), "lanczos": (_lanczos, 3)}


def _interpolating_taps(grid: Grid, mode: str, dtype: DTypeLike) -> Taps:
    """Taps past the border read the border pixel."""
    positions, cubic = grid.positions(dtype)[:, None], mode == "bicubic"
    if not cubic:
        positions = np.maximum(positions, 0)
    indices = np.floor(positions).astype(int) + (np.arange(-1, 3) if cubic else np.arange(2))
    distance = np.abs(indices - positions)
    return indices, _cubic(distance, a=-0.75) if cubic else _triangle(distance)


def _antialiasing_taps(grid: Grid, mode: str, dtype: DTypeLike) -> Taps:
    """Taps past the border are left out, and the others scaled to sum to 1."""
    shape, radius = _FILTERS[mode]
    stretch = max(float(grid.step(dtype)), 1.0)
    centres = grid.centres(dtype)[:, None].astype(float)
    indices = np.floor(centres - radius * stretch + 0.5).astype(int) + np.arange(
        int(2 * radius * stretch) + 1
    )
    weights = shape(np.abs(indices + 0.5 - centres) / stretch) * ((indices >= 0) & (indices < grid.old))
    total = weights.sum(1, keepdims=True)
    return indices, weights / np.where(total == 0, 1, total)
