"""The losses that ask for a margin, as modules. Each calls its function in `funcnn.functional`."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

import funcnn.functional as F
from funcnn.functional.loss_margin import Distance, check_margin, check_power
from funcnn.layers.loss import _buffer, _Loss
from funcnn.layers.vectors import PairwiseDistance

__all__ = [
    "CosineEmbeddingLoss",
    "HingeEmbeddingLoss",
    "MarginRankingLoss",
    "MultiLabelMarginLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "SoftMarginLoss",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]


class _MarginLoss(_Loss):
    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin


class MarginRankingLoss(_MarginLoss):
    """Asks that `input1` exceed `input2` by `margin` where the target is 1, and the reverse where it is -1."""

    def forward(self, input1: ArrayLike, input2: ArrayLike, target: ArrayLike) -> Array:
        return F.margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(_MarginLoss):
    """Asks for a cosine of 1 between two vectors where the target is 1, and of at most `margin` where it is -1."""

    def forward(self, input1: ArrayLike, input2: ArrayLike, target: ArrayLike) -> Array:
        return F.cosine_embedding_loss(input1, input2, target, self.margin, reduction=self.reduction)


class HingeEmbeddingLoss(_MarginLoss):
    """Asks for a small distance where the target is 1, and for one of at least `margin` where it is -1."""

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(margin, reduction=reduction)

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


class TripletMarginLoss(_MarginLoss):
    """Asks that each anchor be nearer to its positive than to its negative by `margin`, in the `p`-norm."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(check_margin(margin), reduction=reduction)
        self.p = p
        self.eps = eps
        self.swap = swap

    def forward(self, anchor: ArrayLike, positive: ArrayLike, negative: ArrayLike) -> Array:
        return F.triplet_margin_loss(
            anchor, positive, negative, self.margin, self.p, self.eps, self.swap, reduction=self.reduction
        )


class TripletMarginWithDistanceLoss(_MarginLoss):
    """`TripletMarginLoss` for any `distance_function`. A module becomes a child, and may have parameters."""

    def __init__(
        self,
        *,
        distance_function: Distance | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(check_margin(margin), reduction=reduction)
        self.distance_function = PairwiseDistance() if distance_function is None else distance_function
        self.swap = swap

    def forward(self, anchor: ArrayLike, positive: ArrayLike, negative: ArrayLike) -> Array:
        return F.triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
        )


class SoftMarginLoss(_Loss):
    """The logistic loss of scores, for targets of 1 and -1."""

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.soft_margin_loss(input, target, reduction=self.reduction)


class MultiLabelSoftMarginLoss(_Loss):
    """Each sample's mean binary cross entropy over its `C` logits. `weight` becomes a buffer."""

    def __init__(self, weight: ArrayLike | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = _buffer(weight)

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.multilabel_soft_margin_loss(input, target, self.weight, reduction=self.reduction)


class MultiMarginLoss(_MarginLoss):
    """The hinge loss of `(N, C)` scores and class ids. `weight` becomes a buffer."""

    def __init__(
        self, p: int = 1, margin: float = 1.0, weight: ArrayLike | None = None, *, reduction: str = "mean"
    ) -> None:
        if weight is not None and np.ndim(weight) != 1:
            raise ValueError(f"expected one weight for each class, shape (C,), got {np.shape(weight)}.")
        super().__init__(margin, reduction=reduction)
        self.p = check_power(p)
        self.weight = _buffer(weight)

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.multi_margin_loss(input, target, self.p, self.margin, self.weight, reduction=self.reduction)


class MultiLabelMarginLoss(_Loss):
    """The hinge loss of `(N, C)` scores and each sample's list of class ids, padded to `C` with -1."""

    def forward(self, input: ArrayLike, target: ArrayLike) -> Array:
        return F.multilabel_margin_loss(input, target, reduction=self.reduction)
