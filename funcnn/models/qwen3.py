"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of the biases."""

import dataclasses

from funcnn.core import Module
from funcnn.models import llama, qwen2


@dataclasses.dataclass(frozen=True)
class Options(qwen2.Options):
    head_dim: int | None = 128

    def has_bias(self, projection: str) -> bool:
        return projection != "mlp" and self.attention_bias

    def head_norm(self) -> Module | None:
        return self.norm(self.head_width)


class Qwen3Model(llama.LlamaModel):
    options_class = Options


class Qwen3ForCausalLM(llama.LlamaForCausalLM):
    body_class = Qwen3Model


FAMILY = llama.family(Qwen3ForCausalLM, Qwen3Model)
