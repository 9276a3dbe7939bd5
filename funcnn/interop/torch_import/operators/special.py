"""Special functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special

from funcnn.interop.torch_import.operators.bridge import widened
from funcnn.interop.torch_import.operators.elementwise import absolute
from funcnn.interop.torch_import.registry import aten, rule


def _erfcx(x: Array) -> Array:
    # From 9 on, `erfc` underflows in float32, and the asymptotic series has converged.
    near, far = jnp.where(x > 9, 0, x), jnp.where(x > 9, x, 9)
    series = jnp.ones_like(far)
    for term in range(23, 0, -2):
        series = 1 - series * term / (2 * far * far)
    return jnp.where(x > 9, series / (far * jnp.pi**0.5), jnp.exp(near * near) * lax.erfc(near))


@jax.custom_jvp
def _zeta(s: Array, q: Array) -> Array:
    # XLA's series is inaccurate for a negative q, so the terms below zero are summed as their mirror images.
    part = q - jnp.floor(q)
    mirrored = lax.zeta(s, part) + (-1.0) ** s * (lax.zeta(s, 1 - part) - lax.zeta(s, 1 - q))
    value = jnp.where(q > 0, lax.zeta(s, q), jnp.where(part == 0, jnp.inf, mirrored))
    return jnp.where(s > 1, value, jnp.where(s == 1, jnp.inf, jnp.nan))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _polygamma(n: int, x: Array) -> Array:
    if n == 0:
        return jnp.where(x == 0, -1 / x, lax.digamma(x))
    return (-1.0) ** (n + 1) * math.factorial(n) * _zeta(jnp.full_like(x, n + 1), x)


def _zeta_jvp(primals: Any, tangents: Any) -> Any:
    (s, q), (ds, dq) = primals, tangents
    if not isinstance(ds, SymbolicZero):
        raise NotImplementedError("zeta has no derivative by its first argument, as in PyTorch.")
    return _zeta(s, q), -dq * s * _zeta(s + 1, q)


_zeta.defjvp(_zeta_jvp, symbolic_zeros=True)
_polygamma.defjvp(lambda n, x, dx: (_polygamma(n, *x), dx[0] * _polygamma(n + 1, *x)))


def _x_times(logarithm: Callable[[Array], Array], zero: float, x: Array, y: Array) -> Array:
    return x * logarithm(jnp.where((x == 0) & ((y <= zero) | jnp.isinf(y)), zero + 1, y))


def _computed_wide(function: Callable[..., Array], *args: Any) -> Array:
    dtype = jnp.result_type(*args)
    return function(*jnp.broadcast_arrays(*(widened(jnp.asarray(x, dtype)) for x in args)))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "special_erfcx": _erfcx,
    "special_ndtri": special.ndtri,
    "special_log_ndtr": special.log_ndtr,
    "lgamma": lax.lgamma,
    "digamma": partial(_polygamma, 0),
    "igamma": lax.igamma,
    "igammac": lax.igammac,
    "special_zeta": _zeta,
    "i0": lambda x: special.i0(absolute(x)),
    "special_i0e": lambda x: special.i0e(absolute(x)),
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_modified_bessel_i0": special.i0,
    "special_modified_bessel_i1": special.i1,
    "sinc": jnp.sinc,
    "special_spherical_bessel_j0": lambda x: jnp.where(jnp.isinf(x), 0, jnp.sinc(x / jnp.pi)),
    "xlogy": partial(_x_times, jnp.log, 0),
    "special_xlog1py": partial(_x_times, jnp.log1p, -1),
}
for _name, _function in _FUNCTIONS.items():
    rule(getattr(aten, _name), promote=True)(partial(_computed_wide, _function))
rule(aten.polygamma, promote=True)(lambda n, x: _polygamma(n, widened(x)))


def _recurrence(first: Callable[..., Array], following: Callable[..., Array], x: Array, n: Array) -> Array:
    """The polynomials of degree `n`, from that of degree 1 and `following(k, x, p[k], p[k - 1])`."""
    x, degree = lax.stop_gradient(x), n.astype(int)

    def step(k: Array, pair: Any) -> Any:
        before, now = pair
        return now, jnp.where(k < degree, following(k.astype(x.dtype), x, now, before), now)

    _, last = lax.fori_loop(1, degree.max(initial=0), step, (jnp.ones_like(x), first(x)))
    return jnp.where(degree > 0, last, degree == 0)


def _chebyshev(slope: int, offset: int, shifted: bool, x: Array, n: Array) -> Array:
    x = 2 * x - 1 if shifted else x
    return _recurrence(lambda x: slope * x + offset, lambda k, x, p, q: 2 * x * p - q, x, n)


_POLYNOMIALS: dict[str, Callable[..., Array]] = {
    "hermite_polynomial_h": partial(_recurrence, lambda x: 2 * x, lambda k, x, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": partial(_recurrence, lambda x: x, lambda k, x, p, q: x * p - k * q),
    "laguerre_polynomial_l": partial(
        _recurrence, lambda x: 1 - x, lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
    ),
    "legendre_polynomial_p": partial(
        _recurrence, lambda x: x, lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
    ),
}
for _kind, _line in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    _POLYNOMIALS[f"chebyshev_polynomial_{_kind}"] = partial(_chebyshev, *_line, False)
    _POLYNOMIALS[f"shifted_chebyshev_polynomial_{_kind}"] = partial(_chebyshev, *_line, True)
for _name, _function in _POLYNOMIALS.items():
    rule(getattr(aten, f"special_{_name}"), promote=True)(partial(_computed_wide, _function))
