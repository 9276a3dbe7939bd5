"""A float32 weight gradient from half-precision operands. Left alone, a GPU would widen those first."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.core.precision import product_precision
from funcnn.ops.linear import linear
from funcnn.ops.wide import wide_linear


def _keep(x: Array, weight: Array, bias: Array | None) -> tuple[Array, Array]:
    """Narrowed a second time, a weight that FSDP splits would be gathered a second time."""
    narrow = weight.astype(x.dtype)
    return linear.reference(x, narrow, bias), narrow


def _backward(narrow: Array, g: Array, x: Array, weight: Array, bias: Array | None) -> tuple[Any, ...]:
    g_x, g_bias = jax.vjp(lambda x, bias: linear.reference(x, narrow, bias), x, bias)[1](g)
    rows, precision = tuple(range(x.ndim - 1)), product_precision(x.dtype)
    g_weight = jnp.tensordot(g, x, (rows, rows), precision=precision, preferred_element_type=jnp.float32)
    return g_x, g_weight, g_bias


wide_linear.register("cuda", keep=_keep, backward=_backward)
