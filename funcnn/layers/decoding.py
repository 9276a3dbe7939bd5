"""Making plain arrays of weights whose stored form is too coarse to take a change."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from funcnn.core import Module
from funcnn.core.forms import Encoded
from funcnn.core.leaves import Leaf
from funcnn.core.paths import Tree, nest
from funcnn.core.placement import sharding_of
from funcnn.core.rewrite import swap_leaves
from funcnn.core.scope import gather
from funcnn.core.slots import slots


def decoded(model: Module, params: Mapping[str, Any], leaves: Iterable[Leaf]) -> tuple[Any, Tree]:
    """The model and its parameters, where those of `leaves` that were coarse are plain and can train."""
    values, swaps = gather(model, params, "params"), {}
    for leaf in leaves:
        if leaf.encoding is not None and leaf.encoding.is_coarse:
            swaps[id(leaf)] = leaf.with_(encoding=None, trainable=True)
            name = slots(model)[id(leaf)].name
            if isinstance(value := values[name], Encoded):
                values[name] = jax.device_put(value.dequantize(), sharding_of(jax.tree.leaves(value)[0]))
    return swap_leaves(model, swaps), nest(values)
