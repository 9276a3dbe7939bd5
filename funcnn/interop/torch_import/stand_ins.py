"""The PyTorch objects of one run: for each funcnn module, an instance of the original class with the call's arrays."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from funcnn.core import Module, Param, Wrapper
from funcnn.core.containers import Container
from funcnn.core.forms import Encoded
from funcnn.core.leaves import Leaf, Parametrized
from funcnn.core.module import scope_of
from funcnn.core.node import altered, children, own_leaves
from funcnn.core.scope import Scope
from funcnn.interop.torch_import import hugging_face
from funcnn.interop.torch_import.cells import Cell, without_gradient
from funcnn.interop.torch_import.context import Call
from funcnn.interop.torch_import.dtypes import jax_dtype, torch_dtype
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.frozen import Thawer
from funcnn.interop.torch_import.module import Blueprint, Imported
from funcnn.interop.torch_import.tensor import Spec, Traced, array_of, read


@dataclass(eq=False)
class Part:
    """One module in a session.

    Attributes:
        module: The funcnn module, with its wrappers, not bound.
        scope: Its scope when the call began.
        buffers: Its own buffers: the declaration, and the tensor that the stand-in began with.
        first: What `outline` gave when the run began.
    """

    module: Module
    scope: Scope
    blueprint: Blueprint | None
    stand_in: Any
    buffers: dict[str, tuple[Leaf, Traced]] = field(default_factory=dict)
    children: "list[Part]" = field(default_factory=list)
    first: Any = None

    def outline(self) -> list[Any]:
        """All that PyTorch code could change in a layer, but for its mode, its buffers' values and its hooks."""
        own = vars(self.stand_in)
        settings = [value for name, value in own.items() if name != "training" and not name.startswith("_")]
        settings += [*own["_parameters"].values(), *own["_buffers"].values(), *own["_modules"].values()]
        settings += [tensor.requires_grad for tensor in own["_parameters"].values() if tensor is not None]
        for child in self.children:
            inner = child.stand_in
            follows = inner.training == (own["training"] and not child.module._fn_mode.pinned)
            settings += [*child.outline(), follows, len(inner._forward_hooks), len(inner._forward_pre_hooks)]
        return settings

    def is_changed(self) -> bool:
        now = self.outline()
        return len(now) != len(self.first) or any(
            a is not b and (isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor) or a != b)
            for a, b in zip(now, self.first, strict=True)
        )

    def walk(self) -> "Iterator[Part]":
        yield self
        for child in self.children:
            yield from child.walk()


class StandIns:
    """A stand-in for `model` and each module inside it. Only their writes to buffers outlast them."""

    def __init__(self, call: Call, model: Imported) -> None:
        self.call = call
        self.parts: dict[int, Part] = {}
        self.tensors: dict[Any, Traced] = {}
        unbound = altered(model, {"_fn_mode": model._fn_mode._replace(captured=False)})
        del vars(unbound)["_fn_scope"]
        self.root = self._build(unbound, scope_of(model), model._torch)
        described = [(part, part.blueprint) for part in self.parts.values() if part.blueprint is not None]
        thawer = Thawer({blueprint.name: part.stand_in for part, blueprint in described})
        for part, blueprint in described:
            vars(part.stand_in).update({name: thawer.thaw(value) for name, value in blueprint.settings})

    def _build(self, module: Module, scope: Scope, blueprint: Blueprint | None) -> Part:
        if id(module) in self.parts:
            return self.parts[id(module)]
        core, inner = module, scope
        while isinstance(core, Wrapper):
            core = vars(core)["module"]
            inner = inner.enter((), core._fn_mode)
        blueprint = core._torch if isinstance(core, Imported) else blueprint
        stand_in = object.__new__(torch.nn.Module if blueprint is None else blueprint.cls)
        torch.nn.Module.__init__(stand_in)
        part = self.parts[id(module)] = Part(module, scope, blueprint, stand_in)
        fixed = None if blueprint is None else blueprint.training
        vars(stand_in)["training"] = inner.training if fixed is None else fixed
        if blueprint is None:
            return part
        leaves, members = dict(own_leaves(core)), dict(children(core))
        for name in (name for name, value in vars(core).items() if isinstance(value, Parametrized)):
            # It is read through its layer, and has the shape and dtype of its last original.
            leaves[name] = own_leaves(members["parametrizations"][name])[-1][1]
        for table, names in (
            (stand_in._parameters, blueprint.parameters),
            (stand_in._buffers, blueprint.buffers),
        ):
            for name, _ in names:
                table[name] = self._tensor(part, name, leaves[name]) if name in leaves else None
        expected = dict(blueprint.children)
        for name in members if isinstance(core, Container) and members.keys() - expected.keys() else expected:
            stand_in._modules[name] = None
            if name in members:
                below = inner.enter(core._fn_segments(name), members[name]._fn_mode)
                part.children.append(self._build(members[name], below, expected.get(name)))
                stand_in._modules[name] = part.children[-1].stand_in
        return part

    def _tensor(self, part: Part, name: str, leaf: Leaf) -> Traced:
        """The tensor of a parameter or buffer. It is read when it is used, as its module would give it."""
        if (setting := hugging_face.as_setting(part.stand_in, leaf)) is not None:
            return setting
        plain = isinstance(part.module, Imported)
        key = id(leaf) if vars(part.module).get(name) is leaf else (id(leaf), id(part))
        if key not in self.tensors:
            stored = part.scope.frame.values.get(part.scope.slot(leaf).name, leaf)
            spec = Spec.dense(
                leaf.shape, torch_dtype(leaf.dtype if isinstance(stored, Encoded) else stored.dtype)
            )

            def load() -> Any:
                scope = self.scope(part)
                value = leaf._load(scope.read(leaf)) if plain else getattr(bound(part.module, scope), name)
                if is_param and self.tensors[key].requires_grad != trains:
                    if not trains:
                        raise refusal(
                            f"forward sets requires_grad on the frozen parameter {scope.slot(leaf).name!r}.",
                            "Set it before the import.",
                        )
                    value = without_gradient(value)
                return value.astype(jax_dtype(spec.dtype)) if isinstance(stored, Encoded) else value

            is_param = isinstance(leaf, Param)
            trains = isinstance(leaf, Param) and leaf.trainable and jnp.issubdtype(leaf.dtype, jnp.inexact)
            cell = Cell(load, spec.strides, False, locked="a parameter" if is_param else "")
            self.tensors[key] = Traced(cell, spec, trains)
            self.tensors[key]._is_param = is_param
            self.tensors[key].load = load
        if not isinstance(leaf, Param):
            part.buffers[name] = leaf, self.tensors[key]
        return self.tensors[key]

    def scope(self, part: Part) -> Scope:
        """A module's scope in the innermost transform."""
        now = self.call.scope
        assert now is not None
        return dataclasses.replace(part.scope, frame=now.frame, keys=now.keys)

    def check_parameters(self) -> None:
        """Raises if PyTorch code has registered a parameter, which `params` would lack. A constant one is a cache."""
        ours = set(map(id, self.tensors.values()))
        for name, tensor in self.root.stand_in.named_parameters():
            if id(tensor) not in ours and (tensor.requires_grad or isinstance(read(tensor), Array)):
                raise refusal(
                    f"forward makes or replaces the parameter {name!r}, and the change would be lost.",
                    "If only the first call does so, call the module once and then import it. Else use a buffer.",
                    "",
                )

    def store(self, top: Part) -> None:
        """Writes the buffers that PyTorch code has changed or replaced, at and below `top`."""
        scope = self.call.scope
        assert scope is not None
        writes = []
        for part in top.walk():
            for name, (leaf, tensor) in list(part.buffers.items()):
                now = part.stand_in._buffers.get(name)
                if now is tensor and callable(tensor.cell.value):
                    continue
                if hugging_face.is_recomputed(part.stand_in, name):
                    continue
                if now is None or now.shape != tensor.shape:
                    if not leaf.persistent:
                        del part.buffers[name]  # From here on it is an attribute like any other.
                        continue
                    raise refusal(
                        f"forward gives the buffer {scope.slot(leaf).name!r} another shape than {leaf.shape}.",
                        "Keep its shape, or register it with persistent=False if it is a cache.",
                        "",
                    )
                writes.append((leaf, tensor, without_gradient(array_of(now)).astype(scope.read(leaf).dtype)))
                part.stand_in._buffers[name] = tensor
        # Only now, since one buffer may have been given another's tensor.
        for leaf, tensor, array in writes:
            scope.write(scope.slot(leaf), leaf._store(array))
            tensor.cell.write(tensor.load)


def bound(module: Module, scope: Scope) -> Any:
    return altered(module, {"_fn_scope": scope})
