"""What a checkpoint says about generating."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from funcnn.checkpoint.files import parse_json
from funcnn.models.config import Config

GENERATION_CONFIG = "generation_config.json"
# Options that change transformers' tokens and that `generate` lacks, with the values that do nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints", "stop_strings", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config")),
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The options that `generate` obeys, under transformers' names."""

    eos_token_id: int | list | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    decoder_start_token_id: int | None = None
    max_new_tokens: int | None = None
    max_length: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_new_tokens: int | None = None
    min_length: int | None = None
    no_repeat_ngram_size: int | None = None
    bad_words_ids: list | None = None
    suppress_tokens: list | None = None
    begin_suppress_tokens: list | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list | None = None


def generation_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a `config.json` that belong in a generation configuration too."""
    known = {
        *(field.name for field in dataclasses.fields(Defaults)),
        *_UNSUPPORTED,
        *_UNSUPPORTED_IN_SAMPLING,
    }
    return {name: values[name] for name in values if name in known}


def with_generation_options(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with those of `changes` that concern generating in its generation file, if it has one."""
    if GENERATION_CONFIG not in config.files or not (options := generation_options(changes)):
        return config
    content = json.dumps({**_source(config)[0], **options}, indent=2).encode()
    return config.with_files({GENERATION_CONFIG: content})


def read_defaults(config: object) -> Defaults:
    """The options of a model's `config`. Raises for one that `generate` cannot obey."""
    if not isinstance(config, Config):
        return Defaults()
    _refuse(config, _UNSUPPORTED)
    values, where = _source(config)
    defaults = values.read(Defaults, where)
    for name, value in vars(defaults).items():
        if not isinstance(value, list):
            continue
        nested = name == "bad_words_ids"
        if not all(map(_are_ids, value) if nested else [not value or _are_ids(value)]):
            kind = "lists of token ids" if nested else "token ids"
            raise ValueError(f"expected {name} in {where} to hold {kind}, got {json.dumps(value):.200}.")
    return defaults


def _are_ids(value: Any) -> bool:
    whole = isinstance(value, list) and all(type(one) in (int, float) and one % 1 == 0 for one in value)
    return whole and bool(value)


def generation_values(config: Config) -> dict[str, Any]:
    """All that the generation configuration holds."""
    return dict(_source(config)[0].items())


def check_sampling(config: object) -> None:
    """Raises if a model's `config` asks for a way of sampling that `generate` lacks."""
    if isinstance(config, Config):
        _refuse(config, _UNSUPPORTED_IN_SAMPLING)


def _source(config: Config) -> tuple[Config, str]:
    """The generation file takes the place of `config.json` as a whole."""
    if GENERATION_CONFIG not in config.files:
        return config, "config.json"
    values = parse_json(config.files[GENERATION_CONFIG], Path(GENERATION_CONFIG), "configuration")
    return Config(values), GENERATION_CONFIG


def _refuse(config: Config, unsupported: Mapping[str, Any]) -> None:
    values, where = _source(config)
    if asked := [name for name, plain in unsupported.items() if values.get(name) not in (None, [], plain)]:
        raise NotImplementedError(
            f"{where} sets {', '.join(asked)}, which generate does not implement. To generate without, load the "
            f"model with config={dict.fromkeys(asked)}."
        )
