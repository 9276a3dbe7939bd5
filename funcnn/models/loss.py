"""A language model's loss, from its hidden states and its head."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn import functional as F
from funcnn.core import Module, Wrapper
from funcnn.core.split import current_split
from funcnn.functional.ids import checked_ids
from funcnn.functional.loss_classes import projected_loss
from funcnn.layers import Linear, Remat
from funcnn.layers.lora import LoRA
from funcnn.models.tokens import Tokens

_IGNORED = -100


def next_token_loss(head: Module, x: Array, labels: Any, tokens: Tokens, reduction: str) -> Array:
    """The cross entropy of `head(x)` at each place, against the label of the next place in the same document.

    The padding of `tokens` neither predicts nor is predicted.
    """
    if np.shape(labels) != x.shape[:2]:
        raise ValueError(
            f"expected labels of the input's shape {x.shape[:2]}, got {np.shape(labels)}. The loss shifts them itself."
        )
    while isinstance(head, Remat):
        head = head.module
    grid = _grid(*x.shape[:2])
    x = _by_device(x, grid)
    projection = head._projection(x) if _is_linear(head) else None
    logits: Any = head(x) if projection is None else None
    classes = head.out_features if logits is None else logits.shape[-1]
    targets = _by_device(_next(checked_ids(labels, classes, "labels", _IGNORED), tokens), grid)
    if projection is None:
        losses = F.cross_entropy(logits, targets, reduction=reduction)
    else:
        losses = projected_loss(*projection, (len(x), classes), targets, reduction=reduction)
    if reduction != "none":
        return losses
    rows, columns = grid
    losses = losses.reshape(rows, columns, len(labels) // rows, -1).swapaxes(1, 2).reshape(np.shape(labels))
    return jnp.pad(losses[:, :-1], ((0, 0), (1, 0)))


def _is_linear(head: Any) -> bool:
    """Whether the head has a projection, and nobody waits for its output."""
    if head._fn_mode.captured or (isinstance(head, Wrapper) and not isinstance(head, LoRA | Remat)):
        return False
    return _is_linear(head.module) if isinstance(head, Wrapper) else isinstance(head, Linear)


def _next(labels: Array, tokens: Tokens) -> Array:
    """What each place predicts. The labels move, so that the hidden states stay on their devices."""
    counts = jnp.ones(labels[:, 1:].shape, bool)
    if tokens.mask is not None:
        counts &= tokens.mask[:, 0, 0, 1:] & tokens.mask[:, 0, 0, :-1]
    if tokens.documents is not None:
        counts &= tokens.documents[:, 1:] == tokens.documents[:, :-1]
    targets = jnp.where(counts, labels[:, 1:].astype(jnp.int32), _IGNORED)
    return jnp.pad(targets, ((0, 0), (0, 1)), constant_values=_IGNORED)


def _grid(batch: int, length: int) -> tuple[int, int]:
    """Into how many parts the rows and the sequence are split, if both are."""
    split = current_split()
    if (
        split is None
        or split.context is None
        or batch % split.ways
        or length % split.mesh.shape[split.context]
    ):
        return 1, 1
    return split.ways, split.mesh.shape[split.context]


def _by_device(x: Array, grid: tuple[int, int]) -> Array:
    """`(batch, length, ...)` as `(batch * length, ...)`, in an order that keeps each device's tokens together."""
    (batch, length, *rest), (rows, columns) = x.shape, grid
    if columns > 1:
        x = x.reshape(rows, batch // rows, columns, length // columns, *rest).swapaxes(1, 2)
    return x.reshape(batch * length, *rest)
