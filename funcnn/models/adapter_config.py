"""peft's `adapter_config.json`: reading it, and describing a model's adapters in it."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from funcnn.checkpoint.files import Location, read_json
from funcnn.core import Module
from funcnn.layers import MultiheadAttention
from funcnn.layers.experts import Expert
from funcnn.layers.lora import LoRA, Source
from funcnn.models.config import Config

ADAPTER_CONFIG = "adapter_config.json"
# What the tensors show too, or what says only how the adapter was made. Any other option is a variant of LoRA.
_INERT = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "modules_to_tie", "target_modules_to_tie"),
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "merge_weights", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "velora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    lora_alpha: float = 8.0
    lora_dropout: float = 0.0
    alpha_pattern: dict | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    bias: str = "none"
    modules_to_save: list | None = None
    ensure_weight_tying: bool = False
    base_model_name_or_path: str | None = None
    revision: str | None = None

    def alpha(self, name: str, rank: int) -> float:
        special = (self.alpha_pattern or {}).items()
        alpha = next(
            (value for key, value in special if re.fullmatch(rf"(.*\.)?({key})", name)), self.lora_alpha
        )
        return alpha * math.sqrt(rank) if self.use_rslora else alpha

    @property
    def keeps_ties(self) -> bool:
        """Whether peft ties its copies as the originals are. It knows an embedding only by these names."""
        names = {str(name).rpartition(".")[2] for name in self.modules_to_save or ()}
        return self.ensure_weight_tying and bool(names & {"embed_tokens", "lm_head"})

    def saves_whole(self, key: str) -> bool:
        """Whether the key is in one of `modules_to_save`, which peft trains as copies."""
        return any(f".{name}." in f".{key}" for name in self.modules_to_save or ())


def read_options(folder: Location) -> Options:
    """The options of a folder's adapter. Raises unless it is plain or rank-stabilised LoRA."""
    config = Config(read_json(folder / ADAPTER_CONFIG, "configuration"))
    config.require(peft_type="LORA", where=ADAPTER_CONFIG)
    options = config.read(Options, ADAPTER_CONFIG)
    # No variant is switched on by a text, so those are notes.
    unknown = [
        name for name in config.unread(config) if name not in _INERT and not isinstance(config[name], str)
    ]
    if variants := [name for name in unknown if config[name]]:
        raise NotImplementedError(
            f"{ADAPTER_CONFIG} sets {', '.join(variants)}, but only plain and rank-stabilised LoRA are implemented. "
            "Have peft merge the adapter, or remove an option that does not change the maths."
        )
    if options.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise NotImplementedError(
            f"{ADAPTER_CONFIG} sets init_lora_weights to {options.init_lora_weights!r}, which changes the base "
            "weights and is not implemented. Have peft convert the adapter to plain LoRA."
        )
    if not all(type(alpha) in (int, float) for alpha in (options.alpha_pattern or {}).values()):
        raise ValueError(
            f"expected numbers in {ADAPTER_CONFIG}'s alpha_pattern, got {options.alpha_pattern}."
        )
    return options


def describe(
    model: Module,
    targets: Mapping[str, LoRA],
    layers: Mapping[str, Module],
    whole: list[str],
    source: Source | None,
) -> dict[str, Any]:
    """The file's contents.

    Args:
        model: The adapted model.
        targets: Its adapters, under peft's names for their layers.
        layers: All its layers, by name.
        whole: Those that are saved whole.
        source: Its base, if that can be loaded again.
    """
    # transformers 5 fuses a block's experts. peft finds them only by the last part of their names, and gives
    # them the main rank and alpha. Any other layer of that name gets an adapter that adds zero.
    experts = [name for name in targets if isinstance(layers.get(name.rpartition(".")[0]), Expert)]
    listed = {name: name for name in targets} | {name: name.rpartition(".")[2] for name in experts}
    first = targets[next(iter(experts or targets))]
    ranks, alphas = ({getattr(targets[name], part) for name in experts} for part in ("rank", "alpha"))
    if len(ranks) == 1 and len(alphas) > 1:
        raise ValueError(
            f"peft would give all the experts' adapters one alpha, and these have {sorted(alphas)}. Merge them "
            "with fn.merge_lora, or write the whole model with fn.checkpoint.save."
        )
    # peft takes a listed name for the end of a longer one too, but matches a pattern whole.
    endings = tuple(f".{target}" for target in targets)
    ambiguous = any(name.endswith(endings) for name in layers if name not in targets)
    exact = {f"^{re.escape(name)}": adapter for name, adapter in targets.items()}
    values = {
        "peft_type": "LORA",
        "r": first.rank,
        "lora_alpha": first.alpha,
        "lora_dropout": first.lora_dropout.p,
        "rank_pattern": {name: one.rank for name, one in exact.items() if one.rank != first.rank},
        "alpha_pattern": {name: one.alpha for name, one in exact.items() if one.alpha != first.alpha},
        "target_modules": "|".join(exact) if ambiguous else list(dict.fromkeys(listed.values())),
        "modules_to_save": whole or None,
        "fan_in_fan_out": first.module.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    if any(isinstance(layers.get(name), MultiheadAttention) for name in targets):
        # peft doubles the adapters of an attention in a file from before this version.
        values["peft_version"] = "0.22.0"
    config = getattr(model, "config", None)
    if isinstance(config, Config) and source:
        values |= {"base_model_name_or_path": config.source, "revision": source.revision}
    if isinstance(config, Config) and config.get("architectures"):
        values["auto_mapping"] = {
            "base_model_class": config.architectures[0],
            "parent_library": "transformers",
        }
        if hasattr(model, "prefill") and not getattr(model, "takes_features", False):
            values["task_type"] = "SEQ_2_SEQ_LM" if hasattr(model, "decoder_start_token_id") else "CAUSAL_LM"
    return values
