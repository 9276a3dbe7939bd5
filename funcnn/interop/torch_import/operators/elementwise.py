"""Arithmetic, comparisons, logic and the elementary functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.operators.bridge import is_float, refuse_values, through_jax, widened
from funcnn.interop.torch_import.registry import aten, rewrite, rule

_SAME_NAME = """acos acosh asin asinh atan atan2 atanh cos cosh exp exp2 expm1 log log10 log1p log2 sin sinh sqrt tan
    reciprocal maximum minimum hypot logaddexp logaddexp2 isnan isinf isfinite signbit logical_and logical_or
    logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift
    bitwise_right_shift ceil floor trunc gcd lcm"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(jnp, name) for name in _SAME_NAME.split()} | {
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
}
for _name, _function in _FUNCTIONS.items():
    rule(getattr(aten, _name), promote=True)(_function)


def _beside(x: Any, y: Any) -> Any:
    """`x`, widened if `y` is a number. JAX would first round the number to half precision, and it could overflow."""
    return widened(x) if isinstance(x, Array) and not isinstance(y, Array) else x


@rule(aten.add, promote=True)
def add(x: Array, y: Array, alpha: float = 1) -> Array:
    return jnp.add(x, y if alpha == 1 else alpha * y)


@rule(aten.sub, promote=True)
def sub(x: Array, y: Array, alpha: float = 1) -> Array:
    return jnp.subtract(x, y if alpha == 1 else alpha * y)


@rule(aten.rsub, promote=True)
def rsub(x: Array, y: Array, alpha: float = 1) -> Array:
    return sub(y, x, alpha)


@rule(aten.mul, promote=True)
def mul(x: Array, y: Array) -> Array:
    return jnp.multiply(_beside(x, y), y)


def _divisor(x: Any, y: Any) -> Any:
    """`y`, checked: integers have no infinity."""
    if not is_float(x) and not is_float(y):
        values: Any = y if isinstance(y, Array) else np.asarray(y)
        refuse_values(values, values == 0, ValueError, "an integer was divided by {}.")
    return y


@rule(aten.floor_divide, promote=True)
def floor_divide(x: Array, y: Array) -> Array:
    x, y = (lax.stop_gradient(v) if isinstance(v, Array) else v for v in (x, _divisor(x, y)))
    quotient = jnp.floor_divide(x, y)
    return jnp.where(y == 0, jnp.divide(x, y), quotient) if is_float(quotient) else quotient


@rule(aten.div, promote=True)
def div(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return jnp.true_divide(_beside(x, y), y)
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if is_float(x) or is_float(y):
        return jnp.trunc(x / y)
    dtype = jnp.result_type(x, _divisor(x, y))
    return lax.div(*jnp.broadcast_arrays(jnp.asarray(x, dtype), jnp.asarray(y, dtype)))


rule(aten.remainder, promote=True)(lambda x, y: jnp.remainder(x, _divisor(x, y)))
rule(aten.fmod, promote=True)(lambda x, y: jnp.fmod(x, _divisor(x, y)))


@rule(aten.pow, promote=True)
def power(x: Any, y: Any) -> Array:
    if not isinstance(y, Array):
        return jnp.power(x, int(y) if isinstance(y, float) and y.is_integer() and abs(y) <= 4 else y)
    if jnp.issubdtype(y.dtype, jnp.inexact):
        # JAX's gradient of 0 ** 0 is NaN.
        return jnp.power(jnp.where((x == 0) & (y == 0), 1, x), y)
    return jnp.where((y < 0) & (abs(x) != 1), 0, jnp.power(x, jnp.abs(y)))


@rule(aten.sign)
def sign(x: Array) -> Array:
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


rule(aten.sgn)(sign)
rule(aten.fmax, promote=True)(lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y))
rule(aten.fmin, promote=True)(lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y))


@rule(aten.nextafter, promote=True)
def nextafter(x: Array, y: Array) -> Array:
    return with_gradient_of(jnp.where(x == y, 0, x), jnp.nextafter(*lax.stop_gradient((x, y))))


@rule(aten.frexp.Tensor)
def frexp(x: Array) -> tuple[Array, Array]:
    mantissa, exponent = jnp.frexp(lax.stop_gradient(x))
    return with_gradient_of(x * jnp.exp2(-exponent.astype(x.dtype)), mantissa), exponent


@rule(aten.angle)
def angle(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.angle(jnp.where(x == 0, 1, x))
    return lax.stop_gradient(jnp.where(jnp.isnan(x), jnp.nan, jnp.pi * (x < 0)))


@rule(aten.abs)
def absolute(x: Array) -> Array:
    # At 0 the gradient is 0, where that of `jnp.abs` is 1.
    return jnp.where(x == 0, 0, jnp.abs(x)) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


rule(aten.copysign, promote=True)(lambda x, y: jnp.where(jnp.signbit(y), -1, 1) * absolute(x))


@rule(aten.round)
def rounded(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


def fake_quantize(x: Array, scale: Any, zero: Any, low: int, high: int) -> Array:
    scale, zero = lax.stop_gradient((scale, zero))
    steps = jnp.round(widened(x) * (1 / jnp.float32(scale))) + zero
    inside = (steps >= low) & (steps <= high)
    return with_gradient_of(jnp.where(inside, x, 0), ((steps.clip(low, high) - zero) * scale).astype(x.dtype))


def fake_quantize_channels(x: Array, scale: Array, zero: Array, axis: int, low: int, high: int) -> Array:
    shape = (-1, *[1] * (~axis % x.ndim))
    return fake_quantize(x, scale.reshape(shape), zero.reshape(shape), low, high)


# Not rules, since the meta device cannot run them.
rewrite(aten.fake_quantize_per_tensor_affine)(partial(through_jax, fake_quantize))
rewrite(aten.fake_quantize_per_channel_affine)(partial(through_jax, fake_quantize_channels))


@rule(aten.clamp, promote=True)
def clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    # At a bound the input gets the whole gradient, where `jnp.clip` gives it half.
    if low is not None:
        x = jnp.where((x < low) | jnp.isnan(low), low, x)
    return x if high is None else jnp.where((x > high) | jnp.isnan(high), high, x)


rule(aten.clamp_min, promote=True)(clamp)
rule(aten.clamp_max, promote=True)(lambda x, high: clamp(x, None, high))


@rule(aten.where.self)
def where(condition: Array, x: Array, y: Array, *, out: jax.ShapeDtypeStruct) -> Array:
    return jnp.where(condition, x.astype(out.dtype), y.astype(out.dtype))


@rule(aten.masked_fill)
def masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, jnp.asarray(value).astype(x.dtype), x)


rule(aten.complex)(lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)))
rule(aten.polar)(lambda length, angle: lax.complex(length * jnp.cos(angle), length * jnp.sin(angle)))
rule(aten._conj, aten.conj_physical, aten._conj_physical)(jnp.conj)
rule(aten._neg_view)(jnp.negative)
rule(aten.view_as_real)(lambda x: jnp.stack([x.real, x.imag], -1))
rule(aten.view_as_complex)(lambda x: lax.complex(x[..., 0], x[..., 1]))
