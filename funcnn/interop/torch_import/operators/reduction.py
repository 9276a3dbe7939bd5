"""Sums, extremes, moments and running totals."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.scipy.special import logsumexp

from funcnn.interop.torch_import.registry import aten, rule


def _axes(x: Array, dim: Any) -> Any:
    """No dimension, or an empty list, means all of them."""
    return None if dim is None or dim == [] or not x.ndim else dim if isinstance(dim, int) else tuple(dim)


def _reduction(function: Callable[..., Array], casts: bool = False) -> Callable[..., Array]:
    def reduce(
        x: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, out: ShapeDtypeStruct
    ) -> Array:
        return function(x.astype(out.dtype) if casts else x, axis=_axes(x, dim)).reshape(out.shape)

    return reduce


rule(aten.sum)(_reduction(jnp.sum, casts=True))
rule(aten.mean)(_reduction(jnp.mean, casts=True))
rule(aten.prod)(_reduction(jnp.prod, casts=True))
rule(aten.logsumexp)(_reduction(logsumexp, casts=True))
rule(aten.amax, aten.max.default)(_reduction(jnp.max))
rule(aten.amin, aten.min.default)(_reduction(jnp.min))
rule(aten.argmax)(_reduction(jnp.argmax))
rule(aten.argmin)(_reduction(jnp.argmin))
rule(aten.any)(_reduction(jnp.any))
rule(aten.all)(_reduction(jnp.all))


def _extreme(find: Callable[..., Array]) -> Callable[..., Any]:
    def extreme(x: Array, dim: int, keepdim: bool, *, out: Any) -> tuple[Array, Array]:
        # Of equal values only the chosen one gets the gradient.
        x = jnp.atleast_1d(x)
        index = find(x, dim, keepdims=True)
        return jnp.take_along_axis(x, index, dim).reshape(out[0].shape), index.reshape(out[0].shape)

    return extreme


rule(aten.max.dim)(_extreme(jnp.argmax))
rule(aten.min.dim)(_extreme(jnp.argmin))


@rule(aten.var.correction)
def var(x: Array, dim: Any, *, correction: Any = 1, keepdim: bool = False) -> Array:
    return jnp.var(x, _axes(x, dim), ddof=correction, keepdims=keepdim)


@rule(aten.linalg_vector_norm)
def vector_norm(x: Array, order: float, dim: Any, keepdim: bool, *, dtype: Any = None) -> Any:
    if order != 2 or jnp.iscomplexobj(x):
        return NotImplemented
    wide = x.astype(jnp.promote_types(dtype or x.dtype, jnp.float32))
    squares = jnp.sum(wide * wide, _axes(x, dim), keepdims=keepdim)
    # At zero the gradient is zero.
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _running(function: Callable[..., Array]) -> Callable[..., Array]:
    def running(x: Array, dim: int, *, dtype: Any = None, out: ShapeDtypeStruct) -> Array:
        return function(jnp.atleast_1d(x).astype(out.dtype), dim).reshape(x.shape)

    return running


rule(aten.cumsum)(_running(jnp.cumsum))
rule(aten.cumprod)(_running(jnp.cumprod))
