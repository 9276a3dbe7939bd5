"""One call of an imported module.

Calling a stand-in calls its funcnn module, so whatever a rewrite has put in its place is what runs.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn.utils.rnn import PackedSequence

from funcnn import layers
from funcnn.core import Module, Wrapper
from funcnn.core.checks import check_values, stop_unless
from funcnn.core.leaves import Leaf
from funcnn.core.module import scope_of
from funcnn.core.node import altered, attributes
from funcnn.core.precision import autocast_dtype
from funcnn.interop.torch_import import hidden_state, hugging_face, leftovers, modes
from funcnn.interop.torch_import.boundary import to_jax, to_torch
from funcnn.interop.torch_import.branches import Forking, LeavesTraces
from funcnn.interop.torch_import.cells import Cell, View, journal, without_gradient
from funcnn.interop.torch_import.context import Call
from funcnn.interop.torch_import.dispatch import tracing
from funcnn.interop.torch_import.dtypes import jax_dtype, torch_dtype
from funcnn.interop.torch_import.errors import refusal, uncaught
from funcnn.interop.torch_import.module import Handoff, Imported
from funcnn.interop.torch_import.selection import Selected
from funcnn.interop.torch_import.stand_ins import Part, StandIns, bound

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
    scope = scope_of(model)
    call, entry = Call(scope), (scope.path, function, [arg for arg in args[:1] if isinstance(arg, str)])
    inherited = leftovers.inherited(scope, entry)

    def make() -> Session:
        session = Session(call, model, forks_inside)
        leftovers.restore(session, inherited)
        return session

    def note(attributes: Any) -> None:
        scope.frame.leftovers.update(leftovers.taken(attributes, entry))

    narrowed = False

    def once(session: StandIns) -> Any:
        nonlocal narrowed
        positional, keywords = to_torch((args, kwargs))
        with uncaught():
            output = function(session.root.stand_in, *positional, **keywords)
            before = call.valid.read()
            result = to_jax(output)
            narrowed = narrowed or call.valid.read() is not before
        session.check_parameters()
        session.store(session.root)
        return result

    body = partial(hidden_state.guarded, call, make, once, note)
    with tracing(call), _autocast(autocast_dtype.value or scope.autocast):
        result = Forking(call, body, partial(to_jax, static=True), lambda tree: tree, is_whole=True).run()
    valid = call.valid.read()
    if valid is True:
        return result
    check_values(
        valid, ~valid, ValueError, "a check of values in the imported module gave {}. Run it without jit."
    )
    # A bad index alone gives NaN and no more, as it does in funcnn's own layers.
    if narrowed or (call.must_show and not any(map(_is_inexact, jax.tree.leaves(result)))):
        stop_unless(
            valid,
            "an integer of the imported module does not fit in int32, or another check of its values failed. "
            "Run it without jit to see which.",
        )
    return jax.tree.map(partial(_poisoned, valid), result)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)


def _poisoned(valid: Any, value: Any) -> Any:
    return value * jnp.where(valid, 1, jnp.nan).astype(value.dtype) if _is_inexact(value) else value


def _autocast(dtype: Any) -> Any:
    half = dtype is not None and jnp.dtype(dtype).itemsize == 2
    return torch.autocast("cpu", torch_dtype(dtype) if half else None, enabled=half, cache_enabled=False)


class Session(StandIns):
    """Stand-ins whose calls lead to the funcnn modules."""

    def __init__(self, call: Call, model: Imported, forks_inside: bool) -> None:
        super().__init__(call, model)
        self.forks_inside = forks_inside
        for part in self.parts.values():
            self._connect(part)
        for part in self.parts.values():
            part.first = (
                part.outline() if getattr(part.stand_in.forward, "func", None) == self._leave else None
            )
        modes.switch(
            {part.stand_in: part.blueprint.switched for part in self.parts.values() if part.blueprint}
        )

    def _connect(self, part: Part) -> None:
        stand_in, core = part.stand_in, part.module
        own = vars(stand_in)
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
        settings = {k: v for k, v in attributes(core).items() if not callable(v) and not isinstance(v, Leaf)}
        own.update({name: value for name, value in settings.items() if name in own})
        unchanged = (
            type(part.module).__name__ == type(stand_in).__name__ and not part.module._fn_mode.captured
        )
        if not (unchanged and type(part.module) in _TRANSPARENT):
            own["forward"] = partial(self._leave, part)
            if isinstance(core, Wrapper) and part.blueprint is not None and _holds_imported(core):
                own["_compiled_call_impl"] = own["forward"]  # the hooks run inside

    def _enter(self, part: Part, /, *args: Any, **kwargs: Any) -> Any:
        """Calls an imported module, with its hooks. Tensors and objects pass as they are."""
        if self.call.skip is not None:
            return hugging_face.skippable(self.call, part, partial(self._enter, part), args, kwargs)
        call, outer, scope = self.call, self.call.scope, self.scope(part)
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
        values = bound(module, scope)(Handoff(body))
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
        tables = [(table, dict(table)) for table in (own, own["_buffers"], own["_modules"])]

        def reset() -> bool:
            changed = False
            for now, before in tables:
                changed |= now.keys() != before.keys() or any(now[name] is not before[name] for name in now)
                now.clear()
                now.update(before)
            return changed

        body = partial(forward, *args, **kwargs)
        return Forking(self.call, body, partial(to_jax, static=True), to_torch, reset=reset).run()

    def _leave(self, part: Part, /, *args: Any, **kwargs: Any) -> Any:
        """Calls one of funcnn's own modules, on arrays. A layer that forward has changed runs as PyTorch's."""
        if self.call.skip is not None:
            return hugging_face.skippable(self.call, part, partial(self._leave, part), args, kwargs)
        if (
            isinstance(part.stand_in, torch.nn.Linear)
            and args
            and type(args[0]) is Selected
            and args[0].ndim > 1
        ):
            return args[0].like(self._leave(part, args[0].rows))
        if part.is_changed() or any(map(_has_no_array, (*args, *kwargs.values()))):
            if isinstance(part.module, Wrapper) or part.blueprint is None:
                raise refusal(
                    "forward changes the settings or parameters of a layer that has been rewritten.",
                    "Leave this layer out of the rewrite.",
                )
            return type(part.stand_in).forward(part.stand_in, *args, **kwargs)
        self.store(part)
        scope = dataclasses.replace(self.scope(part), training=part.stand_in.training)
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
            result = bound(part.module, scope)(*positional, **keywords)
        if not torch.is_grad_enabled():
            result = jax.tree.map(without_gradient, result)
        if positional and result is positional[0]:
            return args[0]
        result = to_torch(result)
        return args[0].copy_(result) if vars(part.stand_in).get("inplace") else result


def _has_no_array(value: Any) -> bool:
    """Whether this is a packed sequence, a selection, or a tensor inside `torch.vmap`."""
    is_mapped = isinstance(value, torch.Tensor) and torch._C._functorch.is_batchedtensor(value)
    return is_mapped or isinstance(value, PackedSequence | Selected)


def _uncaptured(module: Module) -> tuple[Module, bool]:
    """The module without `capture`'s marks, which would record a `Handoff`'s result, and whether it had any."""
    changes: dict[str, Any] = {}
    captured = module._fn_mode.captured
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
