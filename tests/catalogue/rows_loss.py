"""Losses. They sum, because the mean of an empty batch is NaN, as in PyTorch."""

import numpy as np

import funcnn as fn
from tests.catalogue.row import Row
from tests.data import normal

X, Y = normal(3, 4), normal(3, 4, seed=1)
P, Q = 1 / (1 + np.exp(X)), 1 / (1 + np.exp(Y))
IDS, WEIGHT = np.array([1, -100, 3]), [0.5, 1.0, 2.0, 1.5]
SIGNS, LISTS = np.array([1, -1, -1]), np.array([[3, 0, -1, 1], [-1, 1, 2, 2], [1, 1, 2, -1]])


class NormalisedCTCLoss(fn.Module):
    """PyTorch's gradient of this loss is the true one only behind a `log_softmax`."""

    def __init__(self):
        self.loss = fn.CTCLoss(reduction="sum")

    def forward(self, x, *rest):
        return self.loss(fn.functional.log_softmax(x.swapaxes(0, 1), -1), *rest)


ROWS = [
    Row(fn.MSELoss(reduction="sum"), X, Y),
    Row(fn.L1Loss(reduction="sum"), X, Y),
    Row(fn.SmoothL1Loss(reduction="none"), X, Y),
    Row(fn.HuberLoss(reduction="sum"), X, Y),
    Row(fn.KLDivLoss(reduction="sum"), X, Q),
    Row(fn.BCELoss(WEIGHT, reduction="sum"), P, Q),
    Row(fn.BCEWithLogitsLoss(reduction="sum", pos_weight=WEIGHT), X, Q),
    Row(fn.NLLLoss(WEIGHT, reduction="sum"), X, IDS),
    Row(fn.CrossEntropyLoss(WEIGHT, reduction="sum", label_smoothing=0.1), X, IDS),
    Row(fn.LinearCrossEntropyLoss(4, 5, bias=True, reduction="sum"), X, IDS, label="sum"),
    Row(fn.LinearCrossEntropyLoss(4, 4, reduction="none"), X, Q, label="none"),
    Row(NormalisedCTCLoss(), normal(2, 4, 3), np.array([[1, 1], [2, 0]]), np.array([4, 3]), np.array([2, 1])),
    Row(fn.PoissonNLLLoss(full=True, reduction="sum"), X, 4 * Q),
    Row(fn.GaussianNLLLoss(reduction="sum"), X, Y, Q),
    Row(fn.MarginRankingLoss(0.5, reduction="sum"), X, Y, SIGNS[:, None]),
    Row(fn.HingeEmbeddingLoss(reduction="sum"), X, SIGNS[:, None]),
    Row(fn.CosineEmbeddingLoss(-0.5, reduction="sum"), X, Y, SIGNS),
    Row(fn.TripletMarginLoss(swap=True, reduction="sum"), X, Y, P),
    Row(fn.TripletMarginWithDistanceLoss(reduction="sum"), X, Y, P),
    Row(fn.SoftMarginLoss(reduction="sum"), X, SIGNS[:, None]),
    Row(fn.MultiLabelSoftMarginLoss(WEIGHT, reduction="sum"), X, Q),
    Row(fn.MultiMarginLoss(2, weight=WEIGHT, reduction="sum"), X, IDS % 4),
    Row(fn.MultiLabelMarginLoss(reduction="sum"), X, LISTS),
]
