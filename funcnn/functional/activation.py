"""Activations, with `x` for the input in each formula. At a kink, each takes PyTorch's gradient."""

import math
import warnings

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from funcnn.core.precision import floating, weighted_input
from funcnn.functional._arguments import dimension, required_rng, widened
from funcnn.ops import activation as ops

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@_relu.defjvp
def _relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The next layer keeps the output for its own gradient anyway, so the input need not be kept.
    y = _relu(*primals)
    return y, jnp.where(y <= 0, 0, tangents[0])


def relu(input: ArrayLike) -> Array:
    """`max(x, 0)`, with gradient 0 at 0."""
    return _relu(floating(input))


def threshold(input: ArrayLike, threshold: float, value: float) -> Array:
    """`x` where it is above `threshold`, and `value` elsewhere."""
    x = floating(input)
    return jnp.where(x <= threshold, value, x).astype(x.dtype)


@jax.custom_jvp
def _clip(x: Array, low: Array, high: Array) -> Array:
    # A select would broadcast the bounds, and a loop would then read them from whole arrays.
    return jnp.minimum(jnp.maximum(x, low), high)


@_clip.defjvp
def _clip_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x, low, high), (dx, d_low, d_high) = primals, tangents
    return _clip(x, low, high), jnp.where(x <= low, d_low, jnp.where(x >= high, d_high, dx))


def hardtanh(input: ArrayLike, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """`x` clipped to `[min_val, max_val]`, with gradient 0 at both ends."""
    if min_val > max_val:
        raise ValueError(f"expected min_val <= max_val, got {min_val} and {max_val}. Swap them.")
    x = floating(input)
    dtype = jnp.float32 if x.dtype.itemsize == 1 else x.dtype  # FP8 can turn a large bound into NaN.
    return _clip(*(jnp.asarray(value, dtype) for value in (x, min_val, max_val))).astype(x.dtype)


def relu6(input: ArrayLike) -> Array:
    """`x` clipped to `[0, 6]`."""
    return hardtanh(input, 0.0, 6.0)


def _leak(x: Array, slope: ArrayLike) -> Array:
    return jnp.where(x > 0, x, (x * slope).astype(x.dtype))


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _leak(floating(input), negative_slope)


def prelu(input: ArrayLike, weight: ArrayLike) -> Array:
    """A leaky ReLU whose slope is `weight`: one number, or one for each channel in dimension 1."""
    x, weight = weighted_input(input, weight), floating(weight, "weight")
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.shape not in ((), (1,), (channels,)):
        raise ValueError(
            f"expected one slope, or one for each of the {channels} channels in dimension 1 of shape "
            f"{x.shape}, got a weight of shape {weight.shape}."
        )
    # Widened, so that the slope's gradient is summed in float32.
    slope = widened(weight)[0]
    return _leak(x, slope.reshape(() if weight.size == 1 else (channels, *[1] * (x.ndim - 2))))


def rrelu(
    input: ArrayLike,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *,
    rng: Array | None = None,
) -> Array:
    """A leaky ReLU with slopes drawn from `[lower, upper]` in training, and their mean otherwise."""
    if lower > upper:
        raise ValueError(f"expected lower <= upper, got {lower} and {upper}. Swap them.")
    x = floating(input)
    if not training:
        return _leak(x, (lower + upper) / 2)
    return _leak(x, jax.random.uniform(required_rng(rng, "rrelu"), x.shape, jnp.float32, lower, upper))


def _exponential_unit(x: ArrayLike, alpha: float, scale: float = 1.0, rate: float = 1.0) -> Array:
    wide, dtype = widened(x)
    # An overflow in the branch that is not taken would still turn the gradient into NaN.
    negative = jnp.where(wide > 0, 0, wide)
    return (scale * jnp.where(wide > 0, wide, alpha * jnp.expm1(negative * rate))).astype(dtype)


def elu(input: ArrayLike, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _exponential_unit(input, alpha)


def celu(input: ArrayLike, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise ValueError("expected a nonzero alpha, got 0. Use relu for that limit.")
    return _exponential_unit(input, alpha, rate=1 / alpha)


def selu(input: ArrayLike) -> Array:
    """The ELU scaled so that it keeps a mean of 0 and a variance of 1."""
    return _exponential_unit(input, SELU_ALPHA, SELU_SCALE)


def check_approximate(approximate: str) -> None:
    """Raises unless `approximate` names a form of the GELU."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"expected approximate to be 'none' or 'tanh', got {approximate!r}.")


def gelu(input: ArrayLike, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`; `approximate="tanh"` gives GPT-2's form."""
    check_approximate(approximate)
    wide, dtype = widened(input)
    if approximate == "tanh":
        gate = jnp.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
    else:
        gate = lax.erf(wide * math.sqrt(0.5))
    return (0.5 * wide * (1 + gate)).astype(dtype)


def sigmoid(input: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    wide, dtype = widened(input)
    return jax.nn.sigmoid(wide).astype(dtype)


def logsigmoid(input: ArrayLike) -> Array:
    """`log(sigmoid(x))`, without underflow."""
    wide, dtype = widened(input)
    return jax.nn.log_sigmoid(wide).astype(dtype)


def tanh(input: ArrayLike) -> Array:
    """The hyperbolic tangent."""
    return jnp.tanh(floating(input))


def silu(input: ArrayLike) -> Array:
    """`x * sigmoid(x)`."""
    wide, dtype = widened(input)
    return ops.silu(wide).astype(dtype)


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    wide, dtype = widened(input)
    scaled = wide * beta
    return jnp.where(scaled > threshold, wide, jax.nn.softplus(scaled) / beta).astype(dtype)


def mish(input: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`."""
    wide, dtype = widened(input)
    return (wide * jnp.tanh(jax.nn.softplus(wide))).astype(dtype)


def hardsigmoid(input: ArrayLike) -> Array:
    """0 up to -3, 1 from 3, and a straight line between."""
    wide, dtype = widened(input)
    return ((hardtanh(wide, -3.0, 3.0) + 3) / 6).astype(dtype)


def hardswish(input: ArrayLike) -> Array:
    """`x * hardsigmoid(x)`."""
    wide, dtype = widened(input)
    return (wide * hardsigmoid(wide)).astype(dtype)


def softsign(input: ArrayLike) -> Array:
    """`x / (1 + |x|)`."""
    wide, dtype = widened(input)
    return (wide / (1 + jnp.abs(wide))).astype(dtype)


def tanhshrink(input: ArrayLike) -> Array:
    """`x - tanh(x)`."""
    wide, dtype = widened(input)
    return (wide - jnp.tanh(wide)).astype(dtype)


def hardshrink(input: ArrayLike, lambd: float = 0.5) -> Array:
    """0 where `|x| <= lambd`, and `x` elsewhere."""
    x = floating(input)
    return jnp.where(jnp.abs(x) <= lambd, 0, x)


def softshrink(input: ArrayLike, lambd: float = 0.5) -> Array:
    """`x` moved towards 0 by `lambd`, and 0 where `|x| <= lambd`."""
    if lambd < 0:
        raise ValueError(f"expected lambd >= 0, got {lambd}.")
    x = floating(input)
    return jnp.where(jnp.abs(x) <= lambd, 0, x - jnp.sign(x) * lambd).astype(x.dtype)


def glu(input: ArrayLike, dim: int = -1) -> Array:
    """`a * sigmoid(b)`, where `a` and `b` are the two halves of `x` along `dim`."""
    wide, dtype = widened(input)
    if wide.ndim == 0 or wide.shape[dimension(dim, wide.ndim)] % 2:
        raise ValueError(f"expected an even size in dimension {dim}, to halve it, got shape {wide.shape}.")
    value, gate = jnp.split(wide, 2, dim)
    return (value * jax.nn.sigmoid(gate)).astype(dtype)


def _logits(x: ArrayLike, dim: int | None, dtype: DTypeLike | None) -> tuple[Array, int | None, jnp.dtype]:
    """Returns the widened logits, the axis to normalise over, and the dtype of the result."""
    wide, result = widened(x if dtype is None else jnp.asarray(x, dtype))
    if dim is None:
        dim = 0 if wide.ndim in (0, 1, 3) else 1
        warnings.warn(f"no dim was given, so dim={dim} is used, as in PyTorch. Pass dim.", stacklevel=4)
    axis = dimension(dim, wide.ndim)
    return wide, axis if wide.ndim else None, result


def softmax(input: ArrayLike, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Array:
    """`exp(x)` scaled to sum to 1 along `dim`. With `dtype`, `x` is converted to it first."""
    wide, axis, result = _logits(input, dim, dtype)
    return jax.nn.softmax(wide, axis).astype(result)


def softmin(input: ArrayLike, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Array:
    """The softmax of `-x`."""
    wide, axis, result = _logits(input, dim, dtype)
    return jax.nn.softmax(-wide, axis).astype(result)


def log_softmax(input: ArrayLike, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Array:
    """`log(softmax(x, dim))`, without underflow."""
    wide, axis, result = _logits(input, dim, dtype)
    return jax.nn.log_softmax(wide, axis).astype(result)
