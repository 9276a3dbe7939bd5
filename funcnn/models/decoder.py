"""What decoder-only families share: causal attention over a cache, and the heads on top of a body."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn import layers as nn
from funcnn.core import Module
from funcnn.models.cache import KVCache
from funcnn.models.config import Config
from funcnn.models.family import Attend, check_tokens, last_where, padding_mask

Caches = Sequence[KVCache | None]


class CausalAttend(Module):
    """Attention of each token to itself and those before it, or to the last `window` of those."""

    def __init__(self, dropout: float, scale: float | None = None, window: int | None = None) -> None:
        if window is not None and window <= 0:
            raise ValueError(f"expected a positive sliding window or none, got {window}.")
        self.attend = Attend(dropout, scale)
        self.window = window

    def forward(
        self, q: Array, k: Array, v: Array, mask: Array | None, cache: KVCache | None
    ) -> tuple[Array, KVCache | None]:
        grown: Any = cache and cache.append(k, v, mask)
        if cache is None or cache.keys is None:
            return self.attend(q, k, v, self._within_window(mask, 0, q, k), is_causal=True), grown
        # A later call brings one token, which may see all that the cache holds.
        mask = self._within_window(grown.mask, cache.filled, q, grown.keys)
        return self.attend(q, grown.keys, grown.values, mask), grown

    def _within_window(self, mask: Array | None, start: Array | int, q: Array, k: Array) -> Array | None:
        if self.window is None or k.shape[2] <= self.window:
            return mask
        near = (start + jnp.arange(q.shape[2]))[:, None] - jnp.arange(k.shape[2]) < self.window
        return near if mask is None else mask & near


class Decoder(Module):
    """The body of a decoder-only model. A family gives it `config`, `depth`, `max_length` and `run`."""

    depth: int
    max_length: int

    def run(
        self, input_ids: ArrayLike, positions: Array, mask: Array | None, caches: Caches
    ) -> tuple[Array, Caches]:
        """The hidden states, and each block's cache with these tokens appended."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
    ) -> Array:
        """From ids of `(batch, length)` to hidden states of `(batch, length, width)`.

        Where `position_ids` start again, a new document begins, which sees nothing before it.
        """
        batch, length = check_tokens(input_ids, self.max_length if position_ids is None else None)
        mask = padding_mask(attention_mask, (batch, length))
        if position_ids is None:
            positions = jnp.arange(length)
        else:
            positions = _checked_positions(position_ids, (batch, length), self.max_length)
            mask = _within_documents(jnp.broadcast_to(positions, (batch, length)), mask)
        return self.run(input_ids, positions, mask, [None] * self.depth)[0]


def _checked_positions(position_ids: Any, shape: tuple[int, int], limit: int) -> Array:
    if np.shape(position_ids) not in (shape, (1, shape[1]), shape[1:]):
        raise ValueError(f"expected position_ids of the ids' shape {shape}, got {np.shape(position_ids)}.")
    if not isinstance(position_ids, jax.core.Tracer) and (last := np.asarray(position_ids).max()) >= limit:
        raise ValueError(f"expected position_ids below {limit}, the most that this model allows, got {last}.")
    return jnp.asarray(position_ids)


def _within_documents(positions: Array, mask: Array | None) -> Array:
    """`(batch, 1, length, length)`: true where the key is in the query's document and is not padding."""
    real = jnp.ones(positions.shape, bool) if mask is None else mask[:, 0, 0]
    # Padding may have any position, so each token is compared with the last real one before it.
    latest = jax.lax.cummax(jnp.where(real, jnp.arange(real.shape[1]), -1), axis=1)
    before = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    restarts = real & (before >= 0) & (positions <= jnp.take_along_axis(positions, before, axis=1))
    documents = restarts.cumsum(axis=1)
    return ((documents[:, :, None] == documents[:, None, :]) & real[:, None, :])[:, None]


class WithBody(Module):
    """A head on a `Decoder`, which each family keeps under a name of its own."""

    config: Config
    body_name: str

    @property
    def body(self) -> Decoder:
        return getattr(self, self.body_name)


class CausalLM(WithBody):
    """A body and an `lm_head`, with the methods that `generate` calls."""

    lm_head: nn.Linear

    @property
    def max_length(self) -> int:
        return self.body.max_length

    def forward(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
    ) -> Array:
        """From ids of `(batch, length)` to logits of `(batch, length, vocabulary)`."""
        return self.lm_head(self.body(input_ids, attention_mask, position_ids))

    def prefill(self, input_ids: Array, attention_mask: Array, length: int) -> tuple[Array, Caches]:
        """The logits that follow left-padded prompts, and caches with room for `length` tokens."""
        positions = jnp.maximum(jnp.cumsum(attention_mask, axis=1) - 1, 0)
        mask = padding_mask(attention_mask, input_ids.shape)
        x, caches = self.body.run(input_ids, positions, mask, [KVCache(length)] * self.body.depth)
        return self.lm_head(x[:, -1]), caches

    def decode(self, tokens: Array, caches: Sequence[Any]) -> tuple[Array, Caches]:
        """The logits that follow one more token in each row, `(batch,)`, and the caches with it."""
        positions = caches[0].mask.sum(axis=(1, 2, 3))[:, None]
        x, grown = self.body.run(tokens[:, None], positions, None, caches)
        return self.lm_head(x[:, -1]), grown


class SequenceClassifier(WithBody):
    """A body and a `score` layer that reads the last token before the padding."""

    score: nn.Linear

    def forward(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
    ) -> Array:
        """From ids of `(batch, length)` to logits of `(batch, labels)`."""
        x = self.body(input_ids, attention_mask, position_ids)
        if (pad := self.config.get("pad_token_id")) is not None:
            return self.score(last_where(x, jnp.asarray(input_ids) != pad))
        if attention_mask is not None:
            return self.score(last_where(x, jnp.asarray(attention_mask) != 0))
        return self.score(x[:, -1])
