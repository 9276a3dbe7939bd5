"""The affine map."""

from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import floating, product_operands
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
