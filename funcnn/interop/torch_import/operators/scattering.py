"""Writing by index or by mask."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.operators.bounds import outside, spoiled
from funcnn.interop.torch_import.operators.bridge import is_float, refuse_values, widened
from funcnn.interop.torch_import.operators.indexing import (
    check_indices,
    check_mask,
    checked_along,
    is_mask,
    key_of,
    positions,
)
from funcnn.interop.torch_import.registry import aten, rewrite, rule
from funcnn.interop.torch_import.tensor import concrete

Key = tuple[Any, ...]


def _sum(x: Array, key: Key, values: Any) -> Array:
    return x.at[key].add(values, mode="clip")


def _set(x: Array, key: Key, values: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x.at[key].set(values, mode="clip")
    # Where several values go to one place, PyTorch gives each of them its gradient, and JAX only the one that stays.
    linear = _sum(jnp.where(_count(x, key) > 0, 0, x), key, values)
    return with_gradient_of(linear, lax.stop_gradient(x).at[key].set(lax.stop_gradient(values), mode="clip"))


def _count(x: Array, key: Key, of: Any = 1) -> Array:
    return _sum(jnp.zeros(x.shape, jnp.int32), key, jnp.asarray(of, jnp.int32))


def _product(x: Array, key: Key, values: Array) -> Array:
    if not is_float(x):
        return x.at[key].multiply(values, mode="clip")
    # JAX cannot differentiate this with repeated indices. So: a fixed product, times factors that equal 1 or 0.
    zero, nothing = values == 0, jnp.zeros_like(x)
    others = jnp.where(zero, 1, values)
    fixed = lax.stop_gradient(others)
    product = (nothing + 1).at[key].multiply(fixed, mode="clip")
    product *= jnp.exp(_sum(nothing, key, jnp.log(others / fixed)))
    zeros = _count(x, key, zero)
    product *= jnp.where(zeros == 1, _sum(nothing, key, jnp.where(zero, values, 0)), zeros == 0)
    exact = lax.stop_gradient(x).at[key].multiply(lax.stop_gradient(values), mode="clip")
    return with_gradient_of(x * product, exact)


def _extreme(how: str, x: Array, key: Key, values: Array, include_self: bool) -> Array:
    start, fixed = lax.stop_gradient((x, values))
    start = start if include_self else start.at[key].set(fixed, mode="clip")
    result = getattr(start.at[key], how)(fixed, mode="clip")
    if not is_float(x):
        return result
    # Equal values share the gradient. PyTorch counts the input among them even when it takes no part.
    wins, stays = values == result[key], x == result
    shares = jnp.maximum(_count(x, key, wins) + stays, 1).astype(x.dtype)
    stays = stays if include_self else _count(x, key) == 0
    return with_gradient_of(_sum(jnp.where(stays, x, 0), key, jnp.where(wins, values, 0)) / shares, result)


def _combined(x: Array, key: Key, values: Array, how: str, include_self: bool = True) -> Array:
    """`x` with `values` written at `key`, or reduced into it."""
    if not x.size or not values.size:
        return x
    if how == "set":
        return _set(x, key, values)
    x, values = widened(x), widened(values)
    if how in ("amax", "amin"):
        return _extreme(how[1:], x, key, values, include_self)
    start = x if include_self else jnp.where(_count(x, key) > 0, x.dtype.type(how == "prod"), x)
    if how in ("prod", "multiply"):
        return _product(start, key, values)
    total = _sum(start, key, values)
    if how != "mean":
        return total
    count = jnp.maximum(_count(x, key) + include_self, 1).astype(x.dtype)
    return total / count if jnp.issubdtype(x.dtype, jnp.inexact) else total // count


@rewrite(aten.index_put.default)
def checked_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Any:
    if not any(map(is_mask, indices)):
        return check_indices(x, indices)
    *skipped, mask = indices
    if all(index is None for index in skipped):
        check_mask(x, len(skipped), mask)
        rest = x.ndim - len(skipped) - mask.ndim
        leading = max(values.ndim - rest, 0)
        if all(size == 1 for size in values.shape[:leading]):
            # Every chosen place gets the same values, so their number does not matter.
            values = values.reshape(values.shape[leading:]).to(x.dtype)
            mask = mask.bool().reshape((*mask.shape, *[1] * rest))
            return torch.where(mask, x + values if accumulate else values, x)
        if not skipped and leading == 1 and concrete(mask) is None:
            # There must be as many chosen places as rows of values.
            torch._check_tensor_all(mask.bool().sum() == len(values))
            places = torch.nonzero_static(mask, size=len(values), fill_value=0)
            return aten.index_put(x, places.unbind(1), values, accumulate)
    return aten.index_put(x, positions(x, indices), values, accumulate)


@rule(aten.index_put, aten._unsafe_index_put)
def index_put(x: Array, indices: list[Any], values: Array, accumulate: bool) -> Array:
    values = values.astype(x.dtype)
    for index, size in zip(indices, x.shape, strict=False):
        values = values if index is None else spoiled(values, outside(index, size, wraps=True).any())
    while values.shape[:1] == (1,):
        values = values[0]
    return _combined(x, key_of(indices), values, "sum" if accumulate else "set")


@rewrite(aten.put.default)
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], values.flatten(), accumulate).reshape(x.shape)


@rewrite(
    aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_add, aten.index_copy, aten.index_reduce
)
def checked_target(x: Tensor, dim: int, index: Tensor, *source: Any, **options: Any) -> Any:
    return checked_along(x, dim, index)


@rewrite(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    whole = torch.atleast_1d(x)
    chosen = torch.zeros(whole.shape[dim], dtype=torch.bool).index_put([index.flatten()], torch.tensor(True))
    return whole.masked_fill(chosen.reshape(-1, *[1] * (~dim % whole.ndim)), value).reshape(x.shape)


@rule(aten.scatter, aten.scatter_reduce)
def scatter(
    x: Array, dim: int, index: Array, source: Any, reduce: str = "set", include_self: bool = True
) -> Array:
    if not index.size:
        return x
    whole, index = jnp.atleast_1d(x, index)
    source = jnp.asarray(source).astype(x.dtype)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    key = list(jnp.indices(index.shape, sparse=True))
    key[dim] = index
    source = spoiled(source, outside(index, whole.shape[dim], wraps=False).any())
    return _combined(whole, tuple(key), source, reduce, include_self).reshape(x.shape)


@rule(aten.index_reduce)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    whole, source = jnp.atleast_1d(x, source)
    source = spoiled(source.astype(x.dtype), outside(index, whole.shape[dim], wraps=False).any())
    key = key_of([None] * (dim % whole.ndim) + [index.ravel()])
    return _combined(whole, key, source, reduce, include_self).reshape(x.shape)


@rule(aten.index_add)
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: float = 1) -> Array:
    return index_reduce(x, dim, index, source if alpha == 1 else source * x.dtype.type(alpha), "sum")


rule(aten.scatter_add)(partial(scatter, reduce="sum"))
rule(aten.index_copy)(partial(index_reduce, reduce="set"))


@rule(aten.masked_scatter)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    needed, message = mask.sum(), f"masked_scatter has {source.size} values for {{}} places."
    refuse_values(needed, needed > source.size, ValueError, message)
    if not source.size:
        return x
    taken = source.ravel().at[jnp.maximum(jnp.cumsum(mask.ravel()) - 1, 0)].get(mode="clip")
    return jnp.where(mask, taken.reshape(x.shape).astype(x.dtype), x)
