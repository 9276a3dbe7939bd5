"""What to write where an optimizer is made or used as PyTorch's would be."""

import functools
from collections.abc import Callable
from typing import Any

import optax

_USE = (
    "An optimizer holds no parameters, gradients or moments. Give it to fn.TrainState.create and fn.train_step: "
    "run, metrics = step(run, batch) stands for zero_grad(), backward() and step(), its state is run.opt_state, "
    'and its rate is metrics["lr"].'
)


class Optimizer(optax.GradientTransformationExtraArgs):
    """optax's pair of `init` and `update`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"an optimizer has no attribute {name!r}. {_USE}")


def explained(make: Callable[..., optax.GradientTransformation]) -> Callable[..., Optimizer]:
    """`make`, which refuses parameters before `lr=`, and whose result says what stands for PyTorch's methods."""

    @functools.wraps(make)
    def checked(*args: Any, **kwargs: Any) -> Optimizer:
        if (args and "lr" in kwargs) or "params" in kwargs:
            raise TypeError(f"{make.__name__} takes the rate first, and no parameters. {_USE}")
        return Optimizer(*make(*args, **kwargs))

    checked.__module__ = __package__  # where pickle looks for it
    return checked
