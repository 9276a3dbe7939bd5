"""Tables of embeddings."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.registry import aten, rewrite, rule


@rule(aten.embedding)
def embedding(weight: Array, ids: Array, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Array:
    rows = F.embedding(ids, weight, None if padding_idx < 0 else padding_idx)
    if not scale_grad_by_freq:
        return rows
    counts = jnp.bincount(ids.ravel(), length=len(weight))[ids]
    return with_gradient_of(rows / counts[..., None].astype(rows.dtype), rows)


@rewrite(aten.embedding_renorm.default)
def renormed(weight: Tensor, ids: Tensor, most: float, p: float) -> Tensor:
    rows = weight[ids.flatten()]
    length = rows.norm(p, dim=1, keepdim=True)
    return weight.index_put([ids.flatten()], torch.where(length > most, rows * most / (length + 1e-7), rows))


@rewrite(aten.embedding_bag)
def embedding_bag(
    weight: Tensor,
    ids: Tensor,
    starts: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    factors: Any,
    ends_too: bool,
    padding_idx: int | None = None,
) -> Any:
    """The bags. PyTorch's other three results are for its own backward pass."""
    if scale_grad_by_freq:
        raise refusal("embedding_bag has no translation with scale_grad_by_freq.", "Turn that off.")
    count, places = len(starts) - ends_too, torch.arange(len(ids))
    rows = aten.embedding(weight, ids) if factors is None else aten.embedding(weight, ids) * factors[:, None]
    # Padding goes to one more bag, which is dropped.
    bags = torch.searchsorted(starts.long(), places, right=True) - 1
    bags = bags if padding_idx is None else bags.masked_fill(ids == padding_idx % len(weight), count)
    bags, result = bags[:, None].expand_as(rows), weight.new_zeros(count + 1, weight.shape[1])
    if mode == 2 and len(ids):
        # Of equal rows, only the first gets the gradient.
        largest = result.scatter_reduce(0, bags, rows.detach(), "amax", include_self=False).gather(0, bags)
        chosen = torch.where(rows < largest, len(ids), places[:, None])
        first = torch.full(result.shape, len(ids)).scatter_reduce(0, bags, chosen, "amin")
        rows = torch.where(first.gather(0, bags) == places[:, None], rows, 0)
    result = result.scatter_reduce(0, bags, rows, "mean" if mode == 1 else "sum", include_self=False)
    return result[:count], None, None, None
