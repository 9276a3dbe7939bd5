"""Giving some of the layers that share a parameter one of their own."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from funcnn.core import Module
from funcnn.core.leaves import Leaf
from funcnn.core.node import altered, children, own_leaves
from funcnn.core.paths import Path, Tree, nest
from funcnn.core.scope import gather
from funcnn.core.slots import slots


def untie(model: Module, params: Mapping[str, Any], groups: Iterable[Collection[Path]]) -> tuple[Any, Tree]:
    """A model in which each group of a parameter's paths is tied to no other path, and its parameters."""
    values = gather(model, params, "params")
    before = {path: slot for slot in slots(model).values() for path in slot.paths}
    for paths in groups:
        slot = before[next(iter(paths))]
        if len(paths) < len(slot.paths):
            leaf = slot.leaf.with_()
            for path in paths:
                model = _with_leaf(model, path, leaf)
    after = [slot for slot in slots(model).values() if slot.is_param]
    return model, nest({slot.name: values[before[slot.paths[0]].name] for slot in after})


def _with_leaf(module: Module, path: Path, leaf: Leaf) -> Module:
    """Copies the modules along one path, so that other paths to them keep the old declaration."""
    changes: dict[str, Any] = {name: leaf for name, _ in own_leaves(module) if (name,) == path}
    for name, child in children(module):
        segments = module._fn_segments(name)
        if path[: len(segments)] == segments:
            changes[name] = _with_leaf(child, path[len(segments) :], leaf)
    return altered(module, changes)
