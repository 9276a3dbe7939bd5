"""Giving a language model more tokens, or fewer."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from funcnn.core import Module, Wrapper
from funcnn.core.explicit import on_auto_axes
from funcnn.core.initialize import check_key
from funcnn.core.leaves import Leaf
from funcnn.core.node import Node, altered, attributes, walk
from funcnn.core.paths import Tree, layer_names, listing, nest
from funcnn.core.placement import sharding_of
from funcnn.core.rewrite import rebuild, swap_leaves
from funcnn.core.scope import gather
from funcnn.core.slots import Slot, entries, slots
from funcnn.layers.layouts import VOCABULARY_MULTIPLE, Padded
from funcnn.layers.lora import adapters_of
from funcnn.models.config import Config
from funcnn.models.description import same, unwrapped
from funcnn.sharding.meshes import axis_size

# As in transformers, new rows have a billionth of the old ones' variance.
_SPREAD = math.sqrt(1e-9)


@on_auto_axes
def resize_vocabulary(model: Module, params: Mapping[str, Any], size: int, *, rng: Array) -> tuple[Any, Tree]:
    """The model with `size` tokens, and its parameters. It is transformers' `resize_token_embeddings`.

    Tokens keep their rows in the embedding and the output layer. New rows start at the mean of the old ones, so a
    new token hardly changes the odds of the others. Ties, dtypes, placement and other rewrites stay.

    Args:
        model: A model from `from_pretrained` or `from_config`, without adapters.
        params: Its parameters.
        size: The new `vocab_size`, such as `len(tokenizer)`.
        rng: The key for the little noise that tells new rows apart.
    """
    check_key(rng)
    config = _resized_config(model, size)
    values = gather(model, params, "params")
    if config == model.config:  # type: ignore[attr-defined]
        return model, nest(values)
    # What differs between the two plain models is what must change in this one.
    kind: Any = type(unwrapped(model))
    before, after = kind(model.config), kind(config)  # type: ignore[attr-defined]
    shapes = {key: slot.leaf.shape for key, slot, _ in entries(before)}
    leaves = {key: slot.leaf for key, slot, _ in entries(after) if slot.leaf.shape != shapes[key]}
    changing = [slot for slot in slots(model).values() if slot.name in leaves]
    if not changing:
        raise NotImplementedError(
            f"no parameter of this {kind.__name__} depends on the vocab_size in its config."
        )
    if buffers := [slot.name for slot in changing if not slot.is_param]:
        raise NotImplementedError(
            f"the buffer {listing(buffers)} would have to be resized too, and cannot be."
        )
    swaps = {}
    for slot, key in zip(changing, jax.random.split(rng, len(changing)), strict=True):
        swaps[id(slot.leaf)] = leaf = _resized_leaf(slot.leaf, leaves[slot.name])
        values[slot.name] = _resized_value(slot, Slot(leaf, slot.paths), values[slot.name], key)
    return swap_leaves(_with_settings(model, before, after), swaps), nest(values)


def _resized_config(model: Module, size: int) -> Config:
    config = getattr(model, "config", None)
    if not isinstance(config, Config):
        raise TypeError(f"resize_vocabulary needs the model's Config, and {type(model).__name__} keeps none.")
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"expected a vocabulary size of 1 or more, got {size!r}.")
    if adapters_of(model):
        raise ValueError(
            "this model has adapters. Resize it before fn.lora, which then keeps the new rows training."
        )
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if size <= np.max(config.get(name) or 0) < config.get("vocab_size", math.inf):
            raise ValueError(f"a vocabulary of {size} would lose the {name} {config[name]}.")
    return config.with_(vocab_size=int(size))


def _with_settings(model: Module, before: Module, after: Module) -> Module:
    """`model` with each setting, such as `num_embeddings`, that differs between `before` and `after`."""
    old, new = (
        {layer_names(path)[0]: attributes(layer) for path, layer in walk(one)} for one in (before, after)
    )
    changes = {}
    for path, layer in walk(model):
        name = layer_names(path)[0]
        if name in new and not isinstance(layer, Wrapper):
            changes[id(layer)] = {
                key: value
                for key, value in new[name].items()
                if key in vars(layer)
                and not isinstance(value, Node | Leaf)
                and not same(value, old[name][key])
            }
    return rebuild(
        model, lambda was, layer: altered(layer, changes[id(was)]) if changes.get(id(was)) else layer
    )


def _axis(leaf: Leaf, new: Leaf) -> int:
    return next(axis for axis, size in enumerate(new.shape) if size != leaf.shape[axis])


def _resized_leaf(leaf: Leaf, plain: Leaf) -> Leaf:
    """A vocabulary that is split over devices is padded as `parallelize` pads it."""
    axis, layout = _axis(leaf, plain), None
    at: Any = leaf.placement
    if at is not None and (split := (*at.spec, None, None)[axis]):
        multiple = math.lcm(VOCABULARY_MULTIPLE, axis_size(at.mesh, split, "the vocabulary"))
        extra = -plain.shape[axis] % multiple
        layout = Padded(axis, plain.shape[axis] + extra) if extra else None
    return leaf.with_(shape=plain.shape, init=plain.init, layout=layout)


def _resized_value(old: Slot, new: Slot, value: Any, rng: Array) -> Any:
    resize = partial(_resized_rows, old.leaf, new.leaf)
    sharding = sharding_of(jax.tree.leaves(value)[0])
    if isinstance(sharding, NamedSharding):
        # FSDP may have split the old size, and not be able to split the new one.
        mesh: Any = sharding.mesh
        pairs = zip(sharding.spec, new.shape, strict=False)
        spec = [None if size % axis_size(mesh, axes, new.name) else axes for axes, size in pairs]
        sharding = sharding.update(spec=PartitionSpec(*spec))
    return jax.jit(resize, out_shardings=sharding and new.spread(sharding))(value, rng)


def _resized_rows(old: Leaf, new: Leaf, value: Any, rng: Array) -> Any:
    axis = _axis(old, new)
    rows = jnp.moveaxis(old._load(value), axis, 0)
    wide, count = rows.astype(jnp.float32), max(new.shape[axis] - len(rows), 0)
    added = wide.mean(0) + _SPREAD * wide.std(0) * jax.random.normal(rng, (count, *rows.shape[1:]))
    return new._store(
        jnp.moveaxis(jnp.concatenate([rows[: new.shape[axis]], added.astype(rows.dtype)]), 0, axis)
    )
