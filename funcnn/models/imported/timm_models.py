"""timm's models."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import timm

from funcnn.core.paths import suggestion
from funcnn.models.config import Config
from funcnn.models.imported.library import Library

# The entries of config.json that count. Any other option is an argument of the model.
_ENTRIES = (
    "architecture",
    "num_classes",
    "model_args",
    "pretrained_cfg",
    "label_names",
    "label_descriptions",
)


class Timm(Library):
    def configure(
        self, config: Config, changes: Mapping[str, Any], architecture: str | None, num_labels: int | None
    ) -> Config:
        if architecture is not None:
            raise ValueError(f"a timm model has no heads to choose from, got architecture={architecture!r}.")
        if "pretrained_cfg" not in config:  # timm's first format, or a configuration written by hand
            fields = {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)}
            trained = {name: config[name] for name in config if name in fields}
            names = config.keys() - (fields - {"architecture", "num_classes"}) - {"num_features", "labels"}
            changes = {name: config[name] for name in sorted(names)} | dict(changes)
            config = Config({"pretrained_cfg": trained}, config.files, config.source)
        config = config.with_(**{name: value for name, value in changes.items() if name in _ENTRIES})
        arguments = config.get("model_args") or {}
        arguments |= {name: value for name, value in changes.items() if name not in _ENTRIES}
        count = changes.get("num_classes") if num_labels is None else num_labels
        if count is not None:
            arguments.pop("num_classes", None)
            if count != config.get("num_classes") and "label_names" not in changes:
                config = config.without("label_names", "label_descriptions")
            config = config.with_(num_classes=count)
        config = config.with_(model_args=arguments) if arguments else config.without("model_args")
        return config.overriding(_changed)

    def construct(self, config: Config) -> Any:
        name = str(config.architecture)
        # create_model would also take a name such as "hf-hub:...", and fetch it.
        if ":" in name or not timm.is_model(name):
            hint = suggestion(name, timm.list_models())
            raise ValueError(f"timm {timm.__version__} has no architecture {name!r}.{hint}")
        fields = {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)}
        trained = {key: value for key, value in config.pretrained_cfg.items() if key in fields}
        arguments = config.get("model_args") or {}
        if "num_classes" in config:
            trained["num_classes"] = config.num_classes
            arguments.setdefault("num_classes", config.num_classes)
        return timm.create_model(
            name, pretrained=False, checkpoint_path=None, pretrained_cfg_overlay=trained, **arguments
        )

    def is_head(self, module: Any, key: str) -> bool:
        names = module.pretrained_cfg.get("classifier") or ()
        return key.startswith(tuple(f"{name}." for name in ([names] if isinstance(names, str) else names)))


def _changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """What `with_` does to a model's configuration."""
    return Timm().configure(config, changes, None, None)
