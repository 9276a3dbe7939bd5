"""From a transformers or timm folder to a model and its arrays."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from funcnn import checkpoint
from funcnn.checkpoint.block_scaled import paired
from funcnn.checkpoint.files import Address, Location, locate, read_json
from funcnn.checkpoint.loading import advising
from funcnn.checkpoint.matching import match
from funcnn.checkpoint.sources import steady
from funcnn.core import Module, replace
from funcnn.core.node import walk
from funcnn.core.paths import Tree, layer_names, listing, suggestion
from funcnn.core.slots import entries, slots
from funcnn.layers.lora import Source, loaded
from funcnn.models import imported
from funcnn.models.adapter_config import ADAPTER_CONFIG, read_options
from funcnn.models.adapters import base_arguments, load_adapter
from funcnn.models.companions import COMPANIONS, read_companions
from funcnn.models.config import Config
from funcnn.models.family import Family
from funcnn.models.fp8_loading import OPTION, fp8_keys, from_scheme, scheme_of
from funcnn.models.generation_config import generation_options, with_generation_options
from funcnn.models.keys import matching, renamer
from funcnn.models.registry import UNKNOWN, Architecture, choose, family_of, imported_model, standardized
from funcnn.models.stacks import Policy, restacked
from funcnn.sharding import Plan, parallelize
from funcnn.sharding.meshes import axis_names

# Options that say what a model's inputs and outputs mean. An export passes them on.
_LABELS = ("label2id", "problem_type", "label_names", "label_descriptions")
_DESCRIPTIVE = ("id2label", *_LABELS, "bos_token_id", "eos_token_id", "pad_token_id")


def from_pretrained(
    source: Address,
    *,
    sharding: Plan | Sharding | None = None,
    dtype: DTypeLike | None = None,
    num_labels: int | None = None,
    architecture: Architecture | None = None,
    config: Mapping[str, Any] | None = None,
    ignore: str | Sequence[str] = (),
    revision: str | None = None,
    rng: Array | None = None,
    scan: bool = False,
    remat: Policy = False,
    keep_fp8: bool = False,
) -> tuple[Any, Tree, Tree]:
    """A pretrained model with its `params` and `state`.

    A model or head that funcnn does not have is imported from transformers or timm. No code of the source's runs.

    Args:
        source: A Hub id, or a folder with `config.json` and weights, on a disk or in a bucket. A LoRA adapter
            in it is applied, and an adapter alone is applied to the base that it names.
        sharding: Where the arrays go. A `Plan` whose mesh has its `model_axis` makes the model tensor-parallel.
        dtype: The dtype of the parameters. By default float32, whatever the checkpoint holds.
        num_labels: Gives the model a classification head with this many classes. The head is new unless the
            checkpoint has one of that size.
        architecture: A head's name in place of the checkpoint's own, such as `"BertForTokenClassification"`.
            Or your own class, which is called with the `Config`.
        config: Options that override those of `config.json`. One that nothing reads raises.
        ignore: Globs of keys not to load. Those that the model has are initialised.
        revision: A branch, tag or commit on the Hub.
        rng: The key that initialises a new head. By default `jax.random.key(0)`.
        scan: Puts a decoder's blocks under one `Scan`, so that any depth compiles as fast as one block. Their
            arrays are stacked in `params`; files keep their keys.
        remat: Puts each block in a `Remat`: True, or one of `jax.checkpoint_policies`.
        keep_fp8: Leaves the weights of a block-scaled FP8 checkpoint in FP8 and frozen, as a base for LoRA. By
            default they are dequantised.
    """
    files = ("config.json", ADAPTER_CONFIG, *COMPANIONS)
    folder = checkpoint.resolve(source, revision=revision, files=files, weights=False)
    revision = folder.name if folder != locate(source) else None
    adapter = (source, revision) if (folder / ADAPTER_CONFIG).is_file() else None
    if adapter:
        recorded = base_arguments(*adapter)
        num_labels = recorded.get("num_labels") if num_labels is None else num_labels
        architecture = architecture or recorded.get("architecture")
        config = {**recorded.get("config", {}), **(config or {})}
    if adapter and not (folder / "config.json").is_file():
        source, revision = _base_of(folder, source)
        folder = checkpoint.resolve(source, revision=revision, files=files, weights=False)
        revision = folder.name if folder != locate(source) else None

    # A snapshot of the Hub only gains files.
    with contextlib.nullcontext() if revision else steady(folder):
        # Whatever is wrong with the configuration shows before the weights are downloaded.
        original, changes = _read_config(folder, source), config or {}
        if scheme := scheme_of(original.with_(**changes)):
            original, changes = original.without(OPTION), {n: v for n, v in changes.items() if n != OPTION}
        model: Any = imported_model(original, changes, architecture, num_labels)
        if model is None:
            build, chosen = choose(_overridden(original, changes), architecture, num_labels)
            # A new head forgets what the old one's outputs meant, but not what the user says of its own.
            chosen = chosen.with_(**{name: changes[name] for name in _LABELS if name in changes})
            model = _built(build, chosen)
            _check_read(changes, original, chosen, model)
        restacked(model, scan, remat)  # Only to refuse them before the weights are downloaded.
        if keep_fp8 and scheme is None:
            raise ValueError(
                f"keep_fp8=True needs a block-scaled FP8 checkpoint, and {source} is none. "
                "save_pretrained(..., dtype=jnp.float8_e4m3fn) writes one."
            )
        tensors = checkpoint.read(source, revision=revision)
    if scheme:
        tensors = paired(tensors, scheme.encoding.block)
        scheme = dataclasses.replace(scheme, keys=fp8_keys(tensors))

    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    new_head = num_labels is not None or architecture is not None
    if isinstance(model, imported.Pretrained):
        unnamed = "model_type" in original and not original.get("architectures")
        model, tensors, fresh = imported.fitted(model, tensors, ignored, new_head, unnamed)
        family, rename = family_of(model.config), None
    else:
        family = family_of(chosen)
        tensors = family.from_file(tensors)
        if (adapted := family.adapt(chosen, tensors)) != chosen:
            model = _built(build, adapted)
        rename, fresh = _fitted(model, family, tensors, new_head, source)
    model = restacked(model, scan, remat)
    if isinstance(sharding, Plan) and sharding.model_axis:
        model = _tensor_parallel(model, family, sharding)
    if isinstance(sharding, Plan):
        model = sharding.attach(model)
        _check_axes(model, sharding)

    skipped, like = fresh + ignored, None
    if scheme:
        model = from_scheme(
            model, scheme, match(model, tensors, rename, skipped), keep_fp8, dtype, bool(remat)
        )
    if dtype is not None and isinstance(model, imported.Pretrained):
        like, dtype = (imported.parameter_types(model, dtype), None), None
    with advising("ignore= skips keys, and starts those that the model has afresh."):
        params, state = checkpoint.load_state_dict(
            model,
            tensors,
            like=like,
            sharding=sharding,
            dtype=dtype,
            rename=rename,
            ignore=skipped,
            rng=jax.random.key(0) if rng is None else rng,
        )
    found = {key for key in map(rename or str, tensors) if key}
    given = found.difference(matching(found, skipped))
    unfilled = [slot.keys(layer) for key, slot, layer in entries(model) if matching([key], skipped)]
    lacking = {key for keys in unfilled if given.isdisjoint(keys) for key in keys}
    name = getattr(architecture, "__name__", repr(architecture)) if callable(architecture) else architecture
    arguments = {"num_labels": num_labels, "architecture": name, "config": dict(Config(config or {}).items())}
    model = loaded(model, lacking, Source(folder, revision, arguments))
    if adapter is None:
        return model, params, state
    return load_adapter(adapter[0], model, params, state, sharding=sharding, revision=adapter[1])


def _fitted(
    model: Module, family: Family, tensors: Mapping[str, Any], new_head: bool, source: object
) -> tuple[Callable[[str], str | None], list[str]]:
    """The function from the checkpoint's keys to the model's, and the keys that start afresh."""
    shapes = {key: slot.leaf.shape for key, slot, _ in entries(model)}
    rename = renamer(family, shapes)
    found = {rename(key): tuple(tensor.shape) for key, tensor in tensors.items()}
    unfit = [key for key, shape in shapes.items() if found.get(key) != shape]
    if new_head:
        return rename, matching(unfit, family.head)
    if fresh := matching([key for key in unfit if key not in found], family.optional):
        warnings.warn(f"{source} lacks {listing(fresh)}, which start untrained.", stacklevel=3)
    return rename, fresh


def _base_of(folder: Location, source: object) -> tuple[str, str | None]:
    options = read_options(folder)
    if not options.base_model_name_or_path:
        raise FileNotFoundError(
            f"{source} holds an adapter that names no base model. Load the base, and call fn.models.load_adapter."
        )
    return options.base_model_name_or_path, options.revision


def _read_config(folder: Location, source: object) -> Config:
    if not folder.is_dir():
        raise NotADirectoryError(
            f"expected a folder with config.json, got the file {source}. Pass its folder."
        )
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{source} has no config.json. For weights alone use fn.checkpoint.load.")
    return Config(read_json(folder / "config.json", "configuration"), read_companions(folder), str(source))


def _overridden(config: Config, changes: Mapping[str, Any]) -> Config:
    """The configuration with `changes`. Its generation file takes precedence, so that gets them too."""
    if "model_type" in changes:
        config = config.with_(model_type=changes["model_type"])
    config, family = standardized(config), family_of(config)
    if "id2label" in changes:
        config = config.without("num_labels")
    return with_generation_options(config.with_(**changes), changes).aliased(family.aliases)


def _check_read(changes: Mapping[str, Any], original: Config, chosen: Config, model: Module) -> None:
    """Raises if one of a user's changes had no effect on the model that was built from `chosen`."""
    allowed = {*_DESCRIPTIVE, *(generation_options(changes) if hasattr(model, "prefill") else ())}
    if type(model) not in family_of(chosen).architectures.values():
        allowed |= set(original)  # A user's class may read an option as late as in forward.
    for name in chosen.unread(changes):
        if name not in allowed and changes[name] != original.get(name):
            hint = suggestion(name, set(original) - set(chosen.unread(original)))
            hint = " Pass dtype= instead." if name.endswith("dtype") else hint
            raise ValueError(f"config= sets {name}, which this {type(model).__name__} does not read.{hint}")
    if changes.get("id2label") and len(changes["id2label"]) != chosen.num_labels:
        raise ValueError(
            f"config= names {len(changes['id2label'])} labels in id2label, but num_labels is {chosen.num_labels}."
        )


def _built(build: Callable[[Config], Module], config: Config) -> Module:
    model = build(config)
    if not isinstance(model, Module):
        raise TypeError(f"expected architecture= to make a funcnn Module, got {type(model).__name__}.")
    return model


def _tensor_parallel(model: Module, family: Family, plan: Plan) -> Module:
    axis = str(plan.model_axis)
    has_rules = family is not UNKNOWN and family.parallel_when_imported and not callable(family.parallel)
    if isinstance(model, imported.Pretrained) and not has_rules:
        return imported.tensor_parallel(model, plan.mesh, axis)
    rules = getattr(model, "parallel_rules", None)
    if rules is None:
        if callable(family.parallel):
            return _with_split_weights(model, plan.mesh, family.parallel(model), axis)
        names = [layer_names(path)[0] for path, _ in walk(model)]
        rules = {glob: style for glob, style in family.parallel.items() if matching(names, [glob])}
    return parallelize(model, plan.mesh, rules, axis=axis) if rules else model


def _check_axes(model: Module, plan: Plan) -> None:
    splits = [
        plan.batch_axis,
        plan.context_axis,
        *(entry for slot in slots(model).values() for entry in plan._fn_place(slot).spec),
    ]
    used = {axis for entry in splits for axis in axis_names(entry)}
    if idle := [axis for axis, size in plan.mesh.shape.items() if size > 1 and axis not in used]:
        need = "Tensor parallelism needs an axis named 'model' (and parallel_rules, in your own class)."
        if isinstance(model, imported.Pretrained) and plan.model_axis in idle:
            need = f"{model.torch_class.__name__} has no tensor-parallel plan: use fn.sharding.parallelize."
        warnings.warn(
            f"nothing is split over the mesh axis {listing(idle)}, so its devices all do the same work. {need} For "
            "another use, name the axis in the Plan's rules, fsdp, batch_axis, context_axis or model_axis.",
            stacklevel=3,
        )


def _with_split_weights(model: Module, mesh: Mesh, specs: Mapping[str, PartitionSpec], axis: str) -> Module:
    def placed(spec: PartitionSpec, layer: Any) -> Module:
        return layer.with_(weight=layer.weight.with_(placement=NamedSharding(mesh, spec)))

    for glob, spec in specs.items():
        model = replace(model, partial(placed, PartitionSpec(*(entry and axis for entry in spec))), glob)
    return model
