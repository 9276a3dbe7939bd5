"""The funcnn model for a configuration of transformers' or timm's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from funcnn.core import Module, Wrapper
from funcnn.core.node import attributes
from funcnn.interop import Imported, Output
from funcnn.models import prompts
from funcnn.models.config import Config
from funcnn.models.generation_config import generation_values
from funcnn.models.imported.library import Library, library_of


class Pretrained(Imported):
    """An imported model that keeps its `Config`. Where its output has one result, it returns that array."""

    config: Config

    def __init__(self, config: Config) -> None:
        from funcnn.models.imported.skeleton import declared

        vars(self).update(attributes(declared(config)), config=config)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        if not isinstance(output, Output):
            return output
        results = [name for name in output if name != "encoder_last_hidden_state" or "logits" not in output]
        return output[results[0]] if len(results) == 1 and isinstance(output[results[0]], Array) else output

    def origin(self) -> tuple[Library, Any]:
        """The library, and its module with the parameters on the meta device."""
        from funcnn.models.imported.skeleton import skeleton

        return library_of(self.config), skeleton(self.config)


class Generating(Pretrained):
    """What decoders and encoder-decoder models share for `generate`."""

    @property
    def max_length(self) -> int | None:
        """The size of the decoder's table of positions, if it has one."""
        options = self.origin()[1].config.get_text_config(decoder=True)
        if getattr(options, "rope_parameters", None):
            return None
        sizes = [getattr(options, name, None) for name in ("max_target_positions", "max_position_embeddings")]
        return next((size for size in sizes if size and size > 0), None)

    def decode(self, tokens: Array, cache: Any) -> tuple[Array, Any]:
        """The logits that follow one more token in each row, `(batch,)`, and the cache with it."""
        from funcnn.models.imported import caches

        return self.run_torch(caches.decode, tokens, cache)


class CausalLM(Generating):
    """An imported decoder."""

    def arrange(self, ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prompts for `prefill`."""
        from funcnn.models.imported import caches

        module = self.origin()[1]
        ids, mask = prompts.right_aligned(ids, mask, bucketed=caches.ignores_padding(module))
        if (most := caches.most_keys(module)) is None:
            return ids, mask
        # Its cache has no more room than that, and makes room by dropping the padding on the left.
        if (mask[:, :-1] > mask[:, 1:]).any():
            raise ValueError(f"{type(module).__name__} takes no padding inside a prompt. Take it out.")
        return ids[:, -most:], mask[:, -most:]

    def prefill(self, input_ids: Array, attention_mask: Array, length: int) -> tuple[Array, Any]:
        """The logits that follow left-padded prompts, and a cache with room for `length` tokens."""
        from funcnn.models.imported import caches

        return self.run_torch(caches.prefill, input_ids, attention_mask, length)


class EncoderDecoder(Generating):
    """An imported model whose decoder attends to an encoded text, sound or image."""

    @property
    def decoder_start_token_id(self) -> int:
        values = generation_values(self.config)
        tokens = [values.get(name) for name in ("decoder_start_token_id", "bos_token_id")]
        return next((token for token in tokens if token is not None), -1)

    @property
    def takes_features(self) -> bool:
        """Whether the encoder's input is a spectrogram, a waveform or an image."""
        return self.origin()[1].main_input_name != "input_ids"

    def arrange(self, ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prompts for `prefill`. The encoder counts positions from the first column, so more padding goes last."""
        width = max(ids.shape[1], min(prompts.bucket(ids.shape[1]), self.max_length or np.iinfo(int).max))
        more = ((0, 0), (0, width - ids.shape[1]))
        pad = generation_values(self.config).get("pad_token_id") or 0
        return np.pad(ids, more, constant_values=pad), np.pad(mask, more)

    def opening(self, batch: int, logits_after: Callable[[np.ndarray], Array]) -> np.ndarray:
        """The decoder's first tokens, `(batch, length)`. `logits_after` runs the model on such tokens."""
        if self.decoder_start_token_id < 0:
            raise ValueError("the checkpoint sets no decoder_start_token_id. Pass decoder_input_ids.")
        start = np.full((batch, 1), self.decoder_start_token_id, np.int32)
        if not hasattr(self.torch_class, "detect_language"):
            return start
        from funcnn.models.imported import whisper

        return whisper.opening(self.origin()[1], generation_values(self.config), start, logits_after)

    def prefill(
        self, inputs: Array, attention_mask: Array | None, length: int, decoder_input_ids: Array
    ) -> tuple[Array, Any]:
        """The logits that follow the decoder's first tokens, and a cache with room for `length` tokens."""
        from funcnn.models.imported import caches

        return self.run_torch(caches.encode_and_prefill, inputs, attention_mask, length, decoder_input_ids)


def built(config: Config) -> Pretrained:
    """The model of a configuration that names its class."""
    from funcnn.models.imported.skeleton import skeleton

    module = skeleton(config)
    if not (hasattr(module, "can_generate") and module.can_generate()):
        return Pretrained(config)
    return EncoderDecoder(config) if module.config.is_encoder_decoder else CausalLM(config)


def configured(
    config: Config, changes: Mapping[str, Any], architecture: str | None, num_labels: int | None
) -> Pretrained:
    """The model of a `config.json`, with what the user has asked for."""
    return built(library_of(config).configure(config.overriding(None), changes, architecture, num_labels))


def root_of(model: Module) -> Pretrained | None:
    """The imported model inside any wrappers, if `model` is one."""
    if isinstance(model, Wrapper):
        return root_of(model.module)
    return model if isinstance(model, Pretrained) else None
