"""What `forward` leaves in attributes, such as an auxiliary loss, for the rest of the same `apply` to read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jax.extend.core import get_opaque_trace_state

from funcnn.core.scope import Scope
from funcnn.interop.torch_import.cells import Cell
from funcnn.interop.torch_import.dtypes import to_array
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.frozen import Absent, Missing
from funcnn.interop.torch_import.number import Number
from funcnn.interop.torch_import.schemas import map_tensors
from funcnn.interop.torch_import.stand_ins import Part, StandIns
from funcnn.interop.torch_import.tensor import Spec, Traced, read

_FIX = "Return it from forward, or read it in the same call: model.run_torch(lambda m, x: (m(x), m.{}), x)."
_UNKNOWN = object()


@dataclass
class _Value:
    """A tensor as it was when the call ended."""

    value: Any
    dtype: torch.dtype
    is_number: bool

    def restored(self) -> Any:
        spec = Spec.dense(self.value.shape, self.dtype)
        is_real = isinstance(self.value, torch.Tensor)
        tensor = Traced(Cell(self.value, spec.strides, False), spec, not is_real)
        return Number(tensor) if self.is_number else tensor


class Leftover(NamedTuple):
    """An attribute's value, the method that left it, and the JAX trace outside which it means nothing."""

    value: Any
    entry: Any
    trace: Any

    def is_known(self) -> bool:
        return self.value is not _UNKNOWN and self.trace == get_opaque_trace_state()


def taken(attributes: Iterable[tuple[Part, str]], entry: Any) -> dict[Any, Leftover]:
    """The present values of these attributes, by their modules' paths and their names."""
    found = {}
    for part, name in attributes:
        value = _table(part, name)[name]
        copy = map_tensors(_value, value, torch.Tensor | Number) if _is_data(value) else _UNKNOWN
        found[part.scope.path, name] = Leftover(copy, entry, get_opaque_trace_state())
    return found


def inherited(scope: Scope, entry: Any) -> dict[Any, Any]:
    """What earlier calls left for this one. A method does not depend on what it left itself: `hidden_state` checks."""
    return {
        key: left.value if left.is_known() else _UNKNOWN
        for key, left in scope.frame.leftovers.items()
        if left.is_known() or left.entry != entry
    }


def restore(stand_ins: StandIns, values: dict[Any, Any]) -> None:
    """Gives the stand-ins what `inherited` found."""
    parts = {part.scope.path: part for part in stand_ins.parts.values()}
    for (path, name), value in values.items():
        if path not in parts:
            continue
        table = _table(parts[path], name)
        old, new = table.get(name), map_tensors(_Value.restored, value, _Value)
        # A hook may hold the same list or dict.
        if type(old) is type(new) is list:
            old[:] = new
        elif type(old) is type(new) is dict:
            old.clear()
            old.update(new)
        else:
            table[name] = Absent(Missing(_lost(name), _FIX.format(name))) if new is _UNKNOWN else new


def as_arrays(left: Leftover, name: str) -> Any:
    """An attribute's value for JAX code."""
    if not left.is_known():
        raise refusal(f"this reads {_lost(name)}.", _FIX.format(name))
    return map_tensors(lambda each: to_array(each.value), left.value, _Value)


def _lost(name: str) -> str:
    return f"the attribute {name!r}, in which an earlier call left an object, or a value from a branch or transform"


def _table(part: Part, name: str) -> dict[str, Any]:
    return part.stand_in._buffers if name in part.stand_in._buffers else vars(part.stand_in)


def _value(value: Any) -> _Value:
    tensor = value.tensor if type(value) is Number else value
    return _Value(read(tensor), tensor.dtype, tensor is not value)


def _is_data(value: Any, depth: int = 4) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        return depth > 0 and all(_is_data(item, depth - 1) for item in items)
    return value is None or isinstance(value, torch.Tensor | int | float | str | torch.dtype | torch.device)
