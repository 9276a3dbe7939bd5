"""How a model differs from a checkpoint that its adapter would be put on."""

from collections.abc import Collection, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcnn import checkpoint
from funcnn.checkpoint.block_scaled import Dequantized
from funcnn.checkpoint.export import to_host
from funcnn.checkpoint.files import Location
from funcnn.checkpoint.matching import match
from funcnn.core import Module
from funcnn.core.forms import Encoded, Shape
from funcnn.core.paths import Tree, listing
from funcnn.core.rewrite import rebuild
from funcnn.core.scope import gather
from funcnn.core.slots import Slot, entries, slots
from funcnn.fp8.blocks import BlockScaledTensor
from funcnn.layers.lora import LoRA, Source, adapters_of, origins
from funcnn.models.config import Config
from funcnn.models.description import has_layers_of
from funcnn.models.family import Family
from funcnn.models.fp8_loading import read_weights
from funcnn.models.imported import root_of
from funcnn.models.keys import renamer
from funcnn.models.registry import UNKNOWN, family_of


def family_of_model(model: Module) -> Family:
    config = getattr(model, "config", None)
    return family_of(config) if isinstance(config, Config) and root_of(model) is None else UNKNOWN


def respelled(model: Module, key: str, tensor: Any) -> str:
    """The key as the family's checkpoints are read, which differ between versions of transformers."""
    family = family_of_model(model)
    if found := family.from_file({key: tensor}):
        return next(iter(found))
    raise ValueError(
        f"the adapter has {key!r}, which is outside the text model. Load the whole model, with "
        f'from_pretrained(..., architecture="{next(iter(family.architectures))}").'
    )


def changed_since_loading(model: Module, params: Tree, held: Collection[Slot]) -> list[Slot]:
    """The parameters outside `held` whose values are not those in the folder that they were loaded from."""
    values, table = gather(model, params, "params"), slots(model)
    changed: dict[Slot, None] = {}
    for _, part, origin in origins(model):
        try:
            found = list(_stored(origin.source.folder, part)) if origin.source else []
        except (OSError, ValueError, NotImplementedError):
            continue  # The adapter is worth saving even if its base is gone.
        for own, layer, tensor in found:
            slot = table[id(own.leaf)]
            if slot not in held and not _is_equal(slot, layer, values[slot.name], tensor):
                changed[slot] = None
    return list(changed)


def source_of(model: Module) -> Source | None:
    """Where `from_pretrained` would find the base of an adapted model. None if its layers have changed since."""
    origin = next((origin for prefix, _, origin in origins(model) if not prefix), None)
    plain = rebuild(model, lambda _, layer: layer.module if isinstance(layer, LoRA) else layer)
    return origin.source if origin and has_layers_of(plain, origin.model) else None


def check_folder(folder: Location, model: Module, params: Tree, held: Collection[Slot]) -> None:
    """Raises if the folder holds another model than the base, since loaders would put the adapter on that."""
    if not (folder / "config.json").is_file():
        return
    try:
        if any(key.endswith("lora_A.weight") for key in checkpoint.read(folder)):
            return  # The only weights are an earlier adapter's.
    except FileNotFoundError:
        return
    if any(not prefix for prefix, _, _ in origins(model)) and source_of(model) is None:
        raise ValueError(
            f"the model's layers were changed after loading, so the adapter does not fit the model in {folder}. "
            "Save it in a folder of its own."
        )
    values = gather(model, params, "params")
    same = {
        slot.keys(layer)[0]: _is_equal(slot, layer, values[slot.name], tensor)
        for slot, layer, tensor in _stored(folder, model)
        if slot not in held
    }
    adapted = {f"{name}.weight".lstrip(".") for name in adapters_of(model)}
    needed = {
        slot.keys(layer)[0] for key, slot, layer in entries(model) if key in adapted and slot not in held
    }
    if unfit := sorted(key for key in {*same, *needed} if not same.get(key)):
        raise ValueError(
            f"{folder} holds a model that is not this adapter's base: it differs in {listing(unfit, 3)}, and may "
            "have the adapter merged in. Loaders would apply the adapter to it, so save the adapter in a folder "
            "of its own."
        )


def _stored(folder: Location, model: Module) -> Iterator[tuple[Slot, Shape, Any]]:
    """The folder's unread tensor for each layer of each parameter that it has."""
    tensors = family_of_model(model).from_file(read_weights(folder))
    if (root := root_of(model)) is not None:
        library, module = root.origin()
        tensors = library.from_file(module, tensors)
    rename = renamer(family_of_model(model), {key for key, _, _ in entries(model)})
    for slot, layers in match(model, tensors, rename, None).tensors.items():
        for layer, copies in layers.items() if slot.is_param else ():
            yield slot, layer, next(iter(copies.values()))


def _is_equal(slot: Slot, layer: Shape, value: Any, tensor: Any) -> bool:
    """Whether loading the tensor, in the dtype and the form of `value`, would give that layer of it."""
    if tuple(tensor.shape) != slot.leaf.shape:
        return False
    weight = to_host(slot.logical(value, layer))
    expected = np.asarray(tensor).astype(weight.dtype, copy=False)
    is_kept = isinstance(value, BlockScaledTensor) and isinstance(tensor, Dequantized)
    if isinstance(value, Encoded) and not is_kept:
        expected = np.asarray(slot.leaf._load(slot.leaf._store(jnp.asarray(expected))))
    return np.array_equal(weight, expected)
