"""Matrix products."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.registry import aten, rewrite, rule
from funcnn.interop.torch_import.tensor import array_of, wrap

rule(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, promote=True)(jnp.matmul)


@rule(aten.linear)
def linear(x: Array, weight: Array, bias: Array | None) -> Any:
    plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return F.linear(x, weight, bias) if plain and jnp.issubdtype(x.dtype, jnp.floating) else NotImplemented


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv, promote=True)
def add_product(x: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else product + (x if beta == 1 else beta * x)


@rule(aten.einsum, promote=True)
def einsum(equation: str, operands: list[Array], path: Any = None) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *operands)


@rewrite(aten._grouped_mm)
def grouped_in_any_dtype(x: Tensor, weights: Tensor, ends: Any, bias: Any, dtype: Any) -> Any:
    """Each run of rows times its own matrix. PyTorch's check of shapes would take only bfloat16."""
    if x.ndim != 2 or weights.ndim != 3 or ends is None or bias is not None:
        return NotImplemented
    rows, sizes = array_of(x), jnp.diff(array_of(ends), prepend=0)
    product = lax.ragged_dot(rows, array_of(weights).astype(rows.dtype), sizes)
    return wrap(product if torch.is_grad_enabled() else lax.stop_gradient(product)).to(dtype or x.dtype)
