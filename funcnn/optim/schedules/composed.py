"""Schedules made of others."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcnn.optim.schedules.base import Scaling, Schedule, check_start, count, length
from funcnn.optim.schedules.curves import Curve, library, table
from funcnn.optim.schedules.plateau import ReduceOnPlateau


class _Composed(Schedule):
    """A sequence or a chain. Nested in one another, PyTorch's raise or lose their place."""


class _Stretched(Schedule):
    """A schedule that counts epochs."""


def _checked(owner: str, schedulers: Any) -> list[Any]:
    if not isinstance(schedulers, Sequence) or not all(map(callable, schedulers)):
        raise TypeError(
            f"{owner}: expected schedules, each with its own base rate, got {schedulers!r:.200}. "
            "It takes no optimizer and no rate."
        )
    if not schedulers:
        raise ValueError(f"{owner}: expected at least one schedule.")
    if any(isinstance(one, ReduceOnPlateau) for one in schedulers):
        raise ValueError(
            f"{owner}: reduce_lr_on_plateau follows the metrics that it is given, and not the step. To scale another "
            'schedule by it, give the optimizer groups={"*": {"lr_scale": reduce_lr_on_plateau(1.0)}}.'
        )
    return list(schedulers)


def _momentum(schedule: Curve) -> Schedule | None:
    return schedule.momentum if isinstance(schedule, Schedule) else None


def per_epoch(schedule: Curve, steps_per_epoch: int) -> Schedule:
    """Moves `schedule` on once in `steps_per_epoch` updates, like a `scheduler.step()` at the end of each epoch.

    All of its lengths and milestones then count epochs.
    """
    _checked("per_epoch", [schedule])
    steps_per_epoch = count("steps_per_epoch", steps_per_epoch, 1)

    def stretched(curve: Curve) -> Curve:
        return lambda step: curve(step // steps_per_epoch) * library(step).ones_like(step, float)

    momentum = _momentum(schedule)
    return _Stretched(stretched(schedule), momentum and stretched(momentum))


def sequential_lr(schedulers: Sequence[Curve], milestones: Sequence[int], last_epoch: int = -1) -> Schedule:
    """Changes to the next schedule at each milestone, as `SequentialLR`. Each counts from its own start.

    Each starts from its own base rate, apart from `multiplicative_lr` and `swa_lr`, which go on from the rate before.
    """
    parts = _checked("sequential_lr", schedulers)
    check_start(last_epoch)
    starts = [0, *(count("each milestone", milestone) for milestone in milestones)]
    if len(starts) != len(parts) or starts != sorted(starts):
        raise ValueError(
            f"expected {len(parts) - 1} milestones in rising order for {len(parts)} schedules, got {starts[1:]}."
        )
    if any(isinstance(part, _Composed) for part in parts):
        raise ValueError(
            "PyTorch's SequentialLR raises or miscounts with a sequence or a chain inside it, so there are no numbers "
            "to follow. List a sequence's schedules here, or use optax.join_schedules."
        )
    cycling = [momentum for momentum in map(_momentum, parts) if momentum]
    turns: list[tuple[Any, Any, Curve]] = []
    for start, end, part in zip(starts, [*starts[1:], math.inf], parts, strict=True):
        if start < end:
            if turns and isinstance(part, Schedule):
                part = part._following(turns[-1][2](np.asarray(start - 1 - turns[-1][0])))
            turns.append((start, end, part))

    def rate(step: Any) -> Any:
        return _in_turn(step, turns, 0.0)

    def momentum(step: Any) -> Any:
        # PyTorch's schedulers set the momentum when they are made, and nothing resets it when their turn ends.
        moving = [(start, end, own) for start, end, part in turns if (own := _momentum(part))]
        return _in_turn(step, moving, cycling[-1](0))

    return _Composed(rate, momentum if cycling else None)


def _in_turn(step: Any, turns: Sequence[tuple[Any, Any, Curve]], before: Any) -> Any:
    """The value of the last curve to have started. One whose turn has ended keeps its last value."""
    xp = library(step)
    value = xp.full(step.shape, before, float)
    for start, end, curve in turns:
        own = xp.clip(step - start, 0, None if end == math.inf else end - start - 1)
        value = xp.where(step >= start, curve(own), value)
    return value


def chained_scheduler(schedulers: Sequence[Schedule], *, total_steps: int | None = None) -> Schedule:
    """Applies all schedules at every step, as `ChainedScheduler`. They must have one base rate.

    Args:
        schedulers: The schedules, in the order in which PyTorch's would be made and stepped.
        total_steps: Needed unless each schedule only multiplies the rate. PyTorch's recurrence is then run now for
            this many steps, and later ones keep the last rate.
    """
    parts = _checked("chained_scheduler", schedulers)
    if any(isinstance(part, _Composed | _Stretched) or not isinstance(part, Schedule) for part in parts):
        raise ValueError(
            "chained_scheduler follows PyTorch only for fn.optim's plain schedulers. List a chain's schedules here, "
            "put per_epoch around the whole, or multiply schedules yourself: lambda step: a(step) * b(step)."
        )
    lr, *others = [part.lr for part in parts if part.lr is not None] or [0.0]
    if any(other is not lr and other != lr for other in others):
        raise ValueError(
            f"expected one base rate for the whole chain, which applies it once, got {[lr, *others]}."
        )
    if (total := length(total_steps)) is None:
        if not all(isinstance(part, Scaling) for part in parts):
            raise ValueError(
                "this chain has a schedule, such as cosine_annealing_lr, that does more than multiply the rate, so "
                "each of PyTorch's rates depends on all before it. Pass total_steps=, the length of the run. For a "
                "warm-up and then a decay, sequential_lr needs none."
            )
        return _Composed(lambda step: lr * math.prod(part._factor(step) for part in parts))
    # The parts' recurrences, one after the other, are again one recurrence.
    kept, added = np.ones(total), np.zeros(total)
    for part in parts:
        factor, term = part._recurrence(np.arange(total))
        kept, added = factor * kept, factor * added + term
    rates = [float(lr)]
    for factor, term in zip(kept.tolist(), added.tolist(), strict=True):
        rates.append(factor * rates[-1] + term)
    momentum = next(filter(None, map(_momentum, reversed(parts))), None)
    return _Composed(table(np.array(rates[1:])), momentum)
