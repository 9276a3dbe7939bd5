"""The loss of connectionist temporal classification."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.operators.bridge import refuse_values, through_jax, widened
from funcnn.interop.torch_import.registry import aten, rewrite

# Minus infinity would make gradients NaN.
_NEVER = -1e30


def _sequence_loss(blank: int, log_probs: Array, labels: Array, steps: Array, length: Array) -> Array:
    """Sums over the alignments of one sequence, whose states are its labels with blanks around them."""
    states = jnp.full(2 * len(labels) + 1, blank).at[1::2].set(labels)
    may_skip = states != jnp.roll(states, 2)
    live = jnp.arange(len(log_probs)) < steps
    log_probs = jnp.where(live[:, None], log_probs, 0)

    def advance(paths: Array, step: Any) -> Any:
        emitted, counts = step
        earlier = jnp.pad(paths, (2, 0), constant_values=_NEVER)
        ways = jnp.stack([paths, earlier[1:-1], jnp.where(may_skip, earlier[:-2], _NEVER)])
        return jnp.where(counts, jax.nn.logsumexp(ways, 0) + emitted, paths), None

    start = jnp.full(len(states), _NEVER, log_probs.dtype).at[0].set(0)
    paths, _ = lax.scan(advance, start, (jnp.maximum(log_probs[:, states], _NEVER), live))
    loss = -jnp.logaddexp(paths[2 * length], jnp.where(length > 0, paths[2 * length - 1], _NEVER))
    # PyTorch's gradient has this further term, which a log_softmax before the loss cancels.
    return with_gradient_of(loss + jnp.exp(log_probs).sum(), loss)


def _losses(
    blank: int, zero_infinity: bool, log_probs: Array, labels: Array, steps: Array, lengths: Array
) -> Array:
    most, _, classes = log_probs.shape
    if labels.ndim == 1:
        ends = jnp.cumsum(lengths)
        refuse_values(ends, ends > len(labels), ValueError, f"expected {{}} targets, got {len(labels)}.")
        # More labels than steps cannot be aligned anyway.
        places = (ends - lengths)[:, None] + jnp.arange(min(len(labels), most))
        labels = jnp.take(labels, places, mode="clip")
    else:
        _check(lengths, labels.shape[1], "target lengths")
    labels = jnp.where(jnp.arange(labels.shape[1]) < lengths[:, None], labels, blank)
    _check(labels, classes - 1, "targets")
    _check(steps, most, "input lengths")
    losses = jax.vmap(partial(_sequence_loss, blank), (1, 0, 0, 0))(
        widened(log_probs), labels, steps, lengths
    )
    impossible = (losses > -_NEVER / 2) | (lengths > steps)
    return jnp.where(impossible, 0, losses) if zero_infinity else losses * jnp.where(impossible, jnp.inf, 1)


def _check(values: Array, most: int, name: str) -> None:
    refuse_values(
        values, (values < 0) | (values > most), ValueError, f"expected {name} from 0 to {most}, got {{}}."
    )


@rewrite(aten.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    labels: Tensor,
    steps: Any,
    lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    steps, lengths = (torch.as_tensor(counts).reshape(-1) for counts in (steps, lengths))
    batch = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    losses = through_jax(partial(_losses, blank, zero_infinity), batch, labels, steps, lengths)
    losses = losses.to(log_probs.dtype)
    if reduction == 0:
        return losses.reshape(log_probs.shape[1:-1])
    return (losses / lengths.clamp(min=1)).mean() if reduction == 1 else losses.sum()
