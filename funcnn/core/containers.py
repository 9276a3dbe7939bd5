"""Modules that hold other modules, or parameters: by position, by key, or without a path segment."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import FrozenInstanceError
from typing import TYPE_CHECKING, Any, ClassVar, Self

from funcnn.core.adoption import as_container
from funcnn.core.leaves import Param, Parametrized
from funcnn.core.module import Module
from funcnn.core.node import MAY_HIDE, altered, attributes
from funcnn.core.paths import Path, suggestion


class Container(Module):
    """Named members. As in PyTorch it can grow after `__init__`, but only until it joins a model or is used."""

    _kind: ClassVar[Any] = Module

    def __init__(self) -> None:
        vars(self)["_fn_growing"] = True

    def _members(self) -> list[str]:
        """Members are the submodules, or parameters, and gaps. A subclass may keep settings beside them."""
        return [
            name
            for name, value in attributes(self).items()
            if isinstance(value, self._kind) or (value is None and name.isdigit())
        ]

    def _add(self, name: str, module: Any) -> None:
        kind = type(self).__name__
        if not {"_fn_growing", "_fn_building"} & vars(self).keys():
            raise FrozenInstanceError(f"this {kind} is in use and frozen. Build a new one from its members.")
        is_key = isinstance(name, str) and name and "." not in name
        if not is_key or (hasattr(type(self), name) and name not in MAY_HIDE):
            raise ValueError(
                f"{kind} cannot use the key {name!r}: a key is a string without dots that names no method."
            )
        module = self._fn_adopt(name, module)
        if module is not None and not isinstance(module, self._kind):
            if self._kind is not Module:
                raise TypeError(f"{kind} holds fn.Params, got a {type(module).__name__} at {name!r}.")
            fix = (
                "Use a ParameterList or ParameterDict" if isinstance(module, Param) else "Wrap it in a Module"
            )
            if isinstance(module, type):
                fix = f"Call the class: {module.__name__}(...)"
            raise TypeError(f"{kind} holds funcnn modules, got {module!r} at {name!r}. {fix}.")
        vars(self)[name] = module

    def __len__(self) -> int:
        return len(self._members())


class Indexed(Container):
    """Members by position."""

    def append(self, module: Module | Param | None) -> Self:
        """Adds a member at the end, while the model is being built."""
        name = str(len(self))
        if name in vars(self):
            raise ValueError(
                f"this {type(self).__name__} already has a module named {name!r}, as a slice keeps its names. "
                "Number them afresh with Sequential(*modules)."
            )
        self._add(name, module)
        return self

    def extend(self, modules: Iterable[Module | Param | None]) -> Self:
        """Adds members at the end, while the model is being built."""
        for module in list(modules):
            self.append(module)
        return self

    __iadd__ = extend

    def _slice(self, names: list[str]) -> Any:
        return ModuleList(getattr(self, name) for name in names)

    def __getitem__(self, index: int | slice) -> Any:
        names = self._members()
        if isinstance(index, slice):
            return altered(self._slice(names[index]), {"_fn_mode": self._fn_mode})
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of {len(names)}.")
        return getattr(self, names[index])

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._members())


class ModuleList(Indexed):
    """Modules under the keys "0", "1" and so on. A list or tuple assigned in `__init__` becomes one."""

    def __init__(self, modules: Iterable[Module | None] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class ParameterList(Indexed):
    """`Param`s under the keys "0", "1" and so on. In `forward` it yields their arrays."""

    _kind = Param | Parametrized

    def __init__(self, values: Iterable[Param | None] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        values = [getattr(self, name) for name in self._members()[index]]
        return values if "_fn_scope" in vars(self) else ParameterList(values)


class Keyed(Container):
    """Members by name."""

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Adds members, while the model is being built."""
        for name, member in dict(modules).items():
            self[name] = member

    def keys(self) -> list[str]:
        """The names."""
        return [name for name, value in attributes(self).items() if isinstance(value, self._kind | None)]

    _members = keys

    def values(self) -> list[Any]:
        """The members."""
        return [getattr(self, name) for name in self]

    def items(self) -> list[tuple[str, Any]]:
        """The (name, member) pairs."""
        return [(name, getattr(self, name)) for name in self]

    def __setitem__(self, name: str, member: Module | Param | None) -> None:
        self._add(name, member)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            what = "module" if self._kind is Module else "parameter"
            raise KeyError(f"no {what} is named {name!r}.{suggestion(str(name), self)}")
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())


class ModuleDict(Keyed):
    """Modules by name, in insertion order. A dict assigned in `__init__` becomes one."""

    def __init__(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__()
        self.update(modules or {})


class ParameterDict(Keyed):
    """`Param`s by name. In `forward` it gives their arrays.

    As in PyTorch, a plain dict is added in the order of its sorted keys, and anything else in its own order.
    """

    _kind = Param | Parametrized

    def __init__(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__()
        self.update(parameters or {})

    def update(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Adds parameters, while the model is being built."""
        is_plain = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        super().update(sorted(dict(parameters).items()) if is_plain else parameters)

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter `key`, or `default` if there is none."""
        return getattr(self, key) if key in self else default


@as_container.register
def _as_list(modules: list | tuple) -> ModuleList:
    return ModuleList(map(as_container, modules))


@as_container.register
def _as_dict(modules: dict) -> ModuleDict:
    return ModuleDict({name: as_container(module) for name, module in modules.items()})


class Wrapper(Module):
    """Adds behaviour to `module` without adding a path segment. Other attributes are the module's."""

    def __init__(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} takes a funcnn module, got {type(module).__name__}.")
        self.module: Any = module

    def _fn_segments(self, name: str) -> Path:
        return () if name == "module" else (name,)

    def _fn_entry(self, method: str) -> Callable[..., Any]:
        if method == "forward":
            self.module._fn_entry(method)  # it gets the arguments
        return super()._fn_entry(method)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith(("__", "_fn_")) or "module" not in vars(self):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
            return getattr(self.module, name)
