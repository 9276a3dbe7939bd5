"""The tensors of an export in another dtype, or as block-scaled FP8."""

import re
import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from funcnn.checkpoint.block_scaled import SCALE_SUFFIX
from funcnn.checkpoint.export import Export, Tensor, to_host
from funcnn.core import Module
from funcnn.core.explicit import on_auto_axes
from funcnn.core.node import walk
from funcnn.core.paths import Tree, flatten
from funcnn.fp8 import BlockScaledTensor, dequantize
from funcnn.fp8.blocks import BlockScaled, grid_of
from funcnn.fp8.rounding import E4M3
from funcnn.layers import Linear
from funcnn.models import imported
from funcnn.models.fp8_loading import Scheme, noted_scheme

_DTYPES = (*map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)), E4M3)
_USUAL = Scheme({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}, BlockScaled())
_IN_BLOCK = re.compile(r"\.\d+\.")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+\.weight$")
_ROUTERS = ("gate", "router")


def in_dtype(
    model: Module, tensors: dict[str, Tensor], dtype: DTypeLike | None
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors to write for `save_pretrained`'s `dtype`, and their `quantization_config` if they need one."""
    if dtype is not None and jnp.dtype(dtype) not in _DTYPES:
        raise ValueError(
            f"expected dtype to be one of {', '.join(map(str, _DTYPES))}, got {jnp.dtype(dtype)}."
        )
    if dtype is not None and jnp.dtype(dtype) != E4M3:
        return _cast(model, tensors, jnp.dtype(dtype)), None
    scheme = noted_scheme(model)
    chosen = _usual_choice(model, tensors) if scheme is None else _same_choice(scheme, tensors)
    # Nothing is rounded unless that was asked for.
    if dtype is None and not (chosen and all(_is_kept(tensors[key]) for key in chosen)):
        return tensors, None
    if not chosen:
        raise ValueError(
            f"this {type(model).__name__} has no layer to write in FP8. That takes a Linear in a block, with "
            "an untransposed weight whose sizes are multiples of 128."
        )
    used = scheme or _USUAL
    written: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        written |= (
            _quantized(key, tensor, used.encoding, scheme is not None) if key in chosen else {key: tensor}
        )
    options = {
        name: value for name, value in used.options.items() if name not in ("dequantize", "ignored_layers")
    }
    skipped = _skipped(tensors, chosen)
    return written, options | {
        "weight_block_size": list(used.encoding.block),
        "modules_to_not_convert": skipped,
    }


def main_dtype(params: Tree, dtype: DTypeLike | None) -> str:
    """The dtype that holds all the written parameters exactly, or that FP8 ones are computed in."""
    if dtype is not None and jnp.dtype(dtype) != E4M3:
        return str(jnp.dtype(dtype))
    leaves = jax.tree.leaves(jax.eval_shape(dequantize, params))
    dtypes = {leaf.dtype for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}
    return str(dtypes.pop()) if len(dtypes) == 1 else "float32"


def _cast(model: Module, tensors: dict[str, Tensor], dtype: np.dtype) -> dict[str, Tensor]:
    """Buffers stay as they are, and so does what an imported model's library would keep in float32."""
    root = imported.root_of(model)
    types = {} if root is None else flatten(imported.parameter_types(root, dtype))

    def cast(key: str, tensor: Tensor) -> Tensor:
        slot = tensor.make.slot if isinstance(tensor.make, Export) else None
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or (slot and not slot.is_param):
            return tensor
        wanted = types[slot.name].dtype if slot and slot.name in types and not slot.leaf.encoding else dtype
        return Tensor(tensor.shape, wanted, partial(_narrowed, key, tensor, wanted))

    return {key: cast(key, tensor) for key, tensor in tensors.items()}


def _narrowed(key: str, tensor: Tensor, dtype: np.dtype) -> np.ndarray:
    wide = to_host(tensor.make())
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype, copy=False)
    if dtype == np.float16 and np.isfinite(wide[np.isinf(narrow)]).any():
        raise ValueError(f"{key} has values beyond float16's range, so nothing was saved. Use bfloat16.")
    return narrow


def _is_kept(tensor: Tensor) -> bool:
    return isinstance(tensor.make, Export) and isinstance(tensor.make.stored, BlockScaledTensor)


def _same_choice(scheme: Scheme, tensors: dict[str, Tensor]) -> set[str]:
    """The weights that the model's own checkpoint had in FP8."""

    def names(key: str, make: Any) -> list[str]:
        return make.slot.keys(make.layer) if isinstance(make, Export) else [key]

    return {key for key, tensor in tensors.items() if not scheme.keys.isdisjoint(names(key, tensor.make))}


def _usual_choice(model: Module, tensors: dict[str, Tensor]) -> set[str]:
    """The blocks' linear layers and experts. transformers misreads a weight that whole blocks do not cover."""
    linears = {
        id(layer.weight) for _, layer in walk(model) if isinstance(layer, Linear) and not layer.transposed
    }

    def is_linear(key: str, make: Any) -> bool:
        if not isinstance(make, Export):
            return bool(_EXPERT.search(key))
        return id(make.slot.leaf) in linears and len(make.slot.paths) == 1

    return {
        key
        for key, tensor in tensors.items()
        if _IN_BLOCK.search(key) and key.split(".")[-2] not in _ROUTERS and is_linear(key, tensor.make)
        if not any(size % width for size, width in zip(tensor.shape, _USUAL.encoding.block, strict=True))
    }


def _skipped(tensors: dict[str, Tensor], chosen: set[str]) -> list[str]:
    """`modules_to_not_convert`. Loaders take each other linear layer, even a tied one, to be FP8."""
    names = set()
    for key, tensor in tensors.items():
        if key not in chosen and len(tensor.shape) > 1:
            names.add(_EXPERT.sub("", key) if _EXPERT.search(key) else key.rpartition(".")[0])
            aliases = tensor.make.slot.keys(tensor.make.layer)[1:] if isinstance(tensor.make, Export) else []
            names.update(alias.rpartition(".")[0] for alias in aliases)
    return sorted(names - {""})


def _quantized(key: str, tensor: Tensor, encoding: BlockScaled, was_fp8: bool) -> dict[str, Tensor]:
    """A weight's values and scales. One that is kept in FP8 is written bit for bit."""
    grid, make = grid_of(tensor.shape, encoding.block), tensor.make
    # A weight that started in FP8 is still nearest to its first values, so plain rounding would undo its training.
    seed = np.uint32(zlib.crc32(key.encode())) if was_fp8 else None

    def values() -> Any:
        if isinstance(make, Export) and _is_kept(tensor):
            return make.slot.logical(make.stored.value, make.layer)
        return on_auto_axes(encoding.values)(make(), seed)

    def scales() -> Any:
        if isinstance(make, Export) and _is_kept(tensor):
            return to_host(make.stored.scale)[make.layer][: grid[0], : grid[1]]
        return on_auto_axes(encoding.scales)(make())

    return {
        key: Tensor(tensor.shape, E4M3, values),
        key + SCALE_SUFFIX: Tensor(grid, np.dtype(np.float32), scales),
    }
