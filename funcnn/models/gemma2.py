"""Gemma 2: scaled embeddings, four norms a block, a window in every other layer, and soft caps."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn import functional as F
from funcnn import init
from funcnn.core import Module, Param
from funcnn.models import llama
from funcnn.models.blocks import CausalAttend
from funcnn.models.cache import KVCache
from funcnn.models.config import Config
from funcnn.models.family import activation
from funcnn.models.rope import Rotary
from funcnn.models.tokens import Tokens


class Norm(Module):
    """An `RMSNorm` that scales by `1 + weight`."""

    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.weight = Param((width,), init.zeros)

    def forward(self, x: Array) -> Array:
        # In half precision, the sum would round most of a small weight away.
        scale = 1 + self.weight.astype(jnp.promote_types(self.weight.dtype, jnp.float32))
        return F.rms_norm(x, len(scale), scale, self.eps)


@dataclasses.dataclass(frozen=True)
class Options(llama.WindowOptions):
    vocab_size: int = 256000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 8192
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: int = 256
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0

    def has_bias(self, projection: str) -> bool:
        return projection != "mlp" and self.attention_bias

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def attend(self, index: int) -> CausalAttend:
        scale, cap = self.query_pre_attn_scalar**-0.5, self.cap("attn_logit_softcapping")
        return CausalAttend(self.attention_dropout, scale, self.window(index), softcap=cap)

    def cap(self, name: str) -> float | None:
        if (value := getattr(self, name)) is not None and value <= 0:
            raise ValueError(f"expected {name} in config.json to be positive or null, got {value}.")
        return value

    def norm(self, width: int) -> Module:
        return Norm(width, self.rms_norm_eps)

    def activation(self) -> Module:
        return activation(self.hidden_activation)


class Block(llama.Block):
    mlp: Module

    def __init__(self, c: Options, index: int, rotary: Rotary) -> None:
        super().__init__(c, index, rotary)
        self.pre_feedforward_layernorm = c.norm(c.hidden_size)
        self.post_feedforward_layernorm = c.norm(c.hidden_size)

    def forward(self, x: Array, tokens: Tokens, cache: KVCache | None) -> tuple[Array, KVCache | None]:
        y, cache = self.self_attn(self.input_layernorm(x), tokens, cache)
        x = x + self.post_attention_layernorm(y)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))), cache


class Gemma2Model(llama.LlamaModel):
    options_class, block_class = Options, Block

    def __init__(self, config: Config) -> None:
        config.require(use_bidirectional_attention=False)
        super().__init__(config)

    def embed(self, input_ids: ArrayLike) -> Array:
        x = super().embed(input_ids)
        return x * jnp.asarray(x.shape[-1] ** 0.5, x.dtype)


class Gemma2ForCausalLM(llama.LlamaForCausalLM):
    body_class = Gemma2Model

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.softcap = config.read(self.body_class.options_class).cap("final_logit_softcapping")


def _is_causal(config: Config) -> bool:
    return not config.get("use_bidirectional_attention")


FAMILY = llama.family(
    Gemma2ForCausalLM,
    Gemma2Model,
    tokens={"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
    covers=_is_causal,
)
