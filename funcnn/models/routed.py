"""What the decoders with mixtures of experts share: the routers' balancing loss, and fused experts in a file."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from funcnn import functional as F
from funcnn import init
from funcnn import layers as nn
from funcnn.models import llama
from funcnn.models.config import Config

_FUSED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")


@dataclasses.dataclass(frozen=True)
class Options(llama.Options):
    num_experts_per_tok: int = 2
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def mixture(self, width: int, experts: int, **options: Any) -> nn.MixtureOfExperts:
        return nn.MixtureOfExperts(
            self.hidden_size,
            width,
            experts,
            self.num_experts_per_tok,
            activation=self.activation(),
            init=init.normal(0.0, self.initializer_range),
            **options,
        )


class RoutedForCausalLM(llama.LlamaForCausalLM):
    """As in transformers, the loss includes the routers' balance if the configuration sets `output_router_logits`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        c = config.read(self.body_class.options_class)
        self.top_k = c.num_experts_per_tok
        self.balance = c.router_aux_loss_coef if c.output_router_logits else 0.0

    def penalized(
        self, input_ids: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Array, Array | None]:
        if not self.balance:
            return super().penalized(input_ids, attention_mask, *args, **kwargs)
        x, logits = nn.with_router_logits(self.body, input_ids, attention_mask, *args, **kwargs)
        return x, self.balance * F.load_balancing_loss(logits, self.top_k, attention_mask) if logits else None


@dataclasses.dataclass(frozen=True)
class _Part:
    """Some rows of one expert in a fused tensor, which stay in their file until they are indexed."""

    fused: Any
    expert: int
    start: int
    shape: tuple[int, int]

    @property
    def dtype(self) -> np.dtype:
        return self.fused.dtype

    @property
    def is_remote(self) -> bool:
        return getattr(self.fused, "is_remote", False)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.fused[self.expert, self.start : self.start + self.shape[0]][index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[...], dtype)


def unfused(tensors: Mapping[str, Any], names: tuple[str, str, str]) -> dict[str, Any]:
    """The tensors with a key for each expert's gate, up and down layer, as on the Hub.

    A state dict of transformers 5 has two tensors for all the experts of a block.
    """
    found = {key: tensor for key, tensor in tensors.items() if not _FUSED.fullmatch(key)}
    for key, tensor in tensors.items():
        if not (fused := _FUSED.fullmatch(key)):
            continue
        parts = names[2:] if fused[2] == "down_proj" else names[:2]
        if len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
            raise ValueError(
                f"expected {key} to stack each expert's {' and '.join(parts)}, got {tensor.shape}."
            )
        shape = tensor.shape[1] // len(parts), tensor.shape[2]
        for expert, part in np.ndindex(tensor.shape[0], len(parts)):
            name, own = (
                f"{fused[1]}.{expert}.{parts[part]}.weight",
                _Part(tensor, expert, part * shape[0], shape),
            )
            if found.setdefault(name, own) is not own:
                raise ValueError(f"the checkpoint holds {name} twice: by itself, and in {key}.")
    return found
