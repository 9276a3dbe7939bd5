"""Block-scaled FP8 checkpoints: their `quantization_config`, and the model that keeps their weights as they are."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from funcnn import checkpoint
from funcnn.checkpoint.block_scaled import Dequantized, paired
from funcnn.checkpoint.files import Location, read_json
from funcnn.checkpoint.matching import Match
from funcnn.checkpoint.tensor import FileTensor
from funcnn.core import Module
from funcnn.core.node import altered, walk
from funcnn.core.paths import Layers, listing
from funcnn.core.rewrite import rebuild, swap_leaves
from funcnn.core.slots import slots
from funcnn.fp8.blocks import BlockScaled
from funcnn.layers import Linear, Remat
from funcnn.layers.layouts import Fused
from funcnn.models.config import Config

OPTION = "quantization_config"


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantised. `keys` names its FP8 weights, as the file and as the model does."""

    options: Mapping[str, Any]
    encoding: BlockScaled
    keys: frozenset[str] = frozenset()


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    """None unless the configuration names the method `"fp8"`."""
    options = config.get(OPTION)
    if not isinstance(options, dict) or options.get("quant_method") != "fp8":
        return None
    Config(options).require(where=OPTION, activation_scheme="dynamic", fmt="e4m3", expert_dtype="fp8")
    block, scales = options.get("weight_block_size", [128, 128]), options.get("scale_fmt") or "float"
    if block is None:
        raise NotImplementedError(f"{OPTION} has no weight_block_size. Only block-scaled FP8 is implemented.")
    if not isinstance(block, list | tuple) or [type(size) for size in block] != [int, int] or min(block) < 1:
        raise ValueError(f"expected two positive sizes as the weight_block_size in {OPTION}, got {block!r}.")
    if scales not in ("float", "ue8m0"):
        raise NotImplementedError(
            f'expected "float" or "ue8m0" as the scale_fmt in {OPTION}, got {scales!r}.'
        )
    return Scheme(options, BlockScaled(tuple(block), scales == "ue8m0"))


def read_weights(folder: Location) -> Mapping[str, Any]:
    """A model folder's unread tensors, with the scales of FP8 ones applied."""
    tensors = checkpoint.read(folder)
    scheme = scheme_of(read_json(folder / "config.json", "configuration"))
    return tensors if scheme is None else paired(tensors, scheme.encoding.block)


def fp8_keys(tensors: Mapping[str, Any]) -> frozenset[str]:
    """The keys of the tensors that have scales."""
    return frozenset(key for key, tensor in tensors.items() if isinstance(tensor, Dequantized))


def from_scheme(
    model: Module, scheme: Scheme, found: Match, keep: bool, dtype: DTypeLike | None, remat: bool
) -> Any:
    """The model to load an FP8 checkpoint into. It has a note of the scheme, which does not make it unequal.

    Args:
        model: What the configuration describes.
        scheme: With the file's keys.
        found: The tensors of each of its leaves.
        keep: Whether the FP8 weights are frozen, and stored as they are.
        dtype: What those are computed in.
        remat: Whether the model's blocks are recomputed.
    """
    keys = scheme.keys.union(*(fp8_keys(one) for layers in found.tensors.values() for one in layers.values()))
    if keep:
        computed = jax.dtypes.canonicalize_dtype(jnp.float32 if dtype is None else dtype)
        model = _keeping(model, found, dataclasses.replace(scheme.encoding, dtype=computed))
        model = model if remat else _decoding_again(model)
    return altered(model, {"_fn_scheme": dataclasses.replace(scheme, keys=keys)})


def noted_scheme(model: Module) -> Scheme | None:
    """That of the checkpoint which the model was loaded from."""
    return next((vars(part)["_fn_scheme"] for _, part in walk(model) if "_fn_scheme" in vars(part)), None)


def _keeping(model: Module, found: Match, encoding: BlockScaled) -> Module:
    kept, mixed = {}, []
    for slot, layers in found.tensors.items():
        tensors = [tensor for copies in layers.values() for tensor in copies.values()]
        narrow = [isinstance(tensor, Dequantized) for tensor in tensors]
        is_matrix = len(slot.leaf.shape) == 2 and not isinstance(slot.leaf.layout, Fused)
        if all(narrow) and is_matrix and len(layers) == math.prod(slot.stack):
            kept[id(slot.leaf)] = slot.leaf.with_(trainable=False, encoding=encoding)
        elif any(narrow) or any(not isinstance(tensor, FileTensor) for tensor in tensors):
            mixed.append(slot.name)
    if mixed:
        warnings.warn(
            f"keep_fp8=True cannot apply to {listing(mixed, 3)}, which load dequantised: the model joins several of "
            "the checkpoint's tensors in each, or stacks FP8 layers with others.",
            stacklevel=4,
        )
    return swap_leaves(model, kept)


def _decoding_again(model: Module) -> Module:
    """The backward pass would otherwise keep every weight decoded. Experts are recomputed anyway."""
    dense = {
        id(slot.leaf)
        for slot in slots(model).values()
        if slot.leaf.encoding and not any(isinstance(part, Layers) and part.routed for part in slot.paths[0])
    }
    return rebuild(
        model,
        lambda _, layer: Remat(layer) if isinstance(layer, Linear) and id(layer.weight) in dense else layer,
    )
