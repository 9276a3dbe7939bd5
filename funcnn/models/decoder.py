"""What decoder-only families share: the body's inputs, and the heads on top of it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn import layers as nn
from funcnn.core import Module
from funcnn.core.precision import floating
from funcnn.models.blocks import Caches
from funcnn.models.cache import KVCache
from funcnn.models.config import Config
from funcnn.models.family import check_tokens, last_where, padding_mask
from funcnn.models.loss import capped, next_token_loss
from funcnn.models.tokens import Tokens, packed


class Decoder(Module):
    """The body of a decoder-only model. A family gives it `config`, `max_length`, `run` and its children's names."""

    max_length: int
    table_name: str
    block_lists: tuple[str]

    @property
    def table(self) -> nn.Embedding:
        return getattr(self, self.table_name)

    @property
    def depth(self) -> int:
        return len(getattr(self, self.block_lists[0]))

    def embed(self, input_ids: ArrayLike) -> Array:
        """The `inputs_embeds` that stand for these ids."""
        return self.table(input_ids)

    def run(self, x: Array, tokens: Tokens, caches: Caches) -> tuple[Array, Caches]:
        """The hidden states of embedded tokens, and the caches with them appended."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
    ) -> Array:
        """From ids of `(batch, length)`, or their embeddings, to hidden states of `(batch, length, width)`.

        Where `position_ids` start again, a new document begins, which sees nothing before it.
        """
        if (input_ids is None) == (inputs_embeds is None):
            came = "neither" if input_ids is None else "both"
            raise ValueError(f"expected either input_ids or inputs_embeds, got {came}.")
        tokens = self.tokens(input_ids, attention_mask, position_ids, inputs_embeds)
        given: Any = inputs_embeds if input_ids is None else input_ids
        x = floating(given, "inputs_embeds") if input_ids is None else self.embed(given)
        return self.run(x, tokens, None)[0]

    def tokens(self, input_ids: Any, attention_mask: Any, position_ids: Any, inputs_embeds: Any) -> Tokens:
        """The checked arguments of `forward`."""
        if inputs_embeds is not None:
            found, width = jnp.shape(inputs_embeds), self.table.embedding_dim
            if len(found) != 3 or found[2] != width:
                raise ValueError(f"expected inputs_embeds of shape (batch, length, {width}), got {found}.")
            input_ids = inputs_embeds[..., 0]
        shape = check_tokens(input_ids, self.max_length if position_ids is None else None)
        mask = padding_mask(attention_mask, shape)
        if position_ids is None:
            return Tokens(jnp.arange(shape[1]), mask)
        return packed(position_ids, mask, shape, self.max_length)


class WithBody(Module):
    """A head on a `Decoder`, which each family keeps under a name of its own."""

    config: Config
    body_name: str

    @property
    def body(self) -> Decoder:
        return getattr(self, self.body_name)

    def embed(self, input_ids: ArrayLike) -> Array:
        """The `inputs_embeds` that stand for these ids."""
        return self.body.embed(input_ids)


class CausalLM(WithBody):
    """A body and an `lm_head`, with its loss and the methods that `generate` calls."""

    lm_head: nn.Linear
    softcap: float | None = None

    @property
    def max_length(self) -> int:
        return self.body.max_length

    def logits(self, x: Array) -> Array:
        """From hidden states to logits."""
        logits = self.lm_head(x)
        return capped(logits, self.softcap).astype(logits.dtype)

    def forward(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
    ) -> Array:
        """From ids of `(batch, length)`, or their embeddings, to logits of `(batch, length, vocabulary)`."""
        return self.logits(self.body(input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds))

    def loss(
        self,
        input_ids: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        reduction: str = "mean",
    ) -> Array:
        """The cross entropy of each label given the tokens before it, from a few rows of logits at a time.

        The first token of a row or of a packed document has none before it, so its label does not count.

        Args:
            input_ids: `(batch, length)`.
            labels: `(batch, length)`, not shifted; -100 does not count. By default the ids, without the padding.
            attention_mask: `(batch, length)`, zero at the padding.
            position_ids: `(batch, length)`. Where they start again, a new document begins.
            inputs_embeds: `(batch, length, width)`, in place of `input_ids`.
            reduction: `"mean"` over the labels that count, `"sum"`, or `"none"` for each label's loss.
        """
        if labels is None and input_ids is None:
            raise ValueError("the loss needs labels when there are no input_ids to predict.")
        x, penalty = self.penalized(input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds)
        tokens = self.body.tokens(input_ids, attention_mask, position_ids, inputs_embeds)
        if labels is not None:
            tokens = tokens._replace(mask=None)
        targets = input_ids if labels is None else labels
        return next_token_loss(self.lm_head, x, targets, tokens, reduction, self.softcap, penalty)

    def penalized(self, *args: Any, **kwargs: Any) -> tuple[Array, Array | None]:
        """The body's hidden states, and what the family adds to the mean loss."""
        return self.body(*args, **kwargs), None

    def prefill(self, input_ids: Array, attention_mask: Array, length: int) -> tuple[Array, Caches]:
        """The logits that follow left-padded prompts, and caches with room for `length` tokens."""
        positions = jnp.maximum(jnp.cumsum(attention_mask, axis=1) - 1, 0)
        tokens = Tokens(positions, padding_mask(attention_mask, input_ids.shape))
        x, caches = self.body.run(self.embed(input_ids), tokens, [KVCache(length)] * self.body.depth)
        return self.logits(x[:, -1]), caches

    def decode(self, tokens: Array, caches: Sequence[Any]) -> tuple[Array, Caches]:
        """The logits that follow one more token in each row, `(batch,)`, and the caches with it."""
        positions = caches[0].counts[:, None]
        x, grown = self.body.run(self.embed(tokens[:, None]), Tokens(positions), caches)
        return self.logits(x[:, -1]), grown


class SequenceClassifier(WithBody):
    """A body and a `score` layer that reads the last token before the padding."""

    score: nn.Linear

    def forward(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
    ) -> Array:
        """From ids of `(batch, length)`, or their embeddings, to logits of `(batch, labels)`."""
        x = self.body(input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds)
        if input_ids is not None and (pad := self.config.get("pad_token_id")) is not None:
            return self.score(last_where(x, jnp.asarray(input_ids) != pad))
        if attention_mask is not None:
            return self.score(last_where(x, jnp.asarray(attention_mask) != 0))
        return self.score(x[:, -1])
