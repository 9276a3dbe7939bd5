"""Cutting an image into windows, and adding windows up into an image. Both go one axis at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.ops.windows import Sliding


@partial(jax.jit, static_argnums=(1, 2))
def unfold(x: Array, rows: Sliding, columns: Sliding) -> Array:
    """From `(..., H, W)` to `(..., kernel height, kernel width, rows, columns)`."""
    return _cut(_cut(x, x.ndim - 1, columns), x.ndim - 2, rows).swapaxes(-3, -2)


@partial(jax.jit, static_argnums=(1, 2))
def fold(x: Array, rows: Sliding, columns: Sliding) -> Array:
    """The transpose of `unfold`."""
    return _added(_added(x.swapaxes(-3, -2), x.ndim - 4, rows), x.ndim - 3, columns)


def _cut(x: Array, axis: int, window: Sliding) -> Array:
    """Makes two axes of one: the taps, and the windows."""
    places, blocks, sides = _layout(window)
    x = _padded(x, axis, *sides).reshape(*x.shape[:axis], blocks, window.stride, *x.shape[axis + 1 :])
    if window.tiles:
        return x.swapaxes(axis, axis + 1)
    phases = jnp.unstack(x, axis=axis + 1)
    taps = [lax.slice_in_dim(phases[phase], at, at + window.outputs, axis=axis) for at, phase in places]
    return jnp.stack(taps, axis)


def _added(x: Array, axis: int, window: Sliding) -> Array:
    """The transpose of `_cut`."""
    places, blocks, (before, after) = _layout(window)
    if window.tiles:
        x = x.swapaxes(axis, axis + 1)
    else:
        phases = [jnp.zeros((*x.shape[:axis], blocks, *x.shape[axis + 2 :]), x.dtype)] * window.stride
        for (at, phase), tap in zip(places, jnp.unstack(x, axis=axis), strict=True):
            phases[phase] += _padded(tap, axis, at, blocks - at - window.outputs)
        x = jnp.stack(phases, axis + 1)
    return _padded(lax.collapse(x, axis, axis + 2), axis, -before, -after)


def _layout(window: Sliding) -> tuple[list[tuple[int, int]], int, tuple[int, int]]:
    """The axis as blocks of one stride, so that no tap needs a strided slice, whose transpose is slow.

    Returns:
        The block and the phase of each tap of the first window, the number of blocks, and the padding.
    """
    places = [divmod(tap * window.dilation, window.stride) for tap in range(window.kernel)]
    blocks = window.outputs + places[-1][0]
    return places, blocks, (window.padding, blocks * window.stride - window.size - window.padding)


def _padded(x: Array, axis: int, before: int, after: int) -> Array:
    widths = [(before, after, 0) if dim == axis else (0, 0, 0) for dim in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
