"""The options of `generate`: what a checkpoint says, and the caller's arguments over that."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from funcnn.checkpoint.files import parse_json
from funcnn.models.config import Config

GENERATION_CONFIG = "generation_config.json"
# Options that change transformers' tokens and that `generate` lacks, with the values that do nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beam_groups", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints", "stop_strings", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config")),
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclasses.dataclass(frozen=True)
class Options:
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
    num_return_sequences: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | str | None = None
    renormalize_logits: bool | None = None


# The values that an option may have, where its type allows more.
_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(
        ("max_new_tokens", "temperature", "min_new_tokens", "no_repeat_ngram_size"),
        (lambda value: value >= 0, "0 or more"),
    ),
    **dict.fromkeys(("num_return_sequences", "num_beams"), (lambda value: value >= 1, "1 or more")),
    "top_k": (lambda value: value >= 0, "1 or more, or 0 for every token"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "min_p": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "repetition_penalty": (lambda value: value > 0, "positive"),
    "early_stopping": (lambda value: value in (True, False, "never"), 'true, false or "never"'),
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# What transformers samples from under do_sample if nothing sets top_k.
_USUAL_TOP_K = 50


def generation_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a `config.json` that belong in a generation configuration too."""
    known = {
        *(field.name for field in dataclasses.fields(Options)),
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


def first(*values: Any) -> Any:
    """The first value that is not None."""
    return next((value for value in values if value is not None), None)


def stored_options(config: object) -> Options:
    """The options of a model's `config`. Raises for one that `generate` cannot obey."""
    if not isinstance(config, Config):
        return Options()
    _refuse(config, _UNSUPPORTED)
    return _read(*_source(config))


def settled(config: object, stored: Options, arguments: Mapping[str, Any], has_key: bool) -> Options:
    """`stored` under those `arguments` that are options. In the result, `do_sample` says whether to sample."""
    names = [field.name for field in dataclasses.fields(Options) if arguments.get(field.name) is not None]
    given = _read(Config({name: _plain(arguments[name]) for name in names}), "the arguments")
    o = dataclasses.replace(stored, **{name: getattr(given, name) for name in names})
    asked = [name for name in _SAMPLING if name in names]
    samples = first(given.do_sample, bool(asked or (stored.do_sample and has_key))) and o.temperature != 0
    for name, (holds, expected) in _RANGES.items():
        value = getattr(o if samples or name not in _SAMPLING else given, name)
        if value is not None and not holds(value):
            raise ValueError(f"expected {name} to be {expected}, got {value!r}.")
    beams, sequences = o.num_beams or 1, o.num_return_sequences or 1
    if given.do_sample is False and asked and o.temperature != 0:
        raise ValueError(
            f"{asked[0]} is for sampling, which do_sample=False turns off. Leave one of them out."
        )
    if beams == 1 and (idle := [name for name in ("length_penalty", "early_stopping") if name in names]):
        raise ValueError(f"{idle[0]} is for a beam search. Pass num_beams of 2 or more, or leave it out.")
    if sequences > beams and (beams > 1 or not samples):
        raise ValueError(
            f"num_return_sequences={sequences} needs at least as many beams, or sampling without beams, "
            f"and num_beams is {beams}."
        )
    if samples and not has_key:
        raise ValueError("sampling needs a random key. Pass rng=, such as jax.random.key(0).")
    if samples and isinstance(config, Config):
        _refuse(config, _UNSUPPORTED_IN_SAMPLING)
    top_k = first(o.top_k, _USUAL_TOP_K if o.do_sample else None)
    return dataclasses.replace(o, do_sample=samples, top_k=top_k)


def _plain(value: Any) -> Any:
    """An argument as JSON would hold it."""
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return np.asarray(value).tolist()


def _read(values: Config, where: str) -> Options:
    options = values.read(Options, where)
    for name, value in vars(options).items():
        if not isinstance(value, list):
            continue
        nested = name == "bad_words_ids"
        if not all(map(_are_ids, value) if nested else [not value or _are_ids(value)]):
            kind = "lists of token ids" if nested else "token ids"
            raise ValueError(f"expected {name} in {where} to hold {kind}, got {json.dumps(value):.200}.")
    return options


def _are_ids(value: Any) -> bool:
    whole = isinstance(value, list) and all(type(one) in (int, float) and one % 1 == 0 for one in value)
    return whole and bool(value)


def generation_values(config: Config) -> dict[str, Any]:
    """All that the generation configuration holds."""
    return dict(_source(config)[0].items())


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
