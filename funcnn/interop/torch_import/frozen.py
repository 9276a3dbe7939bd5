"""A module's settings as immutable values that hold no tensor and no module, and back again.

Hooks, closures and configurations may refer to the module's own parts. Those references become names, so
that a call reaches its own arrays and not the original's weights.
"""

import dataclasses
import enum
import functools
import io
import logging
import random
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from jax import Array
from jax.typing import DTypeLike

from funcnn.interop.torch_import.dtypes import from_numpy, narrowed, to_numpy
from funcnn.interop.torch_import.errors import refusal

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_SHARED = (type, ModuleType, enum.Enum, logging.Logger, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_DRAW = "Use PyTorch's functions, such as torch.rand, which draw from the call's rng."


@dataclass(frozen=True, repr=False)
class Constant:
    """The values of a tensor or array. As an initialiser, it gives them back."""

    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, values: np.ndarray) -> "Constant":
        return cls(values.tobytes(), values.shape, values.dtype)

    def values(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __call__(self, rng: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return narrowed(self.values())


@dataclass(frozen=True)
class Reference:
    """One of the imported module's submodules, or a parameter or buffer of it."""

    module: str
    leaf: str | None = None


@dataclass(frozen=True)
class Missing:
    """Something whose contents are left behind: what it is, and what to do if `forward` needs it."""

    reason: str
    fix: str = "Register it as a submodule, parameter or buffer of the module that is imported and called."


@dataclass(frozen=True, repr=False)
class Recipe:
    """`build(*parts)`, once the parts are thawed."""

    build: Callable[..., Any]
    parts: tuple[Any, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.parts)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.build, self.parts)


class Kept:
    """An object that is shared with the original module, such as a function."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kept) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (isinstance(self.value, Hashable) and self.value == other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


class Freezer:
    """Freezes values that may refer to the parts of `root`.

    Attributes:
        owned: The ids of the lists, dicts and objects in the modules' attributes, and of their recipes.
        memory: Where the trained parameters lie.
        has_links: Whether a value has referred to a module, or to something that another value holds too.
    """

    def __init__(self, root: torch.nn.Module | None = None) -> None:
        self.done: dict[int, Any] = {}
        self.alive: list[Any] = []
        self.owned: set[int] = set()
        self.memory: set[int] = set()
        self.has_links = False
        for name, module in reversed(list(root.named_modules())) if root is not None else ():
            self.done[id(module)] = Reference(name)
            leaves = (module._parameters | module._buffers).items()
            self.done |= {id(tensor): Reference(name, key) for key, tensor in leaves if tensor is not None}
            self.memory |= {_address(p) for p in module.parameters(recurse=False) if p.requires_grad}
            self._own(vars(module))

    def _own(self, value: Any) -> None:
        if isinstance(value, dict | list | deque | set) and id(value) not in self.owned:
            self.owned.add(id(value))
            for item in value.values() if isinstance(value, dict) else value:
                self._own(item)
        elif hasattr(value, "__dict__") and not callable(value) and not isinstance(value, torch.Tensor):
            self.owned.add(id(value))

    def freeze(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self.done:
            self.has_links |= self._refers(self.done[id(value)])
        else:
            self.alive.append(value)
            self.done[id(value)] = Kept(value)  # what a cycle sees
            self.done[id(value)] = self._freeze(value)
            if id(value) in self.owned and isinstance(self.done[id(value)], Recipe):
                self.owned.add(id(self.done[id(value)]))
        return self.done[id(value)]

    def _refers(self, frozen: Any) -> bool:
        """Whether this holds something that each call has its own of."""
        if isinstance(frozen, Recipe):
            return id(frozen) in self.owned or any(map(self._refers, frozen.parts))
        return isinstance(frozen, Reference)

    def _recipe(self, build: Callable[..., Any], *parts: Any) -> Recipe:
        return Recipe(build, tuple(map(self.freeze, parts)))

    def _freeze(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.nn.Module):
            if next(value.parameters(), None) is not None or next(value.buffers(), None) is not None:
                return Missing(f"a {kind.__name__} that is not a registered submodule")
        elif isinstance(value, torch.Tensor):
            if value.requires_grad or value.is_meta:
                return Missing("a tensor that has no values or needs a gradient, and is not registered")
            if _address(value) and _address(value) in self.memory:
                return Missing(
                    "a tensor that shares a parameter's memory", "Take it from the parameter in forward."
                )
            return Recipe(_tensor, (Constant.of(to_numpy(value)),))
        if isinstance(value, torch.utils.hooks.RemovableHandle):
            return Missing("the handle of a hook", "Remove the hook before the import, or add it in forward.")
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            return Missing("a random generator of its own, whose draw a compiled program would repeat", _DRAW)
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return Missing("an iterator, which a compiled program would not advance", "Pass its item in.")
        if isinstance(value, np.ndarray) and value.dtype != object:
            return Recipe(_array, (Constant.of(value),))
        if isinstance(value, _SHARED):
            return Kept(value)
        if kind in (list, tuple, set, frozenset) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = sorted(value, key=repr) if kind in (set, frozenset) else value
            return self._recipe(_collection, kind, *items)
        if kind in (dict, OrderedDict):
            return self._recipe(_mapping, kind, *(part for item in value.items() for part in item))
        if kind is defaultdict:
            return self._recipe(defaultdict, value.default_factory, dict(value))
        if kind is deque:
            return self._recipe(deque, list(value), value.maxlen)
        if kind is functools.partial:
            return self._recipe(_partial, value.func, value.args, value.keywords)
        if kind is MethodType:
            return self._recipe(MethodType, value.__func__, value.__self__)
        if kind is weakref.ref and value() is not None:
            return self._recipe(weakref.ref, value())
        if kind is FunctionType:
            return self._function(value)
        return self._object(value)

    def _function(self, function: FunctionType) -> Any:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        parts = [self.freeze(part) for part in (function.__defaults__, function.__kwdefaults__, *cells)]
        if not any(map(self._refers, parts)):
            return Kept(function)
        # Whatever else it closes over stays shared: a hook may fill a list of its author's.
        parts[2:] = [
            part if self._refers(part) else Kept(cell) for part, cell in zip(parts[2:], cells, strict=True)
        ]
        return Recipe(_closure, (Kept(function.__code__), Kept(function.__globals__), *parts))

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if not hasattr(value, "__dict__") or kind.__new__ not in (object.__new__, SimpleNamespace.__new__):
            return Kept(value)
        recipe = self._recipe(_instance, kind, dict(vars(value)))
        is_data = dataclasses.is_dataclass(kind) or isinstance(value, SimpleNamespace | torch.nn.Module)
        is_plain = not any(isinstance(part, Kept) for part in recipe.parts[1].parts[1:])
        return (
            recipe if is_data or is_plain or hasattr(kind, "to_dict") or self._refers(recipe) else Kept(value)
        )


def _address(tensor: torch.Tensor) -> int:
    """Where a tensor's memory starts, or 0 if it has none."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


class Absent:
    """Stands for something that an imported module cannot reach, and raises when it is used."""

    def __init__(self, missing: Missing) -> None:
        self._missing = missing

    def _raise(self, *args: Any, **kwargs: Any) -> Any:
        raise refusal(f"forward uses {self._missing.reason}.", self._missing.fix)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._raise()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        return next(leaf for leaf in leaves if isinstance(leaf, cls))._raise()

    __call__ = __next__ = __getitem__ = __add__ = __mul__ = __matmul__ = __sub__ = __truediv__ = _raise


class Thawer:
    """Makes fresh values, with the parts of `modules` in place of references. Shared values stay shared."""

    def __init__(self, modules: Mapping[str, Any] | None = None) -> None:
        self.modules = modules or {}
        self.done: dict[int, Any] = {}

    def thaw(self, frozen: Any) -> Any:
        if isinstance(frozen, Recipe):
            if id(frozen) not in self.done:
                self.done[id(frozen)] = frozen.build(*map(self.thaw, frozen.parts))
            return self.done[id(frozen)]
        if isinstance(frozen, Reference):
            module = self.modules.get(frozen.module)
            if module is None:
                return Absent(
                    Missing(f"the module {frozen.module!r}, which is outside the one that was called")
                )
            return module if frozen.leaf is None else (module._parameters | module._buffers)[frozen.leaf]
        if isinstance(frozen, Missing):
            return Absent(frozen)
        return frozen.value if isinstance(frozen, Kept) else frozen


def _tensor(constant: Constant) -> torch.Tensor:
    return from_numpy(constant.values()).clone()


def _array(constant: Constant) -> np.ndarray:
    return constant.values().copy()


def _collection(kind: Any, *items: Any) -> Any:
    return getattr(kind, "_make", kind)(items)


def _mapping(kind: Any, *parts: Any) -> Any:
    return kind(zip(parts[::2], parts[1::2], strict=True))


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def _closure(code: Any, namespace: Any, defaults: Any, keyword_defaults: Any, *cells: Any) -> Any:
    function = FunctionType(code, namespace, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__ = keyword_defaults
    return function


def _instance(kind: Any, attributes: dict[str, Any]) -> Any:
    instance = kind.__new__(kind)
    vars(instance).update(attributes)
    return instance
