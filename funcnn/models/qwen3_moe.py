"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all of its blocks."""

import dataclasses
from functools import partial

from funcnn.core import Module
from funcnn.models import llama, qwen3, routed


@dataclasses.dataclass(frozen=True)
class Options(routed.Options, qwen3.Options):
    vocab_size: int = 151936
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_key_value_heads: int | None = 4
    head_dim: int | None = None
    max_position_embeddings: int = 32768
    num_experts: int = dataclasses.field(default=128, metadata={"least": 0})
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, index: int) -> Module:
        if (
            index in (self.mlp_only_layers or ())
            or not self.num_experts
            or (index + 1) % self.decoder_sparse_step
        ):
            return super().feed_forward(index)
        return self.mixture(self.moe_intermediate_size, self.num_experts, normalize=self.norm_topk_prob)


class Qwen3MoeModel(llama.LlamaModel):
    options_class = Options


class Qwen3MoeForCausalLM(routed.RoutedForCausalLM):
    body_class = Qwen3MoeModel


FAMILY = llama.family(
    Qwen3MoeForCausalLM,
    Qwen3MoeModel,
    aliases={"num_local_experts": "num_experts"},
    from_file=partial(routed.unfused, names=("gate_proj", "up_proj", "down_proj")),
)
