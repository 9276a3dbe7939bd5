"""Losses over classes: negative log-likelihood and cross entropy."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from funcnn.core.precision import accumulator, product_input
from funcnn.functional._arguments import widened
from funcnn.functional._chunks import map_rows, sum_rows
from funcnn.functional._fusion import computed_after, computed_once
from funcnn.functional.ids import checked_ids
from funcnn.functional.linear import check_features, linear
from funcnn.functional.loss import check_reduction, reduce_losses

# A chunk of `linear_cross_entropy` has about this many logits, unless that leaves too few rows for a fast product.
_CHUNK_LOGITS = 2**22
_CHUNK_ROWS = 256


def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """The negative log-probability of each target.

    Args:
        input: Log-probabilities, `(C,)`, `(N, C)` or `(N, C, d1, ...)`.
        target: Class ids, of the input's shape without `C`. One out of range raises `IndexError`, or under
            `jax.jit` gives NaN.
        weight: A factor for each class, `(C,)`. The mean divides by the sum of the targets' factors.
        ignore_index: A target that adds nothing to the loss or to the mean's divisor.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    x, _ = widened(input)
    axis = _class_axis(x.shape)
    ids = _class_ids(target, x.shape, ignore_index)
    shares = _shares(
        ids, _class_weights(weight, x.shape[axis], x.dtype), x.shape[axis], ignore_index, x.dtype
    )
    losses = jnp.where(ids == ignore_index, 0, -_pick(x, ids, axis)) * shares
    return reduce_losses(losses, reduction, shares.sum())


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The cross entropy between `softmax(input)` and the target, in float32 for half-precision logits.

    Args:
        input: Logits, `(C,)`, `(N, C)` or `(N, C, d1, ...)`. The classes are dimension 1, as in PyTorch.
        target: Class ids, of the input's shape without `C`, or probabilities of the input's shape. An id out
            of range raises `IndexError`, or under `jax.jit` gives NaN.
        weight: A factor for each class, `(C,)`. With ids, the mean divides by the sum of their factors.
        ignore_index: An id that adds nothing to the loss or to the mean's divisor.
        reduction: `"mean"`, `"sum"` or `"none"`.
        label_smoothing: The share of each target that is spread evenly over all classes.
    """
    x, _ = widened(input)
    labels = _checked_target(target, x.shape, ignore_index, label_smoothing)
    weights = _class_weights(weight, x.shape[_class_axis(x.shape)], x.dtype)
    losses = _cross_entropies(x, labels, weights, ignore_index, label_smoothing)
    return reduce_losses(losses, reduction, _divisor(x.shape, labels, weights, ignore_index, x.dtype))


def linear_cross_entropy(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Array:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, a few rows at a time.

    Neither the forward nor the backward pass holds all the logits.

    Args:
        input: `(N, in_features)` or `(in_features,)`.
        linear_weight: `(C, in_features)`, or `(C, d1, ..., in_features)` for logits of `(N, C, d1, ...)`.
        target: Class ids or probabilities, as for `cross_entropy`.
        linear_bias: Of the weight's shape without `in_features`.
        weight: A factor for each class, `(C,)`.
        reduction: `"mean"`, `"sum"` or `"none"`.
        ignore_index: An id that adds nothing to the loss. None means -100. Probabilities take none.
        label_smoothing: The share of each target that is spread evenly over all classes.
    """
    x = product_input(input)
    dtype = accumulator(x.dtype)
    # In float32, so that the chunks' gradients add up in float32.
    matrix = jnp.asarray(linear_weight, dtype)
    bias = None if linear_bias is None else jnp.asarray(linear_bias, dtype)
    _check_projection(x, matrix, bias)
    shape = (*x.shape[:-1], *matrix.shape[:-1])
    if ignore_index is not None and np.shape(target) == shape:
        raise ValueError(f"ignore_index={ignore_index} needs class ids, but the target holds probabilities.")
    ignored = -100 if ignore_index is None else ignore_index
    labels = _checked_target(target, shape, ignored, label_smoothing)
    weights = _class_weights(weight, len(matrix), dtype)
    divisor = _divisor(shape, labels, weights, ignored, dtype)

    function, shared = partial(_projected_losses, ignored, label_smoothing), (matrix, bias, weights)
    if x.ndim == 1 or len(x) < 2:
        return reduce_losses(function(shared, (x, labels)), reduction, divisor)
    chunks = _chunk_count(len(x), math.prod(shape[1:]))
    if check_reduction(reduction) == "none":
        return map_rows(function, shared, (x, labels), chunks)
    total = sum_rows(function, shared, (x, labels), chunks)
    # Written as a sum over rows, which is how `accumulate` learns that microbatches add up.
    total = jnp.pad(total[None], (0, len(x) - 1)).sum()
    # When every target is ignored, the mean is NaN but its gradients are zero, as in PyTorch.
    return reduce_losses(jnp.where(divisor == 0, lax.stop_gradient(total), total), reduction, divisor)


def check_smoothing(label_smoothing: float) -> float:
    """Returns `label_smoothing`, and raises unless it is a share."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"expected label_smoothing in [0, 1], got {label_smoothing}.")
    return label_smoothing


def _check_projection(x: Array, matrix: Array, bias: Array | None) -> None:
    if matrix.ndim < 2:
        raise ValueError(f"expected a linear_weight of shape (C, ..., in_features), got {matrix.shape}.")
    if x.ndim != 2 and (x.ndim != 1 or matrix.ndim > 2):
        raise ValueError(
            f"expected an input of shape (N, in_features), got {x.shape}. Try input.reshape(-1, input.shape[-1])."
        )
    check_features(x, matrix.shape[-1])
    if bias is not None and bias.shape != matrix.shape[:-1]:
        raise ValueError(f"expected a linear_bias of shape {matrix.shape[:-1]}, got {bias.shape}.")


def _chunk_count(rows: int, width: int) -> int:
    """A power of two, which usually divides the rows. Even a small batch is split, in up to 8."""
    needed = max(rows / max(_CHUNK_ROWS, _CHUNK_LOGITS / max(width, 1)), min(8, rows / 64), 2)
    return 2 ** math.ceil(math.log2(needed))


def _projected_losses(ignore_index: int, smoothing: float, shared: Any, rows: tuple[Array, Array]) -> Array:
    (matrix, bias, weights), (x, target) = shared, rows
    logits = linear(x, lax.collapse(matrix, 0, -1), None if bias is None else bias.ravel())
    logits = logits.reshape(*x.shape[:-1], *matrix.shape[:-1]).astype(matrix.dtype)
    return _cross_entropies(logits, target, weights, ignore_index, smoothing)


def _divisor(
    shape: tuple[int, ...], target: Array, weights: Array | None, ignore_index: int, dtype: jnp.dtype
) -> ArrayLike:
    """What the mean divides by, for logits of this shape."""
    axis = _class_axis(shape)
    if target.shape == shape:
        return float(math.prod(shape[:axis] + shape[axis + 1 :]))
    return _shares(target, weights, shape[axis], ignore_index, dtype).sum()


def _cross_entropies(
    x: Array, target: Array, weights: Array | None, ignore_index: int, smoothing: float
) -> Array:
    """The loss at each position."""
    axis = _class_axis(x.shape)
    classes = x.shape[axis]
    peak = lax.stop_gradient(x).max(axis, keepdims=True, initial=-jnp.inf)
    if target.ndim < x.ndim:
        # Once the targets are picked, the exponentials can overwrite the logits.
        picked = computed_once(_pick(x, target, axis))
        peak = computed_after(peak, jnp.expand_dims(lax.stop_gradient(picked), axis))
    log_total = jnp.log(jnp.exp(x - peak).sum(axis, keepdims=True))
    surprises = log_total - (x - peak)
    if weights is not None:
        surprises = surprises * weights.reshape(-1, *[1] * (x.ndim - axis - 1))
    if target.ndim == x.ndim:
        mixed = target * (1 - smoothing) + smoothing / classes if smoothing else target
        return (surprises * mixed).sum(axis)

    ignored = target == ignore_index
    shares = _shares(target, weights, classes, ignore_index, x.dtype)
    chosen = log_total.squeeze(axis) - (picked - peak.squeeze(axis))
    losses = jnp.where(ignored, 0, chosen) * shares
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * jnp.where(ignored, 0, surprises.mean(axis))
    return losses


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _pick(x: Array, ids: Array, axis: int) -> Array:
    """The element of `x` along `axis` that each id names."""
    return jnp.take_along_axis(x, jnp.expand_dims(ids, axis), axis, mode="clip").squeeze(axis)


@_pick.defjvp
def _pick_jvp(axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # A gather would transpose to a scatter into zeros of the logits' size. A select fuses with the softmax's part.
    x, ids = primals
    chosen = lax.broadcasted_iota(ids.dtype, x.shape, axis) == jnp.expand_dims(ids, axis)
    return _pick(x, ids, axis), jnp.where(chosen, tangents[0], 0).sum(axis)


def _shares(ids: Array, weights: Array | None, classes: int, ignore_index: int, dtype: jnp.dtype) -> Array:
    """Each id's class weight: 0 if it is ignored, and NaN if it is out of range."""
    known = jnp.ones((), dtype) if weights is None else weights.at[ids].get(mode="clip")
    return jnp.where(ids == ignore_index, 0, jnp.where((ids >= 0) & (ids < classes), known, jnp.nan))


def _class_axis(shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("expected an input of shape (C,), (N, C) or (N, C, d1, ...), got a scalar.")
    return min(1, len(shape) - 1)


def _class_weights(weight: ArrayLike | None, classes: int, dtype: jnp.dtype) -> Array | None:
    if weight is None:
        return None
    weights = jnp.asarray(weight, dtype)
    if weights.shape != (classes,):
        raise ValueError(f"expected one weight for each class, shape ({classes},), got {weights.shape}.")
    return weights


def _class_ids(target: ArrayLike, shape: tuple[int, ...], ignore_index: int) -> Array:
    axis = _class_axis(shape)
    expected, found = shape[:axis] + shape[axis + 1 :], np.shape(target)
    if found != expected:
        hint = ""
        if found == shape[:-1]:
            hint = " The classes look last; try input.reshape(-1, input.shape[-1]) and target.reshape(-1)."
        raise ValueError(
            f"expected class ids of shape {expected} for an input of {shape}, got {found}.{hint}"
        )
    return checked_ids(target, shape[axis], "class ids", ignore_index)


def _checked_target(target: ArrayLike, shape: tuple[int, ...], ignore_index: int, smoothing: float) -> Array:
    """Class ids, or probabilities if `target` has the logits' `shape`."""
    check_smoothing(smoothing)
    if np.shape(target) != shape:
        return _class_ids(target, shape, ignore_index)
    if ignore_index >= 0:
        raise ValueError(f"ignore_index={ignore_index} needs class ids, but the target holds probabilities.")
    return widened(target, "target (it has the logits' shape, so it holds probabilities)")[0]
