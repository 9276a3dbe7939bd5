"""State that a trace would freeze: attributes that one call leaves for the next, and Python's random numbers.

Both are found by tracing the call once more, which happens only if the first run changed something.
"""

import itertools
import random
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import jax
import numpy as np
import torch

from funcnn.interop.torch_import import hugging_face
from funcnn.interop.torch_import.cells import journal
from funcnn.interop.torch_import.context import Call
from funcnn.interop.torch_import.errors import TracingError, is_library, refusal
from funcnn.interop.torch_import.schemas import tensors_in
from funcnn.interop.torch_import.stand_ins import Part, StandIns
from funcnn.interop.torch_import.tensor import Traced

Run = Callable[[StandIns], Any]

_BOOKKEEPING = {*vars(torch.nn.Module()), "_output_capturing_hooks_installed"}


def guarded(call: Call, make: Callable[[], StandIns], run: Run) -> Any:
    """`run(make())`. Raises if PyTorch's next call would compute something else for a reason that JAX cannot see."""
    stand_ins, generators = make(), _generators()
    first = _attributes(stand_ins)
    result = run(stand_ins)
    if _generators() != generators:
        _refuse_host_randomness(call, lambda: run(make()))
    second = _attributes(stand_ins)
    if changed := _differences(first, second):
        _refuse_memory(call, make, run, stand_ins, second, changed)
    return result


def _generators() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position, torch.initial_seed()


def _trace(call: Call, body: Callable[[], Any]) -> str:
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
            return str(jax.make_jaxpr(traced)())
        finally:
            record.undo()
            call.scope, call.decisions = outer, decisions
            outer.keys.counts.subtract(outer.keys.counts - counts)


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


def _attributes(stand_ins: StandIns) -> dict[tuple[Part, str], Any]:
    """Something that compares equal for each attribute that has not changed."""
    return {
        (part, name): _snapshot(value)
        for part in stand_ins.parts.values()
        for name, value in _own(part).items()
    }


def _own(part: Part) -> dict[str, Any]:
    """The attributes of a stand-in that are not kept in `state`."""
    own = {name: value for name, value in vars(part.stand_in).items() if name not in _BOOKKEEPING}
    return own | {name: value for name, value in part.stand_in._buffers.items() if name not in part.buffers}


def _snapshot(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.cell.root, value.cell.root.version
    if isinstance(value, list | tuple | dict):
        return tuple(map(_snapshot, value.values() if isinstance(value, dict) else value))
    return repr(value) if isinstance(value, int | float | str) else id(value)


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> list[tuple[Part, str]]:
    return [key for key in new if key not in old or old[key] != new[key]]


class _Counter:
    """In place of a number that each call changes. It can be counted on, and raises if it is used."""

    def __add__(self, step: Any) -> Any:
        return self if isinstance(step, int | float) else NotImplemented

    def _used(self, *_: Any) -> Any:
        raise TypeError("the counter is used.")

    __sub__ = __add__
    __eq__ = __bool__ = _used
    __hash__ = object.__hash__


def _refuse_memory(
    call: Call,
    make: Callable[[], StandIns],
    run: Run,
    used: StandIns,
    left: Any,
    changed: list[tuple[Part, str]],
) -> None:
    """Runs on what the first run left, as PyTorch's second call would. Caches and records pass."""

    def refused(part: Part, name: str) -> TracingError:
        where = ".".join(filter(None, (part.blueprint.name if part.blueprint else "", name)))
        return refusal(
            f"forward changes the attribute {where!r} and a later call depends on it, but a model keeps nothing "
            "between calls.",
            "Make it a tensor with register_buffer, or pass it as an argument.",
            "",
        )

    reads: dict[tuple[Part, str], bool] = {}

    def note(key: tuple[Part, str], from_input: bool) -> None:
        reads[key] = reads.get(key, False) or from_input

    tensors = {key: tensors_in(_own(key[0])[key[1]], Traced) for key in changed}
    roots = {tensor.cell.root: key for key in changed for tensor in tensors[key]}
    after: dict[Any, Any] = {}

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
            raise refused(*key)
    counters = [(part, name) for part, name in again if isinstance(_own(part)[name], int | float)]
    for part, name in counters:
        stand_ins = make()
        twin = list(stand_ins.parts.values())[list(used.parts.values()).index(part)]
        vars(twin.stand_in)[name] = _Counter()
        try:
            _trace(call, partial(run, stand_ins))
        except Exception:
            raise refused(part, name) from None
    # A tensor that is cached makes the second program shorter, so only other changes are judged by it.
    if not roots and program != _trace(call, lambda: run(make())):
        raise refused(*changed[0])
