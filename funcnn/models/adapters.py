"""LoRA adapters as files of their own, in peft's layout."""

import functools
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Sharding

from funcnn import checkpoint
from funcnn.checkpoint.export import Tensor, plan_tensors, write_weights
from funcnn.checkpoint.files import Address, Location, json_bytes, locate, parse_json
from funcnn.checkpoint.loading import advising
from funcnn.checkpoint.safetensors_file import read_metadata
from funcnn.checkpoint.sources import steady
from funcnn.core import Module
from funcnn.core.node import walk
from funcnn.core.paths import Tree, layer_names, listing
from funcnn.core.slots import Slot, entries, slots
from funcnn.layers import Embedding, Linear, MultiheadAttention
from funcnn.layers.lora import adapter_slots, adapters_of, base_ties, lacking, lora, owning
from funcnn.layers.ties import untie
from funcnn.models.adapter_base import (
    changed_since_loading,
    check_folder,
    family_of_model,
    respelled,
    source_of,
)
from funcnn.models.adapter_config import ADAPTER_CONFIG, Options, describe, read_options
from funcnn.models.imported import root_of
from funcnn.sharding import Plan

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_A, _B = "lora_A.weight", "lora_B.weight"
# The entry of the weights' metadata that says which of the base's parameters in the file train.
_TRAINS = "funcnn.trains"
_BASE = "funcnn.base"


def save_adapter(folder: Address, model: Module, params: Tree, state: Tree | None = None) -> None:
    """Writes what the model adds to its base, for `peft.PeftModel.from_pretrained` or `load_adapter`.

    That is the adapters, every other parameter that trains, whatever the base's checkpoint lacks or
    has other values for, and the buffers. With several processes, all of them must call this.

    Args:
        folder: Where `adapter_model.safetensors` and `adapter_config.json` go.
        model: A model from `fn.lora`.
        params: Its parameters.
        state: Its buffers, unless it has none or `fn.eval_mode` keeps them from changing.
    """
    adapters, layers = adapters_of(model), _layers(model)
    if not adapters:
        raise ValueError(
            f"this {type(model).__name__} has no adapters. Pass the model that fn.lora returned."
        )
    held = set(adapter_slots(model))
    if state is None:
        _check_buffers_fixed(model, held)
        held = {slot for slot in held if slot.is_param}
    folder = locate(folder)
    check_folder(folder, model, params, held)
    if changed := changed_since_loading(model, params, held):
        warnings.warn(
            f"the adapter also holds {listing([slot.name for slot in changed], 3)}, which differ from the base's "
            "checkpoint. For a smaller adapter, export the changed base and load that before fn.lora.",
            stacklevel=2,
        )
        held.update(changed)

    targets = {_target(name, layers): adapter for name, adapter in adapters.items()}
    saved = {key for key, slot, _ in entries(model) if slot in held}
    wrapped, file_key = {*adapters, *targets}, _file_keys(model)

    def rename(key: str) -> str | None:
        return _PREFIX + _inside(wrapped, key, file_key(key)) if key in saved else None

    tensors = plan_tensors(model, params, state, rename)
    for name in sorted(targets.keys() - adapters.keys()):
        rank, width = targets[name].rank, layers[name].embed_dim
        for factor, shape in ((_A, (rank, width)), (_B, (3 * width, rank))):
            zeros = functools.partial(np.zeros, shape, np.float32)
            tensors[f"{_PREFIX}{name}.{factor}"] = Tensor(shape, np.dtype(np.float32), zeros)

    def file_name(layer: str) -> str:
        return file_key(f"{layer}.weight").removesuffix(".weight")

    whole = _whole(model, saved, wrapped, layers)
    _check_ties(model, whole)
    named = {file_name(name): adapter for name, adapter in targets.items()}
    source = source_of(model)
    values = describe(model, named, layers, [file_name(name) for name in whole], source)
    trains = {key: slot.leaf.trainable for key, slot, _ in entries(model) if key in saved and slot.is_param}
    write_weights(
        folder / _WEIGHTS[0],
        tensors,
        companions=lambda _: {ADAPTER_CONFIG: json_bytes(values)},
        rivals=_WEIGHTS[1:],
        metadata={
            _TRAINS: json.dumps({key: on for key, on in trains.items() if not key.endswith((_A, _B))}),
            _BASE: json.dumps(source.arguments if source else {}),
        },
    )


def base_arguments(source: Address, revision: str | None) -> dict[str, Any]:
    """What `from_pretrained` was given for the base of an adapter from `save_adapter`."""
    folder = checkpoint.resolve(source, revision=revision, files=_WEIGHTS, weights=False)
    return _record(folder / _WEIGHTS[0], _BASE)


def _record(path: Location, name: str) -> dict[str, Any]:
    text = read_metadata(path).get(name, "{}") if path.is_file() else "{}"
    return parse_json(str(text).encode(), path, "metadata")


def _layers(model: Module) -> dict[str, Any]:
    """Each layer by name, without its wrappers."""
    return {name: layer for path, layer in walk(model) for name in layer_names(path)}


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _file_keys(model: Module) -> Callable[[str], str]:
    """From the model's keys to those of the same model in PyTorch."""
    return functools.partial(_renamed, family_of_model(model).file_key)


def _renamed(rename: Callable[[str], str], key: str) -> str:
    """`rename(key)`, where an adapter's factors follow their layer's weight."""
    factor = next((end for end in (_A, _B) if key.endswith(end)), None)
    if factor is None:
        return rename(key)
    return rename(key.removesuffix(factor) + "weight").removesuffix("weight") + factor


def _current_key(model: Module, key: str) -> str:
    """The model's name for a key that an earlier transformers gave to a layer of an imported model."""
    root = root_of(model)
    if root is None:
        return key
    library, module = root.origin()
    return _renamed(functools.partial(library.renamed, module), key)


def _target(name: str, layers: Mapping[str, Any]) -> str:
    """The layer that peft must adapt. It would skip an attention's `out_proj`, unless it adapts all of that."""
    attention = layers[_parent(name)]
    if not isinstance(attention, MultiheadAttention):
        return name
    if attention.in_proj_weight is None:
        raise ValueError(
            f"peft would skip the adapter on {name!r}, since it cannot adapt an attention with a kdim or vdim. "
            "Merge it with fn.merge_lora, or write the whole model with fn.checkpoint.save."
        )
    return _parent(name)


def _inside(wrapped: Collection[str], key: str, file_key: str) -> str:
    """`file_key` with the `base_layer` in which peft keeps each layer that it wraps."""
    parts, names = key.split("."), file_key.split(".")
    for depth in range(1, len(parts)):
        if ".".join(parts[:depth]) in wrapped and ".".join(parts[depth:]) not in (_A, _B):
            names[depth - len(parts) - 1] += ".base_layer"
    return ".".join(names)


def _whole(
    model: Module, saved: Collection[str], wrapped: Collection[str], layers: Collection[str]
) -> list[str]:
    """The layers that can be `modules_to_save`. peft loads any other tensor too, but does not train it."""
    keys = {key: slot for key, slot, _ in entries(model) if slot.is_param or slot.leaf.persistent}
    # A frozen weight needs no copy while it is tied, for its other layers have the same values.
    own = [
        key for key in saved if keys[key].is_param and (keys[key].leaf.trainable or len(keys[key].paths) == 1)
    ]
    whole: list[str] = []
    for name in sorted({_parent(key) for key in own if not key.endswith((_A, _B))} - {""}):
        complete = all(key in saved for key in keys if key.startswith(f"{name}."))
        nested = any(
            f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in (*wrapped, *whole)
        )
        if complete and not nested and not any(other.endswith(f".{name}") for other in layers):
            whole.append(name)
    return whole


def _check_ties(model: Module, whole: Collection[str]) -> None:
    """Raises if the model has untied weights that loading would tie. Only a layer saved whole comes apart."""
    keys = {key: slot for key, slot, _ in entries(model)}
    for tied in base_ties(model):
        shared = [
            key for key in tied if key in keys and not key.startswith(tuple(f"{name}." for name in whole))
        ]
        if len({keys[key] for key in shared}) > 1:
            raise ValueError(
                f"the base ties {listing(shared)}, and an adapter cannot say that they now differ. Write the "
                "whole model with save_pretrained."
            )


def _check_buffers_fixed(model: Module, held: Collection[Slot]) -> None:
    pinned = [path for path, layer in walk(model) if layer._fn_mode.pinned]
    changing = [
        slot.name
        for slot in held
        if not slot.is_param
        and not all(any(path[: len(root)] == root for root in pinned) for path in slot.paths)
    ]
    if changing:
        raise ValueError(
            f"training can change the buffers {listing(sorted(changing), 3)}, so the adapter must hold them. "
            "Pass the state too: save_adapter(folder, model, params, state)."
        )


@overload
def load_adapter(
    source: Address,
    model: Module,
    params: Mapping[str, Any],
    *,
    sharding: Plan | Sharding | None = None,
    revision: str | None = None,
) -> tuple[Any, Tree]: ...


@overload
def load_adapter(
    source: Address,
    model: Module,
    params: Mapping[str, Any],
    state: Tree,
    *,
    sharding: Plan | Sharding | None = None,
    revision: str | None = None,
) -> tuple[Any, Tree, Tree]: ...


def load_adapter(
    source: Address,
    model: Module,
    params: Mapping[str, Any],
    state: Tree | None = None,
    *,
    sharding: Plan | Sharding | None = None,
    revision: str | None = None,
) -> tuple[Any, Tree] | tuple[Any, Tree, Tree]:
    """The model and parameters with the adapter that `save_adapter` or peft wrote, and the state if given one.

    Args:
        source: A folder or a Hub id with `adapter_config.json`.
        model: The base model.
        params: Its parameters.
        state: Its buffers, which are needed if the adapter holds any.
        sharding: Where the arrays go.
        revision: A branch, tag or commit on the Hub.
    """
    folder = checkpoint.resolve(source, revision=revision, files=[ADAPTER_CONFIG, *_WEIGHTS], weights=False)
    with steady(folder):
        options = read_options(folder)
        path = next((folder / name for name in _WEIGHTS if (folder / name).exists()), folder / _WEIGHTS[0])
        stored = checkpoint.read(path)
        record = _record(folder / _WEIGHTS[0], _TRAINS)
    if adapters := adapters_of(model):
        raise ValueError(f"there is already an adapter on {listing(adapters, 3)}. Call fn.merge_lora first.")
    tensors, copied, alphas = _translated(model, stored, options)
    if not alphas:
        raise ValueError(f"{source} holds no LoRA weights: no key ends in {_A}.")
    buffers = [key for key, slot, _ in entries(model) if key in tensors and not slot.is_param]
    if buffers and state is None:
        raise ValueError(
            f"the adapter holds the buffers {listing(buffers, 3)}. Pass the state too: "
            "model, params, state = load_adapter(source, model, params, state)."
        )
    if not options.keeps_ties:
        model, params = untie(model, params, _separated(model, tensors, copied))
    if absent := [slot.name for slot in lacking(model) if slot.is_param and not _holds(tensors, slot)]:
        warnings.warn(
            f"{listing(absent)} start untrained: neither the base nor {source} has them.", stacklevel=2
        )

    trained = _trained(model, tensors, copied, options, record)
    for (rank, alpha), names in alphas.items():
        model = lora(
            model, _among(names), rank, alpha, dropout=options.lora_dropout, trainable=trained or None
        )
    table = [slot for slot in slots(model).values() if slot.is_param and _holds(tensors, slot)]
    model = owning(model, [slot for slot in table if not slot.name.endswith((_A, _B))])

    like = model.init(jax.random.key(0), sharding=sharding, reuse=params), state
    kept = [key for key, _, _ in entries(model) if key not in tensors and not key.endswith((_A, _B))]
    with advising("The adapter was made for another base model."):
        params, buffers_loaded = checkpoint.load_state_dict(model, tensors, like=like, ignore=kept)
    return (model, params) if state is None else (model, params, buffers_loaded)


def _among(names: Collection[str]) -> Callable[[Any, str], bool]:
    return lambda _, name: name in names


def _holds(tensors: Collection[str], slot: Slot) -> bool:
    return any(name in tensors for path in slot.paths for name in layer_names(path))


def _translated(
    model: Module, stored: Mapping[str, Any], options: Options
) -> tuple[dict[str, Any], set[str], dict[tuple[int, float], set[str]]]:
    """The tensors under the model's keys, the keys in `modules_to_save`, and the layers by rank and alpha."""
    layers, file_key = _layers(model), _file_keys(model)
    linears = [name for name, layer in layers.items() if isinstance(layer, Linear)]
    keys = [key for key, _, _ in entries(model)]
    keys += [f"{name}.{factor}".lstrip(".") for name in linears for factor in (_A, _B)]
    known = {file_key(key): key for key in keys}
    tensors, copied, alphas = {}, set(), defaultdict(set)
    for name, tensor in stored.items():
        name = name.removeprefix(_PREFIX)
        name = name if name in known else name.replace(".base_layer.", ".")
        key = known.get(name) or known.get(respelled(model, name, tensor)) or _current_key(model, name)
        layer = _parent(_parent(key))
        if key.endswith((_A, _B, "lora_embedding_A")) and layer not in linears:
            if isinstance(layers.get(layer), MultiheadAttention) and not np.asarray(tensor).any():
                continue
            if layer not in layers:
                raise ValueError(
                    f"the adapter is for {layer!r}, which this model lacks. Is it the right base?"
                )
            raise NotImplementedError(
                f"the adapter has {name!r}, but LoRA is implemented only for Linear layers. Have peft merge it."
            )
        tensors[key] = tensor
        if options.saves_whole(name):
            copied.add(key)
        if key.endswith(_A):
            target = _parent(_parent(name))
            if f"{_PREFIX}{_parent(target)}.{_A}" in stored:
                target = _parent(target)
            alphas[tensor.shape[0], options.alpha(target, tensor.shape[0])].add(layer)
    return tensors, copied, alphas


def _separated(model: Module, tensors: Mapping[str, Any], copied: Collection[str]) -> list[list[Any]]:
    """The paths of tied weights that peft trained as copies, grouped by their values."""
    groups = []
    for slot in slots(model).values():
        keys = dict(zip(slot.paths, slot.keys((0,) * len(slot.stack)), strict=True))
        if len(keys) == 1 or not slot.is_param:
            continue
        # Any other key of the file is the value of the original, for all the layers that keep it.
        originals = [key for key in keys.values() if key in tensors and key not in copied]
        seen = [np.asarray(tensors[key]) for key in originals[:1]]
        found: list[list[Any]] = [[] for _ in seen]
        for path, key in keys.items():
            if key in copied:
                value = np.asarray(tensors[key])
                index = next((i for i, one in enumerate(seen) if np.array_equal(one, value)), len(seen))
                if index == len(seen):
                    seen.append(value)
                    found.append([])
                found[index].append(path)
        groups += found[len(originals[:1]) :]
    return groups


def _trained(
    model: Module,
    tensors: Collection[str],
    copied: Collection[str],
    options: Options,
    record: Mapping[str, bool],
) -> list[str]:
    """The parameters in the file that train. peft also saves frozen layers that map to or from the vocabulary."""
    layers = _layers(model)
    size = next((layer.num_embeddings for layer in layers.values() if isinstance(layer, Embedding)), -1)

    def trains(key: str) -> bool:
        layer = layers[_parent(key)]
        vocabulary = size in (getattr(layer, "num_embeddings", None), getattr(layer, "out_features", None))
        return record.get(
            key, key in copied or not vocabulary or (key.endswith("bias") and options.bias != "none")
        )

    return sorted(
        {slot.name for key, slot, _ in entries(model) if slot.is_param and key in tensors and trains(key)}
    )
