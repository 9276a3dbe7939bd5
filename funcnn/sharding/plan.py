"""`Plan`: where each parameter, buffer and batch lives on a mesh."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from funcnn.core import Module
from funcnn.core.batch import as_arrays, name_of
from funcnn.core.explicit import in_context
from funcnn.core.forms import Encoded, Shape
from funcnn.core.node import Node, roles_of
from funcnn.core.paths import Layers, listing, matches, suggestion
from funcnn.core.placement import put
from funcnn.core.rewrite import set_mode
from funcnn.core.selection import path_matches
from funcnn.core.slots import Slot, slots
from funcnn.core.split import Roles, Split, axes_in, mark_short
from funcnn.layers.layouts import AxisLayout, Fused
from funcnn.optim.factored import FACTORS
from funcnn.sharding.meshes import Axes, auto_twin, axis_names, axis_size, checked_spec, named

M = TypeVar("M", bound=Module)

# FSDP warns when it must leave a leaf of this many elements whole.
_LARGE = 2**20
# The arguments that name one axis, and their defaults.
_USUAL = {"context_axis": (None,), "model_axis": (None, "model"), "expert_axis": (None, "expert")}


class Plan:
    """Where arrays live on a mesh. Pass it as `sharding=` to `init`, `init_state` and the loaders.

    A leaf is placed by its first matching rule, else as its `Param` asks (see `parallelize`), else it is
    replicated. `fsdp` then splits a free dimension of each parameter: the second (a `Linear`'s input
    features) if it divides, else the largest that does. A `Linear` in a `Scan` prefers its first.

    Args:
        mesh: The devices. Arrays get Auto axes, those of `plan.mesh`, or under `jax.set_mesh` the context's.
        rules: `PartitionSpec`s by glob of a leaf's dotted path. A spec describes the leaf as a state dict
            holds it: one layer of a `Scan`, in PyTorch's layout.
        fsdp: The mesh axis, or axes, over which to split parameters, and so their gradients and moments.
        batch_axis: The mesh axis, or axes, over which `shard_batch` splits. None replicates the batch.
        context_axis: The mesh axis over which `shard_batch` splits the second dimension, a sequence's tokens.
        model_axis: The mesh axis over which `from_pretrained` makes a model tensor-parallel, if the mesh has it.
        expert_axis: The mesh axis over which the experts of each `MixtureOfExperts` are dealt out, if the mesh has it.
            It may be one of the other axes too.
    """

    def __init__(
        self,
        mesh: Mesh,
        rules: Mapping[str, PartitionSpec] | None = None,
        fsdp: Axes = None,
        batch_axis: Axes = "data",
        context_axis: str | None = None,
        model_axis: str | None = "model",
        expert_axis: str | None = "expert",
    ) -> None:
        self.mesh = auto_twin(mesh)
        self.rules = dict(rules or {})
        self.fsdp = fsdp
        self.batch_axis = batch_axis
        for glob, spec in self.rules.items():
            if not isinstance(glob, str) or not isinstance(spec, PartitionSpec):
                raise TypeError(
                    f'rules map globs to PartitionSpecs, as in {{"*.weight": P("model")}}, got {glob!r}: {spec!r}.'
                )
        axis_size(self.mesh, fsdp, "fsdp")
        if batch_axis != "data":
            axis_size(self.mesh, batch_axis, "batch_axis")
        if model_axis == "model" and model_axis not in self.mesh.shape:
            model_axis = None
        if expert_axis == "expert" and expert_axis not in self.mesh.shape:
            expert_axis = None
        self.context_axis, self.model_axis, self.expert_axis = context_axis, model_axis, expert_axis
        for name in _USUAL:
            axis = getattr(self, name)
            if not isinstance(axis, str | None):
                raise TypeError(f"{name} takes the name of one mesh axis, or None, got {axis!r}.")
            axis_size(self.mesh, axis, name)
        if context_axis is not None and context_axis in (*axis_names(batch_axis), model_axis):
            raise ValueError(
                f"the context_axis {context_axis!r} is also the batch_axis or the model_axis. Give the sequence "
                "an axis of its own, as in mesh(data=2, context=4)."
            )

    def __repr__(self) -> str:
        settings = f"rules={self.rules}, fsdp={self.fsdp!r}, batch_axis={self.batch_axis!r}"
        for name, usual in _USUAL.items():
            settings += "" if getattr(self, name) in usual else f", {name}={getattr(self, name)!r}"
        return f"Plan({dict(self.mesh.shape)}, {settings})"

    def attach(self, model: M) -> M:
        """A model with the same trees that knows which axes split its batch, for `generate` and your own `jax.jit`.

        Without it they take the axes named `"data"`, `"context"`, `"model"` and `"expert"`. `from_pretrained` calls it.
        """
        roles = Roles(axis_names(self.batch_axis), self.context_axis, self.model_axis, self.expert_axis)
        if Split.on(self.mesh, roles) == Split.on(self.mesh, roles_of(model)):
            return model
        return set_mode(model, lambda module, _: module is model, roles=roles)

    def _fn_check(self, model: Node) -> None:
        """Raises, before any array is made, if a rule matches nothing or a leaf cannot be placed."""
        table = slots(model).values()
        for glob in self.rules:
            if not any(_names_slot(glob, slot) for slot in table):
                raise _unmatched(glob, [slot.name for slot in table])
        for slot in table:
            self._fn_place(slot)

    def _fn_place(self, slot: Slot) -> NamedSharding:
        """The sharding of one stored leaf of a model."""
        leaf = slot.leaf
        rule = next((spec for glob, spec in self.rules.items() if _names_slot(glob, slot)), None)
        if rule is None:
            spec = () if leaf.placement is None else tuple(leaf.placement.spec)
        else:
            spec = (
                leaf.layout.stored_spec(tuple(rule)) if isinstance(leaf.layout, AxisLayout) else tuple(rule)
            )
        shape = slot.shape[len(slot.stack) :]
        # XLA gathers along an array's major dimension. For any other it keeps a transposed copy of a whole stack.
        stacked = slot.stack and len(shape) == 2 and slot.name.rpartition(".")[2] == "weight"
        preferred = 0 if stacked else 1 + len(shape) - len(leaf.shape)
        stack = self._stack_spec(slot)
        if self.expert_axis and self.expert_axis in stack:
            spec = tuple(tuple(axis for axis in axis_names(entry) if axis not in stack) for entry in spec)
        spec = self._complete(slot.name, shape, spec, slot.is_param, preferred, stack)
        if isinstance(leaf.layout, Fused):
            ways = axis_size(self.mesh, spec[leaf.layout.axis + 1], slot.name)
            if leaf.layout.shards % ways:
                warnings.warn(
                    f"{slot.name}: this fused layer was parallelized over {leaf.layout.shards} devices and the "
                    f"plan splits it over {ways}, so each pass gathers it. Parallelize on the plan's mesh.",
                    stacklevel=2,
                )
        return named(self.mesh, stack + spec)

    def _stack_spec(self, slot: Slot) -> tuple[str | None, ...]:
        """The placement of the stacked dimensions: a `Scan`'s layers are together, and experts are dealt out."""
        layers = [part for part in slot.paths[0] if isinstance(part, Layers)]
        ways = axis_size(self.mesh, self.expert_axis, "expert_axis")
        for count in (part.size for part in layers if part.routed and part.size % ways):
            raise ValueError(
                f"{slot.name}: {count} experts do not divide over the {ways} devices of the mesh axis "
                f"{self.expert_axis!r}. Use an expert_axis whose size divides {count}."
            )
        return tuple(self.expert_axis if part.routed else None for part in layers)

    def _complete(
        self,
        name: str,
        shape: Shape,
        asked: Sequence[Axes],
        is_param: bool,
        preferred: int = 1,
        taken: Sequence[Axes] = (),
    ) -> tuple[Axes, ...]:
        """Checks what a leaf asks for, and adds FSDP's split, on the dimension `preferred` if it can."""
        spec = list(checked_spec(self.mesh, asked, shape, name))
        used = {axis for entry in (*taken, *spec) for axis in axis_names(entry)}
        axes = tuple(axis for axis in axis_names(self.fsdp) if axis not in used)
        ways = axis_size(self.mesh, axes, "fsdp")
        if ways == 1 or not is_param:
            return tuple(spec)
        free = [dim for dim, size in enumerate(shape) if spec[dim] is None and size % ways == 0]
        if free:
            # Split by its outputs, a large weight would pass that split on to the activations, in place of
            # the batch's, and XLA would move those instead of gathering the weight.
            spec[preferred if preferred in free else max(free, key=shape.__getitem__)] = axes
        elif math.prod(shape) >= _LARGE:
            warnings.warn(
                f"{name}: FSDP cannot split shape {shape}, because no free dimension divides by {ways}. "
                "Change a size or the mesh, or each device keeps its own copy.",
                stacklevel=2,
            )
        return tuple(spec)

    def shard(self, tree: Any, model: Module | None = None) -> Any:
        """Places every array of any pytree, such as `params`, an optimizer's state or a `TrainState`.

        A `jax.ShapeDtypeStruct` gets its sharding and stays abstract. With several processes, each passes
        the same values.

        Args:
            tree: The arrays. Leaves of other types stay as they are.
            model: With it, an array whose path ends in that of one of the model's leaves is placed as `init`
                would place that leaf, and the others are replicated. Without it, rules match the tree's own
                paths, and an array that no rule matches keeps any split that it has on this mesh.
        """
        items, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda leaf: isinstance(leaf, Encoded))
        arrays = {
            index: (_dotted(path), leaf) for index, (path, leaf) in enumerate(items) if hasattr(leaf, "shape")
        }
        found = list(arrays.values())
        shardings = self._by_paths(found) if model is None else self._by_model(found, model)
        leaves = [leaf for _, leaf in items]
        for index, sharding in zip(arrays, shardings, strict=True):
            leaves[index] = _put_parts(leaves[index], in_context(sharding))
        return jax.tree.unflatten(structure, leaves)

    def _by_model(self, arrays: list[tuple[str, Any]], model: Module) -> list[NamedSharding]:
        self._fn_check(model)
        table = {slot.name: slot for slot in slots(model).values()}
        shardings = []
        for name, array in arrays:
            slot = next((table[ending] for ending in _endings(name) if ending in table), None)
            if slot is not None and slot.name == name:
                slot.check(array, "the tree")
            if slot is not None and slot.shape == tuple(array.shape):
                shardings.append(self._fn_place(slot))
            else:
                spec = self._fn_place(slot).spec if slot and _is_small_moment(name) else ()
                shardings.append(named(self.mesh, _without_averaged(spec, array.shape)))
        return shardings

    def _by_paths(self, arrays: list[tuple[str, Any]]) -> list[NamedSharding]:
        ruled: dict[str, PartitionSpec] = {}
        for glob, spec in self.rules.items():
            # An optimizer's state holds the parameters' paths under prefixes of its own.
            hits = [name for name, _ in arrays if matches(name, glob)] or [
                name for name, _ in arrays if matches(name, f"*.{glob}")
            ]
            if not hits:
                raise _unmatched(glob, [name for name, _ in arrays])
            ruled = dict.fromkeys(hits, spec) | ruled
        shardings = []
        for name, array in arrays:
            main = _main_part(array)
            now = getattr(main, "sharding", None)
            kept = now.spec if isinstance(now, NamedSharding) and now.mesh.shape == self.mesh.shape else ()
            learned = jnp.issubdtype(main.dtype, jnp.inexact)
            asked = tuple(ruled.get(name, kept))
            asked = _without_averaged(asked, array.shape) if _is_small_moment(name) else asked
            entries = self._complete(name, tuple(array.shape), asked, learned)
            shardings.append(named(self.mesh, entries))
        return shardings

    def shard_batch(self, batch: Any) -> Any:
        """Splits the first dimension of every array in `batch` over `batch_axis`. Scalars are replicated.

        It takes PyTorch tensors and a tokenizer's output too. A short batch, whose rows the devices do not divide,
        is replicated: a step splits its activations unevenly, and no padding enters the result.

        With `context_axis` it splits the second dimension too. The longest must divide; another that does not,
        such as that of a few labels, stays whole.

        With several processes, each passes only its own part: the whole of each row that `local_rows` names.
        All pass equally many rows.
        """
        return self._fn_place_batch(as_arrays(batch))

    def _fn_place_batch(self, batch: Any) -> Any:
        """`shard_batch`, for what `as_arrays` has returned."""
        ways = axis_size(self.mesh, self.context_axis, "context_axis")
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)] if ways > 1 else []
        if (length := max((shape[1] for shape in shapes if len(shape) > 1), default=0)) % ways:
            raise ValueError(
                f"the batch has sequences of {length}, which do not divide over the {ways} devices of the mesh "
                f"axis {self.context_axis!r}. Pad them to a multiple of {ways}."
            )
        return jax.tree.map_with_path(lambda path, leaf: self._shard_rows(name_of(path), leaf), batch)

    def local_rows(self, batch_size: int) -> np.ndarray:
        """The indices, in a whole batch of `batch_size` rows, of those that this process must load."""
        parts, ways = self._parts(), self._batch_ways()
        own, everyones = parts[jax.process_index()], sorted(set(parts.values()))
        if batch_size % ways == 0:
            return np.arange(batch_size).reshape(ways, -1)[list(own)].ravel()
        if batch_size % len(everyones):
            raise ValueError(
                f"the batch has {batch_size} rows, which do not divide over the {len(everyones)} processes that "
                f"load different rows. Use a multiple of {len(everyones)}."
            )
        return np.arange(batch_size).reshape(len(everyones), -1)[everyones.index(own)]

    def _parts(self) -> dict[int, tuple[int, ...]]:
        """Which of a batch's equal parts the devices of each process hold."""
        parts: dict[int, set[int]] = {}
        regions: Any = self._batch_sharding().devices_indices_map((self._batch_ways(),))
        for device, (region,) in regions.items():
            parts.setdefault(device.process_index, set()).add(region.start or 0)
        return {process: tuple(sorted(own)) for process, own in parts.items()}

    def _batch_sharding(self) -> NamedSharding:
        others = {self.context_axis, self.model_axis, self.expert_axis} - {"data"}
        if self.batch_axis == "data" and set(self.mesh.axis_names) <= others:
            return named(self.mesh, ())
        axis_size(self.mesh, self.batch_axis, "batch_axis (None replicates the batch)")
        return named(self.mesh, (self.batch_axis,))

    def _batch_ways(self) -> int:
        return math.prod(axis_size(self.mesh, entry, "batch_axis") for entry in self._batch_sharding().spec)

    def _shard_rows(self, name: str, leaf: Any) -> Any:
        array: Any = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
        if not array.shape:
            return put(array, in_context(named(self.mesh, ())))
        rows, ways = self._batch_sharding().spec, self._batch_ways()
        is_sequence = array.ndim > 1 and array.shape[1] % axis_size(self.mesh, self.context_axis, name) == 0
        split, whole = (
            in_context(named(self.mesh, (axes, self.context_axis if is_sequence else None)[: array.ndim]))
            for axes in ((*rows, None)[0], None)
        )
        if not (split.is_fully_addressable or _is_global(array)):
            placed = self._from_processes(np.asarray(array), split, whole)
        else:
            # `put` would copy a NumPy array once more.
            place = jax.device_put if isinstance(array, np.ndarray) else put
            placed = place(array, whole if array.shape[0] % ways else split)
        return mark_short(placed, axes_in(rows)) if placed.shape[0] % ways else placed

    def _from_processes(self, own: np.ndarray, split: NamedSharding, whole: NamedSharding) -> jax.Array:
        """The batch of which each process has `own` rows. If its devices do not divide them, it is placed `whole`."""
        parts, ways = self._parts(), self._batch_ways()
        local_ways = len(parts[jax.process_index()])
        each, spare = -(-len(own) // local_ways), -len(own) % local_ways
        padded = np.pad(own, [(0, spare)] + [(0, 0)] * (own.ndim - 1)) if spare else own
        joined = jax.make_array_from_process_local_data(split, padded, (each * ways, *own.shape[1:]))
        if not spare:
            return joined
        positions = np.arange(each * ways).reshape(ways, each)
        real = [positions[list(held)].ravel()[: len(own)] for held in sorted(set(parts.values()))]
        return _taken(joined, np.concatenate(real), whole)


@functools.partial(jax.jit, static_argnums=2)
def _taken(array: jax.Array, rows: Any, sharding: NamedSharding) -> jax.Array:
    place = jax.sharding.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    return place(place(array, sharding)[rows], sharding)


def _names_slot(glob: str, slot: Slot) -> bool:
    return any(path_matches(path, glob) for path in slot.paths)


def _unmatched(glob: str, names: list[str]) -> ValueError:
    hint = suggestion(glob, names) or f" The leaves are {listing(names)}."
    return ValueError(f'the rule {glob!r} matches no leaf. Rules name leaves, as in "*.fc1.weight".{hint}')


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _endings(name: str) -> list[str]:
    """`name` and what follows each of its dots, longest first."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _is_small_moment(name: str) -> bool:
    """Whether this is one of Adafactor's or NAdam's moments that have fewer elements than their parameter."""
    return any(f"moments.{buffer}." in name for buffer in (*FACTORS, "mu_product"))


def _without_averaged(spec: Any, shape: Shape) -> tuple[Axes, ...]:
    """A parameter's `spec`, for such a moment."""
    return tuple(axes if size > 1 else None for axes, size in zip(spec, shape, strict=False))


def _main_part(leaf: Any) -> Any:
    """An array itself, or the largest array of an encoded leaf."""
    return max(jax.tree.leaves(leaf), key=lambda part: math.prod(part.shape))


def _is_global(array: Any) -> bool:
    """Whether `array` already stands for the data of all processes."""
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        return True
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def _put_parts(leaf: Any, sharding: NamedSharding) -> Any:
    """Places an array, or an encoded leaf, whose small arrays are replicated."""
    whole = named(sharding.mesh, ())
    return jax.tree.map(lambda part: put(part, sharding if part.shape == leaf.shape else whole), leaf)
