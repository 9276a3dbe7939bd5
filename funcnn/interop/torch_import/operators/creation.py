"""Copies, casts and tensors made like others. One that takes only a shape from its argument is a constant."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from funcnn.interop.torch_import.registry import aten, rewrite, rule
from funcnn.interop.torch_import.tensor import constant

rule(aten.clone)(lambda x: x)
rule(aten._to_copy)(lambda x, dtype=None: x)
rule(aten.zero)(jnp.zeros_like)
rule(aten.tril)(jnp.tril)
rule(aten.triu)(jnp.triu)


@rule(aten.copy, aten.fill)
def overwritten(x: Array, source: Any, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(jnp.asarray(source).astype(x.dtype), x.shape)


def _like(value: Any, x: Tensor, dtype: Any = None) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


def _new(value: Any, x: Tensor, shape: Any, dtype: Any = None) -> Tensor:
    return torch.full(shape, value, dtype=dtype or x.dtype)


rewrite(aten.zeros_like.default, aten.empty_like.default)(partial(_like, 0))
rewrite(aten.ones_like.default)(partial(_like, 1))
rewrite(aten.full_like.default)(lambda x, value, dtype=None: _like(value, x, dtype))
rewrite(aten.new_zeros.default, aten.new_empty.default)(partial(_new, 0))
rewrite(aten.new_ones.default)(partial(_new, 1))
rewrite(aten.new_full.default)(lambda x, shape, value, dtype=None: _new(value, x, shape, dtype))
# Memory that was never written may hold NaN, which would reach a gradient through a product with zero.
rewrite(aten.empty.memory_format)(lambda shape, dtype=None: torch.zeros(shape, dtype=dtype))


def _zeroed(make: Any, *args: Any, **options: Any) -> Tensor:
    with _disable_current_modes():
        return constant(make(*args, **options).zero_())


rewrite(aten.empty_strided.default)(partial(_zeroed, torch.empty_strided))
rewrite(aten.empty_permuted.default)(partial(_zeroed, torch.empty_permuted))
