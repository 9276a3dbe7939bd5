"""Losses as modules. Each calls the function of the same name in `funcnn.functional`, which has the details.

They can be called as they are, outside any model: `fn.CrossEntropyLoss()(logits, target)`.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import funcnn.functional as F
from funcnn.core import Buffer, Module
from funcnn.core.node import children, own_leaves
from funcnn.functional.loss import KL_REDUCTIONS, check_reduction
from funcnn.functional.loss_classes import check_smoothing
from funcnn.functional.loss_ctc import Lengths
from funcnn.layers.linear import Linear

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CrossEntropyLoss",
    "GaussianNLLLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "LinearCrossEntropyLoss",
    "MSELoss",
    "NLLLoss",
    "PoissonNLLLoss",
    "SmoothL1Loss",
]


@dataclass(frozen=True)
class _Values:
    """An initialiser that gives back the float64 values in `data`."""

    data: bytes

    def __call__(self, rng: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jnp.asarray(np.frombuffer(self.data).reshape(shape), dtype)


def _buffer(values: ArrayLike | None) -> Any:
    """Given factors are a buffer, as in PyTorch, because a model holds no arrays."""
    if values is None:
        return None
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            "a loss module keeps its weights as constants, but these are traced. "
            "Build it outside jax.jit, or pass them to its function in funcnn.functional."
        )
    array = np.asarray(values, np.float64)
    return Buffer(array.shape, _Values(array.tobytes()))


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = check_reduction(reduction)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Outside a model, the buffers keep the values that the constructor was given.
        if "_fn_scope" not in vars(self) and own_leaves(self) and not children(self):
            return self.apply({}, *args, state=self.init_state(), **kwargs)
        return super().__call__(*args, **kwargs)


class MSELoss(_Loss):
    """The squared difference of an input and a target of the same shape."""

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute difference of an input and a target of the same shape."""

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    """The absolute difference, rounded to a parabola within `beta` of zero."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    """Half the squared difference within `delta` of zero, and a line of slope `delta` beyond."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence from log-probabilities to a target, with `reduction="batchmean"`."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = check_reduction(reduction, KL_REDUCTIONS)
        self.log_target = log_target

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(_Loss):
    """Binary cross entropy of probabilities. `weight` becomes a buffer."""

    def __init__(self, weight: ArrayLike | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = _buffer(weight)

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    """Binary cross entropy of logits. `weight` and `pos_weight` become buffers."""

    def __init__(
        self, weight: ArrayLike | None = None, *, reduction: str = "mean", pos_weight: ArrayLike | None = None
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight = _buffer(weight)
        self.pos_weight = _buffer(pos_weight)

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class NLLLoss(_Loss):
    """The negative log-likelihood of class ids under `(N, C, ...)` log-probabilities. `weight` becomes a buffer."""

    def __init__(
        self, weight: ArrayLike | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight = _buffer(weight)
        self.ignore_index = ignore_index

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_Loss):
    """Cross entropy of `(N, C, ...)` logits with class ids or probabilities. `weight` becomes a buffer."""

    def __init__(
        self,
        weight: ArrayLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight = _buffer(weight)
        self.ignore_index = ignore_index
        self.label_smoothing = check_smoothing(label_smoothing)

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class LinearCrossEntropyLoss(_Loss):
    """A `Linear` from `in_features` to the classes and its cross entropy, never holding all the logits.

    With `out_features`, each sample has that shape of targets. `weight` becomes a buffer.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        dtype: DTypeLike | None = None,
        reduction: str = "mean",
        weight: ArrayLike | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        if weight is not None and np.shape(weight) != (num_classes,):
            raise ValueError(
                f"expected one weight for each class, shape ({num_classes},), got {np.shape(weight)}."
            )
        super().__init__(reduction=reduction)
        self.weight = _buffer(weight)
        self.num_classes = num_classes
        self.out_features = tuple(out_features)
        self.ignore_index = ignore_index
        self.label_smoothing = check_smoothing(label_smoothing)
        self.linear = Linear(in_features, num_classes * math.prod(out_features), bias, dtype=dtype)

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        linear, outputs = self.linear, (self.num_classes, *self.out_features)
        if type(linear) is not Linear:
            raise TypeError(
                f"expected a plain Linear, whose weight the loss multiplies itself, got {type(linear).__name__}. "
                "Leave this layer out of the rewrite, or use a Linear and CrossEntropyLoss."
            )
        return F.linear_cross_entropy(
            input,
            linear.weight.reshape(*outputs, linear.in_features),
            target,
            linear_bias=None if linear.bias is None else linear.bias.reshape(outputs),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
        )


class PoissonNLLLoss(_Loss):
    """The negative log-likelihood of counts under Poisson rates, which are logarithms if `log_input`."""

    def __init__(
        self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.log_input = log_input
        self.full = full
        self.eps = eps

    def forward(self, log_input: ArrayLike, target: ArrayLike) -> Array:
        return F.poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(_Loss):
    """The negative log-likelihood of targets under normal distributions with the means `input` and variances `var`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full = full
        self.eps = eps

    def forward(self, input: ArrayLike, target: ArrayLike, var: ArrayLike) -> Array:
        return F.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class CTCLoss(_Loss):
    """The loss of connectionist temporal classification, for `(T, N, C)` results of `log_softmax`."""

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.blank = blank
        self.zero_infinity = zero_infinity

    def forward(
        self, log_probs: ArrayLike, targets: ArrayLike, input_lengths: Lengths, target_lengths: Lengths
    ) -> Array:
        return F.ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity
        )
