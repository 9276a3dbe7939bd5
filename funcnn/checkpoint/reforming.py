"""Restoring a leaf that tensor parallelism stores in another layout than the one that was saved."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from funcnn.checkpoint.files import is_sizes
from funcnn.checkpoint.placing import requested_sharding
from funcnn.checkpoint.snapshot import LeafPath, show
from funcnn.core import Module
from funcnn.core.explicit import on_auto_axes
from funcnn.core.forms import Shape
from funcnn.core.slots import Slot, slots
from funcnn.core.split import axes_in
from funcnn.layers.layouts import VOCABULARY_MULTIPLE, AxisLayout, Fused, Padded

Record = dict[str, Any]

HINT = (
    "If only one of the two runs is tensor-parallel, save and restore with Manager(folder, model=model). For a step "
    "that was saved without it, parallelize over a model axis of size 1, which keeps the stored forms."
)


class Form(NamedTuple):
    """A logical shape, with the dimensions of any `Scan`, and its layout."""

    shape: Shape
    layout: AxisLayout | None = None

    @property
    def stored(self) -> Shape:
        return self.shape if self.layout is None else self.layout.shape(self.shape)

    def as_json(self) -> Record:
        """The `form` of a leaf in the manifest."""
        parts = {"parts": list(self.layout.parts)} if isinstance(self.layout, Fused) else {}
        return {"shape": list(self.shape), "axis": self.layout and self.layout.axis, **parts}


def _recorded(record: Record) -> Form | None:
    """The form that the manifest gives a leaf, if it gives one that fits."""
    found = record.get("form")
    if not isinstance(found, dict) or not is_sizes(found.get("shape")):
        return None
    form, axis, parts = Form(tuple(found["shape"])), found.get("axis"), found.get("parts", [])
    if type(axis) is int and 0 <= axis < min(len(form.shape), len(record["shape"])):
        if is_sizes(parts) and sum(parts) == form.shape[axis] > 0:
            form = Form(form.shape, Fused(axis, tuple(parts), 1))
        elif record["shape"][axis] > form.shape[axis]:
            form = Form(form.shape, Padded(axis, record["shape"][axis]))
    return form if form.stored == tuple(record["shape"]) else None


def _form_of(slot: Slot) -> Form | None:
    layout = slot.leaf.layout
    if isinstance(layout, Fused | Padded):
        layout = dataclasses.replace(layout, axis=layout.axis + len(slot.stack))
        layout = dataclasses.replace(layout, shards=1) if isinstance(layout, Fused) else layout
        return Form(slot.stack + slot.leaf.shape, layout)
    return Form(slot.shape) if layout is None else None


def forms_in(model: Module | None, shapes: Iterable[tuple[LeafPath, Any]]) -> dict[LeafPath, Form]:
    """The form of each leaf that has the name and the shape of one of the model's, as its moments do."""
    table = {} if model is None else {slot.name: slot for slot in slots(model).values()}
    forms = {}
    for path, shape in shapes:
        # The values of an encoded leaf are one level further down.
        names = (".".join(map(str, path[start:stop])) for stop in (None, -1) for start in range(len(path)))
        slot = next((table[name] for name in names if name in table), None)
        if slot is not None and slot.shape == tuple(shape) and (form := _form_of(slot)):
            forms[path] = form
    return forms


def record_forms(model: Module | None, records: list[Record]) -> None:
    """Adds its form to the record of each leaf that has a layout."""
    forms = forms_in(model, ((tuple(record["path"]), record.get("shape", ())) for record in records))
    for record in records:
        if (form := forms.get(tuple(record["path"]))) and form.layout:
            record["form"] = form.as_json()


def conversion(record: Record, like: Any, wanted: Form | None) -> Callable[[np.ndarray], np.ndarray] | None:
    """What makes an array like `like`, whose form is `wanted` if that is known, from the saved one."""
    if record["kind"] != "array" or not hasattr(like, "shape"):
        return None
    saved, shapes = _recorded(record), (tuple(record["shape"]), tuple(like.shape))
    if shapes[0] == shapes[1] and (saved is None or wanted is None or saved == wanted):
        return None
    is_guess = saved is None and shapes[0] != (wanted.shape if wanted else None)
    if saved is None:
        logical = wanted.shape if wanted else shapes[1]
        saved = _padded(logical, shapes[0]) or Form(shapes[0])
    if wanted is None:
        wanted = _padded(saved.shape, shapes[1], like) or Form(shapes[1])
    if saved.shape != wanted.shape:
        if shapes[0] == shapes[1]:
            raise ValueError(f"{show(record['path'])} was saved for shape {saved.shape}, not {wanted.shape}.")
        return None
    return functools.partial(_converted, show(record["path"]), saved, wanted, is_guess)


def _padded(logical: Shape, stored: Shape, like: Any = None) -> Form | None:
    """The form of a padded vocabulary, if the shapes, and the placement and values of `like`, are those of one."""
    axes = [axis for axis, sizes in enumerate(zip(logical, stored, strict=False)) if sizes[0] != sizes[1]]
    if len(logical) != len(stored) or len(axes) != 1:
        return None
    axis, size = axes[0], stored[axes[0]]
    if size < logical[axis] or size % VOCABULARY_MULTIPLE:
        return None
    if like is not None:
        at = requested_sharding(like)
        names = axes_in(tuple(at.spec)[axis : axis + 1]) if isinstance(at, NamedSharding) else ()
        ways = math.prod(at.mesh.shape[name] for name in names) if isinstance(at, NamedSharding) else 1
        if not names or size - logical[axis] >= math.lcm(VOCABULARY_MULTIPLE, ways):
            return None
        if isinstance(like, jax.Array) and not like.is_deleted() and not _is_blank(like, axis, logical[axis]):
            return None
    return Form(logical, Padded(axis, size))


@on_auto_axes
def _is_blank(array: Any, axis: int, start: int) -> Any:
    """Whether all from `start` on is one value: zero in a weight, and what an optimizer starts from in a moment."""
    padding = array[(*[slice(None)] * axis, slice(start, None))]
    return padding.min() == padding.max()


def _converted(name: str, saved: Form, wanted: Form, is_guess: bool, array: np.ndarray) -> np.ndarray:
    if is_guess and isinstance(saved.layout, Padded):
        axis = saved.layout.axis
        if not _is_blank(array, axis, saved.shape[axis]):
            raise ValueError(
                f"{name} differs from `like`: saved shape {array.shape}, `like` has {wanted.stored}."
            )
    logical = array if saved.layout is None else saved.layout.unpack(array, saved.shape)
    if wanted.layout is None:
        return np.ascontiguousarray(logical)
    stored = np.zeros(wanted.stored, array.dtype)
    for target, source in wanted.layout.pieces(wanted.shape, tuple(slice(0, size) for size in stored.shape)):
        stored[target] = logical[source].reshape(stored[target].shape)
    return stored
