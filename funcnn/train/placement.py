"""Keeping every leaf of a run on the same devices, so that a step compiles once."""

from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import DictKey, KeyPath

from funcnn.core import Module
from funcnn.core.node import roles_of
from funcnn.core.paths import Layers, Tree, flatten
from funcnn.core.placement import put, sharding_of
from funcnn.core.slots import slots
from funcnn.core.split import Roles, Split, axes_in, observed, short_axes, splitting


def home(tree: Any) -> Sharding | None:
    """Replication over the most devices that a leaf of `tree` uses, or None if no leaf is committed."""
    found = [sharding for sharding in map(sharding_of, jax.tree.leaves(tree)) if sharding is not None]
    widest = max(found, key=lambda s: (s.num_devices, isinstance(s, NamedSharding)), default=None)
    return NamedSharding(widest.mesh, PartitionSpec()) if isinstance(widest, NamedSharding) else widest


def settle(tree: Any, everywhere: Sharding | None) -> Any:
    """Replicates the leaves that are not on a mesh yet."""

    def place(leaf: Any) -> Any:
        own = sharding_of(leaf)
        target = own if isinstance(own, NamedSharding) else everywhere
        return leaf if target == own else put(leaf, target)

    return jax.tree.map(place, tree)


def owner(path: KeyPath, names: Container[str]) -> str | None:
    """The parameter that a leaf of an optimizer's state belongs to: the longest name that its path ends in."""
    keys = [str(part.key) for part in path if isinstance(part, DictKey)]
    return next((name for start in range(len(keys)) if (name := ".".join(keys[start:])) in names), None)


def like_params(tree: Any, params: Tree, everywhere: Sharding | None) -> Any:
    """A sharding for each leaf of an optimizer's state: its parameter's, along the dimensions that it has whole."""
    known = flatten(params)

    def place(path: KeyPath, leaf: Any) -> Sharding | None:
        param = known.get(owner(path, known) or "")
        if param is None or param.shape == leaf.shape:
            return sharding_of(param) or everywhere
        if not isinstance(at := sharding_of(param), NamedSharding) or param.ndim != leaf.ndim:
            return everywhere
        dimensions = zip(at.spec, leaf.shape, param.shape, strict=False)
        return at.update(
            spec=PartitionSpec(*(axes if own == whole else None for axes, own, whole in dimensions))
        )

    return jax.tree.map_with_path(place, tree)


def placed(grads: Any, places: Any) -> Any:
    """Gradients, each with the placement of its parameter."""
    if places is None:
        return grads
    constrain = jax.lax.with_sharding_constraint
    return jax.tree.map(
        lambda g, at: None if g is None else constrain(g, at), grads, places, is_leaf=lambda g: g is None
    )


def split_of(model: Module, params: Any, batch: Any) -> Split | None:
    """How a step's batch is split.

    Layers are held to it if it splits the sequence, shares an axis with a weight, or is a short batch's.
    """
    roles = _roles(model, params)
    split = observed(batch, roles)
    if split is None:
        return None
    if not split.batch and (axes := short_axes(batch)):
        return Split.on(split.mesh, roles._replace(batch=axes, context=split.context))
    places = [at for at in map(sharding_of, jax.tree.leaves(params)) if isinstance(at, NamedSharding)]
    shared = any(axis in split.batch for at in places for axis in axes_in(at.spec))
    return split._replace(held=shared or split.context is not None)


def _roles(model: Module, params: Any) -> Roles:
    """The model's roles, with the axis over which its experts are dealt out if their arrays tell."""
    roles, values = roles_of(model), flatten(params)
    for slot in slots(model).values():
        layers = [part for part in slot.paths[0] if isinstance(part, Layers)]
        arrays = jax.tree.leaves(values.get(slot.name)) if any(part.routed for part in layers) else []
        if arrays and isinstance(at := sharding_of(arrays[0]), NamedSharding):
            axes = axes_in([entry for part, entry in zip(layers, at.spec, strict=False) if part.routed])
            return roles._replace(expert=axes[0] if axes else None)
    return roles


def within(split: Split | None, batch: Any) -> AbstractContextManager[Any]:
    """The context of a step's call of the model on `batch`."""
    return splitting(split and split.fitted(batch))
