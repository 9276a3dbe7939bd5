"""The text model of a Gemma 3 checkpoint that also reads images. An export gets the vision tower from the source.

The model's `Config` has the options of `text_config` at its top level, as any other decoder's has.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from funcnn.checkpoint.export import Tensor
from funcnn.checkpoint.files import Location
from funcnn.models import gemma3
from funcnn.models.config import Config
from funcnn.models.fp8_loading import read_weights

_OWN = (*(field.name for field in dataclasses.fields(gemma3.Options)), *gemma3.ROPE)
_TEXT = {*_OWN, "use_bidirectional_attention", "partial_rotary_factor", "is_causal"}
# Options that both levels have.
_SHARED = (
    "tie_word_embeddings",
    "initializer_range",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "dtype",
)
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_BODY = "model.language_model."


@dataclasses.dataclass(frozen=True)
class _Parts:
    text_config: dict | None = None


def _flat(config: Config) -> Config:
    if "text_config" not in config:
        return config
    text = config.read(_Parts).text_config or {}
    config = config.overriding(None).without("text_config", *_TEXT.difference(_SHARED))
    # As in transformers, only the outer level says whether the head is tied.
    own = {name: text[name] for name in text if name in _TEXT and name != "tie_word_embeddings"}
    return config.with_(**{name: text[name] for name in text if name not in (*config, *_SHARED[:1])} | own)


def _nested(config: Config) -> Config:
    text = {name: config[name] for name in config if name in (*_TEXT, *_SHARED)}
    outer = config.overriding(None).without(*_TEXT.difference(_SHARED))
    return outer.with_(text_config={"model_type": "gemma3_text", **text})


def _with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    if "text_config" in changes:
        raise ValueError(f"the text model takes its options directly: pass {changes['text_config']} itself.")
    return gemma3.with_changes(config, changes)


def _covers(config: Config) -> bool:
    return gemma3.FAMILY.covers(_flat(config))


def _module_key(key: str) -> str:
    return re.sub(r"^model\.", _BODY, key)


def _from_file(tensors: Mapping[str, Any]) -> dict[str, Any]:
    def renamed(key: str) -> str:
        key = key.replace("language_model.lm_head.", "lm_head.")
        return re.sub(r"^(model\.)?language_model\.(model\.)?", _BODY, key)

    return {renamed(key): tensor for key, tensor in tensors.items() if not _VISION.match(key)}


def _to_file(tensors: dict[str, Tensor], source: Location | None) -> dict[str, Tensor]:
    try:
        stored = read_weights(source) if source else {}
    except FileNotFoundError:
        stored = {}
    vision = {key.removeprefix("model."): tensor for key, tensor in stored.items() if _VISION.match(key)}
    if not vision:
        reason = f"{source} no longer has it" if source else "this model was not loaded from one"
        raise ValueError(
            f"the export takes Gemma 3's vision tower from the checkpoint, and {reason}, so nothing was saved. "
            "Export these parameters with a model that from_pretrained has loaded from such a checkpoint, or the "
            "text model alone with fn.models.from_config(model.config.with_(model_type='gemma3_text'), "
            "architecture='Gemma3ForCausalLM')."
        )
    text = {f"language_model.{key.replace(_BODY, 'model.')}": tensor for key, tensor in tensors.items()}
    return text | {key: Tensor(tuple(t.shape), t.dtype, t.__array__) for key, t in vision.items()}


class Gemma3ForConditionalGeneration(gemma3.Gemma3ForCausalLM):
    def __init__(self, config: Config) -> None:
        # transformers caps the logits only in the model that has no vision tower.
        config.require(final_logit_softcapping=None)
        super().__init__(config)

    def forward(self, *args: Any, pixel_values: Any = None, **kwargs: Any) -> Any:
        """As for any decoder. It reads no images."""
        if pixel_values is not None:
            raise TypeError(
                "this is Gemma 3's text model, which takes no pixel_values. For the whole model, load it with "
                'from_pretrained(..., architecture="Gemma3ForConditionalGeneration").'
            )
        return super().forward(*args, **kwargs)


FAMILY = dataclasses.replace(
    gemma3.FAMILY,
    architectures={"Gemma3ForConditionalGeneration": Gemma3ForConditionalGeneration},
    text_head="Gemma3ForCausalLM",
    covers=_covers,
    complete=_flat,
    override=_with_changes,
    file_config=_nested,
    file_key=_module_key,
    from_file=_from_file,
    to_file=_to_file,
)
