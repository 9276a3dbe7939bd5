"""Sums and maxima over windows of the last axes.

Windows that `reduce_window` cannot take go one axis at a time: a box's sum or maximum is that of its rows'. Going
from the last axis to the first keeps PyTorch's winner, which is the first of equal values, or the last NaN.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.ops.dispatch import kernel
from funcnn.ops.windows import Adaptive, Sliding, along, take

Window = Sliding | Adaptive
Windows = tuple[Window, ...]
"""One entry for each trailing axis."""


@kernel
@partial(jax.jit, static_argnames="windows")
def window_sum(x: Array, *, windows: Windows) -> Array:
    """The sum of each window."""
    if cover_all(windows):
        return x.sum(range(-len(windows), 0), keepdims=True)
    if regular := _regular(windows):
        return _reduce(x, 0, lax.add, regular)
    for axis, window in last_first(windows):
        x = taps(x, axis, window, 0).sum(axis)
    return x


@kernel
@partial(jax.jit, static_argnames="windows")
def window_max(x: Array, *, windows: Windows) -> Array:
    """The maximum of each window."""
    if regular := _regular(windows):
        return _reduce(x, lowest(x), lax.max, regular)
    return _winners(x, x, windows)


@partial(jax.jit, static_argnames="windows")
def window_argmax(x: Array, *, windows: Windows) -> Array:
    """The index of each window's maximum in the flattened last axes."""
    plane = x.shape[-len(windows) :]
    return _winners(x, jnp.zeros_like(x, int) + jnp.arange(math.prod(plane)).reshape(plane), windows)


def _winners(x: Array, values: Array, windows: Windows) -> Array:
    """`values` at the maximum of `x` in each window."""
    for axis, window in last_first(windows):
        stacked = taps(lax.stop_gradient(x), axis, window, lowest(x))
        won = is_tap(winning_tap(stacked, axis, window), axis, stacked.shape)
        candidates = taps(values, axis, window, lowest(values))
        x, values = stacked.max(axis), jnp.where(won, candidates, 0).sum(axis, dtype=values.dtype)
    return values


def _regular(windows: Windows) -> list[Sliding]:
    """The windows if `reduce_window` takes them all. JAX cannot differentiate a dilated one in reverse."""
    regular = [w for w in windows if isinstance(w, Sliding) and w.dilation == 1]
    return regular if len(regular) == len(windows) else []


def _reduce(x: Array, start: float, operation: Callable[..., Array], windows: list[Sliding]) -> Array:
    lead = x.ndim - len(windows)
    return lax.reduce_window(
        x,
        np.array(start, x.dtype),
        operation,
        (1,) * lead + tuple(w.kernel for w in windows),
        (1,) * lead + tuple(w.stride for w in windows),
        ((0, 0),) * lead + tuple((w.padding, max(w.sides[1], 0)) for w in windows),
    )


def cover_all(windows: Windows) -> bool:
    """Whether there is one window, which holds every position."""
    return all(isinstance(w, Sliding) and w.outputs == 1 and w.sides == (0, 0) for w in windows)


def last_first(windows: Windows) -> list[tuple[int, Window]]:
    """Each window with its axis, counted from the end."""
    return list(enumerate(windows, -len(windows)))[::-1]


def lowest(x: Array) -> float:
    """The value that no element of `x` is less than."""
    return jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf


def taps(x: Array, axis: int, window: Window, fill: float) -> Array:
    """`x` with `axis` replaced by two: the window, and at `axis` the tap."""
    return take(x, x.ndim + axis, *window.taps(), fill)


def first_tap(window: Window, axis: int, ndim: int) -> np.ndarray:
    """Each window's first tap inside the input. Where every value is -inf it wins, and not the padding before it."""
    return along(window.taps()[1].argmax(1).astype(np.int32), ndim + axis, ndim)


def winning_tap(stacked: Array, axis: int, window: Window) -> Array:
    """Which of each window's `taps` holds its maximum."""
    nan = stacked != stacked
    last_nan = stacked.shape[axis] - 1 - jnp.flip(nan, axis).argmax(axis)
    largest = jnp.maximum(stacked.argmax(axis), first_tap(window, axis, stacked.ndim - 1))
    return jnp.where(nan.any(axis), last_nan, largest)


def is_tap(tap: Array, axis: int, shape: tuple[int, ...]) -> Array:
    """A mask for `taps` of this shape, which picks one of each window."""
    return lax.broadcasted_iota(tap.dtype, shape, len(shape) + axis) == jnp.expand_dims(tap, axis)
