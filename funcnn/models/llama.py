"""Llama, with transformers' keys. The families that descend from it share its decoder, and change its `Options`.

On the Hub, older checkpoints hold each block's rotary frequencies as a tensor.
"""

import dataclasses
from typing import Any

from jax import Array

from funcnn import layers as nn
from funcnn.core import Module
from funcnn.models.blocks import Caches, CausalAttend, through
from funcnn.models.cache import KVCache
from funcnn.models.config import Config, Tracked
from funcnn.models.decoder import CausalLM, Decoder, SequenceClassifier
from funcnn.models.family import Family, activation, dense, head_width, output_layer, table
from funcnn.models.rope import Rotary, with_rope_changes
from funcnn.models.tokens import Tokens

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class Options(Tracked):
    """What a `config.json` sets, and the parts that follow from it."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False
    attention_dropout: float = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def head_width(self) -> int:
        return self.head_dim or head_width(self.hidden_size, self.num_attention_heads)

    def has_bias(self, projection: str) -> bool:
        """Whether the layers of this kind have a bias: `"qkv"`, `"o"` or `"mlp"`."""
        return self.mlp_bias if projection == "mlp" else self.attention_bias

    def window(self, index: int) -> int | None:
        """How many tokens back the block at `index` sees."""
        return None

    def attend(self, index: int) -> CausalAttend:
        return CausalAttend(self.attention_dropout, window=self.window(index))

    def rotaries(self, config: Config) -> list[Rotary]:
        """One for each block."""
        return [Rotary(config, self.head_width, self.max_position_embeddings)] * self.num_hidden_layers

    def norm(self, width: int) -> Module:
        return nn.RMSNorm(width, self.rms_norm_eps)

    def head_norm(self) -> Module | None:
        """The norm of each head's queries, or of its keys."""
        return None

    def activation(self) -> Module:
        return activation(self.hidden_act)

    def feed_forward(self, index: int) -> Module:
        return MLP(self)


@dataclasses.dataclass(frozen=True)
class WindowOptions(Options):
    """For a family in which each layer has either a sliding window or full attention."""

    sliding_window: int | None = 4096
    layer_types: list | None = None

    def slides_by_default(self, index: int) -> bool:
        """What holds where the configuration does not list the layers' types."""
        return True

    def layer_type(self, index: int) -> str:
        if self.layer_types is None:
            return SLIDING if self.slides_by_default(index) else FULL
        if len(self.layer_types) != self.num_hidden_layers or self.layer_types[index] not in (FULL, SLIDING):
            raise NotImplementedError(
                f"expected layer_types to hold {FULL} or {SLIDING} for each layer, got {self.layer_types}."
            )
        return self.layer_types[index]

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.layer_type(index) == SLIDING else None


class Attention(Module):
    def __init__(self, c: Options, index: int, rotary: Rotary) -> None:
        heads, groups = c.num_attention_heads, c.num_key_value_heads or c.num_attention_heads
        if heads % groups:
            raise ValueError(f"expected num_key_value_heads to divide the {heads} query heads, got {groups}.")
        self.head_dim = c.head_width
        std, bias = c.initializer_range, c.has_bias("qkv")
        self.q_proj = dense(c.hidden_size, heads * self.head_dim, std, bias)
        self.k_proj = dense(c.hidden_size, groups * self.head_dim, std, bias)
        self.v_proj = dense(c.hidden_size, groups * self.head_dim, std, bias)
        self.rotary = rotary
        self.attend = c.attend(index)
        self.o_proj = dense(heads * self.head_dim, c.hidden_size, std, c.has_bias("o"))
        self.q_norm = c.head_norm()
        self.k_norm = c.head_norm()

    def forward(self, x: Array, tokens: Tokens, cache: KVCache | None) -> tuple[Array, KVCache | None]:
        q = self.rotary(self._heads(self.q_proj(x), self.q_norm), tokens)
        k = self.rotary(self._heads(self.k_proj(x), self.k_norm), tokens)
        y, cache = self.attend(q, k, self._heads(self.v_proj(x), None), tokens, cache)
        return self.o_proj(y), cache

    def _heads(self, x: Array, norm: Module | None) -> Array:
        x = x.reshape(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim)
        return (x if norm is None else norm(x)).swapaxes(1, 2)


class MLP(Module):
    def __init__(self, c: Options) -> None:
        bias = c.has_bias("mlp")
        self.gate_proj = dense(c.hidden_size, c.intermediate_size, c.initializer_range, bias)
        self.up_proj = dense(c.hidden_size, c.intermediate_size, c.initializer_range, bias)
        self.act_fn = c.activation()
        self.down_proj = dense(c.intermediate_size, c.hidden_size, c.initializer_range, bias)

    def forward(self, x: Array) -> Array:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Block(Module):
    mlp_name = "mlp"

    def __init__(self, c: Options, index: int, rotary: Rotary) -> None:
        self.self_attn = Attention(c, index, rotary)
        setattr(self, self.mlp_name, c.feed_forward(index))
        self.input_layernorm = c.norm(c.hidden_size)
        self.post_attention_layernorm = c.norm(c.hidden_size)

    def forward(self, x: Array, tokens: Tokens, cache: KVCache | None) -> tuple[Array, KVCache | None]:
        y, cache = self.self_attn(self.input_layernorm(x), tokens, cache)
        x = x + y
        return x + getattr(self, self.mlp_name)(self.post_attention_layernorm(x)), cache


class LlamaModel(Decoder):
    table_name, block_lists = "embed_tokens", ("layers",)
    options_class: type[Any] = Options
    block_class: type[Block] = Block

    def __init__(self, config: Config) -> None:
        config.require(is_causal=True)
        c = config.read(self.options_class)
        rotaries = c.rotaries(config)
        self.config = config
        self.max_length = max(rotary.stretch.max_length for rotary in rotaries)
        self.embed_tokens = table(c.vocab_size, c.hidden_size, c.initializer_range, c.pad_token_id)
        self.layers = [self.block_class(c, index, rotary) for index, rotary in enumerate(rotaries)]
        self.norm = c.norm(c.hidden_size)

    def run(self, x: Array, tokens: Tokens, caches: Caches) -> tuple[Array, Caches]:
        x, caches = through(self.layers, x, tokens, caches)
        return self.norm(x), caches


class LlamaForCausalLM(CausalLM):
    body_name = "model"
    body_class: type[LlamaModel] = LlamaModel

    def __init__(self, config: Config) -> None:
        c = config.read(self.body_class.options_class)
        self.config = config
        self.model = self.body_class(config)
        self.lm_head = output_layer(self.model.embed_tokens, c.tie_word_embeddings, c.initializer_range)


class LlamaForSequenceClassification(SequenceClassifier):
    body_name = "model"
    body_class: type[LlamaModel] = LlamaModel

    def __init__(self, config: Config) -> None:
        c = config.read(self.body_class.options_class)
        self.config = config
        self.model = self.body_class(config)
        self.score = dense(c.hidden_size, config.num_labels, c.initializer_range, bias=False)


PARALLEL = {
    **dict.fromkeys(("*.embed_tokens", "lm_head"), "vocab"),
    **dict.fromkeys(("*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"), "column"),
    **dict.fromkeys(("*.o_proj", "*.down_proj"), "row"),
}


def family(*heads: type[Module], **differences: Any) -> Family:
    """The family of these classes, which have transformers' names."""
    classifier = next((head.__name__ for head in heads if issubclass(head, SequenceClassifier)), "")
    shared = Family(
        architectures={head.__name__: head for head in heads},
        classifier=classifier,
        prefix="model",
        spare=("*.rotary_emb.inv_freq", "lm_head.*", "score.*"),
        head=("score.*",),
        override=with_rope_changes,
        parallel=PARALLEL,
        parallel_when_imported=bool(classifier),
    )
    return dataclasses.replace(shared, **differences)


TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
FAMILY = family(LlamaForCausalLM, LlamaForSequenceClassification, LlamaModel, tokens=TOKENS)
