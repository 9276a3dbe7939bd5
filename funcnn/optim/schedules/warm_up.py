"""transformers' schedules, which warm up from a rate of 0."""

from typing import Any

from funcnn.optim.schedules.base import Schedule, check_numbers, check_positive, check_rates, check_start
from funcnn.optim.schedules.curves import Curve, eased, library, ramp, since


def _warmed_up(lr: float, num_warmup_steps: float, then: Curve, last_epoch: int) -> Schedule:
    check_rates(lr=lr)
    check_numbers(num_warmup_steps=num_warmup_steps)
    check_start(last_epoch)

    def rate(step: Any) -> Any:
        rising = step.astype(float) / max(1.0, float(num_warmup_steps))
        return lr * library(step).where(since(step, num_warmup_steps) < 0, rising, then(step))

    return Schedule(rate)


def get_constant_schedule_with_warmup(lr: float, num_warmup_steps: int, last_epoch: int = -1) -> Schedule:
    """A line from 0 up to `lr`, which it keeps."""
    return _warmed_up(lr, num_warmup_steps, lambda step: 1.0, last_epoch)


def get_linear_schedule_with_warmup(
    lr: float, num_warmup_steps: int, num_training_steps: int, last_epoch: int = -1
) -> Schedule:
    """A line from 0 up to `lr`, and another down to 0 at `num_training_steps`, where it stays."""
    check_numbers(num_training_steps=num_training_steps)

    def falling(step: Any) -> Any:
        first = min(num_warmup_steps, num_training_steps - 1)
        return ramp(step, first, num_training_steps, 1.0, 0.0)

    return _warmed_up(lr, num_warmup_steps, falling, last_epoch)


def get_cosine_schedule_with_warmup(
    lr: float, num_warmup_steps: int, num_training_steps: int, num_cycles: float = 0.5, last_epoch: int = -1
) -> Schedule:
    """A line from 0 up to `lr`, then `num_cycles` cosine waves until `num_training_steps`. The wave goes on past it."""
    check_numbers(num_training_steps=num_training_steps)
    check_positive(num_cycles=num_cycles)

    def wave(step: Any) -> Any:
        half = max(1, num_training_steps - num_warmup_steps) / (2 * num_cycles)
        return eased(since(step, num_warmup_steps + half) / half)

    return _warmed_up(lr, num_warmup_steps, wave, last_epoch)
