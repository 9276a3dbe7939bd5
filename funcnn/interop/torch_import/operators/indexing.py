"""Gathering and scattering."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.registry import aten, rewrite, rule


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _positions(indices: list[Any]) -> list[Any]:
    return [part for index in indices for part in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


@rewrite(aten.index.Tensor)
def index_by_mask(x: Tensor, indices: list[Any]) -> Any:
    return aten.index(x, _positions(indices)) if any(map(_is_mask, indices)) else NotImplemented


@rewrite(aten.index_put.default)
def put_by_mask(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    *skipped, mask = indices
    rest = x.ndim - len(skipped) - mask.ndim
    if all(index is None for index in skipped) and all(
        size == 1 for size in values.shape[: max(values.ndim - rest, 0)]
    ):
        # Every chosen place gets the same values, so their number does not matter.
        values = values.reshape(values.shape[max(values.ndim - rest, 0) :]).to(x.dtype)
        return torch.where(
            mask.bool().reshape(*mask.shape, *[1] * rest), x + values if accumulate else values, x
        )
    return aten.index_put(x, _positions(indices), values, accumulate)


def _key(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Array, indices: list[Any]) -> Array:
    return x.at[_key(indices)].get(mode="fill")


@rule(aten.index_put, aten._unsafe_index_put)
def index_put(x: Array, indices: list[Any], values: Array, accumulate: bool) -> Array:
    place, values = x.at[_key(indices)], values.astype(x.dtype)
    return place.add(values) if accumulate else place.set(values)


@rule(aten.index_select)
def index_select(x: Array, dim: int, index: Array, *, out: jax.ShapeDtypeStruct) -> Array:
    return jnp.take(jnp.atleast_1d(x), index.ravel(), dim).reshape(out.shape)


def _along(index: Array, dim: int) -> tuple[Array, ...]:
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


@rule(aten.gather)
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    x, places = jnp.atleast_1d(x, index)
    within = tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(places.shape))
    return jnp.take_along_axis(x[within], places, dim).reshape(index.shape)


@rule(aten.scatter)
def scatter(x: Array, dim: int, index: Array, source: Any, reduce: str = "set") -> Array:
    whole, index = jnp.atleast_1d(x, index)
    source = jnp.asarray(source).astype(x.dtype)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    return getattr(whole.at[_along(index, dim)], reduce)(source).reshape(x.shape)


rule(aten.scatter_add)(lambda x, dim, index, source: scatter(x, dim, index, source, "add"))


@rule(aten.masked_scatter)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if not source.size:
        return x
    taken = source.ravel().at[jnp.maximum(jnp.cumsum(mask.ravel()) - 1, 0)].get(mode="fill")
    return jnp.where(mask, taken.reshape(x.shape).astype(x.dtype), x)


@rule(aten.embedding)
def embedding(weight: Array, ids: Array, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Array:
    if scale_grad_by_freq:
        counts = jnp.bincount(ids.ravel(), length=len(weight)).clip(1)[:, None].astype(weight.dtype)
        fixed = jax.lax.stop_gradient(weight)
        weight = fixed + (weight - fixed) / counts
    return F.embedding(ids, weight, None if padding_idx < 0 else padding_idx)


@rewrite(aten.one_hot)
def one_hot_of_unknown_width(x: Tensor, classes: int) -> Any:
    return aten.one_hot(x, int(x.max()) + 1) if classes < 0 else NotImplemented


rule(aten.one_hot)(F.one_hot)
