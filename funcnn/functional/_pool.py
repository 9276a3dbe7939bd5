"""Sums and maxima over windows, after the arguments have been checked.

Accelerators get `reduce_window`. On a CPU its gradient is slow, so pooling goes one axis at a time: a box's sum or
maximum is that of its rows'. Going from the last axis to the first keeps PyTorch's winner, which is the first of
equal values, or the last NaN.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.functional._layout import note_image, prefers_channels_last
from funcnn.functional._pool_axis import Window, axis_max, collect, lowest
from funcnn.functional._primitives import has_explicit_sharding
from funcnn.ops.windows import Sliding

Windows = tuple[Window, ...]
"""One entry for each trailing axis."""


def window_sum(x: Array, windows: Windows) -> Array:
    """The sum of each window."""
    if all(isinstance(w, Sliding) and w.outputs == 1 and w.sides == (0, 0) for w in windows):
        axes = range(-len(windows), 0)
        if prefers_channels_last():
            return jnp.expand_dims(jnp.moveaxis(x, axes[0] - 1, -1).sum([axis - 1 for axis in axes]), axes)
        return x.sum(axes, keepdims=True)
    return note_image(_pool(x, windows, lax.add, prefers_channels_last()))


def window_max(x: Array, windows: Windows) -> Array:
    """The maximum of each window."""
    return note_image(_pool(x, windows, lax.max, prefers_channels_last()))


@partial(jax.jit, static_argnums=1)
def window_argmax(x: Array, windows: Windows) -> tuple[Array, Array]:
    """The maximum of each window, and its index in the flattened spatial dimensions."""
    plane = x.shape[-len(windows) :]
    indices = jnp.zeros_like(x, int) + jnp.arange(math.prod(plane)).reshape(plane)
    for axis, window in reversed(list(enumerate(windows, -len(windows)))):
        x, winner = axis_max(x, axis, window)
        indices = collect(indices, axis, window, winner)
    return x, indices


@partial(jax.jit, static_argnums=(1, 2, 3))
def _pool(x: Array, windows: Windows, operation: Callable[..., Array], channels_last: bool) -> Array:
    def by_axis(x: Array) -> Array:
        channel = -len(windows) - 1
        x = jnp.moveaxis(x, channel, -1) if channels_last else x
        for axis, window in reversed(list(enumerate(windows, -len(windows) - channels_last))):
            x = collect(x, axis, window) if operation is lax.add else axis_max(x, axis, window)[0]
        return jnp.moveaxis(x, -1, channel) if channels_last else x

    # JAX cannot differentiate a dilated `reduce_window` in reverse.
    regular = [w for w in windows if isinstance(w, Sliding) and w.dilation == 1]
    if len(regular) < len(windows):
        return by_axis(x)

    def native(x: Array) -> Array:
        lead = x.ndim - len(regular)
        return lax.reduce_window(
            x,
            np.array(0 if operation is lax.add else lowest(x), x.dtype),
            operation,
            (1,) * lead + tuple(w.kernel for w in regular),
            (1,) * lead + tuple(w.stride for w in regular),
            ((0, 0),) * lead + tuple((w.padding, max(w.sides[1], 0)) for w in regular),
        )

    return native(x) if has_explicit_sharding(x) else lax.platform_dependent(x, cpu=by_axis, default=native)
