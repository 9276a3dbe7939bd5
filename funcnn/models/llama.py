"""Llama, and its relatives Mistral (a sliding window) and Qwen2 (biases), with transformers' keys.

On the Hub, older checkpoints hold each block's rotary frequencies as a tensor.
"""

import dataclasses

from jax import Array

from funcnn import layers as nn
from funcnn.core import Module
from funcnn.models.blocks import Caches, CausalAttend, through
from funcnn.models.cache import KVCache
from funcnn.models.config import Config, Tracked
from funcnn.models.decoder import CausalLM, Decoder, SequenceClassifier
from funcnn.models.family import Family, activation, dense, head_width, output_layer, split_heads, table
from funcnn.models.rope import Rotary, with_rope_changes
from funcnn.models.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class Options(Tracked):
    model_type: str = "llama"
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
    sliding_window: int | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = dataclasses.field(default=28, metadata={"least": 0})
    layer_types: list | None = None

    def window(self, index: int) -> int | None:
        """How many tokens back the block at `index` sees."""
        if self.model_type == "llama" or (self.model_type == "qwen2" and not self.use_sliding_window):
            return None
        if self.layer_types is None:
            slides = self.model_type == "mistral" or index >= self.max_window_layers
            return self.sliding_window if slides else None
        windows = {"full_attention": None, "sliding_attention": self.sliding_window}
        if len(self.layer_types) != self.num_hidden_layers or self.layer_types[index] not in list(windows):
            raise NotImplementedError(
                f"expected layer_types to hold {' or '.join(windows)} for each layer, got {self.layer_types}."
            )
        return windows[self.layer_types[index]]


# Where the relatives' defaults differ from Llama's.
_DEFAULTS = {
    "mistral": {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
    },
}


def _options(config: Config) -> Options:
    defaults = _DEFAULTS.get(config.get("model_type", ""), {})
    return config.with_(**{name: value for name, value in defaults.items() if name not in config}).read(
        Options
    )


class Attention(Module):
    def __init__(self, c: Options, index: int, rotary: Rotary) -> None:
        heads, groups = c.num_attention_heads, c.num_key_value_heads or c.num_attention_heads
        if heads % groups:
            raise ValueError(f"expected num_key_value_heads to divide the {heads} query heads, got {groups}.")
        self.head_dim = c.head_dim or head_width(c.hidden_size, heads)
        # The relatives have fixed biases, and transformers does not read the option for them.
        optional = c.model_type == "llama" and c.attention_bias
        std, bias = c.initializer_range, optional or c.model_type == "qwen2"
        self.q_proj = dense(c.hidden_size, heads * self.head_dim, std, bias)
        self.k_proj = dense(c.hidden_size, groups * self.head_dim, std, bias)
        self.v_proj = dense(c.hidden_size, groups * self.head_dim, std, bias)
        self.rotary = rotary
        self.attend = CausalAttend(c.attention_dropout, window=c.window(index))
        self.o_proj = dense(heads * self.head_dim, c.hidden_size, std, optional)

    def forward(self, x: Array, tokens: Tokens, cache: KVCache | None) -> tuple[Array, KVCache | None]:
        q, k, v = (split_heads(layer(x), self.head_dim) for layer in (self.q_proj, self.k_proj, self.v_proj))
        y, cache = self.attend(self.rotary(q, tokens), self.rotary(k, tokens), v, tokens, cache)
        return self.o_proj(y), cache


class MLP(Module):
    def __init__(self, c: Options) -> None:
        bias = c.model_type == "llama" and c.mlp_bias
        self.gate_proj = dense(c.hidden_size, c.intermediate_size, c.initializer_range, bias)
        self.up_proj = dense(c.hidden_size, c.intermediate_size, c.initializer_range, bias)
        self.act_fn = activation(c.hidden_act)
        self.down_proj = dense(c.intermediate_size, c.hidden_size, c.initializer_range, bias)

    def forward(self, x: Array) -> Array:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Block(Module):
    def __init__(self, c: Options, index: int, rotary: Rotary) -> None:
        self.self_attn = Attention(c, index, rotary)
        self.mlp = MLP(c)
        self.input_layernorm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)

    def forward(self, x: Array, tokens: Tokens, cache: KVCache | None) -> tuple[Array, KVCache | None]:
        y, cache = self.self_attn(self.input_layernorm(x), tokens, cache)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class LlamaModel(Decoder):
    table_name, block_lists = "embed_tokens", ("layers",)

    def __init__(self, config: Config) -> None:
        config.require(is_causal=True)
        c = _options(config)
        width = c.head_dim or head_width(c.hidden_size, c.num_attention_heads)
        rotary = Rotary(config, width, c.max_position_embeddings)
        self.config = config
        self.max_length = rotary.max_length
        self.embed_tokens = table(c.vocab_size, c.hidden_size, c.initializer_range, c.pad_token_id)
        self.layers = [Block(c, index, rotary) for index in range(c.num_hidden_layers)]
        self.norm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)

    def run(self, x: Array, tokens: Tokens, caches: Caches) -> tuple[Array, Caches]:
        x, caches = through(self.layers, x, tokens, caches)
        return self.norm(x), caches


class LlamaForCausalLM(CausalLM):
    body_name = "model"

    def __init__(self, config: Config) -> None:
        c = _options(config)
        self.config = config
        self.model = LlamaModel(config)
        self.lm_head = output_layer(self.model.embed_tokens, c.tie_word_embeddings, c.initializer_range)


class LlamaForSequenceClassification(SequenceClassifier):
    body_name = "model"

    def __init__(self, config: Config) -> None:
        c = _options(config)
        self.config = config
        self.model = LlamaModel(config)
        self.score = dense(c.hidden_size, config.num_labels, c.initializer_range, bias=False)


def family(name: str) -> Family:
    """The family whose architectures start with `name`: Llama, Mistral or Qwen2."""
    return Family(
        architectures={
            f"{name}ForCausalLM": LlamaForCausalLM,
            f"{name}ForSequenceClassification": LlamaForSequenceClassification,
            f"{name}Model": LlamaModel,
        },
        classifier=f"{name}ForSequenceClassification",
        prefix="model",
        spare=("*.rotary_emb.inv_freq", "lm_head.*", "score.*"),
        head=("score.*",),
        tokens={} if name == "Qwen2" else {"bos_token_id": 1, "eos_token_id": 2},
        override=with_rope_changes,
        parallel={
            **dict.fromkeys(("*.embed_tokens", "lm_head"), "vocab"),
            **dict.fromkeys(("*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"), "column"),
            **dict.fromkeys(("*.o_proj", "*.down_proj"), "row"),
        },
    )
