"""What several families share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from funcnn.core.checks import check_values
from funcnn.interop.torch_import.cells import without_gradient
from funcnn.interop.torch_import.context import current
from funcnn.interop.torch_import.schemas import map_tensors
from funcnn.interop.torch_import.tensor import array_of, wrap


def through_jax(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a JAX function from a rewrite, for an operator that the meta device cannot run, or runs slowly."""
    result = function(*map_tensors(array_of, args))
    return jax.tree.map(wrap, result if torch.is_grad_enabled() else jax.tree.map(without_gradient, result))


def refuse_values(values: Array, wrong: Array, error: type[IndexError | ValueError], message: str) -> None:
    """A check with no result of its own to put a NaN in. If it fails under `jit`, the call's outputs are NaN."""
    check_values(values, wrong, error, message)
    if isinstance(wrong, jax.core.Tracer):
        current().require(~wrong.any(), of_index=error is IndexError)


def widened(x: Array) -> Array:
    """PyTorch computes on half-precision values in float32, and rounds once."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if is_float(x) else x


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def root(x: Array) -> Array:
    """The square root, with the gradient 0 at 0 that PyTorch gives lengths and deviations."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def sizes(options: Any) -> list[Any]:
    """Options of a window as `funcnn.functional` takes them. One number in a list stands for every axis."""
    return [(o[0] if len(o) == 1 else o or None) if isinstance(o, list) else o for o in options]
