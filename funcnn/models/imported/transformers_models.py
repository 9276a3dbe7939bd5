"""transformers' models: which class to build, and what it says about its keys."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto

from funcnn.checkpoint.export import Tensor
from funcnn.interop.torch_import.dtypes import torch_dtype
from funcnn.models.config import Config
from funcnn.models.family import with_labels
from funcnn.models.imported import conversions
from funcnn.models.imported.library import Library
from funcnn.models.imported.transformers_config import overridden, parsed, read_by, with_generation_file

_CLASSIFIERS = [
    getattr(modeling_auto, f"MODEL_FOR_{kind}_CLASSIFICATION_MAPPING_NAMES")
    for kind in ("SEQUENCE", "IMAGE", "AUDIO", "VIDEO")
]
_HAS_LABELS = re.compile("Classification|Segmentation|Detection")
# A body has these or lacks them, according to its head and to how it was trained.
_OCCASIONAL = r"(^|\.)pooler\.|masked_spec_embed$|mask_token$"


def _heads(model_type: str) -> list[str]:
    """The classes for a type of model, the bare body first."""
    tables = [table for name, table in vars(modeling_auto).items() if name.endswith("MAPPING_NAMES")]
    tables = [modeling_auto.MODEL_MAPPING_NAMES, *tables]
    entries = [table[model_type] for table in tables if model_type in table]
    names = [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]
    return [name for name in dict.fromkeys(names) if not name.endswith("Config")]


def _class(config: Config) -> Any:
    name, model_type = config.architectures[0], config.model_type
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) and name.isidentifier() else None
    if transformers.PreTrainedModel in getattr(kind, "__mro__", ()):
        whole = transformers.CONFIG_MAPPING[model_type]
        if name in _heads(model_type) or kind.config_class in (whole, *whole.sub_configs.values()):
            return kind
    raise ValueError(
        f"unknown architecture {name!r}. Pass one of {', '.join(_heads(model_type))}, or your own class, "
        "as `architecture=`."
    )


def _aliased(config: Config) -> Config:
    """The configuration with transformers' common names, such as `hidden_size`, for the type's own."""
    aliases = transformers.CONFIG_MAPPING[config.model_type].attribute_map
    return config.aliased({alias: name for alias, name in aliases.items() if alias not in set(config)})


def _changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """What `with_` does to a model's configuration: the same as `config=`, but it keeps what nothing reads."""
    kind = _class(config)
    options = read_by(kind, config, changes)
    config = overridden(config, options, kind).with_(**{k: v for k, v in changes.items() if k not in options})
    return _aliased(config)


def _found(patterns: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


class Transformers(Library):
    blocks = (GradientCheckpointingLayer,)

    def configure(
        self, config: Config, changes: Mapping[str, Any], architecture: str | None, num_labels: int | None
    ) -> Config:
        model_type = config.model_type
        heads = _heads(model_type)
        named = changes.get("architectures", config.get("architectures")) or heads
        name = architecture or (named[0] if named else "")
        if num_labels is not None and not _HAS_LABELS.search(name):
            classifiers = [
                head for table in _CLASSIFIERS for head in heads if head in _listed(table, model_type)
            ]
            if architecture is not None or not classifiers:
                example = f" such as {classifiers[0]}" if classifiers else ""
                raise ValueError(f"num_labels= needs a classifier{example}, got {name}.")
            name = classifiers[0]
        config = config.with_(architectures=[name])
        kind = _class(config)
        changes = {key: value for key, value in changes.items() if key != "architectures"}
        config = overridden(with_generation_file(config) if kind.can_generate() else config, changes, kind)
        if num_labels is not None:
            if changes.get("id2label") and len(changes["id2label"]) != num_labels:
                raise ValueError(
                    f"config= names {len(changes['id2label'])} labels in id2label, but num_labels is {num_labels}."
                )
            meanings = {key: changes[key] for key in ("label2id", "problem_type") if key in changes}
            config = with_labels(config, num_labels).with_(**meanings)
        return _aliased(config).overriding(_changed)

    def construct(self, config: Config) -> Any:
        kind, options = _class(config), parsed(config)
        if kind.config_class is not None and not isinstance(options, kind.config_class):
            parts = [getattr(options, name) for name in options.sub_configs]
            options = next((part for part in parts if isinstance(part, kind.config_class)), options)
        return kind._from_config(options, dtype=torch.float32)

    def is_head(self, module: Any, key: str) -> bool:
        top, children = key.partition(".")[0], dict(module.named_children())
        bodies = [name for name, child in children.items() if isinstance(child, transformers.PreTrainedModel)]
        if module.base_model is not module:
            return top != module.base_model_prefix and top not in {*bodies, *module.base_model._modules}
        if top in children or top in module._parameters:
            return bool(bodies) and top not in bodies
        return top != module.base_model_prefix

    def is_stale(self, module: Any, key: str) -> bool:
        old_buffers = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
        return _found([*module._keys_to_ignore_on_load_unexpected, *old_buffers, _OCCASIONAL], key)

    def is_optional(self, module: Any, key: str) -> bool:
        known = [*module._keys_to_ignore_on_load_missing, *module._keys_to_ignore_on_save]
        return _found([*known, _OCCASIONAL], key)

    def saved_as(self, config: Config, module: Any, tensors: Mapping[str, Any]) -> Config:
        """sentence-transformers saves the body alone, beside the configuration of the head that it came from."""
        if module.base_model is module or any(
            key.startswith(f"{module.base_model_prefix}.") for key in tensors
        ):
            return config
        in_body = {id(parameter) for parameter in module.base_model.parameters()}
        own = {key for key, parameter in module.named_parameters() if id(parameter) not in in_body}
        found = self.from_file(module, tensors).keys()
        if not own or own & found or found.isdisjoint(module.state_dict()):
            return config
        return config.with_(architectures=[type(module.base_model).__name__])

    def renamed(self, module: Any, key: str) -> str:
        return conversions.renamed(module, key)

    def from_file(self, module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return conversions.from_file(module, tensors)

    def to_file(self, module: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return conversions.to_file(module, tensors)

    def in_float32(self, module: Any, dtype: Any) -> list[str]:
        return [name.replace("*", ".*") for name in module._get_dtype_plan(torch_dtype(dtype))]


def _listed(table: Mapping[str, Any], model_type: str) -> tuple[str, ...]:
    entry = table.get(model_type, ())
    return (entry,) if isinstance(entry, str) else entry[:1]
