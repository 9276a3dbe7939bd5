"""Sorting, order statistics, searching and counting. NaN counts as the largest value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.operators.bridge import is_float, through_jax
from funcnn.interop.torch_import.registry import aten, rewrite, rule


def taken(x: Array, index: Array, dim: int, shape: Any) -> tuple[Array, Array]:
    """Values and their indices. Of equal values only the chosen one gets the gradient."""
    return jnp.take_along_axis(jnp.atleast_1d(x), index, dim).reshape(shape), index.reshape(shape)


def place(find: Callable[..., Array], x: Array, dim: int | None, keepdims: bool) -> Array:
    """`jnp.argmax` or `jnp.argmin`. JAX lowers them without the 64 bits that `integers` turns on for one rule."""
    if x.dtype.kind != "i":
        return find(x, dim, keepdims=keepdims)
    is_extreme = x == (jnp.max if find is jnp.argmax else jnp.min)(x, dim, keepdims=True)
    with jax.enable_x64(False):
        return jnp.argmax(is_extreme, dim, keepdims=keepdims)


def _order(x: Array, dim: int, descending: bool = False) -> Array:
    return jnp.argsort(lax.stop_gradient(jnp.atleast_1d(x)), dim, descending=descending)


@rule(aten.sort)
def sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return taken(x, _order(x, dim, descending), dim, x.shape)


@rule(aten.topk)
def topk(x: Array, k: int, dim: int, largest: bool, is_sorted: bool, *, out: Any) -> Any:
    if not x.ndim:
        return sort(x)
    if not largest:
        return taken(x, lax.slice_in_dim(_order(x, dim), 0, k, axis=dim % x.ndim), dim, out[0].shape)
    # `top_k` goes by the sign bit, which a NaN may have.
    keys = lax.stop_gradient(jnp.where(jnp.isnan(x), jnp.nan, x) if is_float(x) else x)
    return taken(x, jnp.moveaxis(lax.top_k(jnp.moveaxis(keys, dim, -1), k)[1], -1, dim), dim, out[0].shape)


@rule(aten.kthvalue)
def kthvalue(x: Array, k: int, dim: int, keepdim: bool, *, out: Any) -> Any:
    order = _order(x, dim)
    return taken(x, lax.index_in_dim(order, k - 1, dim % order.ndim), dim, out[0].shape)


def _median(skips_nan: bool, x: Array, dim: int, keepdim: bool, *, out: Any) -> Any:
    x = jnp.atleast_1d(x)
    numbers = jnp.sum(~jnp.isnan(x), dim, keepdims=True)
    rank = jnp.maximum(numbers - 1, 0) // 2
    rank = rank if skips_nan else jnp.where(numbers < x.shape[dim], numbers, rank)
    return taken(x, jnp.take_along_axis(_order(x, dim), rank, dim), dim, out[0].shape)


def _median_of_all(skips_nan: bool, x: Array, *, out: Any) -> Array:
    if not x.size:
        return jnp.array(jnp.nan)
    value = _median(skips_nan, x.ravel(), 0, False, out=[out])[0]
    return shared(x, value)


def shared(x: Array, value: Array) -> Array:
    """`value`, one of the elements of `x`, with its gradient shared among all that equal it."""
    if not is_float(x):
        return value
    same = (x == value) | (jnp.isnan(x) & jnp.isnan(value))
    return with_gradient_of(jnp.where(same, x, 0).sum() / same.sum().astype(x.dtype), value)


for _operator, _skips_nan in ((aten.median, False), (aten.nanmedian, True)):
    rule(_operator.dim)(partial(_median, _skips_nan))
    rule(_operator.default)(partial(_median_of_all, _skips_nan))


@rule(aten.mode)
def mode(x: Array, dim: int, keepdim: bool, *, out: Any) -> Any:
    x = jnp.atleast_1d(x)
    ordered, order = sort(lax.stop_gradient(x), dim)
    places = lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim)
    starts = lax.cummax(jnp.where(ordered == jnp.roll(ordered, 1, dim), 0, places), dim % x.ndim)
    longest = place(jnp.argmax, places - starts, dim, True)
    return taken(x, jnp.take_along_axis(order, longest, dim), dim, out[0].shape)


@rule(aten.searchsorted)
def searchsorted(
    rows: Array, x: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Array:
    rows = rows if sorter is None else jnp.take_along_axis(rows, sorter, -1)
    search = partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    for _ in rows.shape[1:]:
        search = jax.vmap(search)
    return search(*lax.stop_gradient((rows, jnp.asarray(x))))


rule(aten.bucketize)(lambda x, edges, **options: searchsorted(edges, x, **options))


@rule(aten.isin)
def isin(x: Any, among: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    return jnp.isin(jnp.asarray(x), jnp.asarray(among), invert=invert)


@rewrite(aten.histc.default)
def histc(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = x.detach().flatten()
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if low == high:
        low, high = wide.aminmax() if x.numel() else torch.tensor([low, high])
        low, high = low - (low == high).float(), high + (low == high).float()
    index = ((wide - low) * bins / (high - low)).long().clamp(0, bins - 1)
    inside = (wide >= low) & (wide <= high)
    return torch.zeros(bins, dtype=torch.int64).scatter_add(0, index, inside.long()).to(x.dtype)


@rewrite(aten.repeat_interleave.Tensor)
def repeated_places(repeats: Tensor, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    torch._check_tensor_all((repeats.sum() == output_size) & (repeats >= 0), lambda: _BAD_REPEATS)
    return through_jax(lambda n: jnp.repeat(jnp.arange(n.size), n, total_repeat_length=output_size), repeats)


_BAD_REPEATS = "expected repeats of at least 0 that add up to output_size."
