"""State that a trace would freeze: attributes that one call leaves for the next, and Python's random numbers.

Both are found by tracing the call once more, which happens only if the first run changed something.
"""

import enum
import itertools
import logging
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr
from torch.utils._python_dispatch import _disable_current_modes

from funcnn.interop.torch_import import hugging_face
from funcnn.interop.torch_import.cells import journal
from funcnn.interop.torch_import.context import Call
from funcnn.interop.torch_import.errors import TracingError, is_library, refusal
from funcnn.interop.torch_import.schemas import tensors_in
from funcnn.interop.torch_import.stand_ins import StandIns
from funcnn.interop.torch_import.tensor import Traced

Run = Callable[[StandIns], Any]
# A `Part`, the name of its attribute, and the names and positions within that.
Key = tuple[Any, ...]

_BOOKKEEPING = {*vars(torch.nn.Module()), "_output_capturing_hooks_installed"}
# transformers' heads fill this in from the labels, in a way that a second trace would only repeat.
_IDEMPOTENT = {"problem_type"}
_DEPTH = 5
_CODE = (
    type,
    ModuleType,
    FunctionType,
    MethodType,
    partial,
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
)
_NOT_STATE = (*_CODE, dict, list, tuple, enum.Enum, logging.Logger, torch.Tensor, torch.nn.Module)


def guarded(call: Call, make: Callable[[], StandIns], run: Run, note: Callable[[Any], None]) -> Any:
    """`run(make())`. Raises if PyTorch's next call would compute something else for a reason that JAX cannot see.

    `note` gets the attributes that the run changed, as pairs of a `Part` and a name.
    """
    stand_ins, generators = make(), _generators()
    first = _attributes(stand_ins)
    result = run(stand_ins)
    if _generators() != generators or call.seeds - {torch.initial_seed()}:
        _refuse_host_randomness(call, lambda: run(make()))
    second = _attributes(stand_ins)
    if changed := _differences(first, second):
        note(dict.fromkeys(key[:2] for key in changed))
        _refuse_memory(call, make, run, stand_ins, second, changed)
    return result


def _generators() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position, _torch_state()


def _torch_state() -> bytes:
    with _disable_current_modes():
        return torch.get_rng_state().numpy().tobytes()


def _trace(call: Call, body: Callable[[], Any]) -> ClosedJaxpr:
    """The program of `body`, which has no effect on the call."""
    outer, decisions = call.scope, call.decisions
    assert outer is not None
    inside, counts = outer.fork(), outer.keys.counts.copy()

    def traced() -> Any:
        call.scope, call.decisions = inside(), itertools.repeat(False)
        arrays = [leaf for leaf in jax.tree.leaves(body()) if isinstance(leaf, jax.Array)]
        return arrays, call.scope.frame.effects.written

    with journal() as record:
        try:
            return jax.make_jaxpr(traced)()
        finally:
            record.undo()
            call.scope, call.decisions = outer, decisions
            outer.keys.counts.subtract(outer.keys.counts - counts)


def _same(first: ClosedJaxpr, second: ClosedJaxpr) -> bool:
    """Whether two programs compute the same. Their texts do not show their constants."""
    return str(first) == str(second) and all(
        a is b or isinstance(a, jax.core.Tracer) or np.asarray(a).tobytes() == np.asarray(b).tobytes()
        for a, b in zip(first.consts, second.consts, strict=True)
    )


def _refuse_host_randomness(call: Call, body: Callable[[], Any]) -> None:
    """Raises if the module's code draws. Another thread may have been the one that did."""
    suspects: list[str] = []

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and not is_library(frame) and _names_a_generator(frame):
            code = frame.f_code
            if not hugging_face.draws_in_vain(frame):
                suspects.append(
                    f'\n  File "{code.co_filename}", line {code.co_firstlineno}\n    {code.co_qualname}'
                )

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        _trace(call, body)
    finally:
        sys.setprofile(previous)
    if suspects:
        # Had forward seeded PyTorch's generator, the next trace would see no change in it.
        with _disable_current_modes():
            torch.rand(())
        raise refusal(
            "forward seeds a random generator or draws from Python's or NumPy's, which a compiled program cannot do.",
            "Use PyTorch's functions, such as torch.rand, which draw from the call's rng.",
            suspects[0],
        )


def _names_a_generator(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names | {"numpy"}:
        return False
    for name in frame.f_code.co_names:
        value: Any = frame.f_globals.get(name)
        method_of = value.__self__ if hasattr(type(value), "__self__") else None
        if name in ("random", "manual_seed") or value is random or value is np.random:
            return True
        if isinstance(method_of, random.Random | np.random.RandomState):
            return True
    return False


class Entry(NamedTuple):
    """A value in an attribute, where it is kept, and something that compares equal while it does not change."""

    holder: Any
    value: Any
    mark: Any


def _attributes(stand_ins: StandIns) -> dict[Key, Entry]:
    """What the stand-ins keep outside `state`, and what that holds in turn."""
    found: dict[Key, Entry] = {}
    seen: set[int] = set()

    def visit(key: Key, holder: Any, value: Any) -> None:
        found[key] = Entry(holder, value, _mark(value))
        inner = vars(value) if _is_object(value) else value
        if isinstance(inner, dict | list | deque) and id(inner) not in seen and len(key) <= _DEPTH:
            seen.add(id(inner))
            for name, item in list(inner.items() if isinstance(inner, dict) else enumerate(inner)):
                if name not in _IDEMPOTENT:
                    visit((*key, name), inner, item)

    for part in stand_ins.parts.values():
        for table, skipped in ((vars(part.stand_in), _BOOKKEEPING), (part.stand_in._buffers, part.buffers)):
            for name in [name for name in table if name not in skipped]:
                visit((part, name), table, table[name])
    return found


def _is_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, _NOT_STATE)


def _mark(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.cell.root, value.cell.root.version
    if isinstance(value, tuple):
        return tuple(map(_mark, value))
    if isinstance(value, dict | list | deque | set):
        return type(value), len(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, int | float | str):
        return repr(value)
    return type(value) if _is_object(value) or isinstance(value, weakref.ref) else id(value)


def _differences(old: dict[Key, Entry], new: dict[Key, Entry]) -> list[Key]:
    return [key for key in new if key not in old or old[key].mark != new[key].mark]


class _Record:
    """In place of a value that each call changes. It can be added to, and raises if it is used."""

    def _added(self, *_: Any) -> Any:
        return self

    def _used(self, *_: Any) -> Any:
        raise TypeError("the record is used.")

    def __add__(self, step: Any) -> Any:
        return NotImplemented if isinstance(step, torch.Tensor) else self

    __sub__ = __add__
    append = appendleft = extend = add = update = clear = __setitem__ = _added
    __eq__ = __bool__ = __hash__ = _used


def _refused(key: Key) -> TracingError:
    part, name, *_ = key
    where = ".".join(filter(None, (part.blueprint.name if part.blueprint else "", name)))
    return refusal(
        f"forward changes the attribute {where!r} and a later call depends on it, but a model keeps nothing "
        "between calls.",
        "Make it a tensor with register_buffer, or pass it as an argument.",
        "",
    )


def _refuse_memory(
    call: Call,
    make: Callable[[], StandIns],
    run: Run,
    used: StandIns,
    left: dict[Key, Entry],
    changed: list[Key],
) -> None:
    """Runs on what the first run left, as PyTorch's second call would. Caches and records pass."""
    reads: dict[Key, bool] = {}

    def note(key: Key, from_input: bool) -> None:
        reads[key] = reads.get(key, False) or from_input

    roots = {tensor.cell.root: key for key in changed for tensor in tensors_in(left[key].value, Traced)}
    after: dict[Key, Entry] = {}

    def second() -> Any:
        for root, key in roots.items():
            if not callable(root.value):
                root.watcher = partial(note, key, root.from_input)
        result = run(used)
        after.update(_attributes(used))
        return result

    program = _trace(call, second)
    again = _differences(left, after)
    for key, from_input in reads.items():
        if from_input or key in again:
            raise _refused(key)
    # What keeps changing may matter only much later, as a count of steps does. So nothing may look at it.
    growing = [key for key in again if key in left and not isinstance(after[key].value, Traced)]
    if growing and not _runs_without(call, partial(run, used), after, growing):
        looked_at = (key for key in growing if not _runs_without(call, partial(run, used), after, [key]))
        raise _refused(next(looked_at, growing[0]))
    # A tensor that is cached makes the second program shorter, so only other changes are judged by it.
    if not reads and not _same(program, _trace(call, lambda: run(make()))):
        raise _refused(changed[0])


def _runs_without(call: Call, body: Callable[[], Any], entries: dict[Key, Entry], keys: list[Key]) -> bool:
    try:
        for key in keys:
            entries[key].holder[key[-1]] = _Record()
        _trace(call, body)
    except Exception:
        return False
    finally:
        for key in keys:
            entries[key].holder[key[-1]] = entries[key].value
    return True
