"""Where each declaration of a model is stored, under which keys, in what form and on which devices."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from funcnn.core.explicit import in_context, on_auto_axes
from funcnn.core.forms import Encoded, Region, Shape
from funcnn.core.leaves import Leaf, Param
from funcnn.core.memory import aligned_zeros
from funcnn.core.node import Node, children, own_leaves, per_model, walk_leaves
from funcnn.core.paths import Layers, Path, layer_names, stack_of, tree_name
from funcnn.core.placement import check_alive


@runtime_checkable
class Placer(Protocol):
    """What `sharding=` needs from a plan."""

    def _fn_check(self, model: Node) -> None:
        """Raises if the plan does not fit the model."""

    def _fn_place(self, slot: "Slot") -> NamedSharding:
        """The sharding of an array of `slot.shape`."""


@dataclass(frozen=True, eq=False)
class Slot:
    """One stored leaf of `params` or `state`: a declaration, and every path that reaches it."""

    leaf: Leaf
    paths: tuple[Path, ...]

    @cached_property
    def name(self) -> str:
        """The dotted path in `params` or `state`."""
        return tree_name(self.paths[0])

    @property
    def is_param(self) -> bool:
        return isinstance(self.leaf, Param)

    @cached_property
    def stack(self) -> Shape:
        """The leading dimensions that `Scan` adds."""
        return stack_of(self.paths[0])

    @cached_property
    def shape(self) -> Shape:
        """The stored shape: laid out, then stacked."""
        layout = self.leaf.layout
        return self.stack + (self.leaf.shape if layout is None else layout.shape(self.leaf.shape))

    def dtype(self, requested: DTypeLike | None = None) -> jnp.dtype:
        """The dtype before encoding. A requested one applies to plain floating-point parameters only."""
        if self.leaf.encoding is not None:
            # The encoding sets the precision. A half dtype on the way in would round the values twice.
            return jnp.dtype(jnp.float32)
        casts = requested is not None and self.is_param and jnp.issubdtype(self.leaf.dtype, jnp.floating)
        return jax.dtypes.canonicalize_dtype(requested if casts else self.leaf.dtype)

    def keys(self, layer: Shape = ()) -> list[str]:
        """The state-dict keys of one layer: its own, then its aliases."""
        position = int(np.ravel_multi_index(layer, self.stack)) if self.stack else 0
        return [names[position] for names in self._names]

    @cached_property
    def _names(self) -> list[list[str]]:
        return [layer_names(path) for path in self.paths]

    def read(
        self, index: Region, fetch: Callable[[Shape, Region], np.ndarray], dtype: DTypeLike
    ) -> np.ndarray:
        """Assembles part of the stored array, before encoding, in new memory.

        `fetch(layer, region)` gives a region of one layer's logical array. Only what `index` needs is fetched.
        """
        region = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, self.shape, strict=True))
        out = aligned_zeros([part.stop - part.start for part in region], dtype)
        outer, inner = region[: len(self.stack)], region[len(self.stack) :]
        layout = self.leaf.layout
        pieces = [(inner, inner)] if layout is None else list(layout.pieces(self.leaf.shape, inner))
        for offset in np.ndindex(out.shape[: len(outer)]):
            layer = tuple(part.start + step for part, step in zip(outer, offset, strict=True))
            for target, source in pieces:
                within = [
                    slice(t.start - r.start, t.stop - r.start) for t, r in zip(target, inner, strict=True)
                ]
                view = out[(*offset, *within, ...)]
                view[...] = np.reshape(fetch(layer, source), view.shape)
        return out

    def encode(self, array: Array) -> Any:
        """The stored leaf, from an array of `self.shape` such as `read` assembles."""
        encoding = self.leaf.encoding
        return array if encoding is None else self.per_layer(encoding.encode)(array)

    @on_auto_axes
    def logical(self, stored: Any, layer: Shape = ()) -> Any:
        """One layer of a stored leaf, as a state dict holds it. NumPy arrays stay NumPy arrays."""
        return self.leaf._load(jax.tree.map(lambda part: part[layer], stored) if layer else stored)

    def per_layer(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Maps a function of one layer over the stacked dimensions."""
        for _ in self.stack:
            function = jax.vmap(function)
        return function

    def sharding(self, requested: Placer | Sharding | None = None) -> Sharding | None:
        """The placement of an array of `self.shape`: as requested, else as the declaration asks, if it does."""
        if isinstance(requested, Sharding):
            return requested
        if requested is not None:
            return in_context(requested._fn_place(self))
        asked = self.leaf.placement
        return asked and in_context(asked.update(spec=PartitionSpec(*[None] * len(self.stack), *asked.spec)))

    def spread(self, sharding: Sharding) -> Any:
        """`sharding` for each array of the stored leaf. An encoding's small arrays are replicated."""
        if self.leaf.encoding is None or not isinstance(sharding, NamedSharding):
            return sharding
        whole = NamedSharding(sharding.mesh, PartitionSpec())
        stored = jax.eval_shape(self.encode, jax.ShapeDtypeStruct(self.shape, self.dtype()))
        return jax.tree.map(lambda part: sharding if part.shape == self.shape else whole, stored)

    def check(self, value: Any, tree: str) -> None:
        """Raises unless `value` can be this slot's stored leaf."""
        if not isinstance(value, Encoded) and not hasattr(value, "aval") and not _is_array(value):
            raise TypeError(
                f"{self.name}: expected an array in {tree}, got {type(value).__name__}. "
                "fn.checkpoint.load_state_dict converts PyTorch's tensors."
            )
        check_alive(value, f"{self.name}, in {tree},")
        if tuple(value.shape) != self.shape:
            transposed = tuple(value.shape)[::-1] == self.shape
            hint = " It looks transposed: funcnn uses PyTorch's layouts." if transposed else ""
            raise ValueError(
                f"{self.name}: expected shape {self.shape} in {tree}, got {tuple(value.shape)}.{hint} Arrays "
                "made for another form of the model convert with fn.checkpoint.state_dict and load_state_dict."
            )


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct)


def check_placer(model: Node, sharding: Placer | Sharding | None) -> None:
    """Raises unless `sharding` is a valid `sharding=` argument for `model`."""
    if isinstance(sharding, Placer):
        sharding._fn_check(model)
    elif sharding is not None and not isinstance(sharding, Sharding):
        raise TypeError(
            f"sharding= takes a Plan or one jax.sharding.Sharding, got {type(sharding).__name__}. "
            "For a mesh, pass fn.sharding.Plan(mesh)."
        )


@per_model
def slots(model: Node) -> Mapping[int, Slot]:
    """Each declaration once, in state-dict order, by `id(declaration)`."""
    found: dict[int, tuple[Leaf, list[Path]]] = {}
    for path, leaf in walk_leaves(model):
        found.setdefault(id(leaf), (leaf, []))[1].append(path)
    result = {key: Slot(leaf, tuple(paths)) for key, (leaf, paths) in found.items()}
    names: set[str] = set()
    for slot in result.values():
        if slot.name in names:
            raise ValueError(f"{slot.name}: a wrapper and the module inside it both declare this name.")
        names.add(slot.name)
        if len({tuple(part for part in path if isinstance(part, Layers)) for path in slot.paths}) > 1:
            raise ValueError(
                f"{' and '.join(map(tree_name, slot.paths))} are tied across the edge of a Scan, whose layers "
                "each have their own arrays. Give the Scan a block of its own, and pass shared values as arguments."
            )
    return result


def entries(model: Node) -> Iterator[tuple[str, Slot, Shape]]:
    """The (key, slot, layer) of every leaf in PyTorch's order, with aliases and non-persistent buffers."""
    table = slots(model)

    def visit(node: Node, prefix: str, layer: Shape) -> Iterator[tuple[str, Slot, Shape]]:
        for name, leaf in own_leaves(node):
            yield prefix + name, table[id(leaf)], layer
        for name, child in children(node):
            segments = node._fn_segments(name)
            for part, index in zip(layer_names(segments), np.ndindex(stack_of(segments)), strict=True):
                yield from visit(child, f"{prefix}{part}." if part else prefix, layer + index)

    return visit(model, "", ())
