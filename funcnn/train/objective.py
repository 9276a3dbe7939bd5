"""Running the user's loss function, and checking what it returns."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.core import Module
from funcnn.core.checks import watching
from funcnn.core.precision import accumulator

Loss = Callable[..., Any]
Metrics = dict[str, Any]

_OWN_METRICS = ("loss", "grad_norm", "loss_scale", "skipped")


def at_step(loss: Loss, step: Array | int) -> Loss:
    """`loss` as a function of the model and the batch. If it also requires an argument named `step`, it gets it."""
    asked = inspect.signature(loss).parameters
    wants = "step" in list(asked)[2:] and asked["step"].default is inspect.Parameter.empty
    return partial(loss, step=step) if wants else loss


def check_arguments(loss: Loss) -> None:
    """Raises unless a step can call `loss`."""
    try:
        inspect.signature(at_step(loss, 0), follow_wrapped=False).bind("model", "batch")
    except TypeError as error:
        raise TypeError(
            f"a loss takes (model, batch), or (model, batch, step) with that name for the step number: {error}. "
            "The batch may be a tuple or a dict, and model.next_rng() gives random keys."
        ) from None


def measured(loss: Loss, model: Module, batch: Any) -> tuple[Metrics, Array]:
    """What the loss function returns for a bound model, as one dict, and whether a check on values failed."""
    with watching() as failures:
        result = loss(model, batch)
    value, extra = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(extra, Mapping) or not isinstance(value, jax.Array | float):
        raise TypeError(
            "the loss function must return a loss or (loss, {'name': metric}), "
            f"got {jax.tree.map(lambda leaf: type(leaf).__name__, result)}."
        )
    if jnp.ndim(value) != 0:
        raise ValueError(f"expected a scalar loss, got shape {jnp.shape(value)}. Take its mean.")
    for name in extra.keys() & _OWN_METRICS:
        raise ValueError(f"the step reports its own {name!r}. Give your metric another name.")
    return {"loss": widen(jnp.asarray(value)), **extra}, jnp.array(failures, bool).any()


def spoiled_if(failed: Array, metrics: Metrics) -> Metrics:
    """`metrics`, with a NaN loss if a check failed."""
    return metrics | {"loss": jnp.where(failed, jnp.nan, metrics["loss"])}


def widen(array: Array) -> Array:
    """A half-precision array in float32."""
    return array.astype(jnp.promote_types(array.dtype, accumulator(array.dtype)))
