"""Losses that compare an input with a target element by element.

Every loss computes and returns float32 (float64 for float64), also for half-precision inputs.
"""

import warnings

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.checks import check_values
from funcnn.core.precision import floating
from funcnn.functional._arguments import magnitude, widened

REDUCTIONS = ("mean", "sum", "none")
KL_REDUCTIONS = (*REDUCTIONS, "batchmean")
# PyTorch's bounds for binary cross entropy: on the logarithm, and on the denominator of its derivative.
_LOWEST_LOG = -100.0
_LOWEST_VARIANCE = 1e-12


def check_reduction(reduction: str, known: tuple[str, ...] = REDUCTIONS) -> str:
    """Returns `reduction`, and raises unless it is one of `known`."""
    if reduction not in known:
        raise ValueError(f"expected a reduction among {known}, got {reduction!r}.")
    return reduction


def reduce_losses(losses: Array, reduction: str, count: ArrayLike | None = None) -> Array:
    """Applies `reduction`. A mean divides by `count`, by default the number of losses."""
    if check_reduction(reduction) == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if count is None else losses.sum() / count


def mse_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Array:
    """`(input - target) ** 2`. With `weight`, of the input's shape, the mean is a weighted mean."""
    x, y = _broadcast_pair(input, target)
    return _weighted(jnp.square(x - y), weight, reduction)


def l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Array:
    """`abs(input - target)`. With `weight`, of the input's shape, the mean is a weighted mean."""
    x, y = _broadcast_pair(input, target)
    return _weighted(magnitude(x - y), weight, reduction)


def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0
) -> Array:
    """`0.5 * d**2 / beta` where `d = abs(input - target)` is below `beta`, and `d - 0.5 * beta` elsewhere."""
    if beta < 0:
        raise ValueError(f"expected beta of at least 0, got {beta}.")
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    x, y = _broadcast_pair(input, target)
    return reduce_losses(_huber(x - y, beta) / beta, reduction)


def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: ArrayLike | None = None,
) -> Array:
    """`0.5 * d**2` where `d = abs(input - target)` is below `delta`, else `delta * (d - 0.5 * delta)`.

    `weight` has the input's shape. As in PyTorch, the mean divides by the number of elements all the same.
    """
    if delta <= 0:
        raise ValueError(f"expected a positive delta, got {delta}.")
    x, y = _broadcast_pair(input, target)
    losses = _huber(x - y, delta)
    if weight is not None:
        losses = losses * _same_shape(weight, losses, "weight")
    return reduce_losses(losses, reduction)


def kl_div(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Array:
    """`target * (log(target) - input)`, where `input` holds log-probabilities.

    Args:
        input: Log-probabilities.
        target: Probabilities, or their logarithms if `log_target`.
        reduction: `"batchmean"` divides the sum by the size of the first dimension, and is the Kullback-Leibler
            divergence. `"mean"` divides by the number of elements.
        log_target: Whether `target` holds logarithms.
    """
    check_reduction(reduction, KL_REDUCTIONS)
    x, y = _broadcast_pair(input, floating(target, "target"))
    losses = jnp.exp(y) * (y - x) if log_target else y * (jnp.log(jnp.where(y == 0, 1, y)) - x)
    if reduction == "batchmean":
        return losses.sum() / (x.shape[0] if x.ndim else 1)
    return reduce_losses(losses, reduction)


def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Array:
    """`-target * log(input) - (1 - target) * log(1 - input)`, with each logarithm at least -100.

    Args:
        input: Probabilities. One outside `[0, 1]` raises, or under `jax.jit` gives NaN.
        target: Probabilities of the same shape.
        weight: Factors that broadcast to the input's shape.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    x, _ = widened(input)
    y = _same_shape(floating(target, "target"), x, "target")
    losses = _binary_cross_entropy(_probabilities(x, "input"), _probabilities(y, "target"))
    if weight is not None:
        losses = losses * _factors(weight, x, "weight")
    return reduce_losses(losses, reduction)


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Array:
    """The binary cross entropy of `sigmoid(input)`, exact for large logits.

    Args:
        input: Logits.
        target: Probabilities of the same shape.
        weight: Factors for the losses, which broadcast to the input's shape.
        reduction: `"mean"`, `"sum"` or `"none"`.
        pos_weight: Factors for the positive term alone, which broadcast to the input's shape.
    """
    x, _ = widened(input)
    y = _same_shape(floating(target, "target"), x, "target")
    positive = y if pos_weight is None else y * _factors(pos_weight, x, "pos_weight")
    losses = positive * jax.nn.softplus(-x) + (1 - y) * jax.nn.softplus(x)
    if weight is not None:
        losses = losses * _factors(weight, x, "weight")
    return reduce_losses(losses, reduction)


@jax.custom_jvp
def _binary_cross_entropy(x: Array, y: Array) -> Array:
    return (y - 1) * jnp.maximum(jnp.log1p(-x), _LOWEST_LOG) - y * jnp.maximum(jnp.log(x), _LOWEST_LOG)


@_binary_cross_entropy.defjvp
def _binary_cross_entropy_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # The bounded logarithm is flat at 0 and 1, where a wrong prediction must still get a gradient.
    (x, y), (dx, dy) = primals, tangents
    by_input = (x - y) / jnp.maximum(x * (1 - x), _LOWEST_VARIANCE)
    by_target = jnp.maximum(jnp.log1p(-x), _LOWEST_LOG) - jnp.maximum(jnp.log(x), _LOWEST_LOG)
    return _binary_cross_entropy(x, y), by_input * dx + by_target * dy


def _probabilities(x: Array, name: str) -> Array:
    outside = (x < 0) | (x > 1)
    fix = "For logits, use binary_cross_entropy_with_logits."
    message = f"expected every element of the {name} in [0, 1], got {{}}. {fix}"
    check_values(jax.lax.stop_gradient(x), outside, ValueError, message)
    return jnp.where(outside, jnp.nan, x)


def _huber(difference: Array, delta: float) -> Array:
    distance = jnp.abs(difference)
    near = jnp.where(distance < delta, distance, delta)
    return near * (distance - 0.5 * near)


def _weighted(losses: Array, weight: ArrayLike | None, reduction: str) -> Array:
    if weight is None:
        return reduce_losses(losses, reduction)
    factors = _same_shape(weight, losses, "weight")
    return reduce_losses(losses * factors, reduction, factors.sum())


def _broadcast_pair(input: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
    x, y = widened(input)[0], jnp.asarray(target)
    if x.shape != y.shape:
        try:
            shape = jnp.broadcast_shapes(x.shape, y.shape)
        except ValueError:
            raise ValueError(f"expected a target of the input's shape {x.shape}, got {y.shape}.") from None
        warnings.warn(
            f"the input {x.shape} and the target {y.shape} are broadcast to {shape}, which is rarely meant. "
            "Give them the same shape.",
            stacklevel=4,
        )
    return x, y.astype(x.dtype)


def _same_shape(value: ArrayLike, like: Array, name: str) -> Array:
    array = jnp.asarray(value, like.dtype)
    if array.shape != like.shape:
        raise ValueError(f"expected a {name} of the input's shape {like.shape}, got {array.shape}.")
    return array


def _factors(value: ArrayLike, like: Array, name: str) -> Array:
    array = jnp.asarray(value, like.dtype)
    try:
        return jnp.broadcast_to(array, like.shape)
    except ValueError:
        raise ValueError(
            f"expected a {name} that broadcasts to the input's shape {like.shape}, got {array.shape}."
        ) from None
