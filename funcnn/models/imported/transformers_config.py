"""From `config.json` and a user's changes to transformers' configuration object."""

import inspect
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

import transformers

from funcnn.checkpoint.files import json_bytes
from funcnn.core.paths import suggestion
from funcnn.models.config import Config
from funcnn.models.generation_config import GENERATION_CONFIG, generation_options, generation_values

# `dtype=` sets the precision. A cache is made when a call asks for one.
_OURS = ("dtype", "torch_dtype", "use_cache")
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
_WHISPER = ("language", "task", "forced_decoder_ids")


def parsed(config: Mapping[str, Any]) -> Any:
    """transformers' object for a configuration."""
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    options = kind.from_dict(kind._decode_special_floats(_cleaned(config)))
    _without_cache(options)
    return options


def _cleaned(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without our own options, and without `auto_map` and the choice of kernels, which name code on the Hub."""
    return {
        name: _cleaned(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if name not in (*_OURS, "auto_map")
        and (not re.search("(attn|experts)_implementation", name) or value in ("eager", "sdpa"))
    }


def _without_cache(options: Any) -> None:
    if getattr(options, "use_cache", False):
        options.use_cache = False
    for name in options.sub_configs:
        if (part := getattr(options, name, None)) is not None:
            _without_cache(part)


def with_generation_file(config: Config) -> Config:
    """The configuration with the generation options that transformers would derive, unless it has its own."""
    if GENERATION_CONFIG in config.files:
        return config
    derived = transformers.GenerationConfig.from_model_config(parsed(config)).to_diff_dict()
    options = generation_options(derived) | generation_options(config)
    content = json_bytes({name: value for name, value in options.items() if value is not None})
    return config.with_files({GENERATION_CONFIG: content})


def overridden(config: Config, changes: Mapping[str, Any], kind: Any) -> Config:
    """The configuration with a user's changes. Raises for one that the class `kind` would not read."""
    if not changes:
        return config
    before, changes = parsed(config), dict(changes)
    if kind.can_generate():
        options = _for_generating(changes, kind)
        config = config.with_files({GENERATION_CONFIG: json_bytes(generation_values(config) | options)})
        changes = {
            name: value for name, value in changes.items() if name not in options or name in vars(before)
        }
    if "id2label" in changes:
        labels = {label: int(index) for index, label in (changes["id2label"] or {}).items()}
        config, changes = config.without("num_labels"), {"label2id": labels or None} | changes
    config = Config(_merged(dict(config), changes, before, kind), config.files, config.source)
    _check_effect(changes, before, parsed(config), kind)
    return config


def _for_generating(changes: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    names = [*generation_options(changes), *(_WHISPER if hasattr(kind, "detect_language") else ())]
    return {name: changes[name] for name in names if name in changes and kind.can_generate()}


def read_by(kind: Any, config: Config, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `changes` that are options of the class `kind`."""
    names = [name for name in changes if name not in (*_OURS, "architectures", "model_type")]
    options = parsed(config)
    own = {
        name: changes[name] for name in names if _is_option(options.attribute_map.get(name, name), options)
    }
    return own | _for_generating(changes, kind)


def _unread(name: str, kind: Any, hint: str = "") -> ValueError:
    return ValueError(f"config= sets {name}, which this {kind.__name__} does not read.{hint}")


def _merged(values: dict[str, Any], changes: Mapping[str, Any], options: Any, kind: Any) -> dict[str, Any]:
    """The changes under each option's own name. Those to a part, such as `text_config`, leave the rest of it."""
    for given, value in changes.items():
        name = options.attribute_map.get(given, given)
        if name in values and values[name] == value:
            continue
        if name in _OURS and value:
            raise _unread(
                given, kind, " Pass it in the call." if name == "use_cache" else " Pass dtype= instead."
            )
        if not _is_option(name, options):
            raise _unread(given, kind, suggestion(given, vars(options)))
        if name in _ROPE and getattr(options, "rope_parameters", None):
            rope = _rope(options.rope_parameters, changes, kind)
            values = {key: values[key] for key in values if key not in _ROPE} | {"rope_parameters": rope}
            continue
        part = getattr(options, name, None)
        if isinstance(part, transformers.PreTrainedConfig) and isinstance(value, Mapping):
            value = _merged(values.get(name) or part.to_dict(), value, part, kind)
        values = {key: values[key] for key in values if options.attribute_map.get(key, key) != name}
        values[name] = value
    return values


def _is_option(name: str, options: Any) -> bool:
    """Whether the configuration's class declares an option, or its model's code names it."""
    kind = type(options)
    if hasattr(kind, name) or name in (*kind.__dataclass_fields__, "attn_implementation", *_OURS):
        return True
    if name in _ROPE and hasattr(options, "rope_parameters"):
        return True
    package = kind.__module__.rpartition(".")[0]
    modules = [module for path, module in list(sys.modules.items()) if path.startswith(f"{package}.")]
    mention = re.compile(rf"(config\.|config, \"|kwargs\.(pop|get)\(\"){re.escape(name)}\b")
    return any(mention.search(inspect.getsource(module)) for module in modules)


def _rope(old: Mapping[str, Any], changes: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """A new section replaces the scaling, and keeps the base and the share of each head that rotates."""
    new = changes.get("rope_parameters", changes.get("rope_scaling", old)) or {"rope_type": "default"}
    if any(isinstance(section, dict) for section in old.values()):
        if "rope_theta" in changes or not new.keys() <= old.keys():
            raise _unread("one RoPE for all layers", kind, f" Set rope_parameters for {' or '.join(old)}.")
        return {**old, **{name: _rope(old[name], {"rope_parameters": new[name]}, kind) for name in new}}
    kept = {name: old[name] for name in ("rope_theta", "partial_rotary_factor") if name in old}
    return kept | dict(new) | {name: changes[name] for name in changes.keys() & {"rope_theta"}}


def _check_effect(changes: Mapping[str, Any], before: Any, after: Any, kind: Any) -> None:
    """Raises for an option that the configuration's class has dropped, or has computed from others."""
    for name, value in changes.items():
        name = "_attn_implementation" if name == "attn_implementation" else name
        old, new = (getattr(options, name, None) for options in (before, after))
        if isinstance(new, transformers.PreTrainedConfig) and isinstance(value, Mapping):
            _check_effect(value, old, new, kind)
            continue
        stays = hasattr(after, name) and name not in (*_ROPE, *_OURS) and old == new
        if stays and json.dumps(new, default=str) != json.dumps(value):
            raise _unread(name.lstrip("_"), kind, f" It stays {new!r:.80}.")
