"""`Output`: the pytree that stands for an object which an imported module returns."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A value other than an array, which is part of a pytree's structure."""

    text: str
    value: Any = field(default=None, hash=False)

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Kind:
    """The class of the original object, the fields that it declares but leaves out, and whether it is a tuple."""

    name: str
    absent: tuple[str, ...] = ()
    is_tuple: bool = False
    cls: Any = field(default=None, compare=False)


@jax.tree_util.register_pytree_with_keys_class
class Output(Mapping[str, Any]):
    """A `ModelOutput`, a dataclass, a cache or any other object that holds tensors, with arrays in their place.

    Its fields are read by key, as attributes or by position. Passed to an imported model, it becomes the
    original kind of object again.
    """

    def __init__(self, kind: Kind, fields: Mapping[str, Any]) -> None:
        self._kind, self._fields = kind, dict(fields)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self.to_tuple()[key]
        value = self._fields[key]
        return value.value if isinstance(value, Static) else value

    @property
    def values(self) -> Any:
        """A mapping's method, unless a field has this name."""
        return self["values"] if "values" in self._fields else self._plain().values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_kind" not in vars(self):
            raise AttributeError(name)
        if name in self._fields:
            return self[name]
        if name in self._kind.absent:
            return None
        raise AttributeError(
            f"this {self._kind.name} has no field {name!r}. It has {', '.join(self._fields)}."
        )

    def __iter__(self) -> Iterator[Any]:
        # `values, indices = ...` unpacks the result of `torch.max`.
        return iter(self.to_tuple() if self._kind.is_tuple else self._fields)

    def _plain(self) -> dict[str, Any]:
        return {name: self[name] for name in self._fields}

    def keys(self) -> Any:
        return self._fields.keys()

    def items(self) -> Any:
        return self._plain().items()

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"{self._kind.name}({', '.join(f'{k}={v!r}' for k, v in self._fields.items())})"

    def to_tuple(self) -> tuple[Any, ...]:
        """The fields in order."""
        return tuple(self._plain().values())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(name), value) for name, value in self._fields.items()]
        return children, (self._kind, tuple(self._fields))

    @classmethod
    def tree_unflatten(cls, outline: Any, children: Any) -> "Output":
        kind, names = outline
        return cls(kind, dict(zip(names, children, strict=True)))


def _outline_to_json(outline: tuple[Kind, tuple[str, ...]]) -> bytes:
    kind, names = outline
    return json.dumps([kind.name, kind.absent, kind.is_tuple, names]).encode()


def _outline_from_json(data: bytes) -> tuple[Kind, tuple[str, ...]]:
    name, absent, is_tuple, names = json.loads(data)
    return Kind(name, tuple(absent), is_tuple), tuple(names)


def _static_to_json(static: Static) -> bytes:
    return json.dumps([static.text, static.value], default=lambda _: None).encode()


# A saved `jax.export` program returns these too, in a process that may have no PyTorch.
jax.export.register_pytree_node_serialization(
    Output,
    serialized_name="funcnn.interop.Output",
    serialize_auxdata=_outline_to_json,
    deserialize_auxdata=_outline_from_json,
)
jax.export.register_pytree_node_serialization(
    Static,
    serialized_name="funcnn.interop.Static",
    serialize_auxdata=_static_to_json,
    deserialize_auxdata=lambda data: Static(*json.loads(data)),
)
