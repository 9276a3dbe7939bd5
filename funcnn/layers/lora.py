"""Low-rank adapters (LoRA) on any `Linear`, under the keys that peft uses."""

import dataclasses
import inspect
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

import funcnn.functional as F
from funcnn import init
from funcnn.core import Module, Param, Wrapper, replace
from funcnn.core.explicit import on_auto_axes
from funcnn.core.leaves import Parametrized
from funcnn.core.node import altered, walk, walk_leaves
from funcnn.core.paths import Tree, layer_names, listing, nest
from funcnn.core.precision import accumulator, product_operands
from funcnn.core.rewrite import rebuild, swap_leaves
from funcnn.core.scope import gather
from funcnn.core.selection import Where, select
from funcnn.core.slots import Slot, entries, slots
from funcnn.layers.decoding import decoded
from funcnn.layers.dropout import Dropout
from funcnn.layers.linear import Linear
from funcnn.layers.ties import untie
from funcnn.ops.projected_loss import Projection

__all__ = ["lora", "merge_lora"]

# Marks the parameters that `lora` froze, so that merging frees those and no others.
_FROZEN = "frozen_by_lora"
# Marks the base's parameters that belong to the adapter, even if they are frozen later.
_OWNED = "owned_by_lora"


@dataclasses.dataclass(frozen=True)
class Source:
    """A pretrained model's folder, its commit on the Hub, and the arguments that chose what was built from it."""

    folder: Any  # A local path, or one in a bucket.
    revision: str | None
    arguments: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What a checkpoint gave `model`, by key, and the keys whose values a merge has changed since."""

    shapes: Mapping[str, tuple[int, ...]]
    ties: list[list[str]]
    model: Module
    source: Source | None
    merged: frozenset[str] = frozenset()


class Factor(Module):
    """One of an adapter's two matrices. It is no `Linear`, so rewrites of those leave it alone."""

    def __init__(self, weight: Param) -> None:
        self.weight = weight

    def forward(self, x: Array) -> Array:
        return F.linear(x, self.weight)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Adapted:
    """The projection of an adapted layer, whose rows are the base's and the output of `lora_A`."""

    base: Any
    adapter: Any

    def __call__(self, rows: tuple[Any, Array]) -> Array:
        output, added = self.base(rows[0]), self.adapter(rows[1])
        return (output + added).astype(output.dtype)


class LoRA(Wrapper):
    """`module(x) + alpha / rank * B @ A @ x`. `B` starts at zero."""

    def __init__(self, module: Linear, rank: int, alpha: float, dropout: float) -> None:
        super().__init__(module)
        self.rank, self.alpha = rank, alpha
        self.lora_dropout = Dropout(dropout)
        self.lora_A = Factor(Param((rank, module.in_features), init.fan_in_uniform(module.in_features)))
        self.lora_B = Factor(Param((module.out_features, rank), init.zeros))

    def forward(self, input: Array) -> Array:
        low = self.lora_A(self.lora_dropout(input)) * (self.alpha / self.rank)
        output = self.module(input)
        # Float32 factors must not widen the activations of a half-precision model.
        return self.module._plus_product(output, low, self.lora_B.weight).astype(output.dtype)

    def _projection(self, x: Array) -> tuple[Any, Any] | None:
        """As `Linear._projection`."""
        if (base := self.module._projection(x)) is None:
            return None
        low = self.lora_A(self.lora_dropout(x)) * (self.alpha / self.rank)
        b = jnp.asarray(self.lora_B.weight)
        low, _ = product_operands(input=low, weight=b)
        b = jnp.pad(b, ((0, jax.eval_shape(operator.call, *base).shape[-1] - len(b)), (0, 0)))
        return _Adapted(base[0], Projection.of(b, None, low.dtype)), (base[1], low)

    @property
    def weight(self) -> Any:
        """In `forward`, the weight with the adapter added. All inputs then share one dropout mask."""
        weight = self.module.weight
        if isinstance(weight, Param | Parametrized):
            return weight
        a = self.lora_A.weight
        return self._added(weight, a * self.lora_dropout(jnp.ones(a.shape[1], a.dtype)), self.lora_B.weight)

    def _added(self, weight: Array, a: Array, b: Array) -> Array:
        wide = accumulator(weight.dtype)
        update = jnp.matmul(b.astype(wide), a.astype(wide), precision="highest") * (self.alpha / self.rank)
        return (weight + (update.T if self.module.transposed else update)).astype(weight.dtype)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # The methods that a subclass of Linear adds must read the adapted weight too.
            member = getattr(type(vars(self).get("module")), name, None)
            if not hasattr(Linear, name) and (inspect.isfunction(member) or isinstance(member, property)):
                return member.__get__(self)
            return super().__getattr__(name)


def lora(
    model: Module,
    where: Where,
    rank: int = 8,
    alpha: float | None = None,
    *,
    dropout: float = 0.0,
    trainable: Where | None = None,
) -> Any:
    """A model with a low-rank adapter on the chosen `Linear` layers, and everything else frozen.

    The base keys stay, and each adapter adds `lora_A.weight` and `lora_B.weight` beside them. Make the new
    tree with `adapted.init(key, reuse=params)`: it starts with the base model's outputs. What the
    checkpoint of a pretrained model lacks, such as a new head, keeps training.

    Args:
        model: The model, which does not change.
        where: A predicate `(linear, dotted_name)`, a glob or a list of globs. Other layers are passed over.
        rank: The inner size of each adapter.
        alpha: An adapter's output is multiplied by `alpha / rank`. By default it equals `rank`.
        dropout: The dropout on an adapter's input.
        trainable: Modules or parameters that keep training too.
    """
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise ValueError(f"expected a rank of 1 or more, got {rank!r}.")
    chosen = _chosen_linears(model, where)
    adapters = adapters_of(model)
    if again := [name for name, adapter in adapters.items() if id(adapter.module) in chosen]:
        raise ValueError(f"there is already an adapter on {listing(again, 3)}. Call fn.merge_lora first.")
    build = partial(LoRA, rank=rank, alpha=float(rank if alpha is None else alpha), dropout=float(dropout))
    adapted = replace(model, build, lambda module, _: id(module) in chosen)

    named = [] if trainable is None else [item for _, item in select(adapted, trainable, leaves=True)]
    free = {id(leaf) for item in named for leaf in _leaves(item)}
    free |= {id(slot.leaf) for slot in lacking(adapted)}
    factors, swaps = _factors(adapted), {}
    for key, slot in slots(adapted).items():
        leaf = slot.leaf
        if not isinstance(leaf, Param) or key in factors:
            continue
        if key in free:
            swaps[key] = _marked(_freed(leaf), _OWNED)
        elif leaf.trainable and _OWNED not in vars(leaf):
            swaps[key] = _marked(leaf.with_(trainable=False), _FROZEN)
    return swap_leaves(adapted, swaps)


@on_auto_axes
def merge_lora(model: Module, params: Mapping[str, Any]) -> tuple[Any, Tree]:
    """The model without its adapters, and its parameters with each adapter added to its weight.

    The weights keep their dtype, placement and stored form. What `lora` froze can train again. A layer whose
    weight is tied to a layer without this adapter gets a weight of its own. A weight that was kept in FP8 is
    dequantised, since FP8 would round most of the adapter away.
    """
    if not adapters_of(model):
        raise ValueError(
            f"this {type(model).__name__} has no adapters. Pass the model that fn.lora returned."
        )
    for name, adapter in adapters_of(model).items():
        if isinstance(adapter.weight, Parametrized):
            adapter.weight.refuse(f"merge the adapter of {name} into its")
        if type(adapter.module).forward is not Linear.forward:
            raise ValueError(
                f"{name}: a {type(adapter.module).__name__} has a forward of its own, so a changed weight need not "
                "give what the adapter adds to its output. Keep this adapter unmerged."
            )
    table = slots(model)
    factors = dict.fromkeys(table[id(adapter.lora_A.weight)] for adapter in adapters_of(model).values())
    weights = [[(*path[:-2], "weight") for path in factor.paths] for factor in factors]
    model, params = untie(model, params, weights)
    model, params = decoded(model, params, [adapter.weight for adapter in adapters_of(model).values()])
    values, table = gather(model, params, "params"), slots(model)
    distinct = {id(adapter.lora_A.weight): adapter for adapter in adapters_of(model).values()}
    for adapter in distinct.values():
        base, a, b = (table[id(layer.weight)] for layer in (adapter.module, adapter.lora_A, adapter.lora_B))
        old = values[base.name]
        new = base.per_layer(partial(_merged, adapter))((old, values.pop(a.name), values.pop(b.name)))
        values[base.name] = jax.tree.map(_placed_like, new, old)
    changed = {id(adapter.weight) for adapter in distinct.values()} | {
        id(slot.leaf) for slot in adapter_slots(model)
    }

    def without_adapters(_: Module, module: Module) -> Module:
        if (origin := vars(module).get("_fn_origin")) is not None:
            merged = origin.merged | {key for key, slot, _ in entries(module) if id(slot.leaf) in changed}
            return altered(module, {"_fn_origin": dataclasses.replace(origin, merged=merged)})
        return module.module if isinstance(module, LoRA) else module

    plain = rebuild(model, without_adapters)
    freed = {id(leaf): _freed(leaf) for leaf in _leaves(plain) if isinstance(leaf, Param)}
    return swap_leaves(plain, freed), nest(values)


def loaded(model: Module, fresh: Collection[str] = (), source: Source | None = None) -> Any:
    """The model, with a note that a checkpoint gave all its keys but `fresh`. It still equals `model`."""
    shapes = {key: slot.leaf.shape for key, slot, _ in entries(model) if key not in fresh}
    ties = [slot.keys() for slot in slots(model).values() if len(slot.paths) > 1 and not slot.stack]
    return altered(model, {"_fn_origin": _Origin(shapes, ties, model, source)})


def origins(model: Module) -> Iterator[tuple[str, Module, _Origin]]:
    """The parts of a model that are `loaded`, with the prefix of their keys."""
    for path, part in walk(model):
        if "_fn_origin" in vars(part):
            yield f"{layer_names(path)[0]}.".lstrip("."), part, vars(part)["_fn_origin"]


def lacking(model: Module) -> list[Slot]:
    """The leaves, within the parts of `model` that are `loaded`, that their checkpoint did not give."""
    table, factors = slots(model), _factors(model)
    found = []
    for _, part, origin in origins(model):
        for key, slot in slots(part).items():
            shapes = [origin.shapes.get(name) for path in slot.paths for name in layer_names(path)]
            if key not in factors and slot.leaf.shape not in shapes:
                found.append(table[key])
    return found


def base_ties(model: Module) -> list[list[str]]:
    """The groups of keys that were tied when the model was loaded."""
    return [[prefix + key for key in keys] for prefix, _, origin in origins(model) for keys in origin.ties]


def adapter_slots(model: Module) -> list[Slot]:
    """What an adapter must hold: all that differs from the base checkpoint, or that training can change."""
    certain = _factors(model) | {id(slot.leaf) for slot in lacking(model)}
    for _, part, origin in origins(model):
        certain |= {id(slot.leaf) for key, slot, _ in entries(part) if key in origin.merged}

    def belongs(leaf: Any) -> bool:
        if not isinstance(leaf, Param):
            return leaf.persistent
        return leaf.trainable or _OWNED in vars(leaf) or id(leaf) in certain

    return [slot for slot in slots(model).values() if belongs(slot.leaf)]


def owning(model: Module, owned: Collection[Slot]) -> Any:
    """An adapted model whose adapter holds these parameters too, whether or not they train."""
    return swap_leaves(model, {id(slot.leaf): _marked(slot.leaf, _OWNED) for slot in owned})


def adapters_of(model: Module) -> dict[str, LoRA]:
    """Each adapter, under the name of its layer in a state dict."""
    found = [(path, module) for path, module in walk(model) if isinstance(module, LoRA)]
    return {name: module for path, module in found for name in layer_names(path)}


def _chosen_linears(model: Module, where: Where) -> set[int]:
    if callable(where) and not isinstance(where, type):
        choices: Sequence[Any] = [lambda module, name: isinstance(module, Linear) and where(module, name)]
    else:
        choices = where if isinstance(where, list | tuple) and where else [where]
    chosen: set[int] = set()
    for choice in choices:
        found = {id(module) for _, module in select(model, choice) if isinstance(module, Linear)}
        if not found:
            names = [layer_names(path)[0] for path, module in walk(model) if isinstance(module, Linear)]
            what = "the predicate" if callable(choice) else repr(choice)
            raise ValueError(f"{what} chooses no Linear layer. This model's are: {listing(names) or 'none'}.")
        chosen |= found
    return chosen


def _leaves(item: Any) -> list[Any]:
    return [leaf for _, leaf in walk_leaves(item)] if isinstance(item, Module) else [item]


def _factors(model: Module) -> set[int]:
    return {id(vars(module)["weight"]) for _, module in walk(model) if isinstance(module, Factor)}


def _marked(leaf: Any, mark: str) -> Param:
    copy = leaf.with_()
    vars(copy)[mark] = True
    return copy


def _freed(leaf: Param) -> Param:
    """The declaration as it was before `lora`."""
    free = leaf.with_(trainable=leaf.trainable or _FROZEN in vars(leaf))
    for mark in (_FROZEN, _OWNED):
        free.__dict__.pop(mark, None)
    return free


def _merged(adapter: LoRA, stored: tuple[Any, Any, Any]) -> Any:
    leaves = adapter.module.weight, adapter.lora_A.weight, adapter.lora_B.weight
    arrays = (leaf._load(value) for leaf, value in zip(leaves, stored, strict=True))
    return leaves[0]._store(adapter._added(*arrays))


def _placed_like(new: Array, old: Array) -> Array:
    concrete = not isinstance(new, jax.core.Tracer) and old.committed
    return jax.device_put(new, old.sharding) if concrete else new
