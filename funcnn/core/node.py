"""The description half of a module: a frozen tree that compares by structure, pickles and prints."""

import functools
import inspect
import re
import textwrap
from abc import ABCMeta
from collections.abc import Callable, Hashable, Iterator
from dataclasses import FrozenInstanceError
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from funcnn.core.leaves import Buffer, Leaf, Param, Parametrized
from funcnn.core.paths import Path, suggestion
from funcnn.core.spellings import OF_MODULES, refuse_dropped
from funcnn.core.split import Roles
from funcnn.core.structure import fingerprint

T = TypeVar("T")
N = TypeVar("N", bound="Node")


# The arguments that a module remembers, by position or name, so that `with_` can run its `__init__` again.
_PLAIN = (int, float, type(None))
# The methods that an attribute may hide, since the library never calls them.
MAY_HIDE = ("parameters", "named_parameters")


class Mode(NamedTuple):
    """What `eval_mode`, `autocast`, `capture` and `Plan.attach` have asked of one module."""

    pinned: bool = False
    autocast: Any = None
    captured: bool = False
    roles: Roles | None = None


class _Freezing(ABCMeta):
    """Freezes an instance when its outermost `__init__` returns."""

    # A type checker that saw this would take every module's type from it, and check no constructor.
    if not TYPE_CHECKING:

        def __call__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            refuse_dropped(cls, args, kwargs)
            node: Any = object.__new__(cls)
            vars(node)["_fn_building"] = True
            node.__init__(*args, **kwargs)
            del vars(node)["_fn_building"]
            given = [*enumerate(args), *kwargs.items()]
            vars(node)["_fn_given"] = {key: value for key, value in given if isinstance(value, _PLAIN)}
            vars(node).update({name: node._fn_adopt(name, value) for name, value in attributes(node).items()})
            return node

    @property
    def __signature__(cls) -> inspect.Signature:
        # Without this, `help` and editors would show the signature of `__call__` above.
        parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        return inspect.Signature(list(parameters.values())[1:])


class Node(metaclass=_Freezing):
    """A frozen set of attributes. Names that start with `_fn_` are the library's own."""

    _fn_mode = Mode()

    def __init__(self) -> None:
        pass

    def _fn_adopt(self, name: str, value: Any) -> Any:
        """Checks an attribute, and returns it in the form to keep."""
        raise NotImplementedError

    def _fn_segments(self, name: str) -> Path:
        """What the child in attribute `name` adds to the path."""
        return (name,)

    def with_(self, **changes: Any) -> Self:
        """A copy with attributes changed. It shares its other parameters with the original.

        Settings that `__init__` derives from a changed one follow it. A change that would need other parameters or
        children, such as to `out_features`, raises.
        """
        known = attributes(self)
        for name in changes.keys() - known.keys():
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{suggestion(name, known)}")
        for name in changes:
            if isinstance(known[name], Parametrized):
                known[name].refuse("replace")
        changes = {name: self._fn_adopt(name, value) for name, value in changes.items()}
        return altered(self, changes | _consequences(self, changes))

    def __setattr__(self, name: str, value: Any) -> None:
        self._fn_check_open(name)
        member = getattr(type(self), name, None)
        if (inspect.isfunction(member) and name not in MAY_HIDE) or isinstance(member, property):
            raise AttributeError(
                f"cannot assign {type(self).__name__}.{name}: it would hide the module's own `{name}`. "
                "Choose another name."
            )
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        self._fn_check_open(name)
        object.__delattr__(self, name)

    def _fn_check_open(self, name: str) -> None:
        if "_fn_building" not in vars(self):
            if "_fn_scope" in vars(self):
                fix = "Declare a Buffer and call self.update_buffers(...), or return the value."
            elif name in attributes(self):
                fix = f"Use module.with_({name}=...) or fn.replace for a changed copy."
            else:
                fix = OF_MODULES["train"] if name == "training" else "Assign it in __init__."
            raise FrozenInstanceError(
                f"cannot change {type(self).__name__}.{name}: modules are frozen. {fix}"
            )

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Node) and hash(self) == hash(other) and _outline(self) == _outline(other)

    def __hash__(self) -> int:
        return _hash(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_fn_cache", "_fn_scope")}

    def __repr__(self) -> str:
        shown = attributes(self)
        settings = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in shown.items()
            if not isinstance(value, Node | Leaf) and not name.startswith("_")
        ]
        settings += ["eval_mode"] if self._fn_mode.pinned else []
        settings += [f"autocast={self._fn_mode.autocast}"] if self._fn_mode.autocast else []
        if not children(self):
            declared = [f"{name}={leaf!r}" for name, leaf in own_leaves(self)]
            return f"{type(self).__name__}({', '.join(settings + declared)})"
        lines = [", ".join(settings)] if settings else []
        lines += [f"({name}): {value!r}" for name, value in [*own_leaves(self), *children(self)]]
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _consequences(node: Node, changes: dict[str, Any]) -> dict[str, Any]:
    """The settings that follow from `changes`, as `__init__` shows when it runs with and without them."""
    kind, now = type(node), attributes(node)
    if all(isinstance(value, Node | Leaf) for value in changes.values()):
        return {}
    taken = inspect.signature(kind).parameters
    asked = [
        n for n in changes if n in taken and not any(isinstance(v[n], Node | Leaf) for v in (now, changes))
    ]
    given = vars(node).get("_fn_given", {})
    arguments = {name: given[key] for i, name in enumerate(taken) for key in (i, name) if key in given}
    arguments |= {name: now[name] for name in taken if name in now and not isinstance(now[name], Leaf)}
    try:
        before = attributes(kind(**arguments)) if asked else {}
    except (TypeError, ValueError):
        return {}  # An argument, such as a list, was not kept.
    asked = [name for name in asked if fingerprint(before.get(name)) == fingerprint(now[name])]
    if not asked:
        return {}
    after = attributes(kind(**arguments | {name: changes[name] for name in asked}))
    follows = {}
    for name in (before.keys() | after.keys()) - (changes.keys() - asked):
        old, new = before.get(name), after.get(name)
        if not isinstance(old, Node | Leaf) and not isinstance(new, Node | Leaf):
            if fingerprint(old) == fingerprint(now.get(name)):
                follows[name] = new
        elif _without_addresses(old) != _without_addresses(new):
            raise ValueError(
                f"changing {' and '.join(asked)} of a {kind.__name__} changes its {name} too, which with_ cannot do. "
                f"Build a new {kind.__name__}, and put it in a model with fn.replace."
            )
    return follows


def _without_addresses(value: Any) -> str:
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def attributes(node: Node) -> dict[str, Any]:
    """The attributes that `__init__` assigned. Parameters are declarations here, even when bound."""
    return {name: value for name, value in vars(node).items() if not name.startswith("_fn_")}


def children(node: Node) -> list[tuple[str, Any]]:
    """The submodules, with their attribute names."""
    return [(name, value) for name, value in vars(node).items() if isinstance(value, Node)]


def own_leaves(node: Node) -> list[tuple[str, Leaf]]:
    """The module's own parameters and then its buffers, which is the order of PyTorch's state dicts."""
    return [item for kind in (Param, Buffer) for item in vars(node).items() if isinstance(item[1], kind)]


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every module with its path, parents first. A tied module comes once for each path."""
    yield path, node
    for name, child in children(node):
        yield from walk(child, path + node._fn_segments(name))


def walk_leaves(node: Node) -> Iterator[tuple[Path, Leaf]]:
    """Every declaration with its path. A tied one comes once for each path."""
    for path, module in walk(node):
        for name, leaf in own_leaves(module):
            yield (*path, name), leaf


def altered(node: N, changes: dict[str, Any], kind: type[N] | None = None) -> N:
    """A shallow copy with unchecked changes, and optionally of another class."""
    copy = object.__new__(kind or type(node))
    vars(copy).update(vars(node), **changes)
    vars(copy).pop("_fn_cache", None)
    return copy


def seal(node: Node) -> None:
    """Ends the time in which a container can grow: it has joined a model, or is in use."""
    vars(node).pop("_fn_growing", None)


def per_model(compute: Callable[[Node], T]) -> Callable[[Node], T]:
    """Caches a function of a frozen model on the model."""

    @functools.wraps(compute)
    def cached(model: Node) -> T:
        if not isinstance(model, Node):
            raise TypeError(f"expected a funcnn Module, got {type(model).__module__}.{type(model).__name__}.")
        seal(model)
        cache = vars(model).setdefault("_fn_cache", {})
        if compute not in cache:
            cache[compute] = compute(model)
        return cache[compute]

    return cached


@per_model
def roles_of(model: Node) -> Roles:
    """What a plan has told the model, or a part of it, of the mesh's axes. Otherwise they go by their names."""
    return next((module._fn_mode.roles for _, module in walk(model) if module._fn_mode.roles), Roles())


@per_model
def _outline(model: Node) -> Hashable:
    """Everything that tells two models apart. A second visit to a module or leaf records a tie."""
    seen: dict[int, int] = {}

    def visit(value: Any) -> Hashable:
        if not isinstance(value, Node | Leaf):
            return fingerprint(value)
        if id(value) in seen:
            return "tied", seen[id(value)]
        seen[id(value)] = len(seen)
        if not isinstance(value, Node):
            return value
        # Bound modules see different arrays, so JAX must not reuse the trace of one for another.
        binding = id(vars(value).get("_fn_scope"))
        members = tuple((name, visit(member)) for name, member in attributes(value).items())
        return type(value), value._fn_mode, binding, members

    return visit(model)


@per_model
def _hash(model: Node) -> int:
    return hash(_outline(model))
