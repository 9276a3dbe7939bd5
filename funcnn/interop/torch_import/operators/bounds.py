"""Indices that are out of range. Known ones raise, as in PyTorch. Traced ones give NaN, and a step raises later."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from funcnn.core.checks import check_values
from funcnn.interop.torch_import.dtypes import to_numpy
from funcnn.interop.torch_import.operators.bridge import refuse_values
from funcnn.interop.torch_import.tensor import array_of, concrete


def outside(index: Any, size: int, wraps: bool) -> Any:
    """Where `index` is out of range. With `wraps`, a negative one counts from the end."""
    return (index < (-size if wraps else 0)) | (index >= size)


def check_index(x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> None:
    """For a rewrite, which can tell a constant from a traced index. The rule must still give the NaN."""
    size, fixed = x.size(dim) if x.ndim else 1, concrete(index)
    with _disable_current_modes():
        values: Any = array_of(index) if fixed is None else to_numpy(fixed)
    check = check_values if x.is_floating_point() or x.is_complex() else refuse_values
    message = f"expected indices in [{-size if wraps else 0}, {size}) for dimension {dim}, got {{}}."
    check(values, outside(values, size, wraps), IndexError, message)


def spoiled(values: Array, wrong: Any) -> Array:
    """NaN in place of `values` if `wrong`, a scalar, holds."""
    return jnp.where(wrong, jnp.nan, values) if jnp.issubdtype(values.dtype, jnp.inexact) else values
