"""Dropout and random numbers, all drawn from the call's `rng`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from funcnn import functional as F
from funcnn.interop.torch_import.context import next_key
from funcnn.interop.torch_import.operators.bridge import refuse_values, through_jax, widened
from funcnn.interop.torch_import.registry import aten, rewrite, rule

_DROPOUTS = {
    aten.dropout: F.dropout,
    aten.alpha_dropout: F.alpha_dropout,
    aten.feature_alpha_dropout: F.feature_alpha_dropout,
}


def _drop(function: Callable[..., Array], x: Array, p: float, train: bool) -> Array:
    return function(x, p, train, rng=next_key() if p < 1 else None)


for _operator, _function in _DROPOUTS.items():
    rewrite(_operator)(lambda x, p, train: NotImplemented if train and p else x)
    rule(_operator)(partial(_drop, _function))


@rule(aten.rand, aten.rand_like)
def rand(like: Any, *, dtype: Any = None, out: ShapeDtypeStruct) -> Array:
    return jax.random.uniform(next_key(), out.shape, out.dtype)


@rule(aten.randn, aten.randn_like)
def randn(like: Any, *, dtype: Any = None, out: ShapeDtypeStruct) -> Array:
    return jax.random.normal(next_key(), out.shape, out.dtype)


@rule(aten.uniform)
def uniform(x: Array, low: float, high: float) -> Array:
    return jax.random.uniform(next_key(), x.shape, x.dtype, low, high)


@rule(aten.normal_functional)
def normal(x: Array, mean: float, std: float) -> Array:
    return mean + std * jax.random.normal(next_key(), x.shape, x.dtype)


@rule(aten.exponential)
def exponential(x: Array, rate: float) -> Array:
    return jax.random.exponential(next_key(), x.shape, x.dtype) / rate


@rule(aten.bernoulli)
def bernoulli(x: Array, p: Any = None) -> Array:
    return jax.random.bernoulli(next_key(), jnp.asarray(x if p is None else p, jnp.float32), x.shape)


@rule(aten.randint.default, aten.randint.low)
def randint(*bounds: Any, dtype: Any = None, out: ShapeDtypeStruct) -> Array:
    low, high = (0, *bounds[:-1])[-2:]
    return jax.random.randint(next_key(), out.shape, low, high)


@rule(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(x: Array, *bounds: Any, dtype: Any = None, out: ShapeDtypeStruct) -> Array:
    return randint(*bounds, x.shape, out=out)


@rule(aten.geometric)
def geometric(x: Array, p: float) -> Array:
    return jax.random.geometric(next_key(), p, x.shape)


@rule(aten.multinomial)
def multinomial(weights: Array, count: int, replacement: bool) -> Array:
    wrong = ~(weights >= 0) | jnp.isinf(weights) | (weights.sum(-1, keepdims=True) == 0)
    message = "expected finite weights of at least 0 that are not all 0, got {}."
    refuse_values(weights, wrong, ValueError, message)
    logits = jnp.log(widened(jax.lax.stop_gradient(weights)))
    shape = (count, *weights.shape[:-1])
    return jax.random.categorical(next_key(), logits, shape=shape, replace=replacement).T


@rule(aten.rrelu)
def rrelu(x: Array, lower: float, upper: float, training: bool, generator: None) -> Array:
    return F.rrelu(x, lower, upper, training, rng=next_key() if training else None)


rule(aten.poisson)(lambda rate, generator: jax.random.poisson(next_key(), jax.lax.stop_gradient(rate)))
rule(aten._standard_gamma)(lambda shape, generator: jax.random.gamma(next_key(), widened(shape)))
rule(aten.randperm)(lambda n, dtype=None: jax.random.permutation(next_key(), n))
rewrite(aten._sample_dirichlet)(lambda x, generator: through_jax(jax.random.dirichlet, next_key(), x))
