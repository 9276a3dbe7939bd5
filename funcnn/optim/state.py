"""An optimizer's state, and where it stands in a schedule."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.errors import ConcretizationTypeError

from funcnn.optim.schedules.plateau import Plateau, ReduceOnPlateau


class OptimizerState(NamedTuple):
    """The state of every optimizer in `funcnn.optim`.

    Attributes:
        step: The number of updates so far, an int32 scalar.
        moments: A tree shaped like `params` for each buffer, under `torch.optim`'s name for it, such as
            `exp_avg` or `momentum_buffer`. A leaf is None where the parameter is frozen or does not use that buffer.
        missed: How many of the updates each parameter was frozen or unused in, an int32 vector in the order
            of the flattened tree. `step - missed` is what PyTorch keeps as each parameter's own `step`.
    """

    step: Array
    moments: dict[str, Any]
    missed: Array


class _Fields(NamedTuple):
    step: Array
    moments: dict[str, Any]
    missed: Array
    plateau: Plateau


class PlateauState(_Fields, OptimizerState):  # type: ignore[misc]
    """An `OptimizerState` with the state of `reduce_lr_on_plateau`. Other runs' checkpoints have no entry for it."""


def value_at(name: str, given: Any, state: OptimizerState) -> Any:
    """A hyperparameter for the update that starts from `state`: itself, or the value of its schedule."""
    if isinstance(given, ReduceOnPlateau):
        if not isinstance(state, PlateauState):
            raise ValueError(
                "this state was made for an optimizer without reduce_lr_on_plateau. Create it again."
            )
        return given._rate(jnp.asarray(state.plateau.reductions))
    if isinstance(given, tuple | list):
        return tuple(value_at(name, one, state) for one in given)
    if not callable(given):
        return given
    try:
        value = jnp.asarray(given(jnp.asarray(state.step)), float)
    except ConcretizationTypeError as error:
        raise TypeError(
            f"the schedule of {name} cannot be traced, as when it uses `if`, `max` or `math` on the step. Use "
            "fn.optim.lambda_lr(1.0, schedule, total_steps=...), which calls it in Python for each step beforehand."
        ) from error
    if value.ndim:
        raise ValueError(f"expected one number from the schedule of {name}, got shape {value.shape}.")
    return value
