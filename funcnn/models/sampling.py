"""From logits to the next token of each row: the likeliest, or a draw."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn.models.generation_config import Options, first
from funcnn.models.restrictions import Restrictions, extended

# What a step gives in place of a token.
NAN, FORBIDDEN = -1, -2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """How to draw a token. A step that is None is left out of the compiled program."""

    rng: Array
    temperature: Any
    top_p: Any
    min_p: Any
    top_k: int | None = dataclasses.field(metadata={"static": True})

    def narrowed(self, scores: Array, fewest: int = 1) -> Array:
        """The scores at the temperature, with minus infinity at those that are cut. The `fewest` best stay."""
        best = scores.max(-1, keepdims=True)
        shifted = (scores - jnp.where(best == -jnp.inf, 0, best)) / self.temperature
        kept = truncated(shifted, self.top_k and max(self.top_k, fewest), self.top_p)
        if self.min_p is not None:
            kept = jnp.where(kept < jnp.log(self.min_p), -jnp.inf, kept)
        if fewest == 1:
            return kept
        # Beams are compared with each other, so their scores are not shifted.
        stays = (kept > -jnp.inf) | (scores >= jax.lax.top_k(scores, fewest)[0][..., -1:])
        return jnp.where(stays, scores / self.temperature, -jnp.inf)


def sampling(o: Options, rng: Any) -> Sampling | None:
    """How the options draw a token, if they do."""
    if not o.do_sample:
        return None
    top_p = None if o.top_p in (None, 1) else np.float32(o.top_p)
    min_p = np.float32(o.min_p) if o.min_p else None
    return Sampling(rng, np.float32(first(o.temperature, 1)), top_p, min_p, o.top_k or None)


class Progress(NamedTuple):
    """The rows after `step` new tokens.

    Attributes:
        history: The tokens so far, if a restriction needs them.
        tokens: `(rows,)`, the newest. `NAN` or `FORBIDDEN` where there is none.
        log_probs: `(rows,)`, the model's own for those tokens, if they are wanted.
    """

    step: Any
    history: Any
    tokens: Any
    log_probs: Any


def checked_logits(logits: Array) -> Array:
    """The logits that a model gave, in float32."""
    if logits.ndim != 2:
        raise ValueError(
            f"expected prefill and decode to give logits of (batch, vocabulary), got {logits.shape}."
        )
    return logits.astype(jnp.float32)


def check_chosen(tokens: np.ndarray) -> None:
    """Raises if a step found no token."""
    if (tokens == NAN).any():
        raise FloatingPointError(
            "the model's logits are NaN. Check the parameters, the dtype, and that the ids are in the vocabulary."
        )
    if (tokens == FORBIDDEN).any():
        raise ValueError(
            "no token is left to choose. Loosen the options that ban tokens, such as no_repeat_ngram_size, "
            "suppress_tokens or bad_words_ids."
        )


@jax.jit
def choose(
    logits: Array, so_far: Progress, rules: Restrictions, draw: Sampling | None
) -> tuple[Progress, Array]:
    """The rows with one more token, and the tokens for the model, which are always in its vocabulary."""
    logits = checked_logits(logits)
    scores = rules.applied(logits, so_far.history, so_far.step)
    if draw is None:
        tokens = scores.argmax(-1)
    else:
        tokens = jax.random.categorical(jax.random.fold_in(draw.rng, so_far.step), draw.narrowed(scores))
    tokens, log_probs = tokens.astype(jnp.int32), None
    if so_far.log_probs is not None:
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0]
    found = jnp.where(
        jnp.isnan(logits).any(-1), NAN, jnp.where(scores.max(-1) == -jnp.inf, FORBIDDEN, tokens)
    )
    return Progress(so_far.step + 1, extended(so_far.history, tokens), found, log_probs), tokens


def truncated(logits: Array, top_k: int | None, top_p: float | None) -> Array:
    """Logits with minus infinity outside the `top_k` likeliest, and then outside the `top_p` nucleus."""
    if top_k is not None and top_k < logits.shape[-1]:
        least = jax.lax.top_k(logits, top_k)[0][..., -1:]
        logits = jnp.where(logits < least, -jnp.inf, logits)
    if top_p is None:
        return logits
    # Sorting a vocabulary takes XLA:CPU half as long as a small model's step. Non-negative floats order as
    # their bits do, so bisect on those for the least probability that the nucleus needs.
    probabilities = jax.nn.softmax(logits)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(index: Array, least: Array) -> Array:
        higher = least | (1 << (29 - index))
        mass = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(mass >= top_p, higher, least)

    least = jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1]))
    return jnp.where(bits < least, -jnp.inf, logits)
