"""Attention."""

from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.context import next_key
from funcnn.interop.torch_import.registry import aten, rule


@rule(aten.scaled_dot_product_attention)
def attention(
    q: Array, k: Array, v: Array, mask: Any, dropout: float, is_causal: bool, **options: Any
) -> Array:
    rng = next_key() if dropout else None
    k, v = k.astype(q.dtype), v.astype(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, rng=rng, **options)
