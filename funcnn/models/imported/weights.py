"""Which tensors of a checkpoint fill an imported model, and which it writes."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from funcnn.checkpoint.export import Tensor, plan_tensors
from funcnn.core import Module
from funcnn.core.paths import Tree, listing, nest
from funcnn.core.slots import entries, slots
from funcnn.models.imported.model import Pretrained, built
from funcnn.models.keys import matching


def fitted(
    model: Pretrained, stored: Mapping[str, Any], ignore: Sequence[str], new_head: bool, unnamed: bool
) -> tuple[Pretrained, dict[str, Any], list[str]]:
    """The model, its tensors, and the keys that start afresh. What else does not fit is left for loading to refuse.

    Args:
        model: What the configuration describes.
        stored: The checkpoint.
        ignore: Globs of keys to skip, as the checkpoint or the model names them.
        new_head: Whether the user has chosen the head.
        unnamed: Whether the configuration leaves open which head the checkpoint has.
    """
    library, module = model.origin()
    stored = {key: tensor for key, tensor in stored.items() if not matching([key], ignore)}
    if not new_head and (config := library.saved_as(model.config, module, stored)) != model.config:
        model = built(config)
        library, module = model.origin()
    tensors = library.from_file(module, stored)
    known = {key: slot for key, slot, _ in entries(model)}

    def is_spare(key: str) -> bool:
        if key in known:
            return not (known[key].is_param or known[key].leaf.persistent)
        return library.is_stale(module, key) or ((new_head or unnamed) and library.is_head(module, key))

    tensors = {key: tensor for key, tensor in tensors.items() if not is_spare(key)}
    fresh, untrained = [], []
    for slot in slots(model).values():
        keys = slot.keys(())
        shapes = {tuple(tensors[key].shape) for key in keys if key in tensors}
        if shapes == {slot.leaf.shape} or is_spare(keys[0]) or matching(keys, ignore):
            continue
        if new_head and all(library.is_head(module, key) for key in keys):
            fresh += keys
        elif not shapes and library.is_optional(module, keys[0]):
            fresh += keys
            untrained += keys[:1] if slot.is_param and slot.leaf.trainable else []
    if untrained:
        warnings.warn(
            f"{model.config.source} lacks {listing(untrained)}, which start untrained.", stacklevel=4
        )
    return model, tensors, fresh


def parameter_types(model: Pretrained, dtype: DTypeLike) -> Tree:
    """The shape and dtype of each parameter. The library may keep some in float32, whatever `dtype` is."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {jnp.dtype(dtype)}.")
    library, module = model.origin()
    kept = library.in_float32(module, dtype)

    def leaf(slot: Any) -> jax.ShapeDtypeStruct:
        wide = any(re.search(pattern, slot.name) for pattern in kept)
        return jax.ShapeDtypeStruct(slot.shape, slot.dtype(None if wide else dtype))

    return nest({slot.name: leaf(slot) for slot in slots(model).values() if slot.is_param})


def exported(root: Pretrained, model: Module, params: Tree, state: Tree | None) -> dict[str, Tensor]:
    """The tensors of the model's checkpoint. timm, unlike transformers, wants a tied weight under each key."""
    library, module = root.origin()
    tensors = plan_tensors(model, params, state, aliases="model_type" not in root.config)
    return library.to_file(module, tensors)
