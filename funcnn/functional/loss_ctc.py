"""The loss of connectionist temporal classification."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.checks import check_values
from funcnn.functional._arguments import widened
from funcnn.functional.ids import as_given, check_range, integer_array
from funcnn.functional.loss import check_reduction, reduce_losses
from funcnn.ops import ctc as ops

Lengths = ArrayLike | Sequence[int]


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """The negative log-probability of each target, summed over all its alignments with the input's steps.

    The gradient is PyTorch's: the true one plus `exp(log_probs)`, which a `log_softmax` before the loss cancels.
    A label or a length out of range raises, or under `jax.jit` gives NaN.

    Args:
        log_probs: The result of `log_softmax`, `(T, N, C)` or `(T, C)`. The steps come first.
        targets: Class ids: `(N, S)` with any padding, or all targets joined end to end. Those may be padded to a
            fixed size with negative ids. Under `jax.jit` they cost as much as targets of `T` labels would.
        input_lengths: The number of steps of each sequence, `(N,)`.
        target_lengths: The number of labels of each target, `(N,)`.
        blank: The class that stands for no label.
        reduction: `"mean"` divides each loss by its target's length first. Or `"sum"` or `"none"`.
        zero_infinity: Whether a target that cannot be aligned gives 0 and no gradient, not infinity and NaN.
    """
    check_reduction(reduction)
    given, _ = widened(log_probs, "log_probs")
    if given.ndim not in (2, 3) or not len(given):
        raise ValueError(f"expected log_probs of shape (T, N, C) or (T, C), with T >= 1, got {given.shape}.")
    x = given if given.ndim == 3 else given[:, None]
    most, count, classes = x.shape
    if not 0 <= blank < classes:
        raise ValueError(f"expected blank in [0, {classes}), got {blank}.")
    steps = _lengths(input_lengths, "input_lengths", x.shape)
    lengths = _lengths(target_lengths, "target_lengths", x.shape)
    labels = as_given(targets)
    if labels.ndim != 1 and labels.shape[:-1] != (count,):
        raise ValueError(f"expected targets of shape ({count}, S), or joined end to end, got {labels.shape}.")

    wrong = check_range(steps, 0, most, "input_lengths", ValueError)
    wrong = wrong | check_range(lengths, 0, labels.shape[-1], "target_lengths", ValueError)
    wrong = wrong | _wrong_labels(labels, lengths, classes)
    longest = labels.shape[-1]
    if labels.ndim == 1 and not isinstance(lengths, jax.core.Tracer):
        longest = int(np.asarray(lengths).max(initial=0))
    labels, steps, lengths = (jnp.asarray(each).astype(jnp.int32) for each in (labels, steps, lengths))
    settings = ops.Settings(int(blank), min(longest, most), bool(zero_infinity))
    losses = jnp.where(wrong, jnp.nan, ops.ctc_losses(settings, x, labels, steps, lengths))
    if reduction == "mean":
        losses = losses / jnp.maximum(lengths, 1)
    return reduce_losses(losses.reshape(given.shape[1:-1]), reduction)


def _lengths(values: Lengths, name: str, shape: tuple[int, ...]) -> Any:
    lengths = integer_array(values, name)
    if lengths.size != shape[1]:
        hint = " The batch looks first; try log_probs.swapaxes(0, 1)." if lengths.size == shape[0] else ""
        raise ValueError(
            f"expected {shape[1]} {name} for log_probs of (T, N, C) = {shape}, got {lengths.size}.{hint}"
        )
    with jax.ensure_compile_time_eval():
        return lengths.reshape(shape[1])


def _wrong_labels(labels: Any, lengths: Any, classes: int) -> Any:
    """Checks the labels, and returns which sequences a bad one spoils."""
    with jax.ensure_compile_time_eval():
        ends = lengths[:, None] if labels.ndim == 2 else lengths.sum()
        used = np.arange(labels.shape[-1]) < ends
        counted = labels * used
    if labels.ndim == 2:
        return check_range(counted, 0, classes - 1, "targets", IndexError).any(1)
    with jax.ensure_compile_time_eval():
        mismatch = (ends > len(labels)) | ((labels >= 0) & ~used).any()
    message = (
        "expected target_lengths that add up to the number of targets that are not negative, got {} in all."
    )
    check_values(ends, mismatch, ValueError, message)
    return mismatch | check_range(counted, 0, classes - 1, "targets", IndexError).any()
