"""T5, with plain or gated feed-forward layers (T5 1.1, Flan-T5), with transformers' keys.

On the Hub, older checkpoints hold an unused position bias in the first cross-attention. transformers 5 writes
`tie_word_embeddings: true` even beside a separate `lm_head`, so there only the tensors tell.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn import init
from funcnn import layers as nn
from funcnn.core import Module, Param
from funcnn.models.cache import KVCache
from funcnn.models.config import Config, Tracked
from funcnn.models.family import (
    Attend,
    Family,
    activation,
    check_tokens,
    dense,
    last_where,
    output_layer,
    padding_mask,
    split_heads,
    table,
)

KeysValues = tuple[Array, Array]
# The keys and values of the encoder's output for each block of the decoder, and the mask of its padding.
Memory = tuple[list[KeysValues], Array | None]
# The feed-forward layers of pretrained T5s give far more than float16's 65,504. In that dtype they compute this
# share of their result, and the sum of the layers' results is kept in float32.
_HALF_SHARE = 2.0**-8


class Norm(nn.RMSNorm):
    """Brings the float32 sum back to a float16 model's dtype."""

    weight: Param

    def forward(self, input: Array) -> Array:
        y = super().forward(input)
        return y.astype(jnp.float16) if self.weight.dtype == jnp.float16 else y


@dataclasses.dataclass(frozen=True)
class Options(Tracked):
    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    dropout_rate: float = 0.1
    classifier_dropout: float = 0.0
    layer_norm_epsilon: float = 1e-6
    initializer_factor: float = 1.0
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    is_gated_act: bool | None = None
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    decoder_start_token_id: int | None = None
    pad_token_id: int | None = 0

    @property
    def scaled(self) -> bool:
        return self.tie_word_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs

    @property
    def implied_activation(self) -> str:
        name = self.feed_forward_proj
        return "gelu_new" if name == "gated-gelu" else name.removeprefix("gated-")

    @property
    def start_token(self) -> int:
        return (
            (self.pad_token_id or 0) if self.decoder_start_token_id is None else self.decoder_start_token_id
        )

    def linear(self, inputs: int, outputs: int, gain: float = 1.0, bias: bool = False) -> nn.Linear:
        return dense(inputs, outputs, gain * self.initializer_factor * inputs**-0.5, bias)

    def norm(self) -> nn.RMSNorm:
        layer = Norm(self.d_model, self.layer_norm_epsilon)
        return layer.with_(weight=layer.weight.with_(init=init.constant(self.initializer_factor)))


def distance_buckets(count: int, max_distance: int) -> np.ndarray:
    """The bucket of each distance up to `max_distance`: half of them exact, the rest ever wider."""
    exact = count // 2
    # Distances on a bucket's edge must round as they did in training, which was in float32.
    ratio = np.arange(exact, max_distance + 1, dtype=np.float32) / exact
    logarithm = np.log(ratio.astype(float)).astype(np.float32)
    wide = exact + (logarithm / math.log(max_distance / exact) * (count - exact)).astype(int)
    return np.concatenate([np.arange(exact), np.minimum(wide, count - 1)])


class Attention(Module):
    def __init__(self, c: Options, has_bias: bool = False) -> None:
        inner = c.num_heads * c.d_kv
        self.head_dim = c.d_kv
        self.q = c.linear(c.d_model, inner, gain=c.d_kv**-0.5)
        self.k = c.linear(c.d_model, inner)
        self.v = c.linear(c.d_model, inner)
        self.attend = Attend(c.dropout_rate, scale=1.0)
        self.o = c.linear(inner, c.d_model)
        if has_bias:
            std = c.initializer_factor * c.d_model**-0.5
            self.relative_attention_bias = table(c.relative_attention_num_buckets, c.num_heads, std)

    def project(self, x: Array) -> KeysValues:
        return split_heads(self.k(x), self.head_dim), split_heads(self.v(x), self.head_dim)

    def forward(self, x: Array, keys: Array, values: Array, mask: Array | None) -> Array:
        return self.o(self.attend(split_heads(self.q(x), self.head_dim), keys, values, mask))


class SelfAttentionLayer(Module):
    def __init__(self, c: Options, has_bias: bool) -> None:
        self.SelfAttention = Attention(c, has_bias)
        self.layer_norm = c.norm()
        self.dropout = nn.Dropout(c.dropout_rate)

    def forward(self, x: Array, bias: Array, cache: Any) -> tuple[Array, KVCache | None]:
        normed = self.layer_norm(x)
        keys, values = self.SelfAttention.project(normed)
        if cache is not None:
            cache = cache.append(keys, values)
            keys, values = cache.keys, cache.values
        return x + self.dropout(self.SelfAttention(normed, keys, values, bias)), cache


class CrossAttentionLayer(Module):
    def __init__(self, c: Options) -> None:
        self.EncDecAttention = Attention(c)
        self.layer_norm = c.norm()
        self.dropout = nn.Dropout(c.dropout_rate)

    def forward(self, x: Array, memory: KeysValues, mask: Array | None) -> Array:
        return x + self.dropout(self.EncDecAttention(self.layer_norm(x), *memory, mask))


class FeedForward(Module):
    def __init__(self, c: Options) -> None:
        self.gated = c.feed_forward_proj.startswith("gated-") if c.is_gated_act is None else c.is_gated_act
        if self.gated:
            self.wi_0 = c.linear(c.d_model, c.d_ff)
            self.wi_1 = c.linear(c.d_model, c.d_ff)
        else:
            self.wi = c.linear(c.d_model, c.d_ff)
        self.act = activation(c.dense_act_fn or c.implied_activation)
        self.dropout = nn.Dropout(c.dropout_rate)
        self.wo = c.linear(c.d_ff, c.d_model)

    def forward(self, x: Array) -> Array:
        y = self.act(self.wi_0(x) if self.gated else self.wi(x))
        if y.dtype != jnp.float16:
            return self.wo(self.dropout(y * self.wi_1(x) if self.gated else y))
        share = y.astype(jnp.float32) * (self.wi_1(x) if self.gated else 1) * _HALF_SHARE
        return self.wo(self.dropout(share).astype(jnp.float16)).astype(jnp.float32) / _HALF_SHARE


class FeedForwardLayer(Module):
    def __init__(self, c: Options) -> None:
        self.DenseReluDense = FeedForward(c)
        self.layer_norm = c.norm()
        self.dropout = nn.Dropout(c.dropout_rate)

    def forward(self, x: Array) -> Array:
        return x + self.dropout(self.DenseReluDense(self.layer_norm(x)))


class Block(Module):
    def __init__(self, c: Options, has_bias: bool, is_decoder: bool) -> None:
        cross = [CrossAttentionLayer(c)] if is_decoder else []
        self.layer: Sequence[Any] = [SelfAttentionLayer(c, has_bias), *cross, FeedForwardLayer(c)]

    def forward(
        self, x: Array, bias: Array, cache: KVCache | None, memory: KeysValues | None, mask: Array | None
    ) -> tuple[Array, KVCache | None]:
        x, cache = self.layer[0](x, bias, cache)
        if memory is not None:
            x = self.layer[1](x, memory, mask)
        return self.layer[-1](x), cache


class Stack(Module):
    """The encoder or the decoder. The first block holds the position bias that all of them use."""

    block_lists = ("block",)

    def __init__(self, c: Options, embedding: nn.Embedding, is_decoder: bool) -> None:
        depth = c.num_decoder_layers if is_decoder and c.num_decoder_layers else c.num_layers
        self.is_decoder = is_decoder
        self.buckets, self.max_distance = c.relative_attention_num_buckets, c.relative_attention_max_distance
        self.embed_tokens = embedding
        self.block = [Block(c, index == 0, is_decoder) for index in range(depth)]
        self.final_layer_norm = c.norm()
        self.dropout = nn.Dropout(c.dropout_rate)

    def position_bias(self, queries: Array, keys: int, mask: Array | None) -> Array:
        """What is added to the scores, `(batch or 1, heads, queries, keys)`: minus infinity where masked."""
        ahead = jnp.arange(keys) - queries[:, None]
        # The encoder gives half of its buckets to each direction.
        count = self.buckets if self.is_decoder else self.buckets // 2
        lookup = jnp.asarray(distance_buckets(count, self.max_distance))
        distance = jnp.maximum(-ahead, 0) if self.is_decoder else abs(ahead)
        buckets = lookup[jnp.minimum(distance, self.max_distance)]
        if self.is_decoder:
            mask = ahead <= 0 if mask is None else mask & (ahead <= 0)
        else:
            buckets += count * (ahead > 0)
        bias = self.block[0].layer[0].SelfAttention.relative_attention_bias(buckets).transpose(2, 0, 1)[None]
        return bias if mask is None else jnp.where(mask, bias, -jnp.inf)

    def remember(self, encoded: Array, mask: Array | None) -> Memory:
        return [block.layer[1].EncDecAttention.project(encoded) for block in self.block], mask

    def forward(
        self, ids: ArrayLike, mask: Array | None, memory: Memory | None = None, caches: Any = None
    ) -> tuple[Array, list[KVCache | None]]:
        x = self.embed_tokens(ids)
        x = self.dropout(x.astype(jnp.float32) if x.dtype == jnp.float16 else x)
        start, keys = (caches[0].filled, caches[0].length) if caches else (0, x.shape[1])
        bias = self.position_bias(start + jnp.arange(x.shape[1]), keys, mask)
        nothing = [None] * len(self.block)
        remembered, memory_mask = memory or (nothing, None)
        grown = []
        for block, cache, keys_values in zip(self.block, caches or nothing, remembered, strict=True):
            x, cache = block(x, bias, cache, keys_values, memory_mask)
            grown.append(cache)
        return self.dropout(self.final_layer_norm(x)), grown


class T5EncoderModel(Module):
    """Hidden states of `(batch, length, width)`. Positions are relative, so any length is allowed."""

    def __init__(self, config: Config) -> None:
        c = config.read(Options)
        self.config = config
        self.shared = table(c.vocab_size, c.d_model, c.initializer_factor)
        self.encoder = Stack(c, self.shared, is_decoder=False)

    def encode(self, input_ids: ArrayLike, attention_mask: ArrayLike | None) -> tuple[Array, Array | None]:
        mask = padding_mask(attention_mask, check_tokens(input_ids, None))
        return self.encoder(input_ids, mask)[0], mask

    def forward(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> Array:
        return self.encode(input_ids, attention_mask)[0]


class T5Model(T5EncoderModel):
    """The decoder's hidden states, of `(batch, decoder length, width)`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        c = config.read(Options)
        self.decoder_start_token_id = c.start_token
        self.decoder = Stack(c, self.shared, is_decoder=True)

    def forward(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        decoder_input_ids: ArrayLike | None = None,
        decoder_attention_mask: ArrayLike | None = None,
    ) -> Array:
        if decoder_input_ids is None:
            raise TypeError(
                "expected decoder_input_ids=; for a target text, pass model.shift_right(target_ids)."
            )
        shape = check_tokens(decoder_input_ids, None, "decoder_input_ids")
        if shape[0] != check_tokens(input_ids, None)[0]:
            raise ValueError(f"expected {jnp.shape(input_ids)[0]} rows of decoder_input_ids, got {shape[0]}.")
        memory = self.decoder.remember(*self.encode(input_ids, attention_mask))
        mask = padding_mask(decoder_attention_mask, shape, "decoder_attention_mask")
        return self.decoder(decoder_input_ids, mask, memory)[0]

    def shift_right(self, labels: ArrayLike) -> Array:
        """The `decoder_input_ids` that teach `labels`, in which -100 marks padding."""
        ids = jnp.asarray(labels)[:, :-1]
        ids = jnp.where(ids == -100, self.config.get("pad_token_id") or 0, ids)
        return jnp.pad(ids, ((0, 0), (1, 0)), constant_values=self.decoder_start_token_id)


class T5ForConditionalGeneration(T5Model):
    """Logits of `(batch, decoder length, vocabulary)`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        c = config.read(Options)
        self.output_scale = c.d_model**-0.5 if c.scaled else 1.0
        self.lm_head = output_layer(self.shared, c.tie_word_embeddings, c.initializer_factor)

    def forward(self, *inputs: Any, **named: Any) -> Array:
        return self.lm_head(super().forward(*inputs, **named) * self.output_scale)

    def prefill(self, input_ids: Array, attention_mask: Array, length: int) -> tuple[Array, Any]:
        """Encodes the prompts and feeds the decoder its start token."""
        memory = self.decoder.remember(*self.encode(input_ids, attention_mask))
        start = jnp.full(len(input_ids), self.decoder_start_token_id)
        return self.decode(start, (memory, [KVCache(length)] * len(self.decoder.block)))

    def decode(self, tokens: Array, cache: Any) -> tuple[Array, Any]:
        memory, caches = cache
        x, caches = self.decoder(tokens[:, None], None, memory, caches)
        return self.lm_head(x[:, 0] * self.output_scale), (memory, caches)


class ClassificationHead(Module):
    def __init__(self, c: Options, labels: int) -> None:
        self.dropout = nn.Dropout(c.classifier_dropout)
        self.dense = c.linear(c.d_model, c.d_model, bias=True)
        self.out_proj = c.linear(c.d_model, labels, bias=True)

    def forward(self, x: Array) -> Array:
        return self.out_proj(self.dropout(jnp.tanh(self.dense(self.dropout(x)))))


class T5ForSequenceClassification(Module):
    """Logits of `(batch, labels)`, read at the last end token of each row (or its last token, if it has none)."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.transformer = T5Model(config)
        self.classification_head = ClassificationHead(config.read(Options), config.num_labels)

    def forward(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> Array:
        x = self.transformer(input_ids, attention_mask, self.transformer.shift_right(input_ids))
        ends = jnp.isin(jnp.asarray(input_ids), jnp.asarray(self.config.get("eos_token_id", 1)))
        real = True if attention_mask is None else jnp.asarray(attention_mask) != 0
        return self.classification_head(last_where(x, jnp.where(ends.any(1, keepdims=True), ends, real)))


def _untied(config: Config) -> Config:
    return config.with_(tie_word_embeddings=False, scale_decoder_outputs=config.read(Options).scaled)


def _as_stored(config: Config, tensors: Mapping[str, Any]) -> Config:
    head, shared = tensors.get("lm_head.weight"), tensors.get("shared.weight")
    separate = head is not None and shared is not None and not np.array_equal(head[:8], shared[:8])
    return _untied(config) if separate and config.read(Options).tie_word_embeddings else config


def _complete(config: Config) -> Config:
    """transformers takes the decoder's depth from `num_layers` before it reads that option's alias."""
    if "num_hidden_layers" not in list(config) or config.get("num_decoder_layers") is not None:
        return config
    return config.with_(num_decoder_layers=config.get("num_layers", Options.num_layers))


def _override(config: Config, changes: Mapping[str, Any]) -> Config:
    """A file also holds what was derived from `feed_forward_proj`, which would hide a change to that."""
    derived = ("dense_act_fn", "is_gated_act") if "feed_forward_proj" in changes else ()
    return config.without(*derived).with_(**changes)


FAMILY = Family(
    architectures={
        "T5ForConditionalGeneration": T5ForConditionalGeneration,
        "T5WithLMHeadModel": T5ForConditionalGeneration,
        "T5ForSequenceClassification": T5ForSequenceClassification,
        "T5Model": T5Model,
        "T5EncoderModel": T5EncoderModel,
    },
    classifier="T5ForSequenceClassification",
    prefix="transformer",
    spare=("*.EncDecAttention.relative_attention_bias.*", "decoder.*", "lm_head.*", "classification_head.*"),
    head=("classification_head.*",),
    parallel={
        **dict.fromkeys(("*.shared", "lm_head"), "vocab"),
        **dict.fromkeys(("*.q", "*.k", "*.v", "*.wi", "*.wi_0", "*.wi_1"), "column"),
        **dict.fromkeys(("*.o", "*.wo"), "row"),
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    tokens={"eos_token_id": 1, "pad_token_id": 0},
    complete=_complete,
    override=_override,
    untie=_untied,
    adapt=_as_stored,
)
