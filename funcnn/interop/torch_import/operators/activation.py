"""Activations and softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.operators.bridge import is_float
from funcnn.interop.torch_import.registry import aten, rule


def _of_floats(function: Callable[..., Array], x: Array, *args: Any, **options: Any) -> Any:
    return function(x, *args, **options) if is_float(x) else NotImplemented


_SAME_NAME = """relu relu6 gelu silu mish selu celu glu prelu hardtanh hardsigmoid hardswish hardshrink softshrink
    leaky_relu softplus threshold"""
for _name in _SAME_NAME.split():
    rule(getattr(aten, _name))(partial(_of_floats, getattr(F, _name)))

rule(aten.sigmoid, promote=True)(partial(_of_floats, F.sigmoid))
rule(aten.tanh, promote=True)(jnp.tanh)
rule(aten.log_sigmoid)(F.logsigmoid)
rule(aten.softmax.int)(lambda x, dim, dtype: F.softmax(x, dim, dtype=dtype))
rule(aten.log_softmax.int)(lambda x, dim, dtype: F.log_softmax(x, dim, dtype=dtype))


@rule(aten.elu)
def elu(x: Array, alpha: float, scale: float, input_scale: float) -> Any:
    return F.elu(x, alpha) if scale == input_scale == 1 else NotImplemented


@rule(aten._safe_softmax)
def safe_softmax(x: Array, dim: int, dtype: Any) -> Array:
    """A row of nothing but minus infinity gives zeros."""
    hidden = jnp.all(x == -jnp.inf, dim if x.ndim else None, keepdims=True)
    return jnp.where(hidden, 0, F.softmax(jnp.where(hidden, 0, x), dim, dtype=dtype))
