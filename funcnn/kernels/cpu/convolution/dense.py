"""Convolutions as matrix products. Activations are `(N, *spatial, C)`, and weights have PyTorch's layout.

Unless images lie side by side, a sharded batch stays where it is: no form slices it, or makes it the minor part
of a merged axis.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.kernels.cpu.convolution.patches import fold, reversed_axis, reversed_geometry, unfold
from funcnn.kernels.cpu.fusion import stored
from funcnn.ops.convolution import Geometry, native_padding
from funcnn.ops.windows import Sliding, span


def output_direct(x: Array, w: Array, geometry: Geometry) -> Array:
    """XLA's library convolution, which is fast in two dimensions and in exactly this layout."""
    axes, kernel = geometry.axes, jnp.moveaxis(w, (1, 0), (-2, -1))
    shape = (x.shape[0], *geometry.outputs, w.shape[0])
    if len(axes) == 3:
        # Depth's taps join the channels, and depth joins the batch.
        x = lax.collapse(unfold(x, 1, axes[:1]), 0, 2)
        axes, kernel = axes[1:], lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)
    if len(axes) == 1:
        single = Sliding(size=1, outputs=1, kernel=1, stride=1)
        x, axes, kernel = x[:, None], (single, *axes), kernel[None]
    y = lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[axis.stride for axis in axes],
        padding=[native_padding(axis) for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y.reshape(shape)


def output_side_by_side(x: Array, w: Array, geometry: Geometry, bands: int = 1) -> Array:
    """The library convolution of one wide image, in which neighbours share their padding. For one device only.

    To make it wider, each image is first cut into `bands`, which must divide the output's height.
    """
    down, across = geometry.axes
    if bands > 1:
        rows = down.outputs // bands
        size = span(rows, down.stride) + span(down.kernel, down.dilation) - 1
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (*down.sides, 0), (0, 0, 0), (0, 0, 0)])
        x = jnp.stack([x[:, i * rows * down.stride :][:, :size] for i in range(bands)], 1)
        band = down._replace(size=size, outputs=rows, padding=0)
        y = output_side_by_side(lax.collapse(x, 0, 2), w, Geometry((band, across)))
        return y.reshape(len(x), down.outputs, *y.shape[2:])
    low, high = across.sides
    # Windows that straddle two images are computed and dropped.
    slots = max(across.outputs, -(-(across.size + max(low, high)) // across.stride))
    after = slots * across.stride - across.size - low
    wide = lax.pad(
        x.swapaxes(0, 1), np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), (low, after, 0), (0, 0, 0)]
    )
    wide = stored(wide).reshape(1, down.size, -1, x.shape[-1])
    across_all = across._replace(size=wide.shape[2], outputs=len(x) * slots, padding=0)
    y = output_direct(wide, w, Geometry((down, across_all))).reshape(down.outputs, len(x), slots, -1)
    return stored(y[:, :, : across.outputs].swapaxes(0, 1))


def input_direct(w: Array, y: Array, geometry: Geometry) -> Array:
    """Without a stride, the transpose is a convolution with the kernel reversed."""
    return output_direct(y, _reversed_kernel(w), reversed_geometry(geometry))


def input_side_by_side(w: Array, y: Array, geometry: Geometry, bands: int = 1) -> Array:
    """`input_direct` of one wide image. For one device only."""
    return output_side_by_side(y, _reversed_kernel(w), reversed_geometry(geometry), bands)


def _reversed_kernel(w: Array) -> Array:
    return jnp.flip(w, range(2, w.ndim)).swapaxes(0, 1)


def output_from_patches(x: Array, w: Array, geometry: Geometry) -> Array:
    """One product of every window with the weight."""
    patches = _patches(x, geometry, w.shape[0])
    y = _product(patches, _weight_matrix(w, geometry, patches.shape[1]), (2, 2))
    return _ungrouped(y, x.shape[0], geometry.outputs)


def input_by_folding(w: Array, y: Array, geometry: Geometry) -> Array:
    """One product gives what each output adds to its window, and the overlapping windows are summed."""
    rows = _grouped(y, geometry.groups).reshape(geometry.groups, -1, w.shape[0] // geometry.groups)
    patches = _product(rows, _weight_matrix(w, geometry, rows.shape[1]), (2, 1))
    if _keeps_weight_order(rows.shape[1], w.shape[0], geometry):
        patches = stored(_swap_minor(patches, w.shape[1]))
    x = patches.reshape(geometry.groups, y.shape[0], *geometry.outputs, -1)
    return _ungrouped(fold(x, 2, geometry.axes), y.shape[0], geometry.size)


def weight_from_patches(x: Array, y: Array, geometry: Geometry) -> Array:
    """One product of the output with every window."""
    channels = y.shape[-1]
    patches = _patches(x, geometry, channels)
    rows = _grouped(y, geometry.groups).reshape(*patches.shape[:2], -1)
    w = _product(rows, patches, (1, 1))
    if not _keeps_weight_order(rows.shape[1], channels, geometry):
        w = _swap_minor(w, geometry.taps)
    return w.reshape(channels, -1, *geometry.kernel)


def output_from_both_sides(x: Array, w: Array, geometry: Geometry) -> Array:
    """The first axis's taps are summed after the product, so a 3×3 kernel copies six arrays and not nine.

    The product is squarer too, which suits narrow groups. The first axis must have no stride.
    """
    x = _later_taps(x, geometry)
    y = _product(lax.collapse(x, 1, -1), _square_matrix(w, geometry), (2, 2))
    y = fold(y.reshape(*x.shape[:-1], y.shape[-1]), 2, [reversed_axis(geometry.axes[0])])
    return _ungrouped(y, x.shape[1], geometry.outputs)


def input_from_both_sides(w: Array, y: Array, geometry: Geometry) -> Array:
    """The transpose of `output_from_both_sides`."""
    y = _first_taps(y, geometry)
    x = _product(lax.collapse(y, 1, -1), _square_matrix(w, geometry), (2, 1))
    x = fold(x.reshape(*y.shape[:-1], x.shape[-1]), 3, geometry.axes[1:])
    return _ungrouped(x, y.shape[1], geometry.size)


def weight_from_both_sides(x: Array, y: Array, geometry: Geometry) -> Array:
    """One product of the input, shifted along the later axes, with the output, shifted along the first."""
    groups, inputs, outputs = geometry.groups, x.shape[-1] // geometry.groups, y.shape[-1]
    x, y = _later_taps(x, geometry), _first_taps(y, geometry)
    w = _product(lax.collapse(y, 1, -1), lax.collapse(x, 1, -1), (1, 1))
    w = jnp.flip(w.reshape(groups, geometry.kernel[0], outputs // groups, -1, inputs), 1)
    return w.transpose(0, 2, 4, 1, 3).reshape(outputs, inputs, *geometry.kernel)


def _later_taps(x: Array, geometry: Geometry) -> Array:
    """`(groups, N, *spatial, taps * in)`, with the windows along every axis but the first."""
    return unfold(_source(x, geometry.groups), 3, geometry.axes[1:])


def _first_taps(y: Array, geometry: Geometry) -> Array:
    """`(groups, N, *spatial, taps * out)`: along the first axis, the outputs that each input reaches."""
    return unfold(_source(y, geometry.groups), 2, [reversed_axis(geometry.axes[0])])


def _square_matrix(w: Array, geometry: Geometry) -> Array:
    """`(groups, first axis's taps * out, later taps * in)`."""
    w = jnp.flip(w.reshape(geometry.groups, -1, *w.shape[1:3], math.prod(w.shape[3:])), 3)
    return lax.collapse(lax.collapse(w.transpose(0, 3, 1, 4, 2), 3), 1, 3)


def _keeps_weight_order(positions: int, channels: int, geometry: Geometry) -> bool:
    """Patches come as (tap, channel) and weights as (channel, tap): the smaller of the two is transposed."""
    return isinstance(positions, int) and positions < channels // geometry.groups


def _patches(x: Array, geometry: Geometry, channels: int) -> Array:
    """`(groups, N * positions, window)`."""
    patches = lax.collapse(unfold(_source(x, geometry.groups), 2, geometry.axes), 1, -1)
    return (
        _swap_minor(patches, geometry.taps)
        if _keeps_weight_order(patches.shape[1], channels, geometry)
        else patches
    )


def _weight_matrix(w: Array, geometry: Geometry, positions: int) -> Array:
    """`(groups, out, window)`."""
    matrix = w.reshape(geometry.groups, -1, math.prod(w.shape[1:]))
    return matrix if _keeps_weight_order(positions, w.shape[0], geometry) else _swap_minor(matrix, w.shape[1])


def _swap_minor(x: Array, major: int) -> Array:
    """Reads the last axis as `(major, minor)`, and stores it as `(minor, major)`."""
    return x.reshape(*x.shape[:-1], major, x.shape[-1] // major).swapaxes(-1, -2).reshape(x.shape)


def _grouped(x: Array, groups: int) -> Array:
    """From `(N, *spatial, C)` to `(groups, N, *spatial, C / groups)`."""
    return x[None] if groups == 1 else jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)


def _source(x: Array, groups: int) -> Array:
    """`_grouped`, to copy windows from. Stored before any reshape, `x` is computed once for all its readers."""
    return _grouped(stored(x) if groups == 1 else x, groups)


def _ungrouped(x: Array, batch: int, spatial: tuple[int, ...]) -> Array:
    """From `(groups, ..., C / groups)` to `(N, *spatial, C)`."""
    shape = (batch, *spatial, x.shape[0] * x.shape[-1])
    x = x if len(x) == 1 else stored(jnp.moveaxis(x, 0, -2))
    # Fused into the next layer's kernels, a reshape can keep them from vectorising. Before a transpose that does not
    # cancel, it would be a copy of its own.
    return stored(x.reshape(shape))


def _product(a: Array, b: Array, contracted: tuple[int, int]) -> Array:
    """A product of matrices for each group. One group makes a plain product, which has faster kernels."""
    left, right = contracted
    if a.shape[0] == 1:
        return lax.dot_general(a[0], b[0], (((left - 1,), (right - 1,)), ((), ())))[None]
    return lax.dot_general(a, b, (((left,), (right,)), ((0,), (0,))))
