"""Restoring a step whose tree an earlier release shaped otherwise, or that lacks an optional part."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcnn.checkpoint.placing import requested_sharding
from funcnn.checkpoint.snapshot import LeafPath, path_of
from funcnn.core.placement import put
from funcnn.optim.transform import OptimizerState, flatten_named

# A parameter that is in use can start with gradients of exactly zero, as LoRA's first factor does. One whose moments
# are still zero after this many updates was frozen or unused.
_SILENT_UPDATES = 10


class _Uncounted(NamedTuple):
    """An `OptimizerState` as `cd5b45e` saved it, with one count for all parameters."""

    step: Any
    moments: Any


def restore_migrated(like: Any, saved: Collection[LeafPath], restore: Callable[[Any], Any]) -> Any:
    """`restore(like)`, for a step that holds the paths `saved`. A node with `_fn_as_saved` adapts itself."""
    finish: dict[LeafPath, Callable[[Any], Any]] = {}

    def adapts(node: Any) -> bool:
        return hasattr(node, "_fn_as_saved")

    def as_saved(entries: Any, node: Any) -> Any:
        if adapts(node):
            at = path_of(entries)
            node, finish[at] = node._fn_as_saved(
                lambda name: any(p[: len(at) + 1] == (*at, name) for p in saved)
            )
        return node

    restored = _with_counts(jax.tree.map_with_path(as_saved, like, is_leaf=adapts), saved, restore)
    return jax.tree.map_with_path(
        lambda entries, node: finish[path_of(entries)](node) if adapts(node) else node,
        restored,
        is_leaf=adapts,
    )


def _with_counts(like: Any, saved: Collection[LeafPath], restore: Callable[[Any], Any]) -> Any:
    def is_state(node: Any) -> bool:
        return isinstance(node, OptimizerState)

    def as_saved(path: Any, node: Any) -> Any:
        is_old = is_state(node) and (*path_of(path), "missed") not in saved
        return _Uncounted(node.step, node.moments) if is_old else node

    def as_wanted(node: Any, found: Any) -> Any:
        return OptimizerState(*found, _missed(found, node.missed)) if isinstance(found, _Uncounted) else found

    restored = restore(jax.tree.map_with_path(as_saved, like, is_leaf=is_state))
    return jax.tree.map(as_wanted, like, restored, is_leaf=is_state)


def _missed(state: _Uncounted, like: Any) -> Any:
    missed = np.zeros(like.shape, np.int32)
    if np.ndim(state.step) == 0 and int(state.step) > _SILENT_UPDATES:
        columns = [flatten_named(tree)[1] for tree in state.moments.values()]
        for index, moments in enumerate(zip(*columns, strict=True)):
            if not any(jnp.any(part != 0) for part in jax.tree.leaves(_values(moments))):
                missed[index] = int(state.step)
    return missed if isinstance(like, np.ndarray) else put(missed, requested_sharding(like))


def _values(moments: tuple[Any, ...]) -> list[Any]:
    return [getattr(moment, "value", moment) for moment in moments]
