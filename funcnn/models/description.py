"""Whether a configuration describes a model: it must build the same layers, but for rewrites that keep the maths."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from funcnn.core import Module
from funcnn.core.containers import Indexed
from funcnn.core.leaves import Leaf
from funcnn.core.node import Node, attributes, walk
from funcnn.core.paths import Tree, layer_names
from funcnn.core.slots import entries, slots
from funcnn.interop import Imported
from funcnn.layers import Identity, Linear, Remat, Scan
from funcnn.layers.ties import untie
from funcnn.models import resnet
from funcnn.models.config import Config
from funcnn.models.imported import Pretrained
from funcnn.models.registry import UNKNOWN, family_of
from funcnn.models.varying import Varying

# Their subclasses of a layer change its precision or placement.
_REWRITES = ("funcnn.fp8.", "funcnn.sharding.")
# These change how a model trains, and not what its weights compute.
_TRAINING_SETTINGS = ("dropout", "padding_idx", "momentum")


def named(config: Config, model: Module) -> Config:
    """The configuration with the model's class as its architecture, so that it opens as no other."""
    family, kind = family_of(config), type(unwrapped(model))
    if family is UNKNOWN or family is resnet.TIMM or issubclass(kind, Pretrained):
        return config
    names = [name for name, build in family.architectures.items() if build is kind] or [kind.__name__]
    return (
        config
        if (config.get("architectures") or [None])[0] in names
        else config.with_(architectures=names[:1])
    )


def with_own_output(config: Config, model: Module, params: Tree) -> tuple[Config, Module, Tree]:
    """The same three, with `tie_word_embeddings` off if an adapter has given the output layer its own weight."""
    family = family_of(config)
    build = family.architectures.get((config.get("architectures") or [""])[0])
    if isinstance(root := unwrapped(model), Pretrained):
        build = type(root)
    if build is None or _ties_output(model) or not _ties_output(build(config)):
        return config, model, params
    config = family.untie(config)
    # The option may untie more, such as BERT's bias.
    tied = [set(slot.paths) for slot in slots(model).values() if len(slot.paths) > 1]
    groups = [slot.paths for slot in slots(build(config)).values()]
    return config, *untie(model, params, [one for one in groups if any(set(one) < paths for paths in tied)])


def _ties_output(model: Module) -> bool:
    layers = [layer for _, layer in walk(model)]
    tables = {id(vars(layer).get("weight")) for layer in layers if not isinstance(layer, Linear)}
    return any(isinstance(layer, Linear) and id(layer.weight) in tables for layer in layers)


def differences(config: Config, model: Module) -> list[str]:
    """How the model differs from the one that its class builds from the configuration."""
    model = unwrapped(model)
    try:
        expected = type(model)(config)  # type: ignore[call-arg]
    except Exception:
        if isinstance(model, Pretrained) or type(model) in family_of(config).architectures.values():
            raise
        return []  # A class of the user's that needs more than a configuration, as they know.
    return [*_layer_differences(_layers(model), _layers(expected)), *_key_differences(model, expected)]


def unwrapped(model: Module) -> Module:
    """The model inside any `Remat`."""
    return unwrapped(model.module) if isinstance(model, Remat) else model


def _kind(layer: Module) -> type:
    """The class that says what a layer computes outside training."""
    kind = next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith(_REWRITES))
    return Identity if kind.__module__ == "funcnn.layers.dropout" else kind


def _layers(model: Module) -> dict[str, list[Module]]:
    """The layers under each name: a wrapper shares its name with the layer inside."""
    found: dict[str, list[Module]] = {}
    for path, layer in walk(model):
        if type(layer) is not Remat:
            for index, name in enumerate(layer_names(path)):
                found.setdefault(name, []).append(layer.at(index) if isinstance(layer, Varying) else layer)
    return found


def _layer_differences(
    found: Mapping[str, list[Module]], expected: Mapping[str, list[Module]]
) -> Iterator[str]:
    reported: list[str] = []
    for name in {**expected, **found}:
        if name.startswith(tuple(reported)):
            continue
        mine, theirs = found.get(name, []), expected.get(name, [])
        if len(mine) != len(theirs) or not all(map(_same_kind, mine, theirs)):
            kinds = [
                " around ".join(type(one).__name__ for one in side) or "absent" for side in (mine, theirs)
            ]
            yield f"{name or 'the model'} is {kinds[0]}, not {kinds[1]}"
            reported.append(f"{name}.")
            continue
        for layer, other in zip(mine, theirs, strict=True):
            for key, value in _settings(other).items() if _kind(other) is not Identity else ():
                own = _settings(layer).get(key, value)
                is_setting = not any(isinstance(one, Node | Leaf | Config) for one in (own, value))
                if is_setting and key not in _TRAINING_SETTINGS and not same(own, value):
                    yield f"{name}.{key} is {own!r:.80}, not {value!r:.80}".lstrip(".")


def _settings(layer: Module) -> dict[str, Any]:
    """An imported layer's class and plain values stand for it. The rest is the configuration, or follows from it."""
    if not isinstance(layer, Imported):
        return attributes(layer)
    plain = {name: value for name, value in layer._torch.settings if isinstance(value, int | float | str)}
    # By name, since a parametrisation such as weight norm makes a new class each time.
    return plain | {"torch_class": f"{layer.torch_class.__module__}.{layer.torch_class.__qualname__}"}


def _same_kind(layer: Module, other: Module) -> bool:
    is_stack = isinstance(layer, Scan) and isinstance(other, Indexed)
    return _kind(layer) is _kind(other) or (is_stack and type(other).__module__.startswith("funcnn."))


def same(first: Any, second: Any, depth: int = 6) -> bool:
    """Equality that looks inside the functions and objects which each call of a constructor makes anew."""
    if first is second or depth == 0:
        return True
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(
            same(a, b, depth - 1) for a, b in zip(first, second, strict=True)
        )
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            same(first[key], second[key], depth - 1) for key in first
        )
    if type(first) is type(second) and type(first).__eq__ is object.__eq__ and not isinstance(first, type):
        return same(_parts(first), _parts(second), depth - 1)
    return bool(np.array_equal(first, second) if hasattr(first, "shape") else first == second)


def _parts(value: Any) -> Any:
    if inspect.isfunction(value):
        return value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return getattr(value, "__dict__", None) or repr(value)


def has_layers_of(model: Module, other: Module) -> bool:
    """Whether the two compute the same from the same weights, however those are tied."""
    return not any(_layer_differences(_layers(model), _layers(other)))


def _keys(model: Module) -> dict[str, str]:
    """Each saved key's shape, or the key that it is tied to."""
    first: dict[Any, str] = {}
    found = {}
    for key, slot, layer in entries(model):
        if slot.is_param or slot.leaf.persistent:
            owner = first.setdefault((slot, layer), key)
            found[key] = f"its own array of shape {slot.leaf.shape}" if owner == key else f"tied to {owner}"
    return found


def _key_differences(model: Module, expected: Module) -> Iterator[str]:
    mine, theirs = _keys(model), _keys(expected)
    for key in {**theirs, **mine}:
        if mine.get(key) != theirs.get(key):
            yield f"{key} is {mine.get(key, 'absent')}, not {theirs.get(key, 'absent')}"
