"""From a transformers or timm folder to a model and its arrays."""

import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from funcnn import checkpoint
from funcnn.checkpoint.files import local_path, parse_json, read_json
from funcnn.core import Module, replace
from funcnn.core.node import walk
from funcnn.core.paths import Tree, layer_names, listing, matches
from funcnn.core.slots import entries
from funcnn.models.companions import COMPANIONS, read_companions
from funcnn.models.config import Config
from funcnn.models.family import Family
from funcnn.models.generation import GENERATION_CONFIG, generation_options
from funcnn.models.registry import Architecture, choose, family_of
from funcnn.sharding import Plan, parallelize

_WRAPPED = re.compile(r"^(module\.|_orig_mod\.)+")


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    sharding: Plan | Sharding | None = None,
    dtype: DTypeLike | None = None,
    num_labels: int | None = None,
    architecture: Architecture | None = None,
    config: Mapping[str, Any] | None = None,
    ignore: str | Sequence[str] = (),
    revision: str | None = None,
    rng: Array | None = None,
) -> tuple[Any, Tree, Tree]:
    """A pretrained model with its `params` and `state`.

    Args:
        source: A Hub id, or a folder with `config.json` and weights.
        sharding: Where the arrays go. A `Plan` whose mesh has a `model` axis makes the model tensor-parallel.
        dtype: The dtype of the parameters. By default float32, whatever the checkpoint holds.
        num_labels: Gives the model a classification head with this many classes. The head is new unless the
            checkpoint has one of that size.
        architecture: A head's name in place of the checkpoint's own, such as `"BertForTokenClassification"`.
            Or your own class, which is called with the `Config`.
        config: Options that override those of `config.json`.
        ignore: Globs of keys not to load. Those that the model has are initialised.
        revision: A branch, tag or commit on the Hub.
        rng: The key that initialises a new head. By default `jax.random.key(0)`.
    """
    folder = checkpoint.resolve(source, revision=revision, files=("config.json", *COMPANIONS), weights=False)
    # Whatever is wrong with the configuration shows before the weights are downloaded.
    build, chosen = choose(_overridden(_read_config(folder, source), config or {}), architecture, num_labels)
    model = _built(build, chosen)
    on_hub = folder != local_path(source)
    tensors = checkpoint.read(source, revision=folder.name if on_hub else None)

    family = family_of(chosen)
    if (adapted := family.adapt(chosen, tensors)) != chosen:
        model = _built(build, adapted)
    if isinstance(sharding, Plan) and "model" in sharding.mesh.axis_names:
        model = _tensor_parallel(model, family, sharding)

    shapes = {key: slot.leaf.shape for key, slot, _ in entries(model)}
    rename = _renamer(family, shapes)
    found = {rename(key): tuple(tensor.shape) for key, tensor in tensors.items()}
    unfit = [key for key, shape in shapes.items() if found.get(key) != shape]
    if num_labels is not None or architecture is not None:
        fresh = _matching(unfit, family.head)
    elif fresh := _matching([key for key in unfit if key not in found], family.optional):
        warnings.warn(f"{source} lacks {listing(fresh)}, which start untrained.", stacklevel=2)
    params, state = checkpoint.load_state_dict(
        model,
        tensors,
        sharding=sharding,
        dtype=dtype,
        rename=rename,
        ignore=fresh + ([ignore] if isinstance(ignore, str) else list(ignore)),
        rng=jax.random.key(0) if rng is None else rng,
    )
    return model, params, state


def _read_config(folder: Path, source: object) -> Config:
    if not folder.is_dir():
        raise NotADirectoryError(
            f"expected a folder with config.json, got the file {source}. Pass its folder."
        )
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"{source} has no config.json. For weights alone use fn.checkpoint.load, and for LoRA adapters "
            "fn.models.load_adapter."
        )
    return Config(read_json(folder / "config.json", "configuration"), read_companions(folder), str(source))


def _overridden(config: Config, changes: Mapping[str, Any]) -> Config:
    """The configuration with `changes`. Its generation file takes precedence, so that gets them too."""
    config = config.with_(**changes)
    if GENERATION_CONFIG not in config.files or not (options := generation_options(changes)):
        return config
    values = parse_json(config.files[GENERATION_CONFIG], Path(GENERATION_CONFIG), "configuration")
    content = json.dumps({**values, **options}, indent=2).encode()
    return Config(config, config.files | {GENERATION_CONFIG: content}, config.source)


def _built(build: Callable[[Config], Module], config: Config) -> Module:
    model = build(config)
    if not isinstance(model, Module):
        raise TypeError(f"expected architecture= to make a funcnn Module, got {type(model).__name__}.")
    return model


def _tensor_parallel(model: Module, family: Family, plan: Plan) -> Module:
    rules = getattr(model, "parallel_rules", None)
    if rules is None:
        if callable(family.parallel):
            return _with_split_weights(model, plan.mesh, family.parallel(model))
        names = [layer_names(path)[0] for path, _ in walk(model)]
        rules = {glob: style for glob, style in family.parallel.items() if _matching(names, [glob])}
        if not rules and plan.mesh.shape["model"] > 1:
            warnings.warn(
                f"{type(model).__name__} has no parallel_rules, so only the Plan's own rules split it over "
                "the model axis.",
                stacklevel=3,
            )
    return parallelize(model, plan.mesh, rules) if rules else model


def _with_split_weights(model: Module, mesh: Mesh, specs: Mapping[str, PartitionSpec]) -> Module:
    def placed(spec: PartitionSpec, layer: Any) -> Module:
        return layer.with_(weight=layer.weight.with_(placement=NamedSharding(mesh, spec)))

    for glob, spec in specs.items():
        model = replace(model, partial(placed, spec), glob)
    return model


def _matching(names: Collection[str], globs: Sequence[str]) -> list[str]:
    return [name for name in names if any(matches(name, glob) for glob in globs)]


def _renamer(family: Family, keys: Collection[str]) -> Callable[[str], str | None]:
    """From a checkpoint's key to the model's, whichever of the two has a head. None drops the key."""
    prefix = f"{family.prefix}."
    translated = {family.file_key(key): key for key in keys}
    in_body = {key.split(".")[1] for key in keys if key.startswith(prefix)}
    spare = [glob for glob in family.spare if not _matching(keys, [glob])]

    def rename(key: str) -> str | None:
        if key in translated:
            return translated[key]
        key = _WRAPPED.sub("", key)
        if not in_body:
            key = key.removeprefix(prefix)
        elif key.split(".")[0] in in_body:
            key = prefix + key
        return None if _matching([key], spare) else translated.get(key, key)

    return rename
