"""Sums, extremes, moments, lengths and running totals."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.scipy.special import logsumexp

from funcnn import functional as F
from funcnn.interop.torch_import.operators.bridge import root, widened
from funcnn.interop.torch_import.operators.sorting import place, taken
from funcnn.interop.torch_import.registry import aten, rule


def _axes(x: Array, dim: Any) -> tuple[int, ...]:
    """No dimension, or an empty list, means all of them."""
    if dim is None or dim == [] or not x.ndim:
        return tuple(range(x.ndim))
    return (dim,) if isinstance(dim, int) else tuple(dim)


def _reduction(function: Callable[..., Array], casts: bool = False) -> Callable[..., Array]:
    def reduce(
        x: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, out: ShapeDtypeStruct
    ) -> Array:
        return function(widened(x.astype(out.dtype)) if casts else x, axis=_axes(x, dim)).reshape(out.shape)

    return reduce


rule(aten.sum)(_reduction(jnp.sum, casts=True))
rule(aten.mean)(_reduction(jnp.mean, casts=True))
rule(aten.prod)(_reduction(jnp.prod, casts=True))
rule(aten.logsumexp)(_reduction(logsumexp, casts=True))
rule(aten.amax, aten.max.default)(_reduction(jnp.max))
rule(aten.amin, aten.min.default)(_reduction(jnp.min))


def _logical(function: Callable[..., Array], x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    # Only here does an empty list mean no dimension.
    return function(x != 0, () if dim == [] else _axes(x, dim), keepdims=keepdim)


def _place(find: Callable[..., Array], x: Array, dim: int | None, keepdim: bool) -> Array:
    return place(find, x, dim if x.ndim else None, keepdim)


def _extreme(find: Callable[..., Array], x: Array, dim: int, keepdim: bool, *, out: Any) -> Any:
    return taken(x, place(find, jnp.atleast_1d(x), dim, True), dim, out[0].shape)


rule(aten.any)(partial(_logical, jnp.any))
rule(aten.all)(partial(_logical, jnp.all))
rule(aten.argmax)(partial(_place, jnp.argmax))
rule(aten.argmin)(partial(_place, jnp.argmin))
rule(aten.max.dim)(partial(_extreme, jnp.argmax))
rule(aten.min.dim)(partial(_extreme, jnp.argmin))


@rule(aten.var_mean.correction)
def var_mean(x: Array, dim: Any, *, correction: Any = 1, keepdim: bool = False) -> tuple[Array, Array]:
    x, axes = widened(x), _axes(x, dim)
    # Measured from one of the values, equal values have a variance of exactly 0.
    first = lax.stop_gradient(
        x[tuple(slice(1 if {i, i - x.ndim} & {*axes} else None) for i in range(x.ndim))]
    )
    shifted = x - first
    centred = shifted - shifted.mean(axes, keepdims=True)
    freedom = max(math.prod(x.shape[axis] for axis in axes) - correction, 0)
    squares = jnp.sum((centred * centred.conj()).real, axes, keepdims=keepdim)
    return squares / freedom, x.mean(axes, keepdims=keepdim)


@rule(aten.std_mean.correction)
def std_mean(x: Array, dim: Any, **options: Any) -> tuple[Array, Array]:
    variance, mean = var_mean(x, dim, **options)
    return root(variance), mean


rule(aten.var.correction)(lambda *args, **options: var_mean(*args, **options)[0])
rule(aten.std.correction)(lambda *args, **options: std_mean(*args, **options)[0])


@rule(aten.linalg_vector_norm)
def vector_norm(
    x: Array, p: float, dim: Any, keepdim: bool, *, dtype: Any = None, out: ShapeDtypeStruct
) -> Array:
    x, axes = widened(x.astype(dtype or x.dtype)), _axes(x, dim)
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    if p == 2:
        return root(jnp.sum(x * x, axes, keepdims=keepdim))
    rows = jnp.moveaxis(x, axes, range(-len(axes), 0))
    rows = rows.reshape(*out.shape, math.prod(x.shape[axis] for axis in axes))
    return F.pairwise_distance(rows, jnp.zeros((), x.dtype), p, eps=0)


@rule(aten._cdist_forward)
def cdist(x: Array, y: Array, p: float, mode: Any) -> Array:
    return F.pairwise_distance(x[..., None, :], y[..., None, :, :], p, eps=0)


@rule(aten._euclidean_dist)
def euclidean(x: Array, y: Array) -> Array:
    squares = jnp.sum(x * x, -1)[..., None] + jnp.sum(y * y, -1)[..., None, :] - 2 * x @ y.mT
    return root(jnp.maximum(squares, 0))


@rule(aten.pdist, aten._pdist_forward)
def pdist(x: Array, p: float) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return F.pairwise_distance(x[first], x[second], p, eps=0)


def _running(function: Callable[..., Array]) -> Callable[..., Array]:
    def running(x: Array, dim: int, *, dtype: Any = None, out: ShapeDtypeStruct) -> Array:
        rows = widened(jnp.atleast_1d(x).astype(out.dtype))
        return function(rows, dim % rows.ndim).reshape(x.shape)

    return running


def _logcumsumexp(x: Array, axis: int) -> Array:
    # Each sum is kept relative to its largest term. JAX's own gradient loses digits at large values.
    def combine(a: Any, b: Any) -> Any:
        top = jnp.maximum(a[0], b[0])
        return top, a[1] * jnp.exp(a[0] - top) + b[1] * jnp.exp(b[0] - top)

    tops = jnp.nan_to_num(lax.stop_gradient(x.real))
    tops, sums = lax.associative_scan(combine, (tops, jnp.exp(x - tops)), axis=axis)
    return tops + jnp.log(sums)


def _running_extreme(beats: Callable[..., Array], x: Array, dim: int) -> Any:
    def later_wins(a: Any, b: Any) -> Any:
        wins = beats(b[0], a[0]) | jnp.isnan(b[0])
        return jnp.where(wins, b[0], a[0]), jnp.where(wins, b[1], a[1])

    rows = lax.stop_gradient(jnp.atleast_1d(x))
    dim %= rows.ndim
    _, index = lax.associative_scan(later_wins, (rows, lax.broadcasted_iota(int, rows.shape, dim)), axis=dim)
    return taken(x, index, dim, x.shape)


rule(aten.cumsum)(_running(jnp.cumsum))
rule(aten.cumprod)(_running(jnp.cumprod))
rule(aten.logcumsumexp)(_running(_logcumsumexp))
rule(aten.cummax)(partial(_running_extreme, jnp.greater_equal))
rule(aten.cummin)(partial(_running_extreme, jnp.less_equal))
