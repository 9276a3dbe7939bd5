"""What a module may hold. Nothing that has arrays can hide from `init`, state dicts and rewrites."""

import dataclasses
import functools
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from funcnn.core.leaves import Leaf, Parametrized
from funcnn.core.node import Node, seal


def adopt(label: str, value: Any) -> Any:
    """Checks the attribute `label`, and turns a list, tuple or dict of modules into a container."""
    if isinstance(value, Node):
        if "_fn_building" in vars(value):
            raise TypeError(f"{label} refers back to a module that contains it. A model must be a tree.")
        seal(value)
        return value
    if isinstance(value, Leaf):
        return value
    if _modules_in(value):
        return adopt(label, as_container(value))
    for item in _contents(value, set()):
        if isinstance(item, Node | Leaf):
            raise TypeError(
                f"{label} hides a {type(item).__name__} inside a {type(value).__name__}. Assign each Param and "
                "Buffer to its own attribute, or use fn.ParameterList or fn.ParameterDict. Keep modules in a "
                "list, tuple or dict that holds only modules."
            )
        if isinstance(item, Parametrized):
            item.refuse(f"tie {label} to")
        if _is_array(item):
            raise TypeError(
                f"{label} holds an array, and a model holds none. Declare it with fn.Param or fn.Buffer, "
                "compute it in forward, or keep a few numbers as a tuple."
            )
        if _is_foreign_layer(item):
            raise TypeError(
                f"{label} holds a {type(item).__module__}.{type(item).__name__}, whose weights funcnn would never "
                "train or save. Use funcnn's layer, or convert it with fn.interop.from_torch or from_flax."
            )
        if isinstance(item, Iterator):
            raise TypeError(f"{label} holds an iterator, which can be read only once. Make it a list.")
    return value


def _modules_in(value: Any) -> int | None:
    """How many modules a plain collection holds, nested and with gaps. None if it holds anything else."""
    if value is None or isinstance(value, Node):
        return int(value is not None)
    if not isinstance(value, dict) and type(value) not in (list, tuple):
        return None
    counts: list[Any] = [_modules_in(item) for item in (value.values() if isinstance(value, dict) else value)]
    return None if None in counts else sum(counts)


@functools.singledispatch
def as_container(value: Any) -> Any:
    """The module that stands for a plain collection of modules. Each container registers the types that it takes."""
    return value


def _is_foreign_layer(value: Any) -> bool:
    """By name, so that no other library is imported."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__}
    return any((library, "Module") in bases for library in ("torch", "flax", "equinox"))


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return isinstance(value, jax.Array) or hasattr(type(value), "__dlpack__")


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """`value`, and everything inside it."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    inner: Any = ()
    if isinstance(value, Mapping):
        inner = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque | MappingView):
        inner = value
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        inner = [value.__self__]
    elif isinstance(value, SimpleNamespace):
        inner = vars(value).values()
    elif dataclasses.is_dataclass(type(value)):
        inner = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif not isinstance(value, type | ModuleType | FunctionType):
        # Other libraries' objects, such as a tokenizer, may keep arrays of their own.
        inner = [item for item in getattr(value, "__dict__", {}).values() if isinstance(item, Node | Leaf)]
    for item in inner:
        yield from _contents(item, seen)
