"""Reading by index or by mask."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.operators.bounds import check_index
from funcnn.interop.torch_import.registry import aten, rewrite, rule


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def positions(x: Tensor, indices: list[Any]) -> list[Any]:
    """`indices` with integers in place of its masks, whose values must be known."""
    found: list[Any] = []
    for index in indices:
        if is_mask(index):
            check_mask(x, len(found), index)
        found += index.nonzero().unbind(1) if is_mask(index) else [index]
    return found


def check_mask(x: Tensor, dim: int, mask: Tensor) -> None:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"a mask of shape {tuple(mask.shape)} does not match shape {tuple(x.shape)} from dimension {dim}."
        )


def check_indices(x: Tensor, indices: list[Any]) -> Any:
    for dim, index in enumerate(indices):
        if index is not None:
            check_index(x, dim, index, wraps=True)
    return NotImplemented


def key_of(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rewrite(aten.index.Tensor)
def checked_index(x: Tensor, indices: list[Any]) -> Any:
    return aten.index(x, positions(x, indices)) if any(map(is_mask, indices)) else check_indices(x, indices)


@rewrite(aten.index_select.default, aten.gather.default)
def checked_along(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    check_index(x, dim, index)
    return NotImplemented


@rewrite(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


rewrite(aten.take.default)(lambda x, index: aten.index(x.flatten(), [index]))


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Array, indices: list[Any], *, out: jax.ShapeDtypeStruct) -> Array:
    return x.at[key_of(indices)].get(mode="fill") if x.size else jnp.zeros(out.shape, x.dtype)


@rule(aten.index_select)
def index_select(x: Array, dim: int, index: Array, *, out: jax.ShapeDtypeStruct) -> Array:
    x = jnp.atleast_1d(x)
    place = x.at[key_of([None] * (dim % x.ndim) + [index.ravel()])]
    return place.get(mode="fill", wrap_negative_indices=False).reshape(out.shape)


@rule(aten.gather)
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, x.dtype)
    x, places = jnp.atleast_1d(x, index)
    within = tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(places.shape))
    places = jnp.where(places < 0, x.shape[dim], places)
    return jnp.take_along_axis(x[within], places, dim, mode="fill").reshape(index.shape)


@rule(aten.nonzero_static)
def nonzero_static(x: Array, *, size: int, fill_value: int = -1) -> Array:
    found = jnp.argwhere(x, size=size) if x.ndim else jnp.zeros((size, 0), int)
    return jnp.where(jnp.arange(size)[:, None] < jnp.count_nonzero(x), found, fill_value)


@rewrite(aten.one_hot)
def checked_one_hot(x: Tensor, classes: int) -> Any:
    if classes < 0:
        return aten.one_hot(x, int(x.max()) + 1)
    check_index(torch.zeros(classes, dtype=torch.int64), 0, x)
    return NotImplemented


rule(aten.one_hot)(F.one_hot)
