"""Arguments and results, between PyTorch's objects and JAX's pytrees."""

import copy
import dataclasses
import enum
from collections import OrderedDict, UserDict
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from funcnn.interop.torch_import.dtypes import narrowed
from funcnn.interop.torch_import.frozen import Freezer, Recipe, Thawer
from funcnn.interop.torch_import.number import Number
from funcnn.interop.torch_import.output import Kind, Output, Static
from funcnn.interop.torch_import.tensor import array_of, wrap

_OPAQUE = (type, ModuleType, FunctionType, MethodType, enum.Enum, torch.nn.Module)


def to_torch(value: Any, seen: dict[int, Any] | None = None) -> Any:
    """`value` with tensors in place of its arrays. An array that comes twice gives one tensor."""
    seen = {} if seen is None else seen
    if isinstance(value, jax.Array | np.ndarray):
        if id(value) not in seen:
            seen[id(value)] = wrap(jnp.asarray(narrowed(value) if isinstance(value, np.ndarray) else value))
        return seen[id(value)]
    if isinstance(value, Static):
        return Thawer().thaw(value.value)
    if isinstance(value, Output):
        return _restored(value._kind, {name: to_torch(item, seen) for name, item in value._fields.items()})
    if _is_collection(value):
        return _rebuilt(value, lambda item: to_torch(item, seen))
    if _is_record(value):
        # A copy, since its class may check or convert what a constructor gets.
        record = copy.copy(value)
        fields = record if isinstance(record, dict) else vars(record)
        for name, item in list(fields.items()):
            fields[name] = to_torch(item, seen)
        return record
    return value


def to_jax(value: Any, *, static: bool = False, objects: bool = True) -> Any:
    """`value` as a pytree, with arrays in place of its tensors.

    With `static`, its other values become part of the structure, as they always do inside an `Output`. Without
    `objects`, an object that a callee may change, such as a cache, stays as it is.
    """
    if isinstance(value, torch.Tensor):
        return array_of(value)
    if type(value) is Number:
        return array_of(value.tensor)
    if _is_collection(value):
        return _rebuilt(value, lambda item: to_jax(item, static=static, objects=objects))
    if value is None or isinstance(value, jax.Array | Output | Static):
        return value
    fields = _fields(value) if objects else None
    if fields is not None:
        declared = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        kind = Kind(
            type(value).__name__, tuple(name for name in declared if name not in fields), cls=type(value)
        )
        return Output(kind, {name: to_jax(item, static=True) for name, item in fields.items()})
    if static or (objects and not isinstance(value, bool | int | float | complex | np.ndarray)):
        frozen = Freezer().freeze(value)
        return (
            Static(type(value).__name__, frozen) if isinstance(frozen, Recipe) else Static(repr(value), value)
        )
    return value


def _is_collection(value: Any) -> bool:
    return type(value) in (list, dict, OrderedDict) or (
        isinstance(value, tuple) and type(value) is not torch.Size
    )


def _is_record(value: Any) -> bool:
    """Whether this is a dataclass, a tokenizer's batch or the like, with arrays in it."""
    is_object = dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace | UserDict)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {}) if is_object else {}
    leaves = jax.tree.leaves(list(fields.values()))
    return any(isinstance(leaf, jax.Array | np.ndarray) or _is_record(leaf) for leaf in leaves)


def _rebuilt(collection: Any, convert: Any) -> Any:
    kind = type(collection)
    if isinstance(collection, dict):
        return kind((key, convert(item)) for key, item in collection.items())
    if hasattr(kind, "n_fields"):  # what `torch.max` and its like return
        return Output(
            Kind(kind.__name__, (), True, kind),
            {n: convert(getattr(collection, n)) for n in kind.__match_args__},
        )
    return getattr(kind, "_make", kind)(map(convert, collection))


def _fields(value: Any) -> Mapping[str, Any] | None:
    """What an object holds, unless it is a setting such as a configuration."""
    if isinstance(value, dict):
        return value
    if isinstance(value, _OPAQUE) or not hasattr(value, "__dict__") or hasattr(value, "to_json_string"):
        return None
    return vars(value)


def _restored(kind: Kind, fields: dict[str, Any]) -> Any:
    if kind.cls is None:
        return SimpleNamespace(**fields)
    if kind.is_tuple:
        return kind.cls(fields.values())
    if issubclass(kind.cls, dict):
        by_name = dataclasses.is_dataclass(kind.cls)
        return kind.cls(**fields) if by_name else kind.cls(fields)
    instance = kind.cls.__new__(kind.cls)
    vars(instance).update(fields)
    return instance
