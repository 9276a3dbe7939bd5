"""Telling the user about a batch whose result was not finite, without waiting for the device at each step."""

import collections
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax

from funcnn.core.checks import first_failure
from funcnn.core.explicit import on_auto_axes
from funcnn.core.placement import is_deleted
from funcnn.train.objective import Metrics
from funcnn.train.state import TrainState

# How many steps the host may run ahead of the results that it has seen.
_LEAD = 4


class Faults:
    """The batches of the last few calls of a step, until their results are known to be finite.

    Args:
        forward: `forward(run, batch)` runs the loss as the step does.
        watched: The metrics that must be finite.
        consequence: What a failed check did to its step, for the error.
        warn: Whether to warn of a result that is not finite although no check failed.
    """

    def __init__(
        self, forward: Callable[..., Any], watched: tuple[str, ...], consequence: str, warn: bool
    ) -> None:
        self._explain = first_failure(on_auto_axes(forward))
        self._watched, self._consequence, self._warn = watched, consequence, warn
        self._pending: collections.deque[tuple[list[Any], Any]] = collections.deque()

    def note(self, metrics: Metrics, batch: Any) -> None:
        """Remembers a call, unless it is being traced."""
        if not isinstance(metrics["loss"], jax.core.Tracer):
            self._pending.append(([metrics[name] for name in self._watched], batch))

    def report(self, run: TrainState) -> None:
        """Raises for an earlier call in which a check failed. Call it before `run` is donated."""
        while self._pending and self._is_due():
            arrays, batch = self._pending.popleft()
            values = [array.item() for array in arrays]  # `float` would add a tenth to a tiny model's step.
            if not all(map(math.isfinite, values)):
                self._report(run, batch, dict(zip(self._watched, values, strict=True)))

    def _is_due(self) -> bool:
        # Several processes must all raise in the same call, so they cannot go by what is ready.
        loss = self._pending[0][0][0]
        return len(self._pending) >= _LEAD or (loss.is_ready() and loss.is_fully_addressable)

    def _report(self, run: TrainState, batch: Any, values: dict[str, float]) -> None:
        calls = len(self._pending) + 1
        which = "the last call" if calls == 1 else f"{calls} calls ago"
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((run, batch)))
        can_run = not is_traced and not is_deleted((run, batch))
        if can_run and (error := self._explain(run, batch)):
            raise type(error)(f"{error} This was in the batch of {which}. {self._consequence}")
        if self._warn:
            found = " and ".join(f"{name} {value}" for name, value in values.items())
            warnings.warn(f"a step gave {found}, so it changed nothing.", RuntimeWarning, stacklevel=4)
