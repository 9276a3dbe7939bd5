"""GPT-2, with transformers' keys. Its projections are stored `(in, out)`.

On the Hub, older checkpoints lack the `transformer.` prefix and hold each block's causal mask as a tensor.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from funcnn import layers as nn
from funcnn.core import Module
from funcnn.models.blocks import Caches, CausalAttend, through
from funcnn.models.cache import KVCache
from funcnn.models.config import Config, Tracked
from funcnn.models.decoder import CausalLM, Decoder, SequenceClassifier
from funcnn.models.family import Family, activation, dense, head_width, output_layer, split_heads, table
from funcnn.models.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class Options(Tracked):
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @property
    def residual_std(self) -> float:
        """Projections onto the residual stream start smaller, so that its size does not grow with depth."""
        return self.initializer_range / math.sqrt(2 * self.n_layer)


class Attention(Module):
    def __init__(self, c: Options, index: int) -> None:
        self.head_dim = head_width(c.n_embd, c.n_head)
        scale = self.head_dim**-0.5 if c.scale_attn_weights else 1.0
        divisor = index + 1 if c.scale_attn_by_inverse_layer_idx else 1
        self.c_attn = dense(c.n_embd, 3 * c.n_embd, c.initializer_range, transposed=True)
        self.attend = CausalAttend(c.attn_pdrop, scale, divisor=divisor)
        self.c_proj = dense(c.n_embd, c.n_embd, c.residual_std, transposed=True)
        self.resid_dropout = nn.Dropout(c.resid_pdrop)

    def forward(self, x: Array, tokens: Tokens, cache: KVCache | None) -> tuple[Array, KVCache | None]:
        q, k, v = (split_heads(part, self.head_dim) for part in jnp.split(self.c_attn(x), 3, axis=-1))
        y, cache = self.attend(q, k, v, tokens, cache)
        return self.resid_dropout(self.c_proj(y)), cache


class MLP(Module):
    def __init__(self, c: Options) -> None:
        inner = c.n_inner or 4 * c.n_embd
        self.c_fc = dense(c.n_embd, inner, c.initializer_range, transposed=True)
        self.act = activation(c.activation_function)
        self.c_proj = dense(inner, c.n_embd, c.residual_std, transposed=True)
        self.dropout = nn.Dropout(c.resid_pdrop)

    def forward(self, x: Array) -> Array:
        return self.dropout(self.c_proj(self.act(self.c_fc(x))))


class Block(Module):
    def __init__(self, c: Options, index: int) -> None:
        self.ln_1 = nn.LayerNorm(c.n_embd, c.layer_norm_epsilon)
        self.attn = Attention(c, index)
        self.ln_2 = nn.LayerNorm(c.n_embd, c.layer_norm_epsilon)
        self.mlp = MLP(c)

    def forward(self, x: Array, tokens: Tokens, cache: KVCache | None) -> tuple[Array, KVCache | None]:
        y, cache = self.attn(self.ln_1(x), tokens, cache)
        x = x + y
        return x + self.mlp(self.ln_2(x)), cache


class GPT2Model(Decoder):
    table_name, block_lists = "wte", ("h",)

    def __init__(self, config: Config) -> None:
        config.require(add_cross_attention=False, is_causal=True)
        c = config.read(Options)
        self.config = config
        self.max_length = c.n_positions
        self.wte = table(c.vocab_size, c.n_embd, c.initializer_range)
        self.wpe = table(c.n_positions, c.n_embd, c.initializer_range)
        self.drop = nn.Dropout(c.embd_pdrop)
        self.h = [Block(c, index) for index in range(c.n_layer)]
        self.ln_f = nn.LayerNorm(c.n_embd, c.layer_norm_epsilon)

    def run(self, x: Array, tokens: Tokens, caches: Caches) -> tuple[Array, Caches]:
        x, caches = through(self.h, self.drop(x + self.wpe(tokens.positions)), tokens, caches)
        return self.ln_f(x), caches


class GPT2LMHeadModel(CausalLM):
    body_name = "transformer"

    def __init__(self, config: Config) -> None:
        c = config.read(Options)
        self.config = config
        self.transformer = GPT2Model(config)
        self.lm_head = output_layer(self.transformer.wte, c.tie_word_embeddings, c.initializer_range)


class GPT2ForSequenceClassification(SequenceClassifier):
    body_name = "transformer"

    def __init__(self, config: Config) -> None:
        c = config.read(Options)
        self.config = config
        self.transformer = GPT2Model(config)
        self.score = dense(c.n_embd, config.num_labels, c.initializer_range, bias=False)


FAMILY = Family(
    architectures={
        "GPT2LMHeadModel": GPT2LMHeadModel,
        "GPT2ForSequenceClassification": GPT2ForSequenceClassification,
        "GPT2Model": GPT2Model,
    },
    classifier="GPT2ForSequenceClassification",
    prefix="transformer",
    spare=("*.attn.bias", "*.attn.masked_bias", "lm_head.*", "score.*", "multiple_choice_head.*"),
    head=("score.*",),
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    tokens={"bos_token_id": 50256, "eos_token_id": 50256},
    parallel={
        "*.wte": "vocab",
        "*.c_attn": ("column", 3),
        "*.c_fc": "column",
        "*.c_proj": "row",
        "lm_head": "vocab",
    },
)
