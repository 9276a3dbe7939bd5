"""BERT and its heads, with transformers' keys.

On the Hub, older checkpoints call a norm's weight and bias `gamma` and `beta` (`checkpoint.load` knows that),
hold `position_ids` as a tensor, and keep the pooler and both pretraining heads whatever their architecture.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn import init
from funcnn import layers as nn
from funcnn.core import Module, Param
from funcnn.models.config import Config, Tracked
from funcnn.models.family import (
    Attend,
    Family,
    activation,
    check_tokens,
    dense,
    head_width,
    output_layer,
    padding_mask,
    split_heads,
    table,
)


@dataclasses.dataclass(frozen=True)
class Options(Tracked):
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True


class Embeddings(Module):
    def __init__(self, c: Options) -> None:
        self.word_embeddings = table(c.vocab_size, c.hidden_size, c.initializer_range, c.pad_token_id)
        self.position_embeddings = table(c.max_position_embeddings, c.hidden_size, c.initializer_range)
        self.token_type_embeddings = table(c.type_vocab_size, c.hidden_size, c.initializer_range)
        self.LayerNorm = nn.LayerNorm(c.hidden_size, c.layer_norm_eps)
        self.dropout = nn.Dropout(c.hidden_dropout_prob)

    def forward(self, input_ids: ArrayLike, types: ArrayLike, positions: ArrayLike) -> Array:
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(types)
        return self.dropout(self.LayerNorm(x + self.position_embeddings(positions)))


class SelfAttention(Module):
    def __init__(self, c: Options) -> None:
        self.head_dim = head_width(c.hidden_size, c.num_attention_heads)
        self.query = dense(c.hidden_size, c.hidden_size, c.initializer_range)
        self.key = dense(c.hidden_size, c.hidden_size, c.initializer_range)
        self.value = dense(c.hidden_size, c.hidden_size, c.initializer_range)
        self.attend = Attend(c.attention_probs_dropout_prob)

    def forward(self, x: Array, mask: Array | None) -> Array:
        q, k, v = (split_heads(layer(x), self.head_dim) for layer in (self.query, self.key, self.value))
        return self.attend(q, k, v, mask)


class Output(Module):
    """Projects a sublayer's result back, adds the sublayer's input and normalises."""

    def __init__(self, c: Options, inputs: int) -> None:
        self.dense = dense(inputs, c.hidden_size, c.initializer_range)
        self.dropout = nn.Dropout(c.hidden_dropout_prob)
        self.LayerNorm = nn.LayerNorm(c.hidden_size, c.layer_norm_eps)

    def forward(self, y: Array, x: Array) -> Array:
        return self.LayerNorm(x + self.dropout(self.dense(y)))


class Activated(Module):
    def __init__(self, c: Options, outputs: int, act: str) -> None:
        self.dense = dense(c.hidden_size, outputs, c.initializer_range)
        self.act = activation(act)

    def forward(self, x: Array) -> Array:
        return self.act(self.dense(x))


class Attention(Module):
    def __init__(self, c: Options) -> None:
        self.self = SelfAttention(c)
        self.output = Output(c, c.hidden_size)

    def forward(self, x: Array, mask: Array | None) -> Array:
        return self.output(self.self(x, mask), x)


class Block(Module):
    def __init__(self, c: Options) -> None:
        self.attention = Attention(c)
        self.intermediate = Activated(c, c.intermediate_size, c.hidden_act)
        self.output = Output(c, c.intermediate_size)

    def forward(self, x: Array, mask: Array | None) -> Array:
        x = self.attention(x, mask)
        return self.output(self.intermediate(x), x)


class Encoder(Module):
    block_lists = ("layer",)

    def __init__(self, c: Options) -> None:
        self.layer = [Block(c) for _ in range(c.num_hidden_layers)]

    def forward(self, x: Array, mask: Array | None) -> Array:
        for block in self.layer:
            x = block(x, mask)
        return x


class BertModel(Module):
    def __init__(self, config: Config, pooler: bool = True) -> None:
        config.require(
            position_embedding_type="absolute", is_decoder=False, is_causal=False, add_cross_attention=False
        )
        c = config.read(Options)
        self.config = config
        self.max_length = c.max_position_embeddings
        self.embeddings = Embeddings(c)
        self.encoder = Encoder(c)
        if pooler:
            self.pooler = Activated(c, c.hidden_size, "tanh")

    def forward(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
    ) -> Array:
        """From ids of `(batch, length)` to hidden states of `(batch, length, width)`. Every head takes these."""
        batch, length = check_tokens(input_ids, self.max_length)
        types = jnp.zeros(length, int) if token_type_ids is None else token_type_ids
        positions = jnp.arange(length) if position_ids is None else position_ids
        x = self.embeddings(input_ids, types, positions)
        return self.encoder(x, padding_mask(attention_mask, (batch, length)))

    def pool(self, hidden: Array) -> Array:
        """From hidden states to one vector a sequence: transformers' `pooler_output`."""
        return self.pooler(hidden[:, 0])


class Transform(Activated):
    def __init__(self, c: Options) -> None:
        super().__init__(c, c.hidden_size, c.hidden_act)
        self.LayerNorm = nn.LayerNorm(c.hidden_size, c.layer_norm_eps)

    def forward(self, x: Array) -> Array:
        return self.LayerNorm(super().forward(x))


class Predictions(Module):
    def __init__(self, c: Options, embedding: nn.Embedding) -> None:
        self.bias = Param((c.vocab_size,), init.zeros)
        self.transform = Transform(c)
        decoder = output_layer(embedding, c.tie_word_embeddings, c.initializer_range, bias=True)
        self.decoder = decoder.with_(bias=self.bias) if c.tie_word_embeddings else decoder

    def forward(self, x: Array) -> Array:
        return self.decoder(self.transform(x))


class BertForMaskedLM(Module):
    """Logits of `(batch, length, vocabulary)`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.bert = BertModel(config, pooler=False)
        self.cls = {"predictions": Predictions(config.read(Options), self.bert.embeddings.word_embeddings)}

    def forward(self, *inputs: Any, **named: Any) -> Array:
        return self.cls["predictions"](self.bert(*inputs, **named))


class BertForPreTraining(Module):
    """The masked-LM logits, and the next-sentence logits of `(batch, 2)`."""

    def __init__(self, config: Config) -> None:
        c = config.read(Options)
        self.config = config
        self.bert = BertModel(config)
        self.cls = {
            "predictions": Predictions(c, self.bert.embeddings.word_embeddings),
            "seq_relationship": dense(c.hidden_size, 2, c.initializer_range),
        }

    def forward(self, *inputs: Any, **named: Any) -> tuple[Array, Array]:
        x = self.bert(*inputs, **named)
        return self.cls["predictions"](x), self.cls["seq_relationship"](self.bert.pool(x))


class BertForTokenClassification(Module):
    """Logits of `(batch, length, labels)`."""

    pooled = False

    def __init__(self, config: Config) -> None:
        c = config.read(Options)
        self.config = config
        self.bert = BertModel(config, pooler=self.pooled)
        self.dropout = nn.Dropout(
            c.hidden_dropout_prob if c.classifier_dropout is None else c.classifier_dropout
        )
        self.classifier = dense(c.hidden_size, config.num_labels, c.initializer_range)

    def forward(self, *inputs: Any, **named: Any) -> Array:
        x = self.bert(*inputs, **named)
        return self.classifier(self.dropout(self.bert.pool(x) if self.pooled else x))


class BertForSequenceClassification(BertForTokenClassification):
    """Logits of `(batch, labels)`."""

    pooled = True


class BertForQuestionAnswering(Module):
    """The logits of the answer's start and of its end, each of `(batch, length)`."""

    def __init__(self, config: Config) -> None:
        c = config.read(Options)
        self.config = config
        self.bert = BertModel(config, pooler=False)
        self.qa_outputs = dense(c.hidden_size, 2, c.initializer_range)

    def forward(self, *inputs: Any, **named: Any) -> tuple[Array, ...]:
        return jnp.unstack(self.qa_outputs(self.bert(*inputs, **named)), axis=-1)


_HEADS = ("*.pooler.*", "classifier.*", "qa_outputs.*", "cls.seq_relationship.*")
FAMILY = Family(
    architectures={
        "BertModel": BertModel,
        "BertForMaskedLM": BertForMaskedLM,
        "BertForPreTraining": BertForPreTraining,
        "BertForSequenceClassification": BertForSequenceClassification,
        "BertForTokenClassification": BertForTokenClassification,
        "BertForQuestionAnswering": BertForQuestionAnswering,
    },
    classifier="BertForSequenceClassification",
    prefix="bert",
    spare=("*.position_ids", "*.token_type_ids", "cls.predictions.*", *_HEADS),
    head=_HEADS,
    optional=("pooler.*",),
    parallel={
        **dict.fromkeys(("*.word_embeddings", "cls.predictions.decoder"), "vocab"),
        **dict.fromkeys(("*.query", "*.key", "*.value", "*.intermediate.dense"), "column"),
        "*.output.dense": "row",
    },
)
