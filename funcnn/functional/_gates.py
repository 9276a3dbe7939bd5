"""The activations that multiply `x` by a costly gate, with gradients that need only `x`.

XLA would keep the gate for the backward pass, as one more array to write and read. It merges repeated work, even
across a barrier on jax 0.10, so each slope here reaches its gate by another formula than the value does.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

Formula = Callable[[Array], Array]

# A smaller gate stays in the cache.
LEAST_SIZE = 2**12
_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _with_slope(slope: Formula) -> Callable[[Formula], Formula]:
    def decorate(value: Formula) -> Formula:
        tuned = jax.custom_jvp(value)
        tuned.defjvp(lambda primals, tangents: (value(*primals), tangents[0] * slope(*primals)))
        return lambda x: value(x) if _stays_plain(x) else tuned(x)

    return decorate


def _stays_plain(x: Array) -> bool:
    # `jax.experimental.jet` fails on any custom derivative rule.
    return (isinstance(x.size, int) and x.size < LEAST_SIZE) or type(x).__name__ == "JetTracer"


def _gelu_slope(x: Array) -> Array:
    return 0.5 * (1 - lax.erf(x * -math.sqrt(0.5))) + x * jnp.exp(-0.5 * x * x) * (_SCALE / 2)


@_with_slope(_gelu_slope)
def gelu(x: Array) -> Array:
    """`x` times its normal distribution function."""
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _tanh_gelu_slope(x: Array) -> Array:
    mirrored = jnp.tanh(-_SCALE * (x + _CUBIC * x**3))
    gate = 0.5 * (1 - mirrored)
    return gate + gate * (1 + mirrored) * x * (_SCALE + 3 * _CUBIC * _SCALE * x * x)


@_with_slope(_tanh_gelu_slope)
def tanh_gelu(x: Array) -> Array:
    """GPT-2's form of `gelu`."""
    return 0.5 * x * (1 + jnp.tanh(_SCALE * (x + _CUBIC * x**3)))


def _silu_slope(x: Array) -> Array:
    # The bound only keeps the two sigmoids apart: from there on they are 1, in float64 too.
    gate = jax.nn.sigmoid(jnp.minimum(x, 100))
    return gate * (1 + x * (1 - gate))


@_with_slope(_silu_slope)
def silu(x: Array) -> Array:
    """`x` times its sigmoid."""
    return x * jax.nn.sigmoid(x)
