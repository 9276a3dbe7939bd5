"""Keeping every leaf of a run on the same devices, so that a step compiles once."""

from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import DictKey, KeyPath

from funcnn.core.paths import Tree, flatten
from funcnn.core.placement import batch_split, put


def sharding_of(leaf: Any) -> Sharding | None:
    """The placement that an array, or an abstract one, is committed to."""
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", True):
        return None
    return getattr(leaf, "sharding", None)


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
    """A sharding for each leaf of an optimizer's state: its parameter's, if it has that shape."""
    known = flatten(params)

    def place(path: KeyPath, leaf: Any) -> Sharding | None:
        param = known.get(owner(path, known) or "")
        return (param is not None and param.shape == leaf.shape and sharding_of(param)) or everywhere

    return jax.tree.map_with_path(place, tree)


def placed(grads: Any, places: Any) -> Any:
    """Gradients, each with the placement of its parameter."""
    if places is None:
        return grads
    constrain = jax.lax.with_sharding_constraint
    return jax.tree.map(
        lambda g, at: None if g is None else constrain(g, at), grads, places, is_leaf=lambda g: g is None
    )


def batch_rows(batch: Any) -> NamedSharding | None:
    """How the first dimension of a batch is split over devices, if it is."""
    for sharding in map(sharding_of, jax.tree.leaves(batch)):
        if isinstance(sharding, NamedSharding) and sharding.spec and sharding.spec[0] is not None:
            return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    return None


def fsdp_context(places: Any, rows: NamedSharding | None, batch: Any) -> AbstractContextManager[Any]:
    """Keeps activations split as the batch is, when a parameter is split over one of the same mesh axes."""

    def axes(sharding: NamedSharding | None) -> set[str]:
        return set(jax.tree.leaves(tuple(sharding.spec))) if sharding else set()

    size = next((leaf.shape[0] for leaf in jax.tree.leaves(batch) if leaf.ndim), 0)
    shared = size and any(axes(place) & axes(rows) for place in jax.tree.leaves(places))
    return batch_split(rows if shared else None, size)
