"""What PyTorch says of an operator: its kind, its arguments, and the shapes and dtypes of its results."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from funcnn.interop.torch_import.tensor import Spec

# Arguments that change no value.
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}


@dataclass(frozen=True)
class Traits:
    """Facts about one overload.

    Attributes:
        written: The names of the arguments that it changes.
        is_view: Whether its results may share the memory of its first argument.
        functional: For an in-place or `out=` form, the overload that returns the same values.
    """

    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    keywords: dict[str, Any]
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool
    is_random: bool
    functional: Any


@functools.cache
def traits(op: Any) -> Traits:
    schema = op._schema
    positional = [argument for argument in schema.arguments if not argument.kwarg_only]
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    return Traits(
        names=tuple(argument.name for argument in positional),
        defaults=tuple(argument.default_value for argument in positional),
        keywords={a.name: a.default_value for a in schema.arguments if a.kwarg_only},
        written=written,
        is_view=not written and any(result.alias_info for result in schema.returns),
        is_composite=op._can_decompose(),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        functional=_functional(op) if written and all(r.alias_info for r in schema.returns) else None,
    )


def _functional(op: Any) -> Any:
    def inputs(overload: Any) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [(a.name, str(a.type)) for a in arguments if not a.is_out and a.name not in ignored]

    name = op.overloadpacket.__name__
    has_out = any(argument.is_out for argument in op._schema.arguments)
    ignored = _PLACEMENT | ({"dtype"} if has_out else set())
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for candidate in (plain, f"{plain}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for overload in (getattr(packet, each) for each in packet.overloads()) if packet else ():
            if not overload._schema.is_mutable and inputs(overload) == inputs(op):
                return overload
    return None


def spelled_out(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as rules and rewrites get them."""
    facts = traits(op)
    kept = {
        name: value
        for name, value in kwargs.items()
        if name not in _PLACEMENT and (isinstance(value, torch.Tensor) or value != facts.keywords[name])
    }
    return [*args, *facts.defaults[len(args) :]], kept


def map_tensors(function: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    """Applies `function` to each `kind` in an operator's arguments or results."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item, kind) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def tensors_in(value: Any, kind: Any = torch.Tensor) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, value, kind)
    return found


def infer(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The `Spec` of each result, from a run on the meta device. It raises what PyTorch would."""
    if "device" in traits(op).keywords:
        kwargs = kwargs | {"device": torch.device("meta")}
    return _infer(op, _key(args), tuple((k, _key(v)) for k, v in kwargs.items()), torch.get_default_dtype())


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Spec, Spec.of(value)
    # 1, 1.0 and True are equal, and give different dtypes.
    return (list, tuple(map(_key, value))) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(key: Any) -> Any:
    kind, value = key
    if kind is not Spec:
        return list(map(_on_meta, value)) if kind is list else value
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(value.shape, value.strides, strict=True))
    memory = torch.empty(value.offset + span, dtype=value.dtype, device="meta")
    return memory.as_strided(value.shape, value.strides, value.offset)


# Many meta functions are written in Python, and a deep model repeats the same few calls.
@functools.lru_cache(maxsize=4096)
def _infer(op: Any, args: Any, kwargs: Any, default_dtype: torch.dtype) -> Any:
    return map_tensors(Spec.of, op(*_on_meta(args), **{name: _on_meta(value) for name, value in kwargs}))
