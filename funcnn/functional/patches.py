"""An image as columns of patches, and back."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.functional._arguments import widened
from funcnn.functional._windows import Size, check_rank, per_axis
from funcnn.ops import patches as ops
from funcnn.ops.windows import Sliding, span


def unfold(
    input: ArrayLike, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Array:
    """The `L` windows that a convolution would read, from `(N, C, H, W)` to `(N, C * prod(kernel_size), L)`.

    `N` may be left out.
    """
    x = jnp.asarray(input)
    check_rank(x, 2)
    if x.shape[-3] == 0:
        raise ValueError(f"expected at least one channel, got shape {x.shape}.")
    y = ops.unfold(x, *_windows(x.shape[-2:], kernel_size, dilation, padding, stride))
    return y.reshape(*y.shape[:-5], math.prod(y.shape[-5:-2]), math.prod(y.shape[-2:]))


def fold(
    input: ArrayLike,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Array:
    """Puts the windows of `unfold` back, from `(N, C * prod(kernel_size), L)` to `(N, C, *output_size)`.

    Where windows overlap, their values add up. `N` may be left out.
    """
    x, dtype = widened(input)
    rows, columns = _windows(per_axis(output_size, 2, "output_size"), kernel_size, dilation, padding, stride)
    taps, count = rows.kernel * columns.kernel, rows.outputs * columns.outputs
    if x.ndim not in (2, 3) or x.shape[-2] % taps or not x.shape[-2] or x.shape[-1] != count:
        raise ValueError(
            f"expected an input of shape (N, C * {taps}, {count}) or (C * {taps}, {count}), for {rows.outputs} by "
            f"{columns.outputs} windows of {rows.kernel} by {columns.kernel}, got {x.shape}."
        )
    shape = (x.shape[-2] // taps, rows.kernel, columns.kernel, rows.outputs, columns.outputs)
    return ops.fold(x.reshape(*x.shape[:-2], *shape), rows, columns).astype(dtype)


def _windows(
    sizes: tuple[int, ...], kernel_size: Size, dilation: Size, padding: Size, stride: Size
) -> list[Sliding]:
    kernel, dilation = per_axis(kernel_size, 2, "kernel_size"), per_axis(dilation, 2, "dilation")
    stride, padding = per_axis(stride, 2, "stride"), per_axis(padding, 2, "padding", minimum=0)
    windows = [
        Sliding(n, (n + 2 * p - span(k, d)) // s + 1, k, s, p, d)
        for n, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True)
    ]
    if min(window.outputs for window in windows) < 1:
        raise ValueError(
            f"a kernel of {kernel} with dilation {dilation} does not fit an image of {sizes} with padding {padding}."
        )
    return windows
