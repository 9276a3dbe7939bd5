"""Arithmetic, comparisons, logic and the elementary functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from funcnn.interop.torch_import.registry import aten, rule

_SAME_NAME = """acos acosh asin asinh atan atan2 atanh cos cosh exp exp2 expm1 log log10 log1p log2 sin sinh sqrt tan
    reciprocal sign maximum minimum fmod remainder floor_divide hypot logaddexp nextafter copysign isnan isinf
    isfinite signbit logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_not bitwise_left_shift bitwise_right_shift ceil floor trunc"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(jnp, name) for name in _SAME_NAME.split()} | {
    "neg": jnp.negative,
    "mul": jnp.multiply,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "xlogy": special.xlogy,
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


@rule(aten.add, promote=True)
def add(x: Array, y: Array, alpha: float = 1) -> Array:
    return jnp.add(x, y if alpha == 1 else alpha * y)


@rule(aten.sub, promote=True)
def sub(x: Array, y: Array, alpha: float = 1) -> Array:
    return jnp.subtract(x, y if alpha == 1 else alpha * y)


@rule(aten.rsub, promote=True)
def rsub(x: Array, y: Array, alpha: float = 1) -> Array:
    return sub(y, x, alpha)


@rule(aten.div, promote=True)
def div(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return jnp.true_divide(x, y)
    if rounding_mode == "floor":
        return lax.stop_gradient(jnp.floor_divide(x, y))
    dtype = jnp.result_type(x, y)
    if jnp.issubdtype(dtype, jnp.integer):
        return lax.div(*jnp.broadcast_arrays(jnp.asarray(x, dtype), jnp.asarray(y, dtype)))
    return jnp.trunc(x / y)


@rule(aten.pow, promote=True)
def power(x: Array, y: Any) -> Array:
    whole = isinstance(y, float) and y.is_integer() and abs(y) <= 4
    return jnp.power(x, int(y) if whole else y)


@rule(aten.abs)
def absolute(x: Array) -> Array:
    # At 0 the gradient is 0, where that of `jnp.abs` is 1.
    return jnp.where(x == 0, 0, jnp.abs(x)) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


@rule(aten.round)
def rounded(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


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
rule(aten._conj, aten.conj_physical)(jnp.conj)
rule(aten.view_as_real)(lambda x: jnp.stack([x.real, x.imag], -1))
rule(aten.view_as_complex)(lambda x: lax.complex(x[..., 0], x[..., 1]))
