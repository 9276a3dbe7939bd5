"""The negative log-likelihoods of counts and of measurements with a predicted variance."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funcnn.core.checks import check_values
from funcnn.functional._arguments import broadcastable, widened
from funcnn.functional.ids import as_given
from funcnn.functional.loss import reduce_losses
from funcnn.ops.wide import standing_for


def poisson_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Array:
    """`rate - target * log(rate)`, for counts from a Poisson distribution.

    Args:
        input: The logarithm of the rate if `log_input`, or else the rate.
        target: Counts, which broadcast with the input.
        log_input: Whether `input` holds logarithms.
        full: Whether to add Stirling's approximation of `log(target!)`, for targets above 1.
        eps: What is added to a rate before its logarithm is taken.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    x, y = broadcastable(input=widened(input)[0], target=target)
    losses = jnp.exp(x) - y * x if log_input else x - y * jnp.log(x + eps)
    if full:
        n = jnp.where(y <= 1, 1, y)
        losses = losses + jnp.where(y <= 1, 0, n * jnp.log(n) - n + 0.5 * jnp.log(2 * math.pi * n))
    return reduce_losses(losses, reduction)


def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """`(log(var) + (input - target) ** 2 / var) / 2`, for targets from a normal distribution.

    Args:
        input: The means.
        target: Values that broadcast with the input.
        var: The variances: a scalar, or of the input's shape, in which one size may be 1 or the last be left out.
            A negative one raises, or under `jax.jit` gives NaN.
        full: Whether to add the constant `log(2 * pi) / 2`.
        eps: The least variance. A smaller one is raised to it, and keeps its gradient.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    x, _ = widened(input)
    x, y, variance = broadcastable(input=x, target=target, var=_variances(var, x.shape))
    variance = standing_for(jnp.where(variance < 0, jnp.nan, jnp.maximum(variance, eps)), variance)
    losses = 0.5 * (jnp.log(variance) + jnp.square(x - y) / variance)
    return reduce_losses(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


def _variances(var: ArrayLike, shape: tuple[int, ...]) -> Array:
    given = as_given(var)
    with jax.ensure_compile_time_eval():
        values, negative = lax.stop_gradient(given), given < 0
    check_values(
        values, negative, ValueError, "expected a var of at least 0, got {}. Try softplus or exp on it."
    )
    if given.shape in ((), shape):
        return jnp.asarray(given)
    if given.shape == shape[:-1]:
        return jnp.expand_dims(given, -1)
    if given.ndim != len(shape) or [a for a, b in zip(given.shape, shape, strict=True) if a != b] != [1]:
        raise ValueError(
            f"expected a var of the input's shape {shape}, with at most one size of 1 in place of the input's, "
            f"or of {shape[:-1]}, got {given.shape}."
        )
    return jnp.asarray(given)
