"""Mistral: Llama with a sliding window."""

import dataclasses

from funcnn.models import llama


@dataclasses.dataclass(frozen=True)
class Options(llama.WindowOptions):
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072

    def has_bias(self, projection: str) -> bool:
        return False


class MistralModel(llama.LlamaModel):
    options_class = Options


class MistralForCausalLM(llama.LlamaForCausalLM):
    body_class = MistralModel


class MistralForSequenceClassification(llama.LlamaForSequenceClassification):
    body_class = MistralModel


FAMILY = llama.family(MistralForCausalLM, MistralForSequenceClassification, MistralModel, tokens=llama.TOKENS)
