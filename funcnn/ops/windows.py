"""What convolutions and pooling share: where a sliding window lies, and how to read it."""

from typing import NamedTuple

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


def take(
    x: Array, axis: int, positions: np.ndarray, valid: np.ndarray | None = None, fill: float = 0
) -> Array:
    """`x` at `positions` along `axis`, and `fill` where they are not `valid`."""
    # `jnp.take` and `jnp.where` would add a good part to the time that a network takes to lower.
    kept = [*range(axis), *range(axis + positions.ndim, x.ndim + positions.ndim - 1)]
    numbers = lax.GatherDimensionNumbers(tuple(kept), (axis,), (axis,))
    indices = positions.clip(0, x.shape[axis] - 1).astype(np.int32)[..., None]
    taken = lax.gather(
        x, indices, numbers, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), mode="promise_in_bounds"
    )
    if valid is None or valid.all():
        return taken
    mask = lax.broadcast_in_dim(valid, taken.shape, tuple(range(axis, axis + valid.ndim)))
    return lax.select(mask, taken, lax.full_like(taken, fill))


def along(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """`values` shaped to broadcast over `ndim` dimensions, starting at `axis`."""
    return values.reshape((1,) * axis + values.shape + (1,) * (ndim - axis - values.ndim))
