"""The loss of connectionist temporal classification."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.ops.wide import standing_for

# Minus infinity would make gradients NaN.
_NEVER = -1e30


class Settings(NamedTuple):
    """What is fixed when the loss is traced. No target that can be aligned has more than `longest` labels."""

    blank: int
    longest: int
    zero_infinity: bool


@partial(jax.jit, static_argnums=0)
def ctc_losses(settings: Settings, log_probs: Array, targets: Array, steps: Array, lengths: Array) -> Array:
    """Each sequence's loss, for `log_probs` of `(T, N, C)` and targets that are padded or joined end to end."""
    places = jnp.arange(settings.longest)
    if targets.ndim == 1:
        targets = targets.at[(jnp.cumsum(lengths) - lengths)[:, None] + places].get(mode="clip")
    labels = jnp.where(places < lengths[:, None], targets[:, : settings.longest], settings.blank)
    losses = jax.vmap(partial(_sequence_loss, settings.blank), (1, 0, 0, 0))(
        log_probs, labels, steps, lengths
    )
    impossible = (losses > -_NEVER / 2) | (lengths > steps)
    # PyTorch's gradient is that of the loss plus all the probabilities, whose sum a log_softmax makes constant.
    live = jnp.arange(len(log_probs))[:, None] < steps
    further = jnp.exp(jnp.where(live[..., None], log_probs, -jnp.inf)).sum((0, 2))
    if settings.zero_infinity:
        return jnp.where(impossible, 0, standing_for(losses, losses + further))
    factors = jnp.where(impossible, jnp.nan, 1)
    return standing_for(jnp.where(impossible, jnp.inf, losses), losses + factors * further)


def _sequence_loss(blank: int, log_probs: Array, labels: Array, steps: Array, length: Array) -> Array:
    """Sums over the alignments of one sequence, whose states are its labels with blanks around them."""
    states = jnp.full(2 * len(labels) + 1, blank, labels.dtype).at[1::2].set(labels)
    may_skip = states != jnp.roll(states, 2)
    live = jnp.arange(len(log_probs)) < steps
    emitted = jnp.where(live[:, None], jnp.maximum(jnp.take(log_probs, states, 1, mode="clip"), _NEVER), 0)

    # The backward pass then keeps one value for each step and state, not six.
    @partial(jax.checkpoint, prevent_cse=False)
    def advance(paths: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        scores, counts = step
        earlier = jnp.pad(paths, (2, 0), constant_values=_NEVER)
        reached = _log_sum(paths, earlier[1:-1], jnp.where(may_skip, earlier[:-2], _NEVER))
        return jnp.where(counts, reached + scores, paths), None

    order = jnp.arange(len(states))
    start = jnp.where(order == 0, 0, jnp.full_like(emitted[0], _NEVER))
    paths, _ = lax.scan(advance, start, (emitted, live))
    return -jax.nn.logsumexp(jnp.where((order == 2 * length) | (order == 2 * length - 1), paths, _NEVER))


def _log_sum(a: Array, b: Array, c: Array) -> Array:
    peak = lax.stop_gradient(jnp.maximum(jnp.maximum(a, b), c))
    return peak + jnp.log(jnp.exp(a - peak) + jnp.exp(b - peak) + jnp.exp(c - peak))
