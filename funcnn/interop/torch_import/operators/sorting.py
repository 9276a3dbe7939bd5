"""Sorting, searching and counting."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from funcnn.interop.torch_import.registry import aten, rewrite, rule


@rule(aten.sort)
def sort(
    x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Array, Array]:
    rows = jnp.atleast_1d(x)
    order = jnp.argsort(rows, dim, descending=descending)
    return jnp.take_along_axis(rows, order, dim).reshape(x.shape), order.reshape(x.shape)


@rule(aten.topk)
def topk(x: Array, k: int, dim: int, largest: bool, is_sorted: bool) -> Any:
    if not x.ndim:
        return sort(x)
    if not largest:
        return [lax.slice_in_dim(part, 0, k, axis=dim % x.ndim) for part in sort(x, dim)]
    return [jnp.moveaxis(part, -1, dim) for part in lax.top_k(jnp.moveaxis(x, dim, -1), k)]


@rewrite(aten.histc)
def histc(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    if low == high:
        low, high = x.min(), x.max()
        low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    x = x.detach().flatten()
    index = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return torch.zeros(bins, dtype=x.dtype).scatter_add(0, index, ((x >= low) & (x <= high)).to(x.dtype))
