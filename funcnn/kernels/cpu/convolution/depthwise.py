"""Convolutions with one input channel in each group, as multiply-adds of shifted arrays.

Activations are `(N, *spatial, C)`, and weights have PyTorch's layout.
"""

import itertools
from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.kernels.cpu.convolution.patches import reversed_geometry
from funcnn.kernels.cpu.fusion import stored
from funcnn.ops.convolution import Geometry
from funcnn.ops.windows import Sliding, span, take

# LLVM vectorises a reduction over the channels only if it can unroll the reduced axis for every tap.
_MOST_ROWS, _MOST_REDUCED_TAPS = 8, 9
_MOST_SUMMED_TAPS = 49


def output(x: Array, w: Array, geometry: Geometry) -> Array:
    """One fused sum over the taps."""
    taps = stored(w.reshape(w.shape[0], -1).T)
    x, geometry = _padded(x, geometry, w.shape[0])
    block, window = _blocks(x, geometry, _MOST_SUMMED_TAPS)
    if block == geometry:
        return stored(_weighted_sum(x, taps, geometry))

    def add(index: Array, total: Array) -> Array:
        return total + _weighted_sum(
            window(index), lax.dynamic_slice_in_dim(taps, index * block.taps, block.taps), block
        )

    zeros = lax.full_like(x, 0, shape=(x.shape[0], *geometry.outputs, x.shape[-1]))
    return lax.fori_loop(0, geometry.taps // block.taps, add, zeros)


def input(w: Array, y: Array, geometry: Geometry) -> Array:
    """The same sum over the output, with the kernel reversed."""
    if geometry.strided:
        x = _phase_sum(w, y, geometry)
    else:
        x = output(y, jnp.flip(w, range(2, w.ndim)), reversed_geometry(geometry))
    return x if x.shape[-1] == geometry.groups else x.reshape(*x.shape[:-1], geometry.groups, -1).sum(-1)


def weight(x: Array, y: Array, geometry: Geometry) -> Array:
    """One reduction with a result for each tap, which reads the output once and stores no product."""
    y, channels = stored(y), y.shape[-1]
    x, geometry = _padded(x, geometry, channels)
    block, window = _blocks(x, geometry, _MOST_REDUCED_TAPS)
    if block == geometry:
        taps = _correlation(x, y, geometry)
    else:
        indices = np.arange(geometry.taps // block.taps, dtype=np.int32)
        taps = lax.map(lambda index: _correlation(window(index), y, block), indices)
    return taps.reshape(-1, channels).T.reshape(channels, 1, *geometry.kernel)


def _weighted_sum(x: Array, taps: Array, geometry: Geometry) -> Array:
    terms = (view * lax.broadcast(taps[i], view.shape[:-1]) for i, view in enumerate(_views(x, geometry)))
    return reduce(lax.add, terms)


def _correlation(x: Array, y: Array, geometry: Geometry) -> Array:
    """`(taps, C)`."""
    height = y.shape[1]
    rows = next((n for n in range(_MOST_ROWS, 3, -1) if height % n == 0), height)
    products = [
        (view * y).reshape(y.shape[0], height // rows, rows, *y.shape[2:]) for view in _views(x, geometry)
    ]
    zeros = [np.zeros((), y.dtype)] * len(products)
    parts = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), (2,))
    return jnp.stack([part.sum(range(part.ndim - 1)) for part in parts])


def _phase_sum(w: Array, y: Array, geometry: Geometry) -> Array:
    """Splits the input's positions by their remainder modulo the stride. Each such phase has a small kernel."""
    axes, rank, channels = geometry.axes, len(geometry.axes), w.shape[0]
    kernel = jnp.moveaxis(w[:, 0], 0, -1)
    coarse: list[Sliding] = []
    for index, axis in reversed(list(enumerate(axes))):
        # Position `stride * q + phase` takes the output `q + shift` with the tap `taps[shift, phase]`.
        first = (axis.padding - span(axis.kernel, axis.dilation)) // axis.stride + 1
        shifts = np.arange(first, (axis.padding - 1) // axis.stride + 2)
        offsets = np.arange(axis.stride) + axis.padding - shifts[:, None] * axis.stride
        taps, remainder = np.divmod(offsets, axis.dilation)
        kernel = take(kernel, index, taps, (remainder == 0) & (taps >= 0) & (taps < axis.kernel))
        coarse.insert(0, Sliding(axis.outputs, -(-axis.size // axis.stride), len(shifts), 1, -first))
    kernel = stored(lax.collapse(jnp.moveaxis(kernel, range(0, 2 * rank, 2), range(rank)), 0, rank))
    positions, phases = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
    terms = (
        jnp.expand_dims(view, phases) * jnp.expand_dims(kernel[i], (0, *positions))
        for i, view in enumerate(_views(*_padded(y, Geometry(tuple(coarse)), channels)))
    )
    covered = (part.outputs * axis.stride for part, axis in zip(coarse, axes, strict=True))
    # Stored again, which copies nothing, it is read without the reshape.
    x = stored(stored(reduce(lax.add, terms)).reshape(y.shape[0], *covered, channels))
    return x[:, *map(slice, geometry.size)]


def _padded(x: Array, geometry: Geometry, channels: int) -> tuple[Array, Geometry]:
    """`x` with its padding and a channel for each of the output's, and the windows in that array."""
    if channels != x.shape[-1]:
        x = jnp.repeat(x, channels // x.shape[-1], -1)
    config = [(0, 0, 0), *((*axis.sides, 0) for axis in geometry.axes), (0, 0, 0)]
    x = stored(lax.pad(x, np.zeros((), x.dtype), config))
    axes = (
        axis._replace(size=size, padding=0) for axis, size in zip(geometry.axes, x.shape[1:-1], strict=True)
    )
    return x, Geometry(tuple(axes))


def _views(x: Array, geometry: Geometry) -> list[Array]:
    """For each tap, its value in every window of an array that needs no padding."""
    axes = geometry.axes
    offsets = itertools.product(*(range(0, axis.kernel * axis.dilation, axis.dilation) for axis in axes))
    views = []
    for offset in offsets:
        view = x
        for index, (start, axis) in enumerate(zip(offset, axes, strict=True), 1):
            view = lax.slice_in_dim(view, start, start + span(axis.outputs, axis.stride), axis.stride, index)
        views.append(view)
    return views


def _blocks(x: Array, geometry: Geometry, most: int) -> tuple[Geometry, Callable[[Array], Array]]:
    """Cuts a kernel of more than `most` taps along its first axis, for a loop over the parts.

    Returns:
        One part's windows, and a function from a part's index to the piece of `x` that they lie in.
    """
    first, *rest = geometry.axes
    rows = first.kernel
    if geometry.taps > most:
        across = geometry.taps // rows
        rows = next((n for n in range(1, rows) if rows % n == 0 and n * across > most // 2), rows)
    size = first.size - (first.kernel - rows) * first.dilation
    block = Geometry((first._replace(size=size, kernel=rows), *rest))
    return block, lambda index: stored(lax.dynamic_slice_in_dim(x, index * rows * first.dilation, size, 1))
