"""Convolutions and transposed convolutions in one, two and three dimensions."""

from functools import partial

from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import floating, product_operands
from funcnn.functional._windows import Size, check_rank, per_axis
from funcnn.functional.norm import check_channels
from funcnn.ops.convolution import Geometry, convolution
from funcnn.ops.linear import plus_bias
from funcnn.ops.wide import on_own_rows
from funcnn.ops.windows import Sliding, span


def conv1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` for an input `(N, in, L)` and a weight `(out, in / groups, kL)`."""
    return conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """Slides `weight` over `input`, without flipping it.

    Args:
        input: `(N, in, H, W)`, or `(in, H, W)`.
        weight: `(out, in / groups, kH, kW)`.
        bias: `(out,)`.
        stride: The step between windows.
        padding: Zeros on both sides, `"valid"` for none, or `"same"` to keep the size (stride 1 only).
        dilation: The step between a window's taps.
        groups: Splits the channels into this many independent convolutions.

    Returns:
        `(N, out, H', W')`, where `H' = (H + 2 * padding - dilation * (kH - 1) - 1) // stride + 1`.
    """
    return conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` for an input `(N, in, D, H, W)` and a weight `(out, in / groups, kD, kH, kW)`."""
    return conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Array:
    """`conv_transpose2d` for an input `(N, in, L)` and a weight `(in, out / groups, kL)`."""
    return conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Array:
    """The transpose of `conv2d`: every input position adds a copy of the kernel to the output.

    Args:
        input: `(N, in, H, W)`, or `(in, H, W)`.
        weight: `(in, out / groups, kH, kW)`.
        bias: `(out,)`.
        stride: The step between the copies.
        padding: How much to crop from both sides of the output.
        output_padding: How much to add back at the far side. Less than the stride or the dilation.
        groups: Splits the channels into this many independent convolutions.
        dilation: The step between the kernel's taps.

    Returns:
        `(N, out, H', W')`, where
        `H' = (H - 1) * stride - 2 * padding + dilation * (kH - 1) + output_padding + 1`.
    """
    return conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Array:
    """`conv_transpose2d` for an input `(N, in, D, H, W)` and a weight `(in, out / groups, kD, kH, kW)`."""
    return conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
) -> Array:
    """A convolution over `rank` spatial dimensions."""
    x, w = _operands(rank, input, weight, groups)
    check_channels(x.shape, x.ndim - rank - 1, w.shape[1] * groups)
    stride, dilation = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    kernel, size = w.shape[2:], x.shape[-rank:]
    sides = padding_sides(padding, kernel, stride, dilation)
    padded = tuple(n + low + high for n, (low, high) in zip(size, sides, strict=True))
    spans = tuple(map(span, kernel, dilation))
    if any(n < reach for n, reach in zip(padded, spans, strict=True)):
        raise ValueError(
            f"expected an input at least as large as the kernel, which spans {spans}, got {padded} after "
            f"padding shape {x.shape}. Use more padding or a smaller kernel."
        )
    outputs = [(n - reach) // s + 1 for n, reach, s in zip(padded, spans, stride, strict=True)]
    axes = tuple(map(Sliding, size, outputs, kernel, stride, (low for low, _ in sides), dilation))
    product = partial(convolution, result="output", geometry=Geometry(axes, groups))
    y = on_own_rows(product, x if x.ndim == w.ndim else x[None], w)
    return _add_bias(y if x.ndim == w.ndim else y[0], bias, rank)


def conv_transpose(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Array:
    """A transposed convolution over `rank` spatial dimensions."""
    x, w = _operands(rank, input, weight, groups)
    check_channels(x.shape, x.ndim - rank - 1, w.shape[0])
    stride, dilation = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    padding = per_axis(padding, rank, "padding", minimum=0)
    extra = per_axis(output_padding, rank, "output_padding", minimum=0)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise ValueError(
            f"expected output_padding to be smaller than the stride {stride} or the dilation {dilation}, "
            f"got {extra}."
        )
    kernel = w.shape[2:]
    least = transposed_size(x.shape[-rank:], kernel, stride, padding, dilation)
    size = tuple(n + e for n, e in zip(least, extra, strict=True))
    if min(size) < 1:
        raise ValueError(
            f"padding {padding} crops the output of shape {x.shape} to {size}. Use less padding."
        )
    axes = tuple(map(Sliding, size, x.shape[-rank:], kernel, stride, padding, dilation))
    product = partial(convolution, result="input", geometry=Geometry(axes, groups))
    y = on_own_rows(lambda x, w: product(w, x), x if x.ndim == w.ndim else x[None], w)
    return _add_bias(y if x.ndim == w.ndim else y[0], bias, rank)


def padding_sides(
    padding: Size | str, kernel: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[tuple[int, int], ...]:
    """The padding before and after each spatial dimension."""
    if not isinstance(padding, str):
        return tuple((p, p) for p in per_axis(padding, len(kernel), "padding", minimum=0))
    if padding == "valid":
        return ((0, 0),) * len(kernel)
    if padding != "same":
        raise ValueError(f'expected padding to be "same", "valid" or integers, got {padding!r}.')
    if max(stride) > 1:
        raise ValueError(f'padding="same" needs stride 1, got stride {stride}. Give the padding as integers.')
    return tuple(((reach - 1) // 2, reach // 2) for reach in map(span, kernel, dilation))


def transposed_size(
    size: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> tuple[int, ...]:
    """The spatial size of a transposed convolution's output, before any output padding."""
    axes = zip(size, kernel, stride, padding, dilation, strict=True)
    return tuple((n - 1) * s - 2 * p + span(k, d) for n, k, s, p, d in axes)


def _operands(rank: int, input: ArrayLike, weight: ArrayLike, groups: int) -> tuple[Array, Array]:
    x, w = product_operands(input=input, weight=weight)[0], floating(weight)
    check_rank(x, rank)
    if w.ndim != rank + 2 or 0 in w.shape:
        raise ValueError(f"expected a weight with {rank + 2} dimensions, none empty, got shape {w.shape}.")
    if groups < 1 or w.shape[0] % groups:
        raise ValueError(
            f"expected groups to be a positive divisor of the weight's first dimension, got groups={groups} "
            f"and a weight of shape {w.shape}."
        )
    return x, w


def _add_bias(y: Array, bias: ArrayLike | None, rank: int) -> Array:
    if bias is None:
        return y
    b, channels = floating(bias, "bias"), y.shape[-rank - 1]
    if b.shape != (channels,):
        raise ValueError(f"expected a bias of shape ({channels},), got shape {b.shape}.")
    return plus_bias(y, b.reshape(channels, *(1,) * rank))
