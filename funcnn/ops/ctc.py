"""The loss of connectionist temporal classification."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Minus infinity would make gradients NaN.
_NEVER = -1e30


class Settings(NamedTuple):
    """What is fixed when the loss is traced. No target that can be aligned has more than `longest` labels."""

    blank: int
    longest: int
    zero_infinity: bool


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def ctc_losses(settings: Settings, log_probs: Array, targets: Array, steps: Array, lengths: Array) -> Array:
    """Each sequence's loss, for `log_probs` of `(T, N, C)` and targets that are padded or joined end to end."""
    return _losses(settings, log_probs, targets, steps, lengths)[0]


@ctc_losses.defjvp
def _ctc_losses_jvp(settings: Settings, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (log_probs, targets, steps, lengths), change = primals, tangents[0]
    losses, slopes, impossible = jax.jvp(
        lambda x: _losses(settings, x, targets, steps, lengths), (log_probs,), (change,), has_aux=True
    )
    # PyTorch's gradient has the probabilities as a further term, which a log_softmax before the loss cancels.
    further = jnp.where(impossible[:, None], 0 if settings.zero_infinity else jnp.nan, jnp.exp(log_probs))
    live = jnp.arange(len(log_probs))[:, None] < steps
    return losses, slopes + (jnp.where(live[..., None], further, 0) * change).sum((0, 2))


@partial(jax.jit, static_argnums=0)
def _losses(
    settings: Settings, log_probs: Array, targets: Array, steps: Array, lengths: Array
) -> tuple[Array, Array]:
    """The losses, and which sequences have no alignment."""
    places = jnp.arange(settings.longest)
    if targets.ndim == 1:
        targets = targets.at[(jnp.cumsum(lengths) - lengths)[:, None] + places].get(mode="clip")
    labels = jnp.where(places < lengths[:, None], targets[:, : settings.longest], settings.blank)
    losses = jax.vmap(partial(_sequence_loss, settings.blank), (1, 0, 0, 0))(
        log_probs, labels, steps, lengths
    )
    impossible = (losses > -_NEVER / 2) | (lengths > steps)
    return jnp.where(impossible, 0 if settings.zero_infinity else jnp.inf, losses), impossible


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
