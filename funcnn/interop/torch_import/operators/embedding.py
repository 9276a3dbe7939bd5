"""Tables of embeddings."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from funcnn import functional as F
from funcnn.functional.embedding import BAG_MODES
from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.operators.bridge import through_jax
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

    def bags(ids: Array, weight: Array, starts: Array, factors: Array | None) -> Array:
        options: Any = {"mode": BAG_MODES[mode], "include_last_offset": ends_too, "padding_idx": padding_idx}
        return F.embedding_bag(ids, weight, starts, per_sample_weights=factors, **options)

    return through_jax(bags, ids, weight, starts, factors), None, None, None
