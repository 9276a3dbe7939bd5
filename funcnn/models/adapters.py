"""LoRA adapters as files of their own, in peft's layout."""

import dataclasses
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax.sharding import Sharding

from funcnn import checkpoint
from funcnn.checkpoint.export import plan_tensors, write_weights
from funcnn.checkpoint.files import json_bytes, local_path, read_json
from funcnn.core import Module
from funcnn.core.node import walk
from funcnn.core.paths import Tree, layer_names, listing
from funcnn.core.slots import entries
from funcnn.layers.lora import LoRA, adapters_of, lora
from funcnn.models.config import Config, read_options
from funcnn.sharding import Plan

_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_FACTORS = (".lora_A.weight", ".lora_B.weight")
# peft's variants of LoRA, each of which computes something else.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)


@dataclasses.dataclass(frozen=True)
class _Options:
    lora_alpha: float = 8.0
    lora_dropout: float = 0.0
    alpha_pattern: dict | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list | None = None
    ensure_weight_tying: bool = False

    def alpha(self, name: str, rank: int) -> float:
        special = (self.alpha_pattern or {}).items()
        alpha = next(
            (value for key, value in special if re.fullmatch(rf"(.*\.)?({key})", name)), self.lora_alpha
        )
        return alpha * math.sqrt(rank) if self.use_rslora else alpha


def save_adapter(folder: str | os.PathLike[str], model: Module, params: Tree) -> None:
    """Writes the adapters alone, for `peft.PeftModel.from_pretrained` or `load_adapter`.

    Layers that train beside the adapters (`fn.lora`'s `trainable=`) are saved whole, as peft's `modules_to_save`.

    Args:
        folder: Where `adapter_model.safetensors` and `adapter_config.json` go.
        model: A model from `fn.lora`.
        params: Its parameters.
    """
    adapters = adapters_of(model)
    if not adapters:
        raise ValueError(
            f"this {type(model).__name__} has no adapters. Pass the model that fn.lora returned."
        )
    keys = [key for key, slot, _ in entries(model) if slot.is_param and slot.leaf.trainable]
    whole = sorted({key.rpartition(".")[0] for key in keys if not key.endswith(_FACTORS)})
    if both := [name for name in whole if any(f"{adapted}.".startswith(f"{name}.") for adapted in adapters)]:
        raise ValueError(
            f"peft's layout cannot hold both an adapter and other trained parameters of {listing(both, 3)}. "
            "Use save_pretrained, which merges them."
        )

    def rename(key: str) -> str | None:
        saved = key.endswith(_FACTORS) or any(key.startswith(f"{name}.") for name in whole)
        return _PREFIX + key if saved else None

    write_weights(
        local_path(folder) / "adapter_model.safetensors",
        plan_tensors(model, params, None, rename),
        companions=lambda _: {_CONFIG: json_bytes(_describe(model, adapters, whole))},
        rivals=["adapter_model.bin"],
    )


def _describe(model: Module, adapters: dict[str, LoRA], whole: list[str]) -> dict[str, Any]:
    first = next(iter(adapters.values()))
    others = [name for path, _ in walk(model) for name in layer_names(path) if name not in adapters]
    # peft takes a listed name for the end of a longer one too, but matches a pattern whole.
    ambiguous = any(name.endswith(tuple(f".{target}" for target in adapters)) for name in others)
    exact = {f"^{re.escape(name)}": adapter for name, adapter in adapters.items()}
    values = {
        "peft_type": "LORA",
        "r": first.rank,
        "lora_alpha": first.alpha,
        "lora_dropout": first.lora_dropout.p,
        "rank_pattern": {name: one.rank for name, one in exact.items() if one.rank != first.rank},
        "alpha_pattern": {name: one.alpha for name, one in exact.items() if one.alpha != first.alpha},
        "target_modules": "|".join(exact) if ambiguous else list(adapters),
        "modules_to_save": whole or None,
        "fan_in_fan_out": first.module.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    config = getattr(model, "config", None)
    if isinstance(config, Config) and config.get("architectures"):
        values["base_model_name_or_path"] = config.source
        values["auto_mapping"] = {
            "base_model_class": config.architectures[0],
            "parent_library": "transformers",
        }
        if hasattr(model, "prefill"):
            values["task_type"] = "SEQ_2_SEQ_LM" if hasattr(model, "decoder_start_token_id") else "CAUSAL_LM"
    return values


def load_adapter(
    source: str | os.PathLike[str],
    model: Module,
    params: Mapping[str, Any],
    *,
    sharding: Plan | Sharding | None = None,
    revision: str | None = None,
) -> tuple[Any, Tree]:
    """The model and parameters with the adapters that `save_adapter` or peft wrote.

    Args:
        source: A folder or a Hub id with `adapter_config.json`.
        model: The base model.
        params: Its parameters.
        sharding: Where the arrays go.
        revision: A branch, tag or commit on the Hub.
    """
    folder = checkpoint.resolve(source, revision=revision, files=[_CONFIG, "adapter_model.*"], weights=False)
    values = read_json(folder / _CONFIG, "configuration")
    Config(values).require(peft_type="LORA", **dict.fromkeys(_VARIANTS), where=_CONFIG)
    options = read_options(_Options, values, _CONFIG)
    if options.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise NotImplementedError(
            f"{_CONFIG} sets init_lora_weights to {options.init_lora_weights!r}, which changes the base weights "
            "and is not implemented. Have peft convert the adapter to plain LoRA."
        )
    files = [folder / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin")]
    tensors = checkpoint.read(next((file for file in files if file.exists()), files[0]))
    tensors = {
        key.removeprefix(_PREFIX).replace(".base_layer.", "."): value for key, value in tensors.items()
    }

    targets = defaultdict(list)
    for key, tensor in tensors.items():
        if key.endswith(_FACTORS[0]):
            name, rank = key.removesuffix(_FACTORS[0]), tensor.shape[0]
            targets[rank, options.alpha(name, rank)].append(name)
    if not targets:
        raise ValueError(f"{source} holds no LoRA weights: no key ends in {_FACTORS[0]}.")
    base_keys = {key for key, _, _ in entries(model)}
    trained = [key for key in tensors if key in base_keys]
    if options.modules_to_save and not options.ensure_weight_tying:
        _check_ties(model, trained, options.modules_to_save)
    for (rank, alpha), names in targets.items():
        model = lora(model, names, rank, alpha, dropout=options.lora_dropout, trainable=trained or None)

    like = model.init(jax.random.key(0), sharding=sharding, reuse=params), model.init_state(sharding=sharding)
    kept = sorted(base_keys - tensors.keys())
    return model, checkpoint.load_state_dict(model, tensors, like=like, ignore=kept)[0]


def _check_ties(model: Module, saved: Collection[str], whole: Collection[str]) -> None:
    """Raises if peft trained a copy of a tied weight, which the layers it was tied to never saw."""
    tied = defaultdict(list)
    for key, slot, _ in entries(model):
        if len(slot.paths) > 1:
            tied[slot.name].append(key)
    for keys in tied.values():
        copied = [key for key in keys if key in saved and any(f".{name}." in f".{key}" for name in whole)]
        if copied and (others := [key for key in keys if key not in saved]):
            raise ValueError(
                f"the adapter replaces {listing(copied)} alone, but this model ties it to {listing(others)}. "
                f'Load the base with config={{"tie_word_embeddings": False}} and ignore={copied!r}.'
            )
