"""Restoring a leaf that tensor parallelism stores in another layout than the one that was saved."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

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
from funcnn.optim.factored import FACTORS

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


def factor_of(slot: Slot, buffer: str) -> Slot:
    """How Adafactor stores one of `FACTORS` for the weight in `slot`."""
    shape, layout = list(slot.leaf.shape), slot.leaf.layout
    averaged = len(shape) + FACTORS[buffer]
    shape[averaged] = 1
    if isinstance(layout, AxisLayout) and layout.axis == averaged:
        layout = Fused(averaged, (1,), 1) if isinstance(layout, Fused) else None
    return Slot(slot.leaf.with_(shape=shape, layout=layout), slot.paths)


def forms_in(model: Module | None, shapes: Iterable[tuple[LeafPath, Any]]) -> dict[LeafPath, Form]:
    """The form of each leaf that has the name and the shape of one of the model's, or of its moments."""
    table = {} if model is None else {slot.name: slot for slot in slots(model).values()}
    forms = {}
    for path, shape in shapes:
        # The values of an encoded leaf are one level further down.
        names = (".".join(map(str, path[start:stop])) for stop in (None, -1) for start in range(len(path)))
        slot = next((table[name] for name in names if name in table), None)
        for buffer in FACTORS.keys() & path:
            if slot is not None and slot.shape != tuple(shape) and len(slot.leaf.shape) > 1:
                slot = factor_of(slot, buffer)
        if slot is not None and slot.shape == tuple(shape) and (form := _form_of(slot)):
            forms[path] = form
    return forms


def record_forms(model: Module | None, records: list[Record]) -> None:
    """Adds its form to the record of each leaf that has a layout."""
    forms = forms_in(model, ((tuple(record["path"]), record.get("shape", ())) for record in records))
    for record in records:
        if (form := forms.get(tuple(record["path"]))) and form.layout:
            record["form"] = form.as_json()


class Guesses:
    """The padded vocabularies that neither a manifest nor a model describes, and what their values show.

    A weight's zeros must start exactly where the vocabulary is taken to end. A new bias, or the moments of a token
    that never came, are zero before that too, so they go with a weight of the same sizes.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str, int, int], str] = {}
        self._shown: set[tuple[str, int, int]] = set()

    def note(self, whose: str, name: str, form: Form, array: Any) -> None:
        """Takes `array`, which may be abstract, to have the padded `form`. Raises if it has values in the padding."""
        axis = cast(Padded, form.layout).axis
        key = whose, form.shape[axis], form.stored[axis]
        self._names.setdefault(key, name)
        if isinstance(array, np.ndarray) or (isinstance(array, jax.Array) and not array.is_deleted()):
            is_blank, ends_there = _edge(array, axis, form.shape[axis])
            if not is_blank:
                raise self._error(name, key, "the rest is not padding")
            self._shown |= {key} if ends_there else set()

    def check(self) -> None:
        """Raises unless each guess has been shown to be right."""
        for key, name in self._names.items():
            if key not in self._shown:
                raise self._error(name, key, "nothing shows that just the rest is padding")

    def _error(self, name: str, key: tuple[str, int, int], cause: str) -> ValueError:
        whose, tokens, size = key
        error = ValueError(
            f"the saved {name} differs from `like`: {tokens} entries were expected where {whose} has {size}, "
            f"and {cause}."
        )
        error.add_note(HINT)
        return error


@on_auto_axes
def _edge(array: Any, axis: int, end: int) -> tuple[Any, Any]:
    """Whether all from `end` on is one value, such as an optimizer starts from, and whether zeros start just there."""
    last, padding = (array[(*[slice(None)] * axis, part)] for part in (slice(end - 1, end), slice(end, None)))
    return padding.min() == padding.max(), (padding == 0).all() & (last != 0).any()


def conversion(
    record: Record, like: Any, wanted: Form | None, guesses: Guesses
) -> Callable[[np.ndarray], np.ndarray] | None:
    """What makes an array like `like`, whose form is `wanted` if that is known, from the saved one."""
    if record["kind"] != "array" or not hasattr(like, "shape"):
        return None
    name, saved, shapes = show(record["path"]), _recorded(record), (tuple(record["shape"]), tuple(like.shape))
    if shapes[0] == shapes[1] and (saved is None or wanted is None or saved == wanted):
        return None
    note = None
    if saved is None:
        saved = _padded(wanted.shape if wanted else shapes[1], shapes[0]) or Form(shapes[0])
        note = saved.layout and functools.partial(guesses.note, "the step", name, saved)
    if wanted is None:
        wanted = _padded(saved.shape, shapes[1], like) or Form(shapes[1])
        if wanted.layout:
            guesses.note("`like`", name, wanted, like)
    if saved.shape != wanted.shape:
        if shapes[0] == shapes[1]:
            raise ValueError(f"{name} was saved for shape {saved.shape}, not {wanted.shape}.")
        return None
    return functools.partial(_converted, saved, wanted, note)


def _padded(logical: Shape, stored: Shape, like: Any = None) -> Form | None:
    """The form of a padded vocabulary, if the shapes and the placement of `like` are those of one."""
    axes = [axis for axis, sizes in enumerate(zip(logical, stored, strict=False)) if sizes[0] != sizes[1]]
    if len(logical) != len(stored) or len(axes) != 1 or 0 in logical:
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
    return Form(logical, Padded(axis, size))


def _converted(saved: Form, wanted: Form, note: Any, array: np.ndarray) -> np.ndarray:
    if note:
        note(array)
    logical = array if saved.layout is None else saved.layout.unpack(array, saved.shape)
    if wanted.layout is None:
        return np.ascontiguousarray(logical)
    stored = np.zeros(wanted.stored, array.dtype)
    for target, source in wanted.layout.pieces(wanted.shape, tuple(slice(0, size) for size in stored.shape)):
        stored[target] = logical[source].reshape(stored[target].shape)
    return stored
