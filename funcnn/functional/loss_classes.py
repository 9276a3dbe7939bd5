"""Losses over classes: negative log-likelihood and cross entropy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from funcnn.core.precision import accumulator, product_operands
from funcnn.core.split import Roles, current_split, inferred
from funcnn.functional._arguments import widened
from funcnn.functional.ids import checked_ids
from funcnn.functional.linear import check_features
from funcnn.functional.loss import check_reduction, reduce_losses
from funcnn.ops import loss as ops
from funcnn.ops.projected_loss import Projection, projected_cross_entropies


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
    shares = ops.shares(
        ids, class_weights(weight, x.shape[axis], x.dtype), x.shape[axis], ignore_index, x.dtype
    )
    losses = jnp.where(ids == ignore_index, 0, -ops.pick(x, ids, axis).squeeze(axis)) * shares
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
    weights = class_weights(weight, x.shape[_class_axis(x.shape)], x.dtype)
    losses = ops.cross_entropies(x, labels, weights, ignore_index, label_smoothing)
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

    Neither the forward nor the backward pass holds all the logits. On a mesh, each device takes its own rows: a weight
    that FSDP splits is gathered once, and one that is split by vocabulary over the model axis stays split.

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
    x, _ = product_operands(input=input, linear_weight=linear_weight)
    dtype = accumulator(x.dtype)
    matrix = jnp.asarray(linear_weight)
    bias = None if linear_bias is None else jnp.asarray(linear_bias, dtype)
    _check_projection(x, matrix, bias)
    shape = (*x.shape[:-1], *matrix.shape[:-1])
    if ignore_index is not None and np.shape(target) == shape:
        raise ValueError(f"ignore_index={ignore_index} needs class ids, but the target holds probabilities.")
    ignored = -100 if ignore_index is None else ignore_index
    labels = _checked_target(target, shape, ignored, label_smoothing)
    weights = class_weights(weight, len(matrix), dtype)
    project = Projection.of(matrix, bias, x.dtype)
    return projected_loss(project, x, shape, labels, weights, reduction, ignored, label_smoothing)


def projected_loss(
    project: Any,
    rows: Any,
    shape: tuple[int, ...],
    labels: Array,
    weights: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Array:
    """The `cross_entropy` of `project(rows)`, which is of this `shape` but for padding, with checked arguments."""
    summed = check_reduction(reduction) != "none"
    x = jax.tree.leaves(rows)[0]
    split = inferred(x, Roles()) if current_split() is None and len(shape) > 1 else current_split()
    axes = () if split is None else (*split.batch, *filter(None, [split.context]))
    losses = projected_cross_entropies(
        project,
        rows,
        labels,
        weights,
        logits=shape[_class_axis(shape) :],
        ignore_index=int(ignore_index),
        smoothing=float(smoothing),
        summed=summed,
        split=NamedSharding(split.mesh, PartitionSpec(axes)) if split and axes else None,
    )
    if not summed:
        return losses
    divisor = _divisor(shape, labels, weights, ignore_index, losses.dtype)
    # Written as a sum over rows, which is how `accumulate` learns that microbatches add up.
    total = jnp.pad(losses[None], (0, max(math.prod(x.shape[:-1]) - 1, 0))).sum()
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


def _divisor(
    shape: tuple[int, ...], target: Array, weights: Array | None, ignore_index: int, dtype: jnp.dtype
) -> ArrayLike:
    """What the mean divides by, for logits of this shape."""
    axis = _class_axis(shape)
    if target.shape == shape:
        return float(math.prod(shape[:axis] + shape[axis + 1 :]))
    return ops.shares(target, weights, shape[axis], ignore_index, dtype).sum()


def _class_axis(shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("expected an input of shape (C,), (N, C) or (N, C, d1, ...), got a scalar.")
    return min(1, len(shape) - 1)


def class_weights(weight: ArrayLike | None, classes: int, dtype: jnp.dtype) -> Array | None:
    """Returns `weight` in `dtype`, and raises unless it has one factor for each class."""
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
