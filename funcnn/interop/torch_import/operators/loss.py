"""Losses."""

from functools import partial
from typing import Any

from jax import Array
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.operators.bridge import through_jax
from funcnn.interop.torch_import.registry import aten, rewrite, rule

_REDUCTIONS = ("none", "mean", "sum")


@rule(aten.cross_entropy_loss)
def cross_entropy(
    x: Array, target: Array, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Array:
    how = _REDUCTIONS[reduction]
    return F.cross_entropy(x, target, weight, ignore_index=ignored, reduction=how, label_smoothing=smoothing)


def linear_cross_entropy(
    plain: Any, x: Tensor, matrix: Tensor, target: Tensor, options: Any, **rest: Any
) -> Tensor:
    """PyTorch's loss in chunks, whose `options` only say how to cut them. Its operators exist only once it has run."""
    if matrix.ndim != 2 or target.is_floating_point():
        return plain(x, matrix, target, **rest)
    given = {name: value for name, value in rest.items() if value is not None}
    return through_jax(lambda *args: F.linear_cross_entropy(*args[:3], **args[3]), x, matrix, target, given)


@rule(aten.nll_loss_nd, aten.nll_loss)
def nll_loss(x: Array, target: Array, weight: Any, reduction: int, ignored: int) -> Array:
    return F.nll_loss(x, target, weight, ignore_index=ignored, reduction=_REDUCTIONS[reduction])


@rewrite(aten.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    steps: Any,
    lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    loss = partial(F.ctc_loss, blank=blank, reduction=_REDUCTIONS[reduction], zero_infinity=zero_infinity)
    return through_jax(loss, log_probs, targets, steps, lengths).to(log_probs.dtype)


@rule(aten.multi_margin_loss)
def multi_margin_loss(
    x: Array, target: Array, p: int, margin: float, weight: Any, reduction: int, *, out: Any
) -> Array:
    return F.multi_margin_loss(x, target, p, margin, weight, reduction=_REDUCTIONS[reduction]).reshape(
        out.shape
    )


@rule(aten.multilabel_margin_loss)
def multilabel_margin_loss(x: Array, target: Array, reduction: int) -> Array:
    return F.multilabel_margin_loss(x, target, reduction=_REDUCTIONS[reduction])


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(x: Array, target: Array, weight: Any, reduction: int) -> Array:
    return F.binary_cross_entropy(x, target, weight, reduction=_REDUCTIONS[reduction])


@rule(aten.binary_cross_entropy_with_logits)
def with_logits(x: Array, target: Array, weight: Any, pos_weight: Any, reduction: int) -> Array:
    how = _REDUCTIONS[reduction]
    return F.binary_cross_entropy_with_logits(x, target, weight, reduction=how, pos_weight=pos_weight)


rule(aten.mse_loss)(lambda x, target, how: F.mse_loss(x, target, reduction=_REDUCTIONS[how]))
rule(aten.l1_loss)(lambda x, target, how: F.l1_loss(x, target, reduction=_REDUCTIONS[how]))
rule(aten.huber_loss)(lambda x, target, how, delta: F.huber_loss(x, target, _REDUCTIONS[how], delta))
rule(aten.smooth_l1_loss)(
    lambda x, y, how, beta: F.smooth_l1_loss(x, y, reduction=_REDUCTIONS[how], beta=beta)
)
rule(aten.kl_div)(lambda x, y, how, **options: F.kl_div(x, y, reduction=_REDUCTIONS[how], **options))
