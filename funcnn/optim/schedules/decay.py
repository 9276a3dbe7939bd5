"""The schedulers that scale or anneal a base rate."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import numpy as np

from funcnn.optim.schedules.base import (
    Scaling,
    Schedule,
    check_choice,
    check_numbers,
    check_positive,
    check_rates,
    check_start,
    count,
    length,
    ratios,
)
from funcnn.optim.schedules.curves import (
    Curve,
    compilable,
    eased,
    elementwise,
    exact,
    library,
    power,
    ramp,
    table,
    wrapped,
)


def _scaling(lr: float, factor: Curve, last_epoch: int) -> Scaling:
    check_rates(lr=lr)
    check_start(last_epoch)
    return Scaling(lr, factor)


def step_lr(lr: float, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> Schedule:
    """Multiplies the rate by `gamma` every `step_size` steps, as `StepLR`."""
    check_numbers(gamma=gamma)
    step_size = count("step_size", step_size, 1)
    return _scaling(lr, lambda step: power(gamma, step // step_size), last_epoch)


def multi_step_lr(lr: float, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1) -> Schedule:
    """Multiplies the rate by `gamma` at each milestone, as `MultiStepLR`. One that is listed twice counts twice."""
    check_numbers(gamma=gamma)
    marks = [count("each milestone", milestone) for milestone in milestones]

    def factor(step: Any) -> Any:
        passed = sum((step >= mark for mark in marks), library(step).zeros_like(step))
        return power(gamma, passed)

    return _scaling(lr, factor, last_epoch)


def exponential_lr(lr: float, gamma: float, last_epoch: int = -1) -> Schedule:
    """Multiplies the rate by `gamma` at every step, as `ExponentialLR`."""
    return step_lr(lr, 1, gamma, last_epoch)


def constant_lr(lr: float, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> Schedule:
    """`lr * factor` for `total_iters` steps and then `lr`, as `ConstantLR`."""
    check_numbers(0, 1, factor=factor)
    total_iters = count("total_iters", total_iters)

    def scale(step: Any) -> Any:
        # With total_iters=0, PyTorch never comes to undo the factor.
        return library(step).where((step >= total_iters) & (total_iters > 0), 1.0, factor)

    return _scaling(lr, scale, last_epoch)


def _up_to(step: Any, total_iters: float, start: float, end: float) -> Any:
    """A line that stops at the last whole step. So with `total_iters=0` it stays at `start`, as PyTorch's does."""
    last = exact(np.floor(total_iters))
    return ramp(library(step).minimum(step, last), 0, total_iters or 1, start, end)


def linear_lr(
    lr: float,
    start_factor: float = 1 / 3,
    end_factor: float = 1.0,
    total_iters: int = 5,
    last_epoch: int = -1,
) -> Schedule:
    """A line from `lr * start_factor` to `lr * end_factor`, which it keeps after `total_iters`, as `LinearLR`."""
    check_numbers(0, 1, start_factor=start_factor, end_factor=end_factor)
    check_positive(start_factor=start_factor)
    check_numbers(total_iters=total_iters)
    return _scaling(lr, lambda step: _up_to(step, total_iters, start_factor, end_factor), last_epoch)


def polynomial_lr(lr: float, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> Schedule:
    """`lr * (1 - step / total_iters) ** power`, and 0 after `total_iters`, as `PolynomialLR`."""
    check_numbers(total_iters=total_iters, power=power)
    return _scaling(lr, lambda step: _up_to(step, total_iters, 1.0, 0.0) ** power, last_epoch)


class _Cosine(Schedule):
    def __init__(self, lr: float, half: float, floor: float) -> None:
        super().__init__(lambda step: floor + (lr - floor) * self._height(step))
        self.lr, self._half, self._floor = lr, float(half), floor

    def _height(self, step: Any) -> Any:
        return eased(wrapped(step, 2 * self._half, self._half) / self._half)

    def _recurrence(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights = self._height(steps)
        kept = ratios(heights)
        # No ratio leads up from the bottom, so there PyTorch adds the first step of the unchained wave.
        rising = np.append(False, heights[:-1] == 0)
        return kept, self._floor * (1 - kept) + rising * (self.lr - self._floor) * heights


def cosine_annealing_lr(lr: float, T_max: float, eta_min: float = 0.0, last_epoch: int = -1) -> Schedule:
    """Half a cosine wave from `lr` down to `eta_min` at `T_max`, as `CosineAnnealingLR`. Then it rises again."""
    check_rates(lr=lr, eta_min=eta_min)
    check_positive(T_max=T_max)
    check_start(last_epoch)
    return _Cosine(lr, T_max, eta_min)


def _check_lambda(lr_lambda: Any) -> None:
    if not callable(lr_lambda):
        raise TypeError(
            f"expected a function for lr_lambda, got {type(lr_lambda).__name__}. For a group of parameters, use "
            'the optimizer\'s groups={"head.*": {"lr": schedule}}.'
        )


def lambda_lr(
    lr: float, lr_lambda: Callable[[Any], Any], last_epoch: int = -1, *, total_steps: int | None = None
) -> Schedule:
    """`lr * lr_lambda(step)`, as `LambdaLR`.

    Args:
        lr: The base rate.
        lr_lambda: Gives a step's factor. Without `total_steps` it is traced, with the step as a float.
        last_epoch: Must be -1.
        total_steps: Lets `lr_lambda` be any Python function: it is called now for each of this many steps, and
            later ones keep the last rate.
    """
    check_rates(lr=lr)
    check_start(last_epoch)
    _check_lambda(lr_lambda)
    factor = compilable(elementwise(lr_lambda), "lr_lambda", length(total_steps))
    return Schedule(lambda step: lr * factor(step))


class _Multiplicative(Scaling):
    def __init__(self, lr: float, factor: Curve, lr_lambda: Curve) -> None:
        super().__init__(lr, factor)
        self._lambda = lr_lambda

    def _following(self, rate: Any) -> Schedule:
        return Scaling(rate * self._lambda(0), self._factor)


def multiplicative_lr(
    lr: float, lr_lambda: Callable[[Any], Any], last_epoch: int = -1, *, total_steps: int | None = None
) -> Schedule:
    """Multiplies the rate by `lr_lambda(step)` at every step, as `MultiplicativeLR`.

    Unless it is a constant, `lr_lambda` needs `total_steps`, as in `lambda_lr`.
    """
    check_rates(lr=lr)
    check_start(last_epoch)
    _check_lambda(lr_lambda)
    if (total := length(total_steps)) is not None:
        return _Multiplicative(lr, table(np.cumprod([1.0, *map(lr_lambda, range(1, total))])), lr_lambda)
    gamma = _constant(lr_lambda)
    check_numbers(**{"lr_lambda's result": gamma})
    return _Multiplicative(lr, lambda step: power(gamma, step), lr_lambda)


def _constant(lr_lambda: Curve) -> float:
    results = []
    try:
        # `float` refuses a result that depends on the traced step.
        jax.eval_shape(lambda step: results.append(float(lr_lambda(step))), np.int32(0))
    except TypeError as error:
        raise TypeError(
            "this lr_lambda gives no constant Python number, so a rate is a product over all steps before it. "
            "Pass total_steps=, and it is called in Python for each step beforehand."
        ) from error
    return results[0]


class _Averaging(Schedule):
    def __init__(self, lr: Any, end: float, steps: int, cosine: bool) -> None:
        super().__init__(lambda step: ramp(step, 0, steps, lr, end, cosine))
        self.lr, self._end, self._steps, self._cosine = lr, end, steps, cosine

    def _following(self, rate: Any) -> Schedule:
        return _Averaging(rate, self._end, self._steps, self._cosine)

    def _recurrence(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left = ramp(steps, 0, self._steps, 1.0, 0.0, self._cosine)
        kept = np.where(left == 0, 0, ratios(left))
        return kept, self._end * (1 - kept)


def swa_lr(
    lr: float,
    swa_lr: float,
    anneal_epochs: int = 10,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    last_epoch: int = -1,
) -> Schedule:
    """Goes from `lr` to `swa_lr` in `anneal_epochs` steps and stays there, as `torch.optim.swa_utils.SWALR`."""
    check_rates(lr=lr, swa_lr=swa_lr)
    check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
    check_start(last_epoch)
    return _Averaging(lr, swa_lr, count("anneal_epochs", anneal_epochs), anneal_strategy == "cos")
