"""A language model's loss, from its hidden states and its head."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn import functional as F
from funcnn.core import Wrapper
from funcnn.core.device_order import DeviceOrder
from funcnn.core.precision import accumulator
from funcnn.functional.ids import checked_ids
from funcnn.functional.loss_classes import projected_loss
from funcnn.layers import Linear, Remat
from funcnn.layers.lora import LoRA
from funcnn.models.tokens import Tokens

_IGNORED = -100


def capped(logits: Array, softcap: float | None) -> Array:
    """The logits, bent so that they stay within `softcap` of zero. They then have at least 32 bits."""
    if softcap is None:
        return logits
    return softcap * jnp.tanh(logits.astype(accumulator(logits.dtype)) / softcap)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Capped:
    project: Any
    softcap: float | None = dataclasses.field(metadata={"static": True})

    def __call__(self, rows: Any) -> Array:
        return capped(self.project(rows), self.softcap)


def next_token_loss(
    head: Any,
    x: Array,
    labels: Any,
    tokens: Tokens,
    reduction: str,
    softcap: float | None = None,
    penalty: Array | None = None,
) -> Array:
    """The cross entropy of `head(x)` at each place, against the label of the next place in the same document.

    The padding of `tokens` neither predicts nor is predicted. A `penalty` is added to the mean, and so to the sum
    once for each label that counts.
    """
    if np.shape(labels) != x.shape[:2]:
        raise ValueError(
            f"expected labels of the input's shape {x.shape[:2]}, got {np.shape(labels)}. The loss shifts them itself."
        )
    while isinstance(head, Remat):
        head = head.module
    order = DeviceOrder.of(*x.shape[:2])
    x = order.joined(x)
    projection = head._projection(x) if _is_linear(head) else None
    logits: Any = capped(head(x), softcap) if projection is None else None
    classes = head.out_features if logits is None else logits.shape[-1]
    targets = order.joined(_next(checked_ids(labels, classes, "labels", _IGNORED), tokens))
    if projection is None:
        losses = F.cross_entropy(logits, targets, reduction=reduction)
    else:
        project, rows = projection
        losses = projected_loss(
            _Capped(project, softcap), rows, (len(x), classes), targets, reduction=reduction
        )
    if reduction == "none":
        return jnp.pad(order.parted(losses)[:, :-1], ((0, 0), (1, 0)))
    if penalty is None:
        return losses
    return losses + penalty * (1 if reduction == "mean" else (targets != _IGNORED).sum())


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
