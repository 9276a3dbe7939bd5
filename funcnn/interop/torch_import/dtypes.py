"""Dtypes and plain values, between PyTorch, NumPy and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import DTypeLike

from funcnn.interop.torch_import.errors import refusal

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def exact_dtype(dtype: torch.dtype) -> np.dtype:
    """The NumPy dtype with the same bits."""
    return jnp.dtype(str(dtype).removeprefix("torch."))


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype that JAX computes in: one of 32 bits for one of 64, unless `jax_enable_x64` is set."""
    return jax.dtypes.canonicalize_dtype(exact_dtype(dtype))


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    """The dtype that PyTorch code sees. JAX's default integers are PyTorch's, which it demands of indices."""
    name = jnp.dtype(dtype).name
    return torch.int64 if name == jax_dtype(torch.int64).name else getattr(torch, name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A real tensor's values. They may share its memory."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = exact_dtype(tensor.dtype)
    return (tensor if dtype.isbuiltin == 1 else tensor.view(_BITS[dtype.itemsize])).numpy().view(dtype)


def from_numpy(values: Any) -> torch.Tensor:
    """A real tensor with a copy of the values."""
    array = np.array(values)
    bits = array if array.dtype.isbuiltin == 1 else array.view(exact_dtype(_BITS[array.itemsize]))
    return torch.asarray(bits).view(getattr(torch, array.dtype.name))


def narrowed(values: np.ndarray) -> np.ndarray:
    """A copy in JAX's dtype. The old dtype's extremes become the new one's; other integers must fit."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype or dtype.kind not in "iuf":
        return values.astype(dtype)
    old, new = (np.finfo(d) if dtype.kind == "f" else np.iinfo(d) for d in (values.dtype, dtype))
    values = np.where(values == old.min, new.min, np.where(values == old.max, new.max, values))
    if dtype.kind != "f" and (outside := values[(values < new.min) | (values > new.max)]).size:
        raise refusal(
            f"the integer {outside[0]} does not fit in {dtype}, which JAX uses for {old.dtype}.",
            'Call jax.config.update("jax_enable_x64", True) first.',
        )
    return values.astype(dtype)


def to_array(value: Any) -> Array:
    """A JAX array for a real tensor. Repeated values are broadcast, so the program holds no large constant."""
    if not isinstance(value, torch.Tensor):
        return value
    values = to_numpy(value)
    distinct = values[tuple(slice(None if step else 1) for step in values.strides) or ...]
    if distinct.size > 1 and distinct.flat[0].tobytes() * distinct.size == distinct.tobytes():
        distinct = distinct.reshape(-1)[:1].reshape(())
    return jnp.broadcast_to(jnp.asarray(narrowed(distinct)), values.shape)
