"""Branches on traced values. The module around one runs again for each answer, and `lax.cond` chooses."""

import dis
import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun

from funcnn.core.scope import Effects
from funcnn.interop.torch_import.cells import Cell, Journal, journal
from funcnn.interop.torch_import.context import Call, current
from funcnn.interop.torch_import.dtypes import to_array
from funcnn.interop.torch_import.errors import TracingError, is_library, refusal, uncaught, user_line

MOST_PATHS = 64
_ENDS = ("RAISE", "RERAISE", "RETURN", "YIELD")
_FIX = "Use torch.where, or call the model without jax.jit."


class _Fork(BaseException):
    """Ends a run at a branch that has no answer yet. No `except Exception` of the user's may catch it."""

    def __init__(self, condition: Array) -> None:
        self.condition, self.line = condition, user_line()


class LeavesTraces(BaseException):
    """A module that branches has effects that running it again would repeat. The whole call must fork."""


def decide(condition: Array) -> bool:
    """The answer to `if condition` in this run."""
    decisions = current().decisions
    if decisions is None:
        raise refusal("this branch on a tensor's value is in a module that cannot run twice.", _FIX)
    answer = next(decisions, None)
    if answer is None:
        raise _Fork(condition)
    return answer


@dataclass
class _Path:
    """One side of a branch, traced. `run` gives its result, the cells and buffers it wrote, and what it captured."""

    run: Callable[[], Any]
    result: Any
    cells: list[Cell]
    buffers: list[str]
    captured: list[Any]


@dataclass
class Forking:
    """Runs `body`, which returns a pytree, once if it never branches and else once for each path.

    Attributes:
        pack: Makes a pytree of the body's result, and `unpack` reverses it.
        is_whole: Whether the body makes all its own objects, so that a run leaves nothing behind.
    """

    call: Call
    body: Callable[[], Any]
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    is_whole: bool = False
    reset: Callable[[], bool] = bool
    paths: int = field(default=1, init=False)

    def run(self, answers: tuple[bool, ...] = ()) -> Any:
        call, scope = self.call, self.call.scope
        assert scope is not None
        counts, (written, captured) = scope.keys.counts.copy(), scope.frame.effects
        written_before, captured_before, outer = dict(written), len(captured), call.decisions
        call.decisions = iter(answers)
        try:
            with journal() as record:
                return self.body()
        except _Fork as fork:
            condition, line = fork.condition, fork.line
        finally:
            call.decisions = outer
        record.undo()
        self.reset()
        self._check_clean(record)
        written.clear()
        written.update(written_before)
        del captured[captured_before:]
        self.paths += 1
        if self.paths > MOST_PATHS:
            raise refusal(f"branches on tensors' values make more than {MOST_PATHS} paths here.", _FIX, line)
        sides, drawn = {}, counts
        for answer in (True, False):
            scope.keys.counts.subtract(scope.keys.counts - counts)
            try:
                with uncaught():
                    sides[answer] = self._trace((*answers, answer))
            except (TracingError, ValueError, AssertionError, RuntimeError, IndexError) as error:
                if not _is_deliberate(error) or (not answer and not sides):
                    raise
            drawn = drawn | scope.keys.counts
        scope.keys.counts.update(drawn - scope.keys.counts)
        return self.unpack(self._join(condition, sides, line))

    def _check_clean(self, record: Journal) -> None:
        if record.made and not self.is_whole:
            gc.collect()
            if record.made:
                raise LeavesTraces

    def _trace(self, answers: tuple[bool, ...]) -> _Path:
        call, outer = self.call, self.call.scope
        assert outer is not None
        inside = outer.fork()
        cells: list[Cell] = []
        captured: list[Any] = []

        def side() -> Any:
            call.scope = scope = inside()
            try:
                with journal() as record:
                    result = self.pack(self.run(answers))
                cells.extend(record.before)
                values = [to_array(cell.read()) for cell in cells]
            finally:
                record.undo()
                call.scope, changed = outer, self.reset()
            if changed:
                raise LeavesTraces
            self._check_clean(record)
            captured.extend(path for path, _ in scope.frame.effects.captured)
            return result, values, scope.frame.effects.written, [v for _, v in scope.frame.effects.captured]

        jaxpr, shapes = jax.make_jaxpr(side, return_shape=True)()
        outline = jax.tree.structure(shapes)
        return _Path(
            lambda: jax.tree.unflatten(outline, jaxpr_as_fun(jaxpr)()),
            shapes[0],
            cells,
            list(shapes[2]),
            captured,
        )

    def _join(self, condition: Array, sides: dict[bool, _Path], line: str) -> Any:
        scope, paths = self.call.scope, list(sides.values())
        assert scope is not None
        first, last = paths[0], paths[-1]
        if _outline(first) != _outline(last):
            raise refusal(
                "the two sides of this branch on a tensor's value give results of different shapes or dtypes.",
                _FIX,
                line,
            )
        cells = list(dict.fromkeys(first.cells + last.cells))
        buffers = {s.name: s for s in scope.frame.slots.values() if s.name in first.buffers + last.buffers}

        def finish(path: _Path) -> Any:
            result, values, written, captured = path.run()
            new = dict(zip(path.cells, values, strict=True))
            values = [new[cell] if cell in new else to_array(cell.read()) for cell in cells]
            return result, values, {n: written.get(n, scope.current(s)) for n, s in buffers.items()}, captured

        if len(paths) == 1:
            result, values, written, captured = finish(first)
        else:
            result, values, written, captured = jax.lax.cond(
                condition, lambda: finish(first), lambda: finish(last)
            )
        for cell, value in zip(cells, values, strict=True):
            cell.write(value)
        scope.absorb(Effects(written, list(zip(first.captured, captured, strict=True))))
        if len(paths) == 1:
            self.call.require(condition if True in sides else jnp.logical_not(condition))
        return result


def _outline(path: _Path) -> Any:
    leaves, structure = jax.tree.flatten(path.result)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves], path.captured


def _is_deliberate(error: BaseException) -> bool:
    """Whether the module's own code raised the error, as a check of its input does, or was about to raise one."""
    steps = [error.__traceback__]
    while steps[-1] is not None:
        steps.append(steps[-1].tb_next)
    frames = [(step.tb_frame, step.tb_lasti) for step in steps if step is not None]
    if isinstance(error, TracingError):
        # The check's message may quote a tensor's values.
        return any(_leads_to_raise(frame.f_code, at) for frame, at in frames if not is_library(frame))
    frame, at = frames[-1]
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package == "torch" and frame.f_code.co_name == "decompose":
        return True  # an operator's own check, written in C++
    return package not in ("funcnn", "jax") and frame.f_code.co_code[at] == dis.opmap["RAISE_VARARGS"]


def _leads_to_raise(code: CodeType, offset: int) -> bool:
    """Whether the code from here on reaches a `raise` before it can jump or return."""
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if instruction.offset >= offset and (instruction.opcode in dis.hasjrel or name.startswith(_ENDS)):
            return name == "RAISE_VARARGS"
    return False
