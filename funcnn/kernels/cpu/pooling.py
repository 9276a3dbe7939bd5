"""Pooling one axis at a time, with a gradient that gathers. XLA:CPU's own scatters, several times more slowly.

Axes are counted from the end.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.kernels.cpu.fusion import stored
from funcnn.kernels.cpu.tables import sources
from funcnn.ops import pooling as ops
from funcnn.ops.dispatch import differentiated
from funcnn.ops.pooling import Window, Windows
from funcnn.ops.windows import Sliding, along, span, take

# More terms than this go through one gather and a reduction: an operation for each would compile slowly.
_MOST_TERMS = 16


def _sum(x: Array, *, windows: Windows) -> Array:
    x = _channels_last(x, windows)
    for axis, window in ops.last_first(windows):
        taps = _slices(x, axis - 1, window, 0)
        x = reduce(lax.add, taps) if taps else _stacked(x, axis - 1, window, 0).sum(axis - 1)
    return _channels_first(x, windows)


def _max(x: Array, *, windows: Windows) -> tuple[Array, list[Array]]:
    """The maxima, and along each axis the taps that hold them."""
    x, winners = _channels_last(x, windows), []
    for axis, window in ops.last_first(windows):
        x, winner = _contest(x, axis - 1, window)
        winners.append(winner)
    return _channels_first(x, windows), winners[::-1]


def _backward(winners: list[Array] | None, g: Array, x: Array, *, windows: Windows) -> tuple[Array]:
    g = _channels_last(g, windows)
    for index, window in enumerate(windows):
        g = _spread(g, winners[index] if winners else None, index - len(windows) - 1, window)
    return (_channels_first(g, windows),)


def _sum_of_all(x: Array, *, windows: Windows) -> Array:
    return _channels_first(
        _channels_last(x, windows).sum(range(-len(windows) - 1, -1), keepdims=True), windows
    )


def _channels_last(x: Array, windows: Windows) -> Array:
    """Convolutions work channels last here, and XLA cancels the transposes between them and the pooling."""
    return jnp.moveaxis(x, -len(windows) - 1, -1)


def _channels_first(x: Array, windows: Windows) -> Array:
    return jnp.moveaxis(x, -1, -len(windows) - 1)


def _contest(x: Array, axis: int, window: Window) -> tuple[Array, Array]:
    taps = _slices(x, axis, window, ops.lowest(x))
    if not taps:
        stacked = _stacked(x, axis, window, ops.lowest(x))
        return stacked.max(axis), ops.winning_tap(stacked, axis, window)
    best, winner = taps[0], jnp.zeros_like(taps[0], np.int32) + ops.first_tap(window, axis, x.ndim)
    for tap, values in enumerate(taps[1:], 1):
        wins = (values > best) | (values != values)
        best, winner = jnp.where(wins, values, best), jnp.where(wins, tap, winner)
    return best, winner.astype(np.int8)


def _slices(x: Array, axis: int, window: Window, fill: float) -> list[Array]:
    """For each tap, its value in every window, unless the windows are uneven or long."""
    if not isinstance(window, Sliding) or window.kernel > _MOST_TERMS:
        return []
    x, length = _padded(x, axis, window.sides, fill), span(window.outputs, window.stride)
    starts = range(0, window.kernel * window.dilation, window.dilation)
    return [lax.slice_in_dim(x, start, start + length, window.stride, axis) for start in starts]


def _stacked(x: Array, axis: int, window: Window, fill: float) -> Array:
    """`ops.taps`, without a gather if the windows tile the axis."""
    if isinstance(window, Sliding) and window.tiles:
        shape = (*x.shape[:axis], window.outputs, window.kernel, *x.shape[axis + 1 :])
        return _padded(x, axis, window.sides, fill).reshape(shape)
    return ops.taps(x, axis, window, fill)


def _padded(x: Array, axis: int, sides: tuple[int, int], fill: float) -> Array:
    config = [(*sides, 0) if i == axis else (0, 0, 0) for i in range(-x.ndim, 0)]
    return lax.pad(x, np.array(fill, x.dtype), config)


def _spread(g: Array, winner: Array | None, axis: int, window: Window) -> Array:
    """For each position, the sum of `g` over the windows that hold it, or only those that it won."""
    index = g.ndim + axis
    g, winner = jax.tree.map(stored, (g, winner))
    if isinstance(window, Sliding) and window.tiles:
        shape = (*g.shape[: axis + 1], window.kernel, *g.shape[axis + 1 :])
        stacked = jnp.broadcast_to(jnp.expand_dims(g, axis), shape)
        stacked = stacked if winner is None else jnp.where(ops.is_tap(winner, axis, shape), stacked, 0)
        return _padded(lax.collapse(stacked, index, index + 2), axis, (-window.sides[0], -window.sides[1]), 0)

    def terms(windows: np.ndarray, taps: np.ndarray, valid: np.ndarray) -> Array:
        if winner is None:
            return take(g, index, windows, valid)
        # An entry that is not valid has the tap -1, which never wins.
        values, winners = (take(array, index, windows) for array in (g, winner))
        return jnp.where(winners == along(taps.astype(winner.dtype), index, values.ndim), values, 0)

    tables = sources(window)
    if len(tables[0]) > _MOST_TERMS:
        return terms(*tables).sum(index)
    return reduce(lax.add, (terms(*rows) for rows in zip(*tables, strict=True)))


def _has_values(x: Array, *, windows: Windows) -> bool:
    return 0 not in x.shape and all(window.outputs for window in windows)


def _max_value(x: Array, **settings: Any) -> Array:
    return _max(x, **settings)[0]


ops.window_sum.register("cpu", when=lambda x, windows: ops.cover_all(windows), **differentiated(_sum_of_all))
ops.window_sum.register("cpu", forward=_sum, backward=_backward, when=_has_values)
ops.window_max.register("cpu", forward=_max_value, keep=_max, backward=_backward, when=_has_values)
