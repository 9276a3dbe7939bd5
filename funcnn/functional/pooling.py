"""Max, average and adaptive pooling in one, two and three dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import accumulator, floating
from funcnn.functional._windows import Size, check_rank, per_axis
from funcnn.ops import pooling as ops
from funcnn.ops.windows import Adaptive, Sliding, span

OutputSize = int | Sequence[int | None] | None
"""One size for every spatial dimension, or one each. `None` keeps the input's."""


def max_pool1d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d` for an input `(N, C, L)` or `(C, L)`."""
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value of each window. The first of equal values gets the gradient, and NaN wins.

    Args:
        input: `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: The window's size.
        stride: The step between windows; `kernel_size` by default.
        padding: Positions added on both sides, which never win. At most half of the window.
        dilation: The step between a window's taps.
        ceil_mode: Keeps a last window that overhangs the input.
        return_indices: Also returns where each maximum lies in its flattened `H * W` plane.
    """
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d` for an input `(N, C, D, H, W)` or `(C, D, H, W)`."""
    return max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """`avg_pool2d` for an input `(N, C, L)` or `(C, L)`."""
    return avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window.

    Args:
        input: `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: The window's size.
        stride: The step between windows; `kernel_size` by default.
        padding: Zeros added on both sides. At most half of the window.
        ceil_mode: Keeps a last window that overhangs the input.
        count_include_pad: Counts the padding in the mean.
        divisor_override: Divides each window's sum by this number instead.
    """
    return avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """`avg_pool2d` for an input `(N, C, D, H, W)` or `(C, D, H, W)`."""
    return avg_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_max_pool1d(input: ArrayLike, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max pooling of `(N, C, L)` or `(C, L)`, with windows chosen to give `output_size`."""
    return adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: ArrayLike, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max pooling of `(N, C, H, W)` or `(C, H, W)`, with windows chosen to give `output_size`."""
    return adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: ArrayLike, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max pooling of `(N, C, D, H, W)` or `(C, D, H, W)`, with windows chosen to give `output_size`."""
    return adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: ArrayLike, output_size: OutputSize) -> Array:
    """Average pooling of `(N, C, L)` or `(C, L)`, with windows chosen to give `output_size`."""
    return adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: ArrayLike, output_size: OutputSize) -> Array:
    """Average pooling of `(N, C, H, W)` or `(C, H, W)`, with windows chosen to give `output_size`."""
    return adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: ArrayLike, output_size: OutputSize) -> Array:
    """Average pooling of `(N, C, D, H, W)` or `(C, D, H, W)`, with windows chosen to give `output_size`."""
    return adaptive_avg_pool(3, input, output_size)


def max_pool(
    rank: int,
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    """Max pooling over `rank` spatial dimensions."""
    x = jnp.asarray(input)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        x = floating(x)
    windows = _sliding(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _maxima(x, windows, return_indices)


def avg_pool(
    rank: int,
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    """Average pooling over `rank` spatial dimensions."""
    x = floating(input)
    windows = _sliding(x, rank, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise ValueError("expected divisor_override to be None or a number other than zero, got 0.")
    if rank == 3 and any(axis.size < axis.kernel for axis in windows):
        raise ValueError(
            f"expected an input at least as large as the kernel {kernel_size}, got shape {x.shape}."
        )
    if divisor_override is not None:
        return _divided_sum(x, windows, [np.array(divisor_override)])
    margins = [axis.padding if count_include_pad else 0 for axis in windows]
    return _divided_sum(x, windows, [axis.counts(m) for axis, m in zip(windows, margins, strict=True)])


def adaptive_max_pool(rank: int, input: ArrayLike, output_size: OutputSize, return_indices: bool) -> Any:
    """Adaptive max pooling over `rank` spatial dimensions."""
    x = floating(input)
    windows = _adaptive(x, rank, output_size)
    return _maxima(x, windows, return_indices)


def adaptive_avg_pool(rank: int, input: ArrayLike, output_size: OutputSize) -> Array:
    """Adaptive average pooling over `rank` spatial dimensions."""
    x = floating(input)
    windows = _adaptive(x, rank, output_size)
    return _divided_sum(x, windows, [axis.counts() for axis in windows])


def _maxima(x: Array, windows: ops.Windows, return_indices: bool) -> Any:
    y = ops.window_max(x, windows=windows)
    return (y, ops.window_argmax(x, windows=windows)) if return_indices else y


def _divided_sum(x: Array, windows: ops.Windows, counts: Sequence[np.ndarray]) -> Array:
    """Each window's sum, over the product of its counts along the axes."""
    total = ops.window_sum(x.astype(accumulator(x.dtype)), windows=windows)
    divisor = np.asarray(math.prod(np.ix_(*map(np.atleast_1d, counts))), total.dtype)
    if np.unique(divisor).size == 1:
        return (total / divisor.flat[0]).astype(x.dtype)
    return (total / jnp.broadcast_to(divisor, total.shape)).astype(x.dtype)


def _sliding(
    x: Array,
    rank: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
) -> tuple[Sliding, ...]:
    check_rank(x, rank)
    if x.shape[-rank - 1] == 0:
        raise ValueError(f"expected at least one channel, got shape {x.shape}.")
    kernel = per_axis(kernel_size, rank, "kernel_size")
    unset = stride is None or (isinstance(stride, Sequence) and not stride)
    stride = kernel if stride is None or unset else per_axis(stride, rank, "stride")
    padding, dilation = per_axis(padding, rank, "padding", minimum=0), per_axis(dilation, rank, "dilation")
    windows = []
    for n, k, s, p, d in zip(x.shape[-rank:], kernel, stride, padding, dilation, strict=True):
        if p > k // 2:
            raise ValueError(f"expected padding of at most half the kernel size {kernel}, got {padding}.")
        count = (n + 2 * p - span(k, d) + (s - 1 if ceil_mode else 0)) // s + 1
        if ceil_mode and (count - 1) * s >= n + p:
            count -= 1  # A window may not start in the far padding.
        if count < 1:
            raise ValueError(
                f"expected an input that holds one window of size {kernel} with dilation {dilation} and "
                f"padding {padding}, got shape {x.shape}. Use a smaller kernel or a larger input."
            )
        windows.append(Sliding(n, count, k, s, p, d))
    return tuple(windows)


def _adaptive(x: Array, rank: int, output_size: OutputSize) -> ops.Windows:
    check_rank(x, rank)
    size = x.shape[-rank:]
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(wanted) != rank:
        raise ValueError(f"expected output_size to be an integer or {rank} of them, got {output_size!r}.")
    filled = [n if count is None else count for n, count in zip(size, wanted, strict=True)]
    counts = per_axis(filled, rank, "output_size", minimum=0)
    return tuple(
        Sliding(n, count, n // count, n // count) if count and n % count == 0 else Adaptive(n, count)
        for n, count in zip(size, counts, strict=True)
    )
