"""A checkpoint's block-scaled FP8 weights, which read as float32 tensors do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from funcnn.core.forms import Shape
from funcnn.fp8.blocks import grid_of
from funcnn.fp8.rounding import E4M3

SCALE_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class Dequantized:
    """Unread values and their scales. A slice reads and scales those values alone."""

    value: Any
    stored_scale: Any
    block: Shape

    dtype: ClassVar[np.dtype] = np.dtype(np.float32)

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape)

    @property
    def is_remote(self) -> bool:
        return getattr(self.value, "is_remote", False)

    @property
    def scale(self) -> np.ndarray:
        scale = np.asarray(self.stored_scale)
        # A byte is an exponent.
        return (scale.view(jnp.float8_e8m0fnu) if scale.dtype == np.uint8 else scale).astype(np.float32)

    def __getitem__(self, index: Any) -> np.ndarray:
        if not isinstance(index, tuple) or [type(part) for part in index] != [slice] * len(self.shape):
            return np.asarray(self)[index]
        scale = self.scale[index[:-2]]
        for axis in (-1, -2):
            scale = scale.take(np.arange(self.shape[axis])[index[axis]] // self.block[axis], axis)
        return np.multiply(np.asarray(self.value[index]).astype(np.float32), scale, out=scale)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[(slice(None),) * len(self.shape)], dtype)


def paired(tensors: Mapping[str, Any], block: Shape) -> dict[str, Any]:
    """The tensors, with each FP8 one and its scales as a `Dequantized`."""
    scales = {key + SCALE_SUFFIX for key in tensors}
    found = {}
    for key, tensor in tensors.items():
        if key in scales:
            continue
        scale, dtype = tensors.get(key + SCALE_SUFFIX), jnp.dtype(tensor.dtype)
        if scale is None and dtype.name.startswith("float8"):
            raise NotImplementedError(
                f"{key} is {dtype}, but the checkpoint has no {key}{SCALE_SUFFIX}. Of the quantised forms, only "
                "block-scaled FP8 is implemented."
            )
        if scale is not None and (dtype != E4M3 or len(tensor.shape) < 2):
            raise NotImplementedError(
                f"{key} has scales, so it should be a matrix of {E4M3}, but it is {dtype} of shape {tensor.shape}."
            )
        if scale is not None and tuple(scale.shape) != (grid := grid_of(tuple(tensor.shape), block)):
            raise ValueError(
                f"{key}{SCALE_SUFFIX}: expected shape {grid} for a weight of {tuple(tensor.shape)} in blocks of "
                f"{block}, got {tuple(scale.shape)}. Check weight_block_size in config.json."
            )
        found[key] = tensor if scale is None else Dequantized(tensor, scale, block)
    return found
