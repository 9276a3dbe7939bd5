"""The schedulers that rise and fall, two of which move the momentum too."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from funcnn.optim.schedules.base import (
    Schedule,
    check_choice,
    check_numbers,
    check_positive,
    check_rates,
    check_start,
    count,
    length,
)
from funcnn.optim.schedules.curves import (
    LAST_STEP,
    compilable,
    eased,
    elementwise,
    exact,
    library,
    power,
    ramp,
    wrapped,
)


def cosine_annealing_warm_restarts(
    lr: float, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
) -> Schedule:
    """Falls from `lr` towards `eta_min` again and again, as `CosineAnnealingWarmRestarts`.

    The first fall takes `T_0` steps, and each later one `T_mult` times as many as the one before.
    """
    check_rates(lr=lr, eta_min=eta_min)
    check_start(last_epoch)
    T_0, T_mult = count("T_0", T_0, 1), count("T_mult", T_mult, 1)
    ends = [T_0]
    while T_mult > 1 and ends[-1] <= LAST_STEP:
        ends.append(T_0 + T_mult * ends[-1])
    reachable = np.minimum(ends, LAST_STEP).astype(np.int32)
    beyond, spans = np.array(ends, float) - reachable, np.diff(np.array([0, *ends], float))

    def left(step: Any) -> Any:
        """The share of the present fall that lies ahead."""
        if T_mult == 1:
            return (T_0 - step % T_0) / T_0
        xp = library(step)
        fall = (step[..., None] >= reachable[:-1]).sum(-1)
        return (xp.take(reachable, fall) - step + xp.take(beyond, fall)) / xp.take(spans, fall)

    return Schedule(lambda step: eta_min + (lr - eta_min) * eased(left(step).astype(float)))


def cyclic_lr(
    base_lr: float,
    max_lr: float,
    step_size_up: float = 2000,
    step_size_down: float | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
    gamma: float = 1.0,
    scale_fn: Callable[[Any], Any] | None = None,
    scale_mode: Literal["cycle", "iterations"] = "cycle",
    cycle_momentum: bool = True,
    base_momentum: float = 0.8,
    max_momentum: float = 0.9,
    last_epoch: int = -1,
    *,
    total_steps: int | None = None,
) -> Schedule:
    """Triangles between `base_lr` and `max_lr`, as `CyclicLR`.

    Args:
        base_lr: The rate at which each cycle starts and ends.
        max_lr: The rate at the top of a triangle of full height.
        step_size_up: The number of steps of a rise.
        step_size_down: The number of steps of a fall. By default as many.
        mode: `"triangular2"` halves the height in each cycle, and `"exp_range"` scales it by `gamma ** step`.
        gamma: The base for `"exp_range"`.
        scale_fn: Gives the scale of the height, in place of `mode`.
        scale_mode: Whether `scale_fn` gets the number of the cycle, from 1, or the step.
        cycle_momentum: Whether to replace the optimizer's momentum or first beta by one that falls as the rate rises.
        base_momentum: The momentum at `max_lr`.
        max_momentum: The momentum at `base_lr`.
        last_epoch: Must be -1.
        total_steps: Lets `scale_fn` be any Python function, as in `lambda_lr`.
    """
    up, down = step_size_up, step_size_up if step_size_down is None else step_size_down
    check_rates(base_lr=base_lr, max_lr=max_lr)
    check_positive(step_size_up=up)
    check_numbers(step_size_down=down, gamma=gamma, base_momentum=base_momentum, max_momentum=max_momentum)
    check_choice("scale_mode", scale_mode, ("cycle", "iterations"))
    check_start(last_epoch)
    if scale_fn is None:
        check_choice("mode", mode, ("triangular", "triangular2", "exp_range"))
    period = exact(up + down)

    def scale(step: Any) -> Any:
        if scale_fn is not None:
            return elementwise(scale_fn)((step // period).astype(int) + 1 if scale_mode == "cycle" else step)
        if mode == "exp_range":
            return power(gamma, step)
        return power(0.5, step // period) if mode == "triangular2" else 1.0

    def triangles(step: Any) -> Any:
        rising = wrapped(step, period) / up
        falling = -wrapped(step, period, period) / down if down else 1.0
        return library(step).minimum(rising, falling) * scale(step)

    height = compilable(triangles, "scale_fn", length(total_steps))

    def momentum(step: Any) -> Any:
        return max_momentum - (max_momentum - base_momentum) * height(step)

    return Schedule(
        lambda step: base_lr + (max_lr - base_lr) * height(step), momentum if cycle_momentum else None
    )


def one_cycle_lr(
    max_lr: float,
    total_steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    pct_start: float = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    cycle_momentum: bool = True,
    base_momentum: float = 0.85,
    max_momentum: float = 0.95,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
    last_epoch: int = -1,
) -> Schedule:
    """Rises to `max_lr` and falls far below its start, as `OneCycleLR`. Past its end it keeps its last values.

    Args:
        max_lr: The highest rate.
        total_steps: The number of updates in the run.
        epochs: With `steps_per_epoch`, gives `total_steps` if that is None.
        steps_per_epoch: The number of updates in an epoch.
        pct_start: The share of the run in which the rate rises.
        anneal_strategy: The shape of each rise and fall.
        cycle_momentum: Whether to replace the optimizer's momentum or first beta by one that falls as the rate rises.
        base_momentum: The momentum at `max_lr`.
        max_momentum: The momentum at the start and the end.
        div_factor: `max_lr` over the first rate.
        final_div_factor: The first rate over the last.
        three_phase: Whether to come back to the first rate as quickly as it rose, before the last fall.
        last_epoch: Must be -1.
    """
    check_rates(max_lr=max_lr)
    if total_steps is not None:
        total = count("total_steps", total_steps, 1)
    elif epochs is not None and steps_per_epoch is not None:
        total = count("epochs", epochs, 1) * count("steps_per_epoch", steps_per_epoch, 1)
    else:
        raise ValueError("expected total_steps, or both epochs and steps_per_epoch.")
    check_numbers(0, 1, pct_start=pct_start)
    check_numbers(base_momentum=base_momentum, max_momentum=max_momentum)
    check_positive(div_factor=div_factor, final_div_factor=final_div_factor)
    check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
    check_start(last_epoch)
    peak = pct_start * total - 1
    turns = [0, peak, *([2 * peak] if three_phase else []), total - 1]

    def through(first: Any, top: Any, last: Any, step: Any) -> Any:
        xp, levels = library(step), [first, top, *([first] if three_phase else []), last]
        step = xp.minimum(step, exact(total - 1))
        phases = [
            ramp(step, turns[i], turns[i + 1], levels[i], levels[i + 1], anneal_strategy == "cos")
            for i in range(len(turns) - 1)
        ]
        value = phases.pop()
        for phase, end in reversed(list(zip(phases, turns[1:], strict=False))):
            value = xp.where(step <= exact(np.floor(end)), phase, value)
        return value

    rate = partial(through, max_lr / div_factor, max_lr, max_lr / div_factor / final_div_factor)
    return Schedule(
        rate, partial(through, max_momentum, base_momentum, max_momentum) if cycle_momentum else None
    )
