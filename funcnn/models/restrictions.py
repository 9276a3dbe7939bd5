"""What the options say about the next token before one is chosen: penalties, and banned and forced tokens.

The rules are arrays, so the device applies them without the host, and other tokens need no new compilation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn.functional.ids import checked_ids
from funcnn.models.generation_config import Options

_NEVER = np.iinfo(np.int32).max
# A history holds this in front of its first token.
NOTHING = -1


class Schedule(NamedTuple):
    """The rules that depend on the step alone.

    Attributes:
        earliest: `(vocabulary,)`, the first step at which each token may come, unless it is forced.
        steps: `(3,)`, the steps at which the two `forced` and `unopening` apply.
        forced: `(2, vocabulary)`, the only tokens of the first step and of the last.
        unopening: `(vocabulary,)`, the tokens that may not begin the text.
        suppressed: `(vocabulary,)`, the tokens that never come.
    """

    earliest: Any
    steps: Any
    forced: Any
    unopening: Any
    suppressed: Any


class Restrictions(NamedTuple):
    """The rules of one call of `generate`. One that is None is left out of the compiled program.

    Attributes:
        penalty: For the tokens so far.
        gram: `(size,)`, the places within an n-gram that may not repeat.
        words: `(words, longest)`, the banned sequences, with `NOTHING` in front of the shorter ones.
    """

    penalty: Any
    gram: Any
    words: Any
    schedule: Schedule | None

    def applied(self, scores: Array, history: Any, step: Array) -> Array:
        """The `(rows, vocabulary)` scores that follow `history`, whose last column is the newest."""

        def marked(tokens: Array, where: Array) -> Array:
            places = jnp.where(where & (tokens != NOTHING), tokens, scores.shape[1])
            rows = jnp.arange(len(scores))[:, None]
            return jnp.zeros(scores.shape, bool).at[rows, places].set(True, mode="drop")

        def last(count: int) -> Array:
            return history[:, None, history.shape[1] - count :]

        if self.penalty is not None:
            lowered = jnp.where(scores < 0, scores * self.penalty, scores / self.penalty)
            scores = jnp.where(marked(history, history >= 0), lowered, scores)
        if self.gram is not None:
            size = len(self.gram)
            grams = history[:, jnp.arange(history.shape[1] - size + 1)[:, None] + self.gram]
            repeats = (grams[..., :-1] == last(size - 1)).all(-1)
            scores = jnp.where(marked(grams[..., -1], repeats), -jnp.inf, scores)
        if self.words is not None:
            starts = self.words[:, :-1]
            begun = ((starts == last(starts.shape[1])) | (starts == NOTHING)).all(-1)
            scores = jnp.where(marked(self.words[:, -1], begun), -jnp.inf, scores)
        if (plan := self.schedule) is not None:
            scores = jnp.where(step < plan.earliest, -jnp.inf, scores)
            for index in range(2):
                only = jnp.where(plan.forced[index], 0, -jnp.inf)
                scores = jnp.where(step == plan.steps[index], only, scores)
            scores = jnp.where(plan.suppressed | (plan.unopening & (step == plan.steps[2])), -jnp.inf, scores)
        return scores

    def history(self, rows: Sequence[np.ndarray], room: int) -> np.ndarray | None:
        """The tokens of each row at the right of at least `room` columns, if a rule needs them."""
        if self.penalty is None and self.gram is None and self.words is None:
            return None
        room = max(room, *(rule.shape[-1] for rule in (self.gram, self.words) if rule is not None), 1)
        return _at_the_right(rows, room)


def restrictions(o: Options, ends: Sequence[int], width: int, count: int, vocabulary: int) -> Restrictions:
    """The rules for at most `count` new tokens after `width` columns. `ends` are the tokens that end a row."""
    words = [word for word in o.bad_words_ids or () if len(word) > 1 or word[0] not in ends]
    for word in words:
        checked_ids(np.array(word, int), vocabulary, "bad_words_ids")
    return Restrictions(
        None if o.repetition_penalty in (None, 1) else np.float32(o.repetition_penalty),
        np.arange(o.no_repeat_ngram_size, dtype=np.int32) if o.no_repeat_ngram_size else None,
        _at_the_right(words, max(map(len, words))) if words else None,
        _schedule(o, ends, width, count, vocabulary),
    )


def _schedule(o: Options, ends: Sequence[int], width: int, count: int, vocabulary: int) -> Schedule | None:
    fewest = (o.min_length or 0) - width if o.min_new_tokens is None else o.min_new_tokens
    forced = {
        "forced_bos_token_id": o.forced_bos_token_id if width == 1 else None,
        "forced_eos_token_id": None if o.forced_eos_token_id == [] else o.forced_eos_token_id,
    }
    first, last = (tokens is not None for tokens in forced.values())
    if not (fewest > 0 or first or last or o.suppress_tokens or o.begin_suppress_tokens):
        return None
    for name, tokens in forced.items():
        if tokens is not None:
            checked_ids(np.array(tokens, int), vocabulary, name)

    def among(tokens: Any) -> np.ndarray:
        return np.isin(np.arange(vocabulary), [] if tokens is None else tokens)

    return Schedule(
        np.where(among(ends), min(fewest, count), 0).astype(np.int32),
        np.array([0 if first else _NEVER, count - 1 if last else _NEVER, first], np.int32),
        np.stack([among(tokens) for tokens in forced.values()]),
        among(o.begin_suppress_tokens),
        among(o.suppress_tokens),
    )


def _at_the_right(rows: Sequence[Any], width: int) -> np.ndarray:
    table = np.full((len(rows), width), NOTHING, np.int32)
    for line, row in zip(table, rows, strict=True):
        line[width - len(row) :] = row
    return table


def extended(history: Any, tokens: Array) -> Any:
    """`history` with one more token in each row. Its room is such that only `NOTHING` drops out."""
    return None if history is None else jnp.concatenate([history[:, 1:], tokens[:, None]], axis=1)
