"""Losses that ask for a margin: between two scores, between distances, or between classes."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from funcnn.functional._arguments import broadcastable, widened
from funcnn.functional.ids import check_range, checked_ids, integer_array
from funcnn.functional.loss import reduce_losses
from funcnn.functional.loss_classes import class_weights
from funcnn.functional.vectors import pairwise_distance
from funcnn.ops.loss import pick

Distance = Callable[[Array, Array], Array]
# What PyTorch adds to each squared length in the cosine loss.
_COSINE_EPS = 1e-12


def margin_ranking_loss(
    input1: ArrayLike, input2: ArrayLike, target: ArrayLike, margin: float = 0, *, reduction: str = "mean"
) -> Array:
    """`max(0, margin - target * (input1 - input2))`. A target of 1 ranks `input1` higher, and -1 `input2`."""
    _check_ranks(input1=input1, input2=input2, target=target)
    a, b, y = broadcastable(input1=widened(input1, "input1")[0], input2=input2, target=target)
    return reduce_losses(_hinge(margin - y * (a - b)), reduction)


def hinge_embedding_loss(
    input: ArrayLike, target: ArrayLike, margin: float = 1.0, *, reduction: str = "mean"
) -> Array:
    """The distance `input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    x, y = broadcastable(input=widened(input)[0], target=target)
    return reduce_losses(jnp.where(y == 1, 0, _hinge(margin - x)) + jnp.where(y == -1, 0, x), reduction)


def cosine_embedding_loss(
    input1: ArrayLike, input2: ArrayLike, target: ArrayLike, margin: float = 0, *, reduction: str = "mean"
) -> Array:
    """`1 - cos(input1, input2)` where the target is 1, and `max(0, cos(input1, input2) - margin)` where it is -1.

    The inputs are `(N, D)` and the target `(N,)`, or `(D,)` and a scalar.
    """
    a, b = broadcastable(input1=widened(input1, "input1")[0], input2=input2)
    if (a.ndim, b.ndim, np.ndim(target)) not in ((2, 2, 1), (1, 1, 0)):
        raise ValueError(
            "expected inputs of shape (N, D) and a target of (N,), or (D,) and a scalar, "
            f"got {a.shape}, {b.shape} and {np.shape(target)}."
        )
    lengths = jnp.sqrt((a * a).sum(-1) + _COSINE_EPS) * jnp.sqrt((b * b).sum(-1) + _COSINE_EPS)
    cosine, y = broadcastable(rows=(a * b).sum(-1) / lengths, target=target)
    return reduce_losses(
        jnp.where(y == 1, 1 - cosine, jnp.where(y == -1, _hinge(cosine - margin), 0)), reduction
    )


def triplet_margin_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Array:
    """`triplet_margin_with_distance_loss` for the `pairwise_distance` with this `p` and `eps`."""
    distance = partial(pairwise_distance, p=p, eps=eps)
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )


def triplet_margin_with_distance_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    distance_function: Distance | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Array:
    """`max(0, margin + distance(anchor, positive) - distance(anchor, negative))`.

    Args:
        anchor: `(N, ...)`.
        positive: Samples that should be near the anchors, of the same rank.
        negative: Samples that should be far from them.
        distance_function: By default `pairwise_distance`. It gets half-precision samples as float32.
        margin: A positive number.
        swap: Whether the negative's distance from the positive counts instead, where that is smaller.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    check_margin(margin)
    _check_ranks(anchor=anchor, positive=positive, negative=negative)
    samples = map(jnp.asarray, (anchor, positive, negative))
    a, p, n = (widened(x)[0] if jnp.issubdtype(x.dtype, jnp.floating) else x for x in samples)
    if distance_function is None:
        distance_function = pairwise_distance
    near, far = distance_function(a, p), distance_function(a, n)
    if swap:
        far = jnp.minimum(far, distance_function(p, n))
    return reduce_losses(_hinge(margin + widened(near, "distance")[0] - far), reduction)


def soft_margin_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """`log(1 + exp(-target * input))`, for targets of 1 and -1 that broadcast to the input's shape."""
    x, y = broadcastable(input=widened(input)[0], target=target)
    losses = jax.nn.softplus(-y * x)
    if losses.shape != x.shape:
        raise ValueError(f"expected a target that broadcasts to the input's shape {x.shape}, got {y.shape}.")
    return reduce_losses(losses, reduction)


def multilabel_soft_margin_loss(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Array:
    """Each sample's mean over classes of the binary cross entropy of `sigmoid(input)`.

    Args:
        input: Logits, `(N, C)` or `(C,)`.
        target: 1 for each class that a sample has, and 0 for the others.
        weight: A factor for each class.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    x, y, factors = broadcastable(
        input=widened(input)[0], target=target, weight=1 if weight is None else weight
    )
    if x.ndim == 0:
        raise ValueError("expected an input of shape (N, C) or (C,), got a scalar.")
    losses = factors * (y * jax.nn.softplus(-x) + (1 - y) * jax.nn.softplus(x))
    return reduce_losses(losses.sum(x.ndim - 1) / x.shape[-1], reduction)


def multi_margin_loss(
    input: ArrayLike,
    target: ArrayLike,
    p: int = 1,
    margin: float = 1.0,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
) -> Array:
    """The sum over the wrong classes of `max(0, margin - input[target] + input[wrong]) ** p`, divided by `C`.

    Args:
        input: Scores, `(N, C)` or `(C,)`.
        target: Class ids, `(N,)` or a scalar. One out of range raises `IndexError`, or under `jax.jit` gives NaN.
        p: 1 or 2.
        margin: How far the target's score should exceed the others.
        weight: A factor for each class, `(C,)`. The mean divides by `N` all the same.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    check_power(p)
    x = _scores(input)
    count, classes = x.shape
    if np.ndim(target) > 1 or np.size(target) != count:
        raise ValueError(
            f"expected class ids of shape ({count},) for an input of {x.shape}, got {np.shape(target)}."
        )
    ids = checked_ids(target, classes, "class ids").reshape(count)
    excess = margin - pick(x, ids, 1) + x
    excess = jnp.where((excess <= 0) | (ids[:, None] == jnp.arange(classes)), 0, excess)
    weights = class_weights(weight, classes, x.dtype)
    table = jnp.ones(classes, x.dtype) if weights is None else weights
    factors = table.at[ids].get(mode="fill", wrap_negative_indices=False)
    losses = factors * (excess ** int(p)).sum(1) / classes
    return reduce_losses(losses.reshape(np.shape(target)), reduction)


def multilabel_margin_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """The sum over each right and each wrong class of `max(0, 1 - input[right] + input[wrong])`, divided by `C`.

    Args:
        input: Scores, `(N, C)` or `(C,)`.
        target: Of the input's shape: the ids of a sample's classes, up to the first -1. One out of range raises
            `IndexError`, or under `jax.jit` gives NaN.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    x, given = _scores(input), integer_array(target, "class ids")
    if (given.shape or (1,)) != (np.shape(input) or (1,)):
        raise ValueError(
            f"expected class ids of the input's shape {np.shape(input)}, padded with -1, got {given.shape}."
        )
    classes = x.shape[1]
    wrong = check_range(given, -1, classes - 1, "class ids", IndexError).reshape(x.shape).any(1)
    totals = jax.vmap(_pairs_total)(x, jnp.asarray(given).reshape(x.shape))
    return reduce_losses(jnp.where(wrong, jnp.nan, totals / classes).reshape(given.shape[:-1]), reduction)


def check_margin(margin: float) -> float:
    """Returns the margin of a triplet loss, and raises unless it is positive."""
    if margin <= 0:
        raise ValueError(f"expected a positive margin, got {margin}.")
    return margin


def check_power(p: int) -> int:
    """Returns the `p` of `multi_margin_loss`, and raises unless it is 1 or 2."""
    if p not in (1, 2):
        raise ValueError(f"expected p to be 1 or 2, got {p}.")
    return p


def _pairs_total(scores: Array, ids: Array) -> Array:
    """One sample's sum over pairs, without an array of all pairs.

    With the right classes' scores lowered by 1 and all of them sorted, each pair adds the gaps between its two.
    """
    listed = (jnp.cumsum(ids < 0) == 0).astype(scores.dtype)
    times = jnp.zeros_like(scores).at[ids].add(listed, mode="drop")
    # In a tie the wrong class comes first, so that the pair has no gradient.
    ordered, times = lax.sort((jnp.where(times > 0, scores - 1, scores), times), num_keys=2)
    pairs = jnp.cumsum(times)[:-1] * lax.cumsum((times == 0).astype(scores.dtype), reverse=True)[1:]
    return (jnp.where(pairs > 0, jnp.diff(ordered), 0) * pairs).sum()


def _hinge(x: Array) -> Array:
    """`max(x, 0)` with the slope of 1 at zero that PyTorch's `clamp_min` has."""
    return jnp.where(x < 0, 0, x)


def _scores(input: ArrayLike) -> Array:
    x, _ = widened(input)
    if x.ndim > 2 or x.shape[-1:] == (0,):
        raise ValueError(f"expected scores of shape (N, C) or (C,), with C >= 1, got {x.shape}.")
    return jnp.atleast_2d(x)


def _check_ranks(**arrays: ArrayLike) -> None:
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    if len(set(map(len, shapes.values()))) > 1:
        raise ValueError(f"expected arrays with the same number of dimensions, got the shapes {shapes}.")
