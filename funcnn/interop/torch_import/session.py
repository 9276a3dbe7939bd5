"""One call of an imported module: PyTorch objects are built around the call's arrays, and their code runs.

Each funcnn module gets a stand-in, an instance of the original class. Calling a stand-in calls the funcnn
module, so whatever a rewrite has put in its place is what runs.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from funcnn import layers
from funcnn.core import Module, Param, Wrapper
from funcnn.core.containers import Container
from funcnn.core.forms import Encoded
from funcnn.core.leaves import Leaf
from funcnn.core.module import scope_of
from funcnn.core.node import altered, attributes, children, own_leaves
from funcnn.core.precision import autocast_dtype
from funcnn.core.scope import Scope
from funcnn.interop.torch_import import hugging_face
from funcnn.interop.torch_import.boundary import to_jax, to_torch
from funcnn.interop.torch_import.branches import Forking, LeavesTraces
from funcnn.interop.torch_import.cells import Cell, View, journal, without_gradient
from funcnn.interop.torch_import.context import Call
from funcnn.interop.torch_import.dispatch import tracing
from funcnn.interop.torch_import.dtypes import jax_dtype, torch_dtype
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.frozen import Thawer
from funcnn.interop.torch_import.module import Blueprint, Handoff, Imported
from funcnn.interop.torch_import.tensor import Spec, Traced, array_of

# These return their input or a view of it, which a later write must reach. PyTorch's own forward runs.
_TRANSPARENT = (layers.Sequential, layers.Identity, layers.Flatten, layers.Unflatten)


def run(model: Imported, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`function(stand_in, *args, **kwargs)` for a bound model, from arrays to arrays."""
    scope = scope_of(model)
    counts, (written, captured) = scope.keys.counts.copy(), scope.frame.effects
    before = dict(written), len(captured)
    try:
        return _run(model, function, args, kwargs, forks_inside=True)
    except LeavesTraces:
        scope.keys.counts.subtract(scope.keys.counts - counts)
        written.clear()
        written.update(before[0])
        del captured[before[1] :]
        return _run(model, function, args, kwargs, forks_inside=False)


def _run(model: Imported, function: Callable[..., Any], args: Any, kwargs: Any, forks_inside: bool) -> Any:
    call = Call(scope_of(model))

    def body() -> Any:
        session = Session(call, model, forks_inside)
        positional, keywords = to_torch((args, kwargs))
        result = to_jax(function(session.root.stand_in, *positional, **keywords))
        session.store(session.root)
        return result

    with tracing(call), _autocast(autocast_dtype.value or scope_of(model).autocast):
        result = Forking(call, body, partial(to_jax, static=True), lambda tree: tree, is_whole=True).run()
    valid = call.valid.read()
    return result if valid is True else jax.tree.map(partial(_poisoned, valid), result)


def _poisoned(valid: Any, value: Any) -> Any:
    inexact = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)
    return value * jnp.where(valid, 1, jnp.nan).astype(value.dtype) if inexact else value


def _autocast(dtype: Any) -> Any:
    half = dtype is not None and jnp.dtype(dtype).itemsize == 2
    return torch.autocast("cpu", torch_dtype(dtype) if half else None, enabled=half, cache_enabled=False)


@dataclass(eq=False)
class Part:
    """One module in a session.

    Attributes:
        module: The funcnn module, with its wrappers, not bound.
        scope: Its scope when the call began.
        buffers: Its own buffers: the declaration, and the tensor that the stand-in began with.
    """

    module: Module
    scope: Scope
    blueprint: Blueprint | None
    stand_in: Any
    buffers: dict[str, tuple[Leaf, Traced]] = field(default_factory=dict)
    children: "list[Part]" = field(default_factory=list)

    def walk(self) -> "Iterator[Part]":
        yield self
        for child in self.children:
            yield from child.walk()


class Session:
    """The stand-ins of one run. Nothing that the code does to them outlasts it, but for writes to buffers."""

    def __init__(self, call: Call, model: Imported, forks_inside: bool) -> None:
        self.call, self.forks_inside = call, forks_inside
        self.parts: dict[int, Part] = {}
        self.tensors: dict[Any, Traced] = {}
        unbound = altered(model, {"_fn_mode": model._fn_mode._replace(captured=False)})
        del vars(unbound)["_fn_scope"]
        self.root = self._build(unbound, scope_of(model), model._torch)
        parts = [part for part in self.parts.values() if part.blueprint is not None]
        thawer = Thawer({part.blueprint.name: part.stand_in for part in parts if part.blueprint})
        for part in self.parts.values():
            self._furnish(part, thawer)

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
        plain = isinstance(part.module, Imported)
        key = id(leaf) if plain or not isinstance(part.module, Wrapper) else (id(leaf), id(part))
        if key not in self.tensors:
            stored = part.scope.frame.values.get(part.scope.slot(leaf).name, leaf)
            spec = Spec.dense(
                leaf.shape, torch_dtype(leaf.dtype if isinstance(stored, Encoded) else stored.dtype)
            )

            def load() -> Any:
                scope = self._scope(part)
                value = leaf._load(scope.read(leaf)) if plain else getattr(_bound(part.module, scope), name)
                return value.astype(jax_dtype(spec.dtype)) if isinstance(stored, Encoded) else value

            is_param = isinstance(leaf, Param)
            cell = Cell(load, spec.strides, False, locked="a parameter" if is_param else "")
            self.tensors[key] = Traced(cell, spec, is_param and leaf.trainable)
            self.tensors[key]._is_param = is_param
            self.tensors[key].load = load
        if not isinstance(leaf, Param):
            part.buffers[name] = leaf, self.tensors[key]
        return self.tensors[key]

    def _furnish(self, part: Part, thawer: Thawer) -> None:
        """Gives a stand-in its settings, and leads its calls to the funcnn module."""
        stand_in, core = part.stand_in, part.module
        own = vars(stand_in)
        if part.blueprint is not None:
            own.update({name: thawer.thaw(value) for name, value in part.blueprint.settings})
        while isinstance(core, layers.Remat):
            core = vars(core)["module"]
        if isinstance(core, Imported):
            hugging_face.prepare(stand_in)
            if self.forks_inside:
                own["forward"] = _keeping_signature(
                    partial(self._forward, part, stand_in.forward), stand_in.forward
                )
            own["_compiled_call_impl"] = partial(self._enter, part)
            return
        own.update(
            {k: v for k, v in attributes(core).items() if k in own and not isinstance(v, Module | Leaf)}
        )
        if type(part.module) not in _TRANSPARENT or part.module._fn_mode.captured or part.blueprint is None:
            own["forward"] = partial(self._leave, part)
            if isinstance(core, Wrapper) and part.blueprint is not None and _holds_imported(core):
                own["_compiled_call_impl"] = own["forward"]  # the hooks run inside

    def _scope(self, part: Part) -> Scope:
        """A module's scope in the innermost transform."""
        now = self.call.scope
        assert now is not None
        return dataclasses.replace(part.scope, frame=now.frame, keys=now.keys)

    def _enter(self, part: Part, /, *args: Any, **kwargs: Any) -> Any:
        """Calls an imported module, with its hooks. Tensors and objects pass as they are."""
        if self.call.skip is not None:
            return hugging_face.skippable(self.call, part, partial(self._enter, part), args, kwargs)
        call, outer, scope = self.call, self.call.scope, self._scope(part)
        assert outer is not None
        transformed = isinstance(part.module, layers.Remat)
        results: list[Any] = []
        escaping: list[Cell] = []

        def body(module: Imported) -> list[Any]:
            call.scope, decisions = scope_of(module), call.decisions
            call.decisions = None if transformed else decisions
            changed = call.scope.autocast != outer.autocast
            try:
                with (
                    journal() if transformed else contextlib.nullcontext() as record,
                    _autocast(call.scope.autocast) if changed else contextlib.nullcontext(),
                ):
                    results.append(part.stand_in._call_impl(*args, **kwargs))
            finally:
                call.scope, call.decisions = outer, decisions
            # Whatever is still alive, in the result or in a cache, leaves the transform as one of its outputs.
            for item in [*record.made, *record.before] if record else ():
                if isinstance(item, View):
                    item.cached = None
                elif isinstance(item.value, jax.Array):
                    escaping.append(item)
            return [cell.value for cell in escaping]

        module, captured = _uncaptured(part.module)
        values = _bound(module, scope)(Handoff(body))
        for cell, value in zip(escaping, values, strict=True):
            cell.value = value
        result = results.pop()
        if captured:
            scope.capture(scope.path, to_jax(result))
        return result

    def _forward(self, part: Part, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a module's own forward: several times, if it branches and takes nothing that it could change."""
        if not _is_immutable((*args, *kwargs.values())):
            return forward(*args, **kwargs)
        own = vars(part.stand_in)
        before = dict(own)

        def reset() -> bool:
            changed = own.keys() != before.keys() or any(own[name] is not before[name] for name in own)
            own.clear()
            own.update(before)
            return changed

        body = partial(forward, *args, **kwargs)
        return Forking(self.call, body, partial(to_jax, static=True), to_torch, reset=reset).run()

    def _leave(self, part: Part, /, *args: Any, **kwargs: Any) -> Any:
        """Calls one of funcnn's own modules, on arrays."""
        if self.call.skip is not None:
            return hugging_face.skippable(self.call, part, partial(self._leave, part), args, kwargs)
        self.store(part)
        scope = self._scope(part)
        assert self.call.scope is not None
        if scope.autocast == self.call.scope.autocast:
            # The PyTorch code around may have turned autocast on or off.
            enabled = torch.is_autocast_enabled("cpu")
            wide = scope.autocast if scope.autocast is not None and scope.autocast.itemsize > 2 else None
            scope = dataclasses.replace(
                scope, autocast=jax_dtype(torch.get_autocast_dtype("cpu")) if enabled else wide
            )
        positional, keywords = to_jax((args, kwargs), objects=False)
        with autocast_dtype(scope.autocast):
            result = _bound(part.module, scope)(*positional, **keywords)
        if not torch.is_grad_enabled():
            result = jax.tree.map(without_gradient, result)
        if positional and result is positional[0]:
            return args[0]
        result = to_torch(result)
        return args[0].copy_(result) if vars(part.stand_in).get("inplace") else result

    def store(self, top: Part) -> None:
        """Writes the buffers that PyTorch code has changed or replaced, at and below `top`."""
        scope = self.call.scope
        assert scope is not None
        for part in top.walk():
            for name, (leaf, tensor) in part.buffers.items():
                now = part.stand_in._buffers.get(name)
                if now is tensor and callable(tensor.cell.value):
                    continue
                if hugging_face.is_recomputed(part.stand_in, name):
                    continue
                if now is None or now.shape != tensor.shape:
                    if not leaf.persistent:
                        continue
                    raise refusal(
                        f"forward gives the buffer {scope.slot(leaf).name!r} another shape than {leaf.shape}.",
                        "Keep its shape, or register it with persistent=False if it is a cache.",
                        "",
                    )
                array = without_gradient(array_of(now)).astype(scope.read(leaf).dtype)
                scope.write(scope.slot(leaf), leaf._store(array))
                part.stand_in._buffers[name] = tensor
                tensor.cell.write(tensor.load)


def _bound(module: Module, scope: Scope) -> Any:
    return altered(module, {"_fn_scope": scope})


def _uncaptured(module: Module) -> tuple[Module, bool]:
    """The module without `capture`'s marks, which would record a `Handoff`'s result, and whether it had any."""
    changes, captured = {}, module._fn_mode.captured
    if isinstance(module, Wrapper):
        changes["module"], inner = _uncaptured(vars(module)["module"])
        captured |= inner
    changes["_fn_mode"] = module._fn_mode._replace(captured=False)
    return altered(module, changes) if captured else module, captured


def _holds_imported(module: Module) -> bool:
    return (
        _holds_imported(vars(module)["module"])
        if isinstance(module, Wrapper)
        else isinstance(module, Imported)
    )


def _keeping_signature(function: Any, original: Any) -> Any:
    function.__wrapped__ = original
    return function


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, torch.Tensor | int | float | str | torch.dtype | torch.device)
