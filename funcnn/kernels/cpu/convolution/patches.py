"""Copying windows out of a channels-last array, and summing them back into one.

`unfold` and `fold` gather whole rows of channels. XLA:CPU does that at the speed of a copy, several times faster than
it concatenates slices or sums padded ones, and one gather compiles faster than an operation for each tap.
"""

import math
from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.kernels.cpu.fusion import stored
from funcnn.kernels.cpu.tables import Joint, sources
from funcnn.ops.convolution import Geometry
from funcnn.ops.windows import Sliding, take

# All axes go in one pass if rows are this long, the table of positions is this small, and a sum has so few terms.
# The step is then no faster, but compiles a seventh sooner.
_LEAST_CHANNELS, _LARGEST_TABLE, _MOST_TERMS = 16, 2**16, 9


def reversed_axis(axis: Sliding) -> Sliding:
    """The windows that lead from an unstrided axis's outputs back to its inputs, with the taps reversed."""
    padding = (axis.kernel - 1) * axis.dilation - axis.padding
    return axis._replace(size=axis.outputs, outputs=axis.size, padding=padding)


def reversed_geometry(geometry: Geometry) -> Geometry:
    """`reversed_axis` along every axis."""
    return geometry._replace(axes=tuple(map(reversed_axis, geometry.axes)))


def unfold(x: Array, index: int, axes: Sequence[Sliding]) -> Array:
    """Replaces the axes from `index` on by their windows. The last axis, `C`, becomes `(taps, C)`."""
    if _one_pass_pays(axes, x.shape[-1]):
        windows = _unfold(lax.collapse(x, index, index + len(axes)), index, Joint(tuple(axes)))
        return _split(windows, index, [axis.outputs for axis in axes])
    for along, axis in reversed(list(enumerate(axes, index))):
        x = x if _is_identity(axis) else _unfold(x, along, axis)
    return x


def fold(x: Array, index: int, axes: Sequence[Sliding]) -> Array:
    """The transpose of `unfold`."""
    joint = Joint(tuple(axes))
    if _one_pass_pays(axes, x.shape[-1] // joint.kernel) and len(sources(joint)[0]) <= _MOST_TERMS:
        summed = _fold(lax.collapse(x, index, index + len(axes)), index, joint)
        return _split(summed, index, [axis.size for axis in axes])
    for along, axis in enumerate(axes, index):
        x = x if _is_identity(axis) else _fold(x, along, axis)
    return x


def _one_pass_pays(axes: Sequence[Sliding], channels: int) -> bool:
    if sum(not _is_identity(axis) for axis in axes) < 2 or not all(
        isinstance(axis.size, int) for axis in axes
    ):
        return False
    table = math.prod(max(axis.outputs * axis.kernel, axis.size) for axis in axes)
    return channels >= _LEAST_CHANNELS and table <= _LARGEST_TABLE


def _unfold(x: Array, index: int, axis: Sliding | Joint) -> Array:
    windows = take(stored(x), index, *axis.taps())
    # Fused with the merging of axes, the gather would find each element's source by division.
    return lax.collapse(stored(jnp.moveaxis(windows, index + 1, -2)), -2)


def _fold(x: Array, index: int, axis: Sliding | Joint) -> Array:
    x = x.reshape(*x.shape[:-1], axis.kernel, x.shape[-1] // axis.kernel)
    x = lax.collapse(jnp.moveaxis(x, -2, index + 1), index, index + 2)
    windows, taps, valid = sources(axis)
    positions = (windows * axis.kernel + taps).clip(0, x.shape[index] - 1).astype(np.int32)
    # Layers that shared these masks would each fuse them in another order, and compile a kernel each.
    # With `x` in it, the barrier is this layer's own.
    x, masks = lax.optimization_barrier((x, [None if row.all() else row for row in valid]))
    # The terms have their positions first, as XLA rewrites every gather. It would otherwise move its transposes out
    # of the sum one term at a time, and simplify the whole program again after each.
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), (index,))
    sizes, terms = (*x.shape[:index], 1, *x.shape[index + 1 :]), []
    for where, mask in zip(positions, masks, strict=True):
        term = lax.gather(x, where[:, None], numbers, sizes, mode="promise_in_bounds")
        if mask is not None:
            term = lax.select(lax.broadcast_in_dim(mask, term.shape, (0,)), term, lax.full_like(term, 0))
        terms.append(term)
    return stored(jnp.moveaxis(reduce(lax.add, terms).squeeze(index + 1), 0, index))


def _split(x: Array, index: int, sizes: list[int]) -> Array:
    return x.reshape(*x.shape[:index], *sizes, *x.shape[index + 1 :])


def _is_identity(axis: Sliding) -> bool:
    return axis == Sliding(axis.size, axis.size, 1, 1, 0, axis.dilation)
