"""How the batch of a call is split over a mesh, and holding activations to that.

FSDP splits weights and the batch over one axis. Without being told which of the two must give way, XLA often moves
the activations instead of gathering the weights. This is a hint: a wrong guess costs traffic, and changes no value.
"""

import math
import weakref
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from funcnn.core.explicit import auto
from funcnn.core.placement import is_staging, mesh_of, sharding_of

# `jax.jit` keys its caches on a user context, so a function traced inside a call is traced again outside it.
_current = jax.make_user_context(None)
# By the id of each living array of a short batch, the mesh axes that would have split its rows.
_short: dict[int, tuple[str, ...]] = {}


class Roles(NamedTuple):
    """The names of the mesh axes that split the rows, the sequence, a layer's features and its experts."""

    batch: tuple[str, ...] = ("data",)
    context: str | None = "context"
    model: str | None = "model"
    expert: str | None = "expert"


class Split(NamedTuple):
    """`Roles` on a mesh that has them, for a batch of `size` rows of `length`.

    Attributes:
        held: Whether layers hold their inputs to it.
    """

    mesh: Any
    batch: tuple[str, ...]
    context: str | None
    model: str | None
    size: int = 0
    length: int = 0
    held: bool = True
    expert: str | None = None

    @classmethod
    def on(cls, mesh: Any, roles: Roles) -> "Split":
        """The roles whose axes have several devices on `mesh`."""
        wide = {axis for axis, size in mesh.shape.items() if size > 1}
        batch = tuple(axis for axis in roles.batch if axis in wide)
        context = roles.context if roles.context in wide - set(batch) else None
        model = roles.model if roles.model in wide - {*batch, context} else None
        return cls(auto(mesh), batch, context, model, expert=roles.expert if roles.expert in wide else None)

    @property
    def rows(self) -> NamedSharding:
        """The placement of an array with one entry a row."""
        return NamedSharding(self.mesh, PartitionSpec(self.batch or None))

    @property
    def ways(self) -> int:
        """Into how many parts the rows are split."""
        return math.prod(self.mesh.shape[axis] for axis in self.batch)

    def fitted(self, batch: Any) -> "Split":
        """This split, with the sizes of the arrays in `batch`."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(batch) if getattr(leaf, "shape", ())]
        if not all(isinstance(size, int) for shape in shapes for size in shape[:2]):
            shapes = []
        size = max((shape[0] for shape in shapes[:1]), default=0)
        lengths = [shape[1] for shape in shapes if len(shape) > 1 and shape[0] == size]
        return self._replace(size=size, length=max(lengths, default=0))

    def spec(self, shape: tuple[int, ...], others: Any = None) -> PartitionSpec | None:
        """The placement of an activation, if one of its dimensions looks like the batch."""
        if not self.size or not shape or not all(isinstance(size, int) for size in shape):
            return None
        spec = [others] * len(shape)
        if self.size in shape[:2] and (len(shape) != 2 or shape[0] % self.size or shape[0] == self.size):
            row = shape.index(self.size)
            spec[row] = self.batch or others
            # A loss may have cut off the last token.
            along = [
                dim
                for dim, size in enumerate(shape[: max(2, len(shape) - 1)])
                if dim != row and size > 1 and self.length - size in (0, 1)
            ]
            if self.context and along:
                spec[along[0]] = self.context
        elif len(shape) == 2 and shape[0] % self.size == 0:
            # Flattened, a device's tokens are consecutive only if it has one row.
            joined = self.context and self.size == self.ways and shape[0] == self.size * self.length
            spec[0] = (*self.batch, self.context) if joined else self.batch or others
        return None if all(entry is others for entry in spec) else PartitionSpec(*spec)

    def even_spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        """`spec` for a result, which unlike an activation must divide evenly."""
        ways = [
            math.prod(self.mesh.shape[axis] for axis in axes_in(entry)) for entry in self.spec(shape) or ()
        ]
        entries = zip(self.spec(shape) or (), ways, shape, strict=False)
        return PartitionSpec(*(None if size % parts else entry for entry, parts, size in entries))


def axes_in(entry: Any) -> tuple[str, ...]:
    """The mesh axes in a `PartitionSpec`, or in one of its entries."""
    return tuple(jax.tree.leaves(tuple(entry) if isinstance(entry, PartitionSpec) else entry))


def _shown(leaf: Any) -> Any:
    """The placement of an array. A traced one tells it only on Explicit axes."""
    is_typed = isinstance(leaf, jax.core.Tracer) and mesh_of(leaf).explicit_axes
    return jax.typeof(leaf).sharding if is_typed else sharding_of(leaf)


def observed(batch: Any, roles: Roles) -> Split | None:
    """The split that the arrays of `batch` show, if any tells its placement on a mesh."""
    shown = [at for at in map(_shown, jax.tree.leaves(batch)) if isinstance(at, NamedSharding)]
    if not shown:
        return None
    rows, sequence = (
        next((axes for at in shown if (axes := axes_in(tuple(at.spec)[dim : dim + 1]))), ()) for dim in (0, 1)
    )
    context = sequence[0] if len(sequence) == 1 and sequence[0] != roles.model else None
    return Split.on(shown[0].mesh, roles._replace(batch=rows, context=context))


def mark_short(array: Any, axes: tuple[str, ...]) -> Any:
    """`array`, noted as one whose rows `axes` do not divide. Only an activation can be split unevenly."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        _short[id(array)] = axes
        weakref.finalize(array, _short.pop, id(array), None)
    return array


def short_axes(batch: Any) -> tuple[str, ...]:
    """The axes that `mark_short` has noted for `batch`. A single row is no smaller for being split."""
    return next((_short[id(x)] for x in jax.tree.leaves(batch) if id(x) in _short and len(x) > 1), ())


def inferred(inputs: Any, roles: Roles) -> Split | None:
    """The split of a call that was told of none. Under `jit` an array tells only its mesh, and `roles` do the rest."""
    if _current.value is not None:
        return _current.value
    arrays = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array) and mesh_of(x).size > 1]
    # Under `vmap`, the dimension that is split is most likely the one that it hides.
    if not arrays or any(hasattr(x, "batch_dim") for x in arrays):
        return None
    split = observed(arrays, roles)
    if split is not None:
        return split.fitted(arrays)._replace(held=is_staging())
    return dividing(Split.on(mesh_of(arrays[0]), roles).fitted(arrays))


def dividing(split: Split) -> Split:
    """`split`, without the axes that its rows do not divide over."""
    while split.size % split.ways:
        split = split._replace(batch=split.batch[:-1])
    return split


def splitting(split: Split | None) -> AbstractContextManager[Any]:
    """The context of a call whose batch is split in this way."""
    return _current(split)


def current_split() -> Split | None:
    """How the batch of the model that is running is split. None off a mesh, and inside `shard_map`."""
    return None if jax.sharding.get_abstract_mesh().manual_axes else _current.value


def keep_batch_split(value: Any) -> Any:
    """A layer's input, held to the split of its call."""
    split = current_split() if isinstance(value, jax.core.Tracer) else None
    spec = split.spec(value.shape, PartitionSpec.UNCONSTRAINED) if split and split.held else None
    if split is None or spec is None:
        return value
    return jax.lax.with_sharding_constraint(value, NamedSharding(split.mesh, spec))
