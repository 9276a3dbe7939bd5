"""Mixtral: Mistral with a mixture of experts in each block."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from funcnn.core import Module
from funcnn.models import llama, routed
from funcnn.models.config import Config
from funcnn.models.rope import with_default_theta

_NAMES = ("w1", "w3", "w2")


@dataclasses.dataclass(frozen=True)
class Options(routed.Options):
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: int = 8
    router_jitter_noise: float = 0.0

    def has_bias(self, projection: str) -> bool:
        return False

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def feed_forward(self, index: int) -> Module:
        return self.mixture(
            self.intermediate_size, self.num_local_experts, jitter=self.router_jitter_noise, names=_NAMES
        )


class Block(llama.Block):
    mlp_name = "block_sparse_moe"


class MixtralModel(llama.LlamaModel):
    options_class, block_class = Options, Block


class MixtralForCausalLM(routed.RoutedForCausalLM):
    body_class = MixtralModel


def _from_file(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 calls the mixture `mlp`."""
    renamed = {key.replace(".mlp.", f".{Block.mlp_name}."): tensor for key, tensor in tensors.items()}
    return routed.unfused(renamed, _NAMES)


def _complete(config: Config) -> Config:
    return with_default_theta(config, 1e6)


FAMILY = llama.family(
    MixtralForCausalLM,
    MixtralModel,
    parallel=llama.PARALLEL | {"*.w1": "column", "*.w3": "column", "*.w2": "row"},
    aliases={"num_experts": "num_local_experts"},
    tokens=llama.TOKENS,
    complete=_complete,
    from_file=_from_file,
)
