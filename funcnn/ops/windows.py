"""What convolutions and pooling share: where a sliding window lies, and how to read it."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def span(kernel: int, dilation: int) -> int:
    """How many input positions lie between a window's first and last tap, both included."""
    return dilation * (kernel - 1) + 1


class Sliding(NamedTuple):
    """`outputs` evenly spaced windows along an axis of length `size`."""

    size: int
    outputs: int
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def sides(self) -> tuple[int, int]:
        """The padding that makes the last window end with the axis. The far side's may be negative."""
        reach = (self.outputs - 1) * self.stride + span(self.kernel, self.dilation)
        return self.padding, reach - self.size - self.padding

    @property
    def tiles(self) -> bool:
        """Whether each window starts where the one before it ends."""
        return self.dilation == 1 and self.kernel == self.stride

    def taps(self, margin: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """`(outputs, kernel)` positions, and which of them lie at most `margin` outside the input."""
        starts = np.arange(self.outputs) * self.stride - self.padding
        positions = starts[:, None] + np.arange(self.kernel) * self.dilation
        return positions, (positions >= -margin) & (positions < self.size + margin)

    def counts(self, margin: int = 0) -> np.ndarray:
        """How many taps of each window lie at most `margin` outside the input."""
        return self.taps(margin)[1].sum(1)


class Adaptive(NamedTuple):
    """`outputs` windows of nearly equal length that cover an axis of length `size`."""

    size: int
    outputs: int

    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """`(outputs, longest window)` positions, and which of them belong to their window."""
        edges = np.arange(self.outputs + 1) * self.size / max(self.outputs, 1)
        starts, ends = np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int)
        positions = starts[:, None] + np.arange((ends - starts).max(initial=1))
        return positions, positions < ends[:, None]

    def counts(self) -> np.ndarray:
        """Each window's length."""
        return self.taps()[1].sum(1)


class Joint(NamedTuple):
    """The windows of several axes, along the one axis that they merge into."""

    axes: tuple[Sliding, ...]

    @property
    def size(self) -> int:
        """The merged axis's length."""
        return math.prod(axis.size for axis in self.axes)

    @property
    def kernel(self) -> int:
        """How many taps a window has."""
        return math.prod(axis.kernel for axis in self.axes)

    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """`(outputs, kernel)` positions, and which of them lie in the input."""
        positions, inside = np.zeros((1, 1), int), np.ones((1, 1), bool)
        for axis in self.axes:
            along, valid = axis.taps()
            inside = np.kron(inside, valid)
            positions = (positions[:, None, :, None] * axis.size + along[:, None]).reshape(inside.shape)
        return positions, inside


def sources(axis: Sliding | Adaptive | Joint) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inverse of `axis.taps()`: which windows reach each position, and with which tap.

    Returns:
        Windows, taps, and whether an entry is a real one, each `(most windows at one position, size)`.
    """
    positions, inside = axis.taps()
    order = np.argsort(positions[inside], kind="stable")
    reached = positions[inside][order]
    turn = np.arange(reached.size) - np.searchsorted(reached, reached)
    tables = np.full((2, turn.max(initial=0) + 1, axis.size), -1, np.int32)
    tables[:, turn, reached] = np.stack(np.nonzero(inside))[:, order]
    return tables[0], tables[1], tables[0] >= 0


def take(
    x: Array, axis: int, positions: np.ndarray, valid: np.ndarray | Array | None = None, fill: float = 0
) -> Array:
    """`x` at `positions` along `axis`, and `fill` where they are not `valid`."""
    # `jnp.take` and `jnp.where` would add a good part to the time that a network takes to lower.
    kept = [*range(axis), *range(axis + positions.ndim, x.ndim + positions.ndim - 1)]
    numbers = lax.GatherDimensionNumbers(tuple(kept), (axis,), (axis,))
    indices = positions.clip(0, x.shape[axis] - 1).astype(np.int32)[..., None]
    taken = lax.gather(
        x, indices, numbers, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), mode="promise_in_bounds"
    )
    if valid is None or (isinstance(valid, np.ndarray) and valid.all()):
        return taken
    mask = lax.broadcast_in_dim(valid, taken.shape, tuple(range(axis, axis + valid.ndim)))
    return lax.select(mask, taken, lax.full_like(taken, fill))


def sum_of_takes(x: Array, axis: int, positions: np.ndarray, factors: Sequence[Array | None]) -> Array:
    """The sum of `take(x, axis, positions[i]) * factors[i]`. A factor is flat, and a boolean one selects.

    The terms have their positions first, as XLA rewrites every gather. It would otherwise move its transposes out
    of the sum one term at a time, and simplify the whole program again after each.
    """
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), (axis,))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    terms = []
    for where, factor in zip(positions, factors, strict=True):
        indices = where.clip(0, x.shape[axis] - 1).astype(np.int32).reshape(-1, 1)
        term = lax.gather(x, indices, numbers, (*before, 1, *after), mode="promise_in_bounds")
        if factor is not None:
            wide = lax.broadcast_in_dim(factor, term.shape, (0,))
            term = lax.select(wide, term, lax.full_like(term, 0)) if wide.dtype == bool else term * wide
        terms.append(term)
    total = reduce(lax.add, terms).reshape(*positions.shape[1:], *before, *after)
    new = range(positions.ndim - 1)
    return jnp.moveaxis(total, new, [axis + i for i in new])


def along(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """`values` shaped to broadcast over `ndim` dimensions, starting at `axis`."""
    return values.reshape((1,) * axis + values.shape + (1,) * (ndim - axis - values.ndim))
