"""What all schedulers share: their type, and the checks of their arguments."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, NoReturn

import jax
import numpy as np

from funcnn.optim.schedules.curves import Curve, exact

# The schedules that an update has called. That changes nothing in what is traced, so it is no part of jit's cache key.
_called: ContextVar[set["Schedule"] | None] = ContextVar("called", default=None)


class Schedule:
    """An optax schedule: `schedule(step)` is the rate of the update that has `step` updates before it.

    A Python or NumPy `step`, or an array of them, gives NumPy's float64, and a JAX one gives a JAX array.

    Attributes:
        momentum: The schedule that `fn.optim`'s optimizers then take for their momentum or first beta, or None.
    """

    lr: Any = None  # The base rate, where a chain starts from it.

    def __init__(self, rate: Curve, momentum: Curve | None = None) -> None:
        self._rate = rate
        self.momentum = None if momentum is None else Schedule(momentum)
        if momentum is not None:
            # With these two, `optax.inject_hyperparams` takes it for a stateful schedule, and calls the first.
            self.init = self.update = _refuse_injection

    def __call__(self, step: Any) -> Any:
        if not isinstance(step, jax.Array):
            return self._rate(np.asarray(step))[()]
        if (called := _called.get()) is not None:
            called.add(self)
        return self._rate(step)

    def __getattr__(self, name: str) -> NoReturn:
        fix = (
            " The run counts and saves the updates, and each moves the schedule on, so leave this call out. To move it "
            'once an epoch, use fn.optim.per_epoch. A step\'s metrics have the rate as "lr".'
        )
        is_torchs = name in ("step", "get_last_lr", "get_lr", "last_epoch", "state_dict", "load_state_dict")
        raise AttributeError(f"a schedule has no attribute {name!r}.{fix * is_torchs}")

    def _following(self, rate: Any) -> "Schedule":
        """This schedule in a sequence, where the one before it has ended at `rate`."""
        return self

    def _recurrence(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`(a, b)` such that, at each of a run's steps, PyTorch's scheduler turns the rate into `a * rate + b`."""
        return np.zeros(len(steps)), self(steps)


class Scaling(Schedule):
    """The base rate times a factor. PyTorch multiplies the rate that it finds, so in a chain the factors multiply."""

    def __init__(self, lr: Any, factor: Curve) -> None:
        super().__init__(lambda step: lr * factor(step))
        self.lr, self._factor = lr, factor

    def _recurrence(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ratios(self._factor(steps)), np.zeros(len(steps))


def ratios(values: np.ndarray) -> np.ndarray:
    """Each value over the one before it, or 1 after a zero. The first stays as it is."""
    before = np.append(1.0, values[:-1])
    return np.divide(values, before, out=np.ones(len(values)), where=before != 0)


@contextmanager
def whole_cycles() -> Iterator[None]:
    """Raises if the update inside it takes the rate of a schedule that cycles the momentum, and not that momentum."""
    called: set[Schedule] = set()
    token = _called.set(called)
    try:
        yield
    finally:
        _called.reset(token)
    momenta = {one.momentum for one in called if one.momentum}
    if not momenta <= called:
        raise ValueError(
            "one_cycle_lr and cyclic_lr also cycle the momentum, and this optimizer takes only their rate. Give the "
            'schedule itself to an fn.optim optimizer as lr, and scale it with a group\'s "lr_scale". Or pass '
            "schedule.momentum on as the momentum or first beta. Or make the schedule with cycle_momentum=False."
        )
    if (outer := _called.get()) is not None:  # Another part of a chain may take the rate.
        outer |= {one for one in called - momenta if not one.momentum}


def _refuse_injection() -> NoReturn:
    raise TypeError(
        "this schedule also cycles the momentum, and optax.inject_hyperparams would pass on only its rate. Give "
        'inject_hyperparams static_args="lr", or the schedule cycle_momentum=False.'
    )


def check_numbers(least: float = 0, most: float = math.inf, /, **values: Any) -> None:
    """Raises unless each value is a number from `least` to `most`."""
    for name, value in values.items():
        if not isinstance(value, Real):
            hint = ""
            if hasattr(value, "update") and not callable(value):
                hint = " A scheduler takes the base rate in place of the optimizer, and the optimizer takes it as lr."
            elif callable(value):
                hint = " To combine schedules, use sequential_lr or chained_scheduler."
            elif isinstance(value, list | tuple):
                hint = ' For a group of parameters, use the optimizer\'s groups={"head.*": {"lr": schedule}}.'
            raise TypeError(f"expected a number for {name}, got {type(value).__name__}.{hint}")
        if not math.isfinite(value):
            raise ValueError(f"expected a finite number for {name}, got {value}.")
        if not least <= float(value) <= most:
            limits = f"{name} >= {least}" if most == math.inf else f"{least} <= {name} <= {most}"
            raise ValueError(f"expected {limits}, got {value}.")


def check_rates(**values: Any) -> None:
    """Raises unless each value is a rate. A JAX scalar may be traced, so it passes."""
    check_numbers(**{name: x for name, x in values.items() if not (isinstance(x, jax.Array) and x.ndim == 0)})


def check_positive(**values: Any) -> None:
    """Raises unless each value is a number above 0."""
    check_numbers(-math.inf, **values)
    for name, value in values.items():
        if value <= 0:
            raise ValueError(f"expected {name} > 0, got {value}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"expected {name} to be {' or '.join(map(repr, choices))}, got {value!r}.")


def check_start(last_epoch: int) -> None:
    """Raises unless `last_epoch` is PyTorch's default."""
    if last_epoch != -1:
        raise ValueError(
            f"expected last_epoch=-1, got {last_epoch!r}. The optimizer's state counts the updates, so a restored "
            "run goes on where it was, as does one from fn.interop.optimizer_from_torch. To start a new run late, "
            "use lambda step: schedule(step + start)."
        )


def count(name: str, value: Any, least: int = 0) -> Any:
    """`value`, which must be a whole number of `least` or more."""
    check_numbers(least, **{name: value})
    if value != int(value):
        raise ValueError(f"expected a whole number for {name}, got {value}. Round it.")
    return exact(value)


def length(total_steps: int | None) -> int | None:
    """The checked length of a table, if there is one."""
    return None if total_steps is None else count("total_steps", total_steps, 1)
