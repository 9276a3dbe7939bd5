"""Matrix products."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.operators.bridge import through_jax
from funcnn.interop.torch_import.registry import aten, rewrite, rule
from funcnn.ops.grouped import grouped_product
from funcnn.ops.linear import plus_bias
from funcnn.ops.wide import wide_matmul

rule(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, promote=True)(wide_matmul)


@rule(aten.linear)
def linear(x: Array, weight: Array, bias: Array | None) -> Any:
    plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return F.linear(x, weight, bias) if plain and jnp.issubdtype(x.dtype, jnp.floating) else NotImplemented


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv.default, promote=True)
def add_product(x: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return _plus(x, wide_matmul(a, b), beta, alpha)


@rule(aten.addbmm, promote=True)
def add_products(x: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return _plus(x, jnp.einsum("bij,bjk->ik", a, b), beta, alpha)


def _plus(x: Array, product: Array, beta: float, alpha: float) -> Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else alpha * product
    if beta == 0:
        return product
    x = x if beta == 1 else beta * x
    return plus_bias(product, x) if product.dtype in (jnp.float16, jnp.bfloat16) else product + x


@rewrite(aten.bilinear)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


@rule(aten.einsum, promote=True)
def einsum(equation: str, operands: list[Array], path: Any = None) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *operands)


rule(aten._int_mm)(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.int32))


@rewrite(aten._grouped_mm)
def grouped_in_any_dtype(x: Tensor, weights: Tensor, ends: Any, bias: Any, dtype: Any) -> Any:
    """Each run of rows times its own matrix. PyTorch's check of shapes would take only bfloat16."""
    if x.ndim != 2 or weights.ndim != 3 or ends is None or bias is not None:
        return NotImplemented
    return through_jax(grouped_product, x, weights.to(x.dtype), ends).to(dtype or x.dtype)
