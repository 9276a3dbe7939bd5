"""The files that travel with a model, and what an export does with those that it finds in its folder."""

import contextlib
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.files import (
    CheckpointError,
    Location,
    inside,
    json_bytes,
    lexists,
    listed,
    locate,
    parse_json,
    read_json,
)
from funcnn.checkpoint.safetensors_file import read_metadata
from funcnn.checkpoint.sources import INDEX_SUFFIX, read_index
from funcnn.core.paths import listing
from funcnn.models.config import Config
from funcnn.models.generation_config import GENERATION_CONFIG

CONFIG = "config.json"
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "source.spm", "target.spm"),
)
_FILES = (
    GENERATION_CONFIG,
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
)
# What to download. sentence-transformers keeps each step after the model in a folder such as 1_Pooling.
COMPANIONS = (*_FILES, "[0-9]_[A-Z]*/*")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# Saving a model again changes these options.
_INCIDENTAL = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "quantization_config")
_RECORD = "funcnn.files"


def read_companions(folder: Location) -> dict[str, bytes]:
    """The tokenizer, processor, generation and sentence-transformers files in a folder, by name."""
    folder = listed(folder)
    paths = [path for pattern in _FILES for path in folder.glob(pattern)]
    paths += [path for step in _embedding_steps(folder) for path in step.glob("[!.]*")]
    root: Any = folder
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def _embedding_steps(folder: Location) -> list[Location]:
    """The subfolders that sentence-transformers' list names. Its own errors are for that library to report."""
    modules = folder / "modules.json"
    try:
        return [inside(modules, step["path"]) for step in json.loads(modules.read_bytes()) if step["path"]]
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return []


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def record_of(files: Mapping[str, bytes]) -> dict[str, str]:
    """Metadata for the weights, from which the next export can tell which of `files` were edited."""
    return {_RECORD: json.dumps({name: _digest(files[name]) for name in sorted(files)})}


def _read_record(folder: Location) -> dict[str, Any]:
    """Empty unless `save_pretrained` wrote the folder's weights."""
    path = folder / "model.safetensors"
    with contextlib.suppress(CheckpointError):
        if not path.is_file():  # A shard that the index does not list is a dead writer's, with its record.
            path = next(iter(read_index(folder / (path.name + INDEX_SUFFIX)).values()), path)
        return parse_json(str(read_metadata(path).get(_RECORD, {})).encode(), path, "metadata")
    return {}


def _is_source(folder: Location, source: str) -> bool:
    if isinstance(folder, BucketPath):
        return locate(source) == folder
    source = os.path.expanduser(source)
    return os.path.isdir(source) and folder.samefile(source)


def _is_same_model(folder: Location, old: Config, config: Config, record: Mapping[str, Any]) -> bool:
    """Whether the folder holds an earlier state of the model, so that its files are meant for this one."""
    if any(old.get(name) != config.get(name) for name in ("model_type", "architecture")):
        return False
    if _is_source(folder, config.source or ""):
        return True
    before = record or {name: _digest(content) for name, content in old.files.items()}
    shared = [name for name in _VOCABULARIES if name in before and name in config.files]
    if any(before[name] != _digest(config.files[name]) for name in shared):
        return False
    if not record:
        return old.without(*_INCIDENTAL) == config.without(*_INCIDENTAL)
    return bool(shared) or old.get("vocab_size") == config.get("vocab_size")


def _with_overrides(found: bytes, own: bytes, old: Config, config: Config) -> bytes:
    """The folder's generation file, with the options that the model has been given since."""
    theirs, mine = (parse_json(data, Path(GENERATION_CONFIG), "configuration") for data in (found, own))
    changed = {name: value for name, value in mine.items() if old.get(name) != config.get(name) == value}
    if theirs | changed == mine:
        return own
    return json_bytes(theirs | changed) if changed else found


def changes_to(
    folder: Location, config: Config, files: Mapping[str, bytes], describes: Callable[[Config], bool]
) -> dict[str, bytes | Location | None]:
    """What to write and delete, so that the folder holds a model's `files` and the user's edits to them.

    A file that must go is moved to a subfolder, unless an export wrote it just as it is.
    """
    found, record = read_companions(folder), _read_record(folder)
    try:
        old = Config(read_json(folder / CONFIG, "configuration"), found)
    except CheckpointError:
        old = None
    if old is not None and not record and not {"model_type", "architecture"} & set(old):
        old = None  # It is no model's, and may hold the settings of a run.
    same = old is None or _is_same_model(folder, old, config, record)
    changes: dict[str, bytes | Location | None] = {**dict.fromkeys(found), **files}
    displaced = [name for name in _ADAPTER if (folder / name).is_file()]
    disputed = []
    for name, content in found.items():
        if _digest(content) == record.get(name) or content in (files.get(name), config.files.get(name)):
            continue
        if not same:
            displaced.append(name)
            continue
        changes[name] = content
        if name in files and record.get(name) != _digest(files[name]):
            if name == GENERATION_CONFIG and old is not None:
                changes[name] = _with_overrides(content, files[name], old, config)
            if changes[name] != files[name]:
                disputed.append(name)
    if old is None and (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes() != files[CONFIG]:
        displaced.append(CONFIG)
    if old is not None and record and _digest(json_bytes(dict(old))) != record.get(CONFIG):
        if same and record.get(CONFIG) == _digest(files[CONFIG]) and describes(old):
            del changes[CONFIG]
        elif old != config:
            displaced.append(CONFIG)

    if disputed:
        warnings.warn(
            f"{folder} keeps its own {listing(disputed)}, which the model has in another version. "
            "Delete a file there to get the model's.",
            stacklevel=4,
        )
    if displaced:
        aside = next(name for n in itertools.count(1) if not lexists(folder / (name := f"replaced-{n}")))
        warnings.warn(
            f"{listing(displaced)} in {folder} would not fit the new model, and will move to {aside}/.",
            stacklevel=4,
        )
        changes = {
            **dict.fromkeys(displaced),
            **changes,
            **{f"{aside}/{name}": folder / name for name in displaced},
        }
    return changes
