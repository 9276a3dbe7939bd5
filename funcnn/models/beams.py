"""One step of a beam search, with transformers' results."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn.models.generation_config import Options, first
from funcnn.models.restrictions import Restrictions, extended
from funcnn.models.sampling import FORBIDDEN, Sampling, checked_logits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Search:
    """The settings of a search.

    Attributes:
        ends: The tokens that finish a text.
        count: The most new tokens.
        power: The length penalty.
        hasty: Whether a prompt is done as soon as it has a finished text for each beam.
        horizon: The least length at which a running text is judged when asking whether it can still win.
        renormalize: Whether the scores add up to one again after the restrictions.
    """

    ends: Any
    count: Any
    power: Any
    hasty: Any
    horizon: Any
    renormalize: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, o: Options, ends: Sequence[int], count: int) -> "Search":
        power = first(o.length_penalty, 1.0)
        return cls(
            np.array(ends, np.int32),
            np.int32(count),
            np.float32(power),
            np.bool_(o.early_stopping is True),
            np.int32(count if o.early_stopping == "never" and power > 0 else 0),
            bool(o.renormalize_logits),
        )


class Texts(NamedTuple):
    """Some continuations of each prompt, the best first. A score of minus infinity marks an empty place.

    Attributes:
        scores: `(prompts, texts)`.
        tokens: `(prompts, texts, room)`.
        log_probs: The model's own, for those tokens.
    """

    scores: Any
    tokens: Any
    log_probs: Any

    def taken(self, indices: Array) -> "Texts":
        return jax.tree.map(lambda x: jax.vmap(lambda rows, at: rows[at])(x, indices), self)


class Beams(NamedTuple):
    """A search after `step` tokens.

    Attributes:
        history: The running texts with their prompts, if a restriction needs them.
        running: Scored by their sums.
        finished: Scored with the length penalty.
        done: `(prompts,)`, true where `finished` is final.
        broken: Whether a running text has met NaN.
    """

    step: Any
    history: Any
    running: Texts
    finished: Texts
    done: Any
    broken: Any

    @classmethod
    def start(cls, prompts: int, beams: int, room: int, history: np.ndarray | None) -> "Beams":
        shape = prompts, beams, room
        none = Texts(
            np.full(shape[:2], -np.inf, np.float32),
            np.full(shape, FORBIDDEN, np.int32),
            np.zeros(shape, np.float32),
        )
        # The beams are all alike at first, so only one of them runs.
        running = none._replace(scores=np.where(np.arange(beams) == 0, 0, none.scores))
        return cls(np.int32(0), history, running, none, np.zeros(prompts, bool), np.False_)


@jax.jit
def advance(
    logits: Array, so_far: Beams, rules: Restrictions, draw: Sampling | None, search: Search
) -> tuple[Beams, Array, Array]:
    """The search with one more token, each beam's token, and which of its prompt's beams it continues."""
    step, (prompts, beams), vocabulary = so_far.step, so_far.running.scores.shape, logits.shape[-1]
    own = jax.nn.log_softmax(checked_logits(logits))
    # Even if every beam's best tokens are the end tokens, enough candidates are left to run on.
    each = min(max(2, 1 + len(search.ends)), vocabulary)
    scores = rules.applied(own, so_far.history, step)
    if draw is not None:
        scores = draw.narrowed(scores, each)
    if search.renormalize:
        scores = jnp.where(scores == -jnp.inf, scores, jax.nn.log_softmax(scores))
    before = so_far.running.scores.reshape(-1, 1)
    sums = jnp.where(before == -jnp.inf, before, before + scores).reshape(prompts, -1)
    best, places = _candidates(sums, each * beams, draw, step)
    parents, tokens = jnp.divmod(places, vocabulary)

    texts, now = so_far.running.taken(parents), jnp.arange(so_far.running.tokens.shape[2]) == step
    log_probs = jnp.take_along_axis(own.reshape(prompts, -1), places, 1)
    texts = Texts(
        best,
        jnp.where(now, tokens[..., None], texts.tokens),
        jnp.where(now, log_probs[..., None], texts.log_probs),
    )
    ending = (tokens[..., None] == search.ends).any(-1) | (step + 1 == search.count)
    going, kept = jax.lax.top_k(jnp.where(ending, -jnp.inf, best), beams)
    running = texts.taken(kept)._replace(scores=going)

    # Only a candidate that is among the best of all may finish.
    finishes = ending & (jnp.arange(each * beams) < beams) & ~so_far.done[:, None]
    texts = texts._replace(scores=jnp.where(finishes, best / (step + 1) ** search.power, -jnp.inf))
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), so_far.finished, texts)
    finished = both.taken(jax.lax.top_k(both.scores, beams)[1])

    hope, worst = going[:, 0] / jnp.maximum(step + 1, search.horizon) ** search.power, finished.scores[:, -1]
    done = so_far.done | (hope <= worst) | (search.hasty & (worst > -jnp.inf))
    broken = so_far.broken | (jnp.isnan(sums).any(1) & ~so_far.done).any()
    parents, tokens = (jnp.take_along_axis(x, kept, 1) for x in (parents, tokens))
    rows = (parents + beams * jnp.arange(prompts)[:, None]).ravel()
    history = extended(jax.tree.map(lambda x: x[rows], so_far.history), tokens.ravel())
    return Beams(step + 1, history, running, finished, done, broken), tokens.ravel(), parents


def _candidates(sums: Array, count: int, draw: Sampling | None, step: Array) -> tuple[Array, Array]:
    """The scores and places of the best continuations, or of some that are drawn without replacement, in order."""
    if draw is None:
        return jax.lax.top_k(sums, count)
    noise = jax.random.gumbel(jax.random.fold_in(draw.rng, step), sums.shape, sums.dtype)
    places = jax.lax.top_k(sums + noise, count)[1]
    best, order = jax.lax.top_k(jnp.take_along_axis(sums, places, 1), count)
    return best, jnp.take_along_axis(places, order, 1)
