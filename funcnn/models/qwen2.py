"""Qwen2: Llama with biases on its queries, keys and values, and optional windows in its last layers."""

import dataclasses

from funcnn.models import llama


@dataclasses.dataclass(frozen=True)
class Options(llama.WindowOptions):
    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    max_window_layers: int = dataclasses.field(default=28, metadata={"least": 0})

    def has_bias(self, projection: str) -> bool:
        return projection == "qkv"

    def slides_by_default(self, index: int) -> bool:
        return index >= self.max_window_layers

    def window(self, index: int) -> int | None:
        return super().window(index) if self.use_sliding_window else None


class Qwen2Model(llama.LlamaModel):
    options_class = Options


class Qwen2ForCausalLM(llama.LlamaForCausalLM):
    body_class = Qwen2Model


class Qwen2ForSequenceClassification(llama.LlamaForSequenceClassification):
    body_class = Qwen2Model


FAMILY = llama.family(Qwen2ForCausalLM, Qwen2ForSequenceClassification, Qwen2Model)
