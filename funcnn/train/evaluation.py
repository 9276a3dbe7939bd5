"""`evaluate`: the metrics of a whole data set."""

import collections
import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from funcnn.core import Module
from funcnn.core.batch import as_arrays
from funcnn.core.checks import first_failure
from funcnn.core.explicit import on_auto_axes
from funcnn.data.adapter import Batches, check_loader
from funcnn.train import placement
from funcnn.train.compiled import Evaluation, check_run
from funcnn.train.objective import Loss, Metrics
from funcnn.train.state import TrainState
from funcnn.train.steps import eval_step
from funcnn.train.totals import Totals, parts_of

# How many batches the host may run ahead of the results that it has read.
_LEAD = 4


def evaluate(
    model: Module, loss: Loss, run: TrainState, batches: Iterable[Any], progress: bool = True
) -> Metrics:
    """The loss and metrics of all the batches, as if they were one. `training` is off, and the run stays as it is.

    A mean is over all rows, or all labels that are not ignored, however the batches cut them. Counts add up, and a
    metric with a value for each row has every row. A value that comes from no sum or extreme of separate rows, such
    as a median or a contrastive loss, is averaged over the batches by their rows. A bad id raises.

    Args:
        model: The model.
        loss: As for `train_step`. The same function compiles once for each shape of batch, over all calls.
        run: Its parameters and buffers. Pass `run.with_ema()` for the averaged ones.
        batches: Any iterable of batches. On a mesh, pass `fn.data.batches(loader, plan)`.
        progress: Whether to draw a bar, if the standard error is a terminal.

    Returns:
        Python numbers for the scalars, and NumPy arrays for the other metrics.
    """
    from rich.console import Console
    from rich.progress import Progress

    check_loader(batches)
    check_run(run)
    step, explain = (_step if isinstance(loss, Hashable) else _step.__wrapped__)(model, loss)
    totals = Totals()
    pending: collections.deque[tuple[int, Any, Any]] = collections.deque()
    is_shown = progress and sys.stderr is not None and sys.stderr.isatty() and jax.process_index() == 0
    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not is_shown)
    task = bar.add_task("Evaluating", total=operator.length_hint(batches) or None)

    def read_oldest() -> None:
        number, batch, results = pending.popleft()
        recipe, parts, own_loss = jax.device_get(results)
        if not np.isfinite(own_loss) and (error := explain(run, batch)):
            raise type(error)(f"{error} This was in batch {number}, counting from 0.")
        totals.add(recipe, parts)
        bar.advance(task)

    with bar if is_shown else contextlib.nullcontext():
        for number, given in enumerate(batches._fn_apart() if isinstance(batches, Batches) else batches):
            batch = as_arrays(given)
            home = placement.home((run.step, batch))  # Each process reads all of each result.
            program = step.program(run, batch, parts_of, home if isinstance(home, NamedSharding) else None)
            pending.append((number, batch, program(run, batch)))
            if len(pending) > _LEAD:
                read_oldest()
        if not pending:
            raise ValueError(
                "evaluate got no batches. An iterator or a generator is empty after its first pass."
            )
        while pending:
            read_oldest()
    return totals.result()


@functools.lru_cache(16)
def _step(model: Module, loss: Loss) -> tuple[Evaluation, Callable[..., Exception | None]]:
    """What is compiled for a model and a loss: the step, and what names a bad value."""
    step = eval_step(model, loss)
    return step, first_failure(on_auto_axes(step))
