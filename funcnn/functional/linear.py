"""The affine map, and the bilinear one."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import accumulator, floating, product_operands
from funcnn.ops import linear as ops
from funcnn.ops.wide import is_half_on_mesh, wide_linear


def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`input @ weight.T + bias`, from `(..., in)` to `(..., out)`, with `weight` of shape `(out, in)`."""
    x, narrow = product_operands(input=input, weight=weight)
    is_wide = is_half_on_mesh(x, weight := floating(weight))
    if weight.ndim not in (1, 2):
        raise ValueError(f"expected a weight of shape (out, in), got {weight.shape}.")
    check_features(x, weight.shape[-1])
    shape = (*x.shape[:-1], *weight.shape[:-1])
    bias = None if bias is None else _checked_bias(bias, shape)
    return wide_linear(x, weight, bias) if is_wide else ops.linear(x, narrow, bias)


def bilinear(input1: ArrayLike, input2: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`input1 @ weight[o] @ input2 + bias[o]` for each output `o`, with `weight` of shape `(out, in1, in2)`.

    The inputs are `(..., in1)` and `(..., in2)`. On the way, each row takes `out * min(in1, in2)` values.
    """
    a, b, _ = product_operands(input1=input1, input2=input2, weight=weight)
    cube = floating(weight)
    if cube.ndim != 3:
        raise ValueError(f"expected a weight of shape (out, in1, in2), got {cube.shape}.")
    rows, (outputs, first, second) = a.shape[:-1], cube.shape
    if (a.shape, b.shape) != ((*rows, first), (*rows, second)):
        raise ValueError(
            f"expected inputs of shapes (..., {first}) and (..., {second}) with the same leading dimensions, "
            f"got {a.shape} and {b.shape}."
        )
    if bias is not None and np.shape(bias) != (outputs,):
        raise ValueError(f"expected a bias of shape ({outputs},), one value an output, got {np.shape(bias)}.")
    if first > second:
        a, b, cube, first, second = b, a, cube.mT, second, first
    halfway = linear(b, cube.reshape(outputs * first, second)).reshape(*rows, outputs, first)
    wide = accumulator(a.dtype)
    y = (halfway.astype(wide) * a[..., None, :].astype(wide)).sum(-1)
    return (y if bias is None else y + floating(bias, "bias")).astype(a.dtype)


def _checked_bias(bias: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = floating(bias, "bias")
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"expected a bias of shape {shape[-1:]}, one value an output, got {array.shape}.")
    return array


def check_features(x: Array, features: int) -> None:
    """Raises unless the last dimension of `x` has this size."""
    if x.shape[-1:] != (features,):
        raise ValueError(
            f"expected {features} features in the last dimension, got shape {x.shape}. "
            "Reshape the input, or change in_features."
        )
