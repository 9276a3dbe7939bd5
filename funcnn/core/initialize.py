"""Making `params` and `state` from a model's declarations."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding
from jax.typing import DTypeLike

from funcnn.core.explicit import on_auto_axes, typed_as
from funcnn.core.forms import Encoded
from funcnn.core.leaves import Leaf
from funcnn.core.node import Node
from funcnn.core.paths import (
    Layers,
    Path,
    Tree,
    flatten,
    fold_hash,
    layer_names,
    listing,
    nest,
    path_hashes,
    tree_name,
)
from funcnn.core.placement import copied
from funcnn.core.slots import Placer, Slot, check_placer, slots


class Derived(ABC):
    """An initialiser whose values follow from those of `sibling`, another parameter of the same module."""

    sibling: ClassVar[str]

    @abstractmethod
    def of(self, value: Array) -> Array:
        """The values, from one layer of the sibling."""


def check_key(rng: Any, name: str = "rng") -> None:
    """Raises unless `rng` is one JAX random key, typed or raw."""
    dtype = getattr(rng, "dtype", None)
    typed = isinstance(rng, jax.Array) and jnp.issubdtype(rng.dtype, jax.dtypes.prng_key)
    if not (rng.ndim == 0 if typed else dtype == np.uint32 and rng.ndim == 1):
        came = repr(rng) if dtype is None else f"an array of {dtype} with shape {rng.shape}"
        raise TypeError(f"{name} must be one random key, such as jax.random.key(0), got {came}.")


def init_params(
    model: Node,
    rng: Array,
    sharding: Placer | Sharding | None,
    dtype: DTypeLike | None,
    reuse: Mapping[str, Any] | None,
) -> Tree:
    """`Module.init`."""
    check_key(rng)
    check_placer(model, sharding)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {jnp.dtype(dtype)}.")
    wanted = [slot for slot in slots(model).values() if slot.is_param]
    spare = flatten(reuse or {})
    kept = {slot.name: _take(slot, spare) for slot in wanted}
    if spare:
        raise ValueError(
            f"reuse holds leaves that this model has no use for: {listing(spare)}. Remove them, or convert "
            "the tree with fn.checkpoint.state_dict and load_state_dict."
        )
    by_path = {path: slot for slot in wanted for path in slot.paths}
    made: dict[Slot, Any] = {}
    for slot in sorted(wanted, key=lambda slot: isinstance(slot.leaf.init, Derived)):
        value, rule, place = kept[slot.name], slot.leaf.init, slot.sharding(sharding)
        if value is None and isinstance(rule, Derived):
            source = by_path[(*slot.paths[0][:-1], rule.sibling)]
            value = _derived(rule, source, made[source])
        made[slot] = draw(slot, rng, place, dtype) if value is None else _convert(slot, value, place, dtype)
    return nest({slot.name: made[slot] for slot in wanted})


@on_auto_axes
def _derived(rule: Derived, source: Slot, stored: Any) -> Array:
    return source.per_layer(lambda layer: rule.of(source.leaf._load(layer)))(stored)


def init_state(model: Node, sharding: Placer | Sharding | None) -> Tree:
    """`Module.init_state`."""
    check_placer(model, sharding)
    wanted = [slot for slot in slots(model).values() if not slot.is_param]
    rng = jax.random.key(0) if wanted else None
    return nest({slot.name: draw(slot, rng, slot.sharding(sharding)) for slot in wanted})


def draw(slot: Slot, rng: Any, sharding: Sharding | None, dtype: DTypeLike | None = None) -> Any:
    """The initial stored leaf of one slot. A device makes only its own part of a sharded one."""
    hashes = path_hashes(slot.paths[0])
    # An initialiser that runs on the host makes the whole array anyway.
    whole = sharding is None or sharding.is_fully_replicated or getattr(slot.leaf.init, "on_host", False)
    try:
        if sharding is None or (whole and sharding.is_fully_addressable):
            value = _drawer(slot.leaf, slot.stack, slot.dtype(dtype))(rng, hashes)
            return value if sharding is None else jax.device_put(value, slot.spread(sharding))
        sharding.shard_shape(slot.shape)
        value = _sharded_drawer(slot.leaf, slot.stack, slot.dtype(dtype), sharding)(rng, hashes)
        return typed_as(value, slot.spread(sharding))
    except (ValueError, IndexError) as error:
        raise ValueError(f"{slot.name}: {error}") from error
    except Exception as error:
        error.add_note(
            f"Raised by the initialiser of {slot.name}, which is called as init(rng, shape, dtype)."
        )
        raise


def _anonymous(leaf: Leaf, stack: tuple[int, ...]) -> Slot:
    return Slot(leaf, (tuple(Layers(size, 0) for size in stack),))


def _drawer(leaf: Leaf, stack: tuple[int, ...], dtype: DTypeLike) -> Callable[[Array, Any], Any]:
    def one(rng: Array, words: Array) -> Any:
        array = jnp.asarray(leaf.init(fold_hash(rng, words), leaf.shape, dtype), dtype)
        if array.shape != leaf.shape:
            raise ValueError(f"expected shape {leaf.shape} from the initialiser, got {array.shape}.")
        return leaf._store(array)

    return lambda rng, hashes: _anonymous(leaf, stack).per_layer(functools.partial(one, rng))(hashes)


@functools.lru_cache(maxsize=256)
def _sharded_drawer(leaf: Leaf, stack: tuple[int, ...], dtype: DTypeLike, sharding: Sharding) -> Any:
    """Equal declarations, as in the blocks of a deep model, share one compilation."""
    return jax.jit(_drawer(leaf, stack, dtype), out_shardings=_anonymous(leaf, stack).spread(sharding))


def _decoded(value: Any) -> Array:
    return value.dequantize() if isinstance(value, Encoded) else value


def _before_normalising(path: Path) -> Path:
    """The path that a weight had before a weight norm or a spectral norm moved it."""
    match path:
        case (*layer, "parametrizations", name, "original" | "original1"):
            return (*layer, name)
    return path


def _take(slot: Slot, spare: dict[str, Any]) -> Any:
    """Removes a slot's value from `spare`: under its name, under an alias, or layer by layer."""
    paths = [*slot.paths, *map(_before_normalising, slot.paths)]
    for path in paths:
        if tree_name(path) in spare:
            return spare.pop(tree_name(path))
    keys = next((keys for keys in map(layer_names, paths) if spare.keys() >= set(keys)), None)
    if keys is None:
        return None
    layers = [copied(spare.pop(key)) for key in keys]
    if not all(_is_stored(slot, layer, len(slot.stack)) for layer in layers):
        layers = list(map(_decoded, layers))
    return jax.tree.map(lambda *parts: jnp.stack(parts).reshape(slot.stack + np.shape(parts[0])), *layers)


def _is_stored(slot: Slot, value: Any, unstacked: int = 0) -> bool:
    encoding = slot.leaf.encoding
    return encoding is not None and encoding.holds(value) and value.shape == slot.shape[unstacked:]


def _convert(slot: Slot, value: Any, sharding: Sharding | None, dtype: DTypeLike | None) -> Any:
    """A reused leaf in the slot's stored form. It keeps its dtype and placement unless others are asked for."""
    if not _is_stored(slot, value):
        value = _decoded(copied(value))
        if slot.leaf.layout is not None and np.shape(value) == slot.stack + slot.leaf.shape:
            value = on_auto_axes(slot.per_layer(slot.leaf.layout.pack))(value)
        slot.check(value, "reuse")
        value = slot.encode(jnp.asarray(value, None if dtype is None else slot.dtype(dtype)))
    return value if sharding is None else jax.device_put(value, slot.spread(sharding))
