"""PyTorch's int64 where JAX has 32 bits.

Ids and positions stay narrow. A product, power, shift or cast from floating point may overflow, as a hash
does, so it has 64 bits, and so has what is computed from it, until it is used as an index or leaves the module.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from funcnn.core.checks import check_values
from funcnn.interop.torch_import.context import current
from funcnn.interop.torch_import.registry import aten

_GROWING = {aten.mul, aten.pow, aten.bitwise_left_shift, aten.__lshift__, aten.prod, aten.cumprod}
_NARROW = np.iinfo(np.int32)


def is_wide(value: Any) -> bool:
    """Whether this is an array of 64-bit integers in a program that has none otherwise."""
    return isinstance(value, Array) and value.dtype == np.int64 and not jax.enable_x64.value


def needs_64_bits(op: Any, result: torch.dtype, values: list[Any]) -> bool:
    """Whether an operator must run in 64 bits. `values` are its arrays, real tensors and Python integers."""
    if jax.enable_x64.value:
        return False
    if result == torch.int64:
        rounds = (
            op.overloadpacket is aten._to_copy
            and isinstance(values[0], Array)
            and jnp.issubdtype(values[0].dtype, jnp.floating)
        )
        masks = op.overloadpacket is aten.mul and any(getattr(x, "dtype", None) == np.bool_ for x in values)
        return (
            rounds
            or (op.overloadpacket in _GROWING and not masks)
            or any(map(is_wide, values))
            or any(map(_is_large, values))
        )
    elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket is aten._to_copy
    return elementwise and (any(map(is_wide, values)) or any(map(_is_large, values)))


def _is_large(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype == torch.int64 and bool(((value < _NARROW.min) | (value > _NARROW.max)).any())
    return isinstance(value, int) and not _NARROW.min <= value <= _NARROW.max


def narrow(value: Any) -> Any:
    """`value` in JAX's own dtype. An integer that does not fit raises, or under `jit` fails the call's checks."""
    if not is_wide(value):
        return value
    with jax.enable_x64(True):
        limits = np.iinfo(np.int64)
        narrowed = jnp.clip(value, _NARROW.min, _NARROW.max).astype(jnp.int32)
        lost = (narrowed != value) & (value != limits.min) & (value != limits.max)
    message = 'the integer {} does not fit in int32. Call jax.config.update("jax_enable_x64", True) first.'
    check_values(value, lost, ValueError, message)
    if isinstance(lost, jax.core.Tracer):
        current().require(~lost.any())
    return narrowed
