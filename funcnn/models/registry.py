"""From a configuration to its family and model class."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from funcnn.core import Module
from funcnn.models import (
    bert,
    gemma2,
    gemma3,
    gemma3_multimodal,
    gpt2,
    imported,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
    resnet,
    t5,
)
from funcnn.models.config import Config
from funcnn.models.family import Family
from funcnn.models.stacks import Policy, restacked

Architecture = str | Callable[[Config], Module]

# By the `model_type` in config.json.
_FAMILIES = {
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma3": gemma3_multimodal.FAMILY,
    "t5": t5.FAMILY,
    "bert": bert.FAMILY,
    "resnet": resnet.TRANSFORMERS,
}
UNKNOWN = Family(architectures={})


@dataclasses.dataclass(frozen=True)
class _Identity:
    model_type: str | None = None
    architecture: str | None = None
    architectures: list | None = None
    auto_map: dict | None = None


def family_of(config: Config) -> Family:
    """The family of a configuration, or `UNKNOWN`."""
    c = config.read(_Identity)
    if c.model_type is None and resnet.timm_name(c.architecture):
        return resnet.TIMM
    return _FAMILIES.get(c.model_type or "", UNKNOWN)


def standardized(config: Config) -> Config:
    """The configuration with its family's aliases, and with the defaults that transformers would fill in."""
    family = family_of(config)
    config = family.complete(config).aliased(family.aliases).overriding(family.override)
    size = config.get("vocab_size")
    # A default token that a smaller vocabulary lacks could never be generated, or read as padding.
    tokens = {
        name: token for name, token in family.tokens.items() if not isinstance(size, int) or token < size
    }
    return config.with_(**{name: token for name, token in tokens.items() if name not in config})


def _check_labels(config: Config, num_labels: int) -> None:
    fewest = 1 if config.get("model_type") else 0
    if isinstance(num_labels, bool) or not isinstance(num_labels, int) or num_labels < fewest:
        raise ValueError(f"expected num_labels of {fewest} or more, got {num_labels!r}.")


def _check_plain(config: Config) -> None:
    """Raises unless the weights are what the library's own class would compute with."""
    config.require(quantization_config=None, pruned_heads=None)
    c = config.read(_Identity)
    if any(name.startswith("AutoModel") for name in c.auto_map or ()):
        raise NotImplementedError(
            "config.json's auto_map points to model code of its own, which may change the maths and is never run. "
            f'If it is a plain {c.model_type}, set "auto_map": None in config=; if not, pass your own class as '
            "`architecture=`."
        )


def _is_ours(family: Family, config: Config, architecture: str | None, num_labels: int | None) -> bool:
    if not family.covers(config):
        return False
    if family.text_head and architecture:
        return architecture == family.text_head
    name = architecture or str((config.read(_Identity).architectures or list(family.architectures))[0])
    if num_labels is not None and not (architecture or name.endswith("Classification")):
        return bool(family.classifier)
    return name in family.architectures


def imported_model(
    config: Config, changes: Mapping[str, Any], architecture: Architecture | None, num_labels: int | None
) -> imported.Pretrained | None:
    """transformers' or timm's model, if no family of ours has the model and head that are asked for."""
    changed = config.with_(**changes)
    family, c = family_of(changed), changed.read(_Identity)
    if callable(architecture) or family is resnet.TIMM or not (c.model_type or c.architecture):
        return None
    if family is not UNKNOWN and _is_ours(family, changed, architecture, num_labels):
        return None
    if num_labels is not None:
        _check_labels(changed, num_labels)
    _check_plain(changed)
    if c.model_type and not imported.in_transformers(c.model_type):
        raise ValueError(
            f"unknown model family {c.model_type!r}. The known families are {', '.join(_FAMILIES)} and those of "
            "the installed transformers. For another, pass your own class as `architecture=`."
        )
    identity = {
        name: changes[name] for name in changes.keys() & {"model_type", "auto_map", "quantization_config"}
    }
    rest = {name: value for name, value in changes.items() if name not in identity}
    dropped = [name for name, value in identity.items() if not value]
    return imported.configured(config.with_(**identity).without(*dropped), rest, architecture, num_labels)


def choose(
    config: Config, architecture: Architecture | None, num_labels: int | None
) -> tuple[Callable[[Config], Module], Config]:
    """The class to build, and the configuration that describes it."""
    family, c = family_of(config), config.read(_Identity)
    if num_labels is not None:
        _check_labels(config, num_labels)
        config = family.relabel(config, num_labels)
    if callable(architecture):
        return architecture, config
    if family is UNKNOWN:
        raise ValueError(
            'config.json sets no model_type, so pass one, such as config={"model_type": "bert"}, or your own '
            "class as `architecture=`."
        )
    config.require(per_layer_config=None)
    _check_plain(config)

    name = architecture or str((c.architectures or list(family.architectures))[0])
    if family.text_head:
        name = next(iter(family.architectures))
    classifies = name in family.architectures and name.endswith("Classification")
    if num_labels is not None and architecture is None and not classifies:
        name = family.classifier
    if name not in family.architectures:
        raise ValueError(f"a timm model has no heads to choose from, got architecture={name!r}.")
    if num_labels is not None and name != family.classifier and not name.endswith("Classification"):
        example = f" such as {family.classifier}" if family.classifier else ""
        raise ValueError(f"num_labels= needs a classifier{example}, got {name}.")
    return family.architectures[name], config if family is resnet.TIMM else config.with_(architectures=[name])


def from_config(
    config: Mapping[str, Any],
    *,
    architecture: Architecture | None = None,
    scan: bool = False,
    remat: Policy = False,
) -> Any:
    """The model that the contents of a `config.json` describe. `model.init` gives it fresh weights.

    Args:
        config: At least `model_type`, or timm's `architecture`. Other options have their usual defaults.
        architecture: The name of a head, in place of the configuration's `architectures`.
        scan: As for `from_pretrained`.
        remat: As for `from_pretrained`.
    """
    config = config if isinstance(config, Config) else Config(config)
    model: Module | None = imported_model(config, {}, architecture, None)
    if model is None:
        build, config = choose(standardized(config), architecture, None)
        model = build(config)
    return restacked(model, scan, remat)
