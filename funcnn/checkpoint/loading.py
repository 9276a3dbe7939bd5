"""From a state dict, a file or the Hub to `params` and `state`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from funcnn.checkpoint.ahead import Job, downloading
from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.files import Address
from funcnn.checkpoint.matching import Ignore, Rename, match
from funcnn.checkpoint.placing import Copies, is_plain, place, prepare, requested_sharding
from funcnn.checkpoint.report import Report
from funcnn.checkpoint.sources import read
from funcnn.core import Module
from funcnn.core.forms import Encoded, Shape
from funcnn.core.initialize import check_key, draw
from funcnn.core.paths import Tree, flatten, listing, nest
from funcnn.core.slots import Placer, Slot, check_placer, slots

_ADVICE = (
    "To start such a layer afresh, pass its keys as ignore=, with like= or rng=.",
    "rename= changes keys, ignore= skips them, and strict=False loads the rest.",
)


def _like_leaves(model: Module, like: Any) -> dict[str, Any]:
    """The leaves of `like` by name. It may hold only some of the model's."""
    if like is None:
        return {}
    if not isinstance(like, tuple | list) or len(like) != 2:
        raise TypeError(f"like takes a pair (params, state), got {type(like).__name__}.")
    leaves = flatten(like[0] or {}) | flatten(like[1] or {})
    known = {slot.name: slot for slot in slots(model).values()}
    if unknown := [name for name in leaves if name not in known]:
        raise ValueError(f"like holds leaves that this model lacks: {listing(unknown)}.")
    for name, value in leaves.items():
        known[name].check(value, "like")
    return leaves


def _has_values(leaf: Any) -> bool:
    parts = jax.tree.leaves(leaf)
    return bool(parts) and not any(isinstance(part, jax.ShapeDtypeStruct) for part in parts)


def _is_spread(array: Any) -> bool:
    sharding = getattr(array, "sharding", None)
    return sharding is not None and sharding.num_devices > 1


def _placement(slot: Slot, sharding: Any, like: Any, layers: Mapping[Shape, Copies]) -> Sharding | None:
    """Where the leaf goes, or None to leave it where it is."""
    if sharding is not None or like is None:
        return slot.sharding(sharding)
    like = next(part for part in jax.tree.leaves(like) if part.shape == slot.shape)
    source = next((tensor for copies in layers.values() for tensor in copies.values()), None)
    if is_plain(slot) and _is_spread(source) and _is_spread(like):
        return None
    if not isinstance(like, jax.Array):
        return requested_sharding(like) or slot.sharding()
    return like.sharding if isinstance(source, jax.Array) and source.committed else requested_sharding(like)


def _dtype(slot: Slot, dtype: DTypeLike | None, like: Any) -> jnp.dtype:
    if like is None or isinstance(like, Encoded) or (dtype is not None and slot.is_param):
        return slot.dtype(dtype)
    return jax.dtypes.canonicalize_dtype(like.dtype)


def _job(slot: Slot, found: Mapping[Shape, Copies], like: Any, sharding: Any, dtype: Any) -> Job:
    layers = {
        layer: {key: prepare(key, tensor, slot) for key, tensor in copies.items()}
        for layer, copies in found.items()
    }
    return Job(slot, layers, _placement(slot, sharding, like, layers), _dtype(slot, dtype, like))


def _load_leaf(job: Job, like: Any, rng: Any) -> Any:
    slot, layers, target, dtype, download = job
    absent = [layer for layer in np.ndindex(slot.stack) if layer not in layers]
    if not absent:
        return place(slot, layers, target, dtype, download)
    if not _has_values(like):
        # A buffer starts as `init_state` makes it, whatever the key.
        like = draw(slot, rng if slot.is_param else jax.random.key(0), target, dtype)
    if layers:
        kept = {layer: {slot.keys(layer)[0]: slot.logical(like, layer)} for layer in absent}
        return place(slot, {**layers, **kept}, target, dtype)
    value = like if isinstance(like, Encoded) else jnp.asarray(like, dtype)
    return value if target is None else jax.device_put(value, slot.spread(target))


def _check_report(report: Report, strict: bool) -> None:
    if report.mismatched or (report and strict):
        error = ValueError(str(report))
        if report.mismatched:
            error.add_note(_ADVICE[0])
        if report.missing or report.unexpected:
            error.add_note(_ADVICE[1])
        raise error


@contextlib.contextmanager
def advising(advice: str) -> Iterator[None]:
    """For a caller of `load_state_dict` that lacks its arguments: what to say instead, when keys do not fit."""
    try:
        yield
    except ValueError as error:
        if set(_ADVICE) & set(getattr(error, "__notes__", ())):
            error.__notes__ = [advice]
        raise


def load_state_dict(
    model: Module,
    state_dict: Mapping[str, Any],
    like: tuple[Tree | None, Tree | None] | None = None,
    sharding: Placer | Sharding | None = None,
    dtype: DTypeLike | None = None,
    strict: bool = True,
    rename: Rename = None,
    ignore: Ignore = None,
    *,
    rng: jax.Array | None = None,
) -> tuple[Tree, Tree]:
    """`(params, state)` from tensors under PyTorch's keys, in the form in which `model` stores them.

    `module.` and `_orig_mod.` prefixes are dropped, and `gamma` and `beta` read as `weight` and `bias`,
    where the model has no such key. A tied weight needs only one of its keys.

    Args:
        model: The model to fill.
        state_dict: JAX, numpy or PyTorch arrays by key, or the result of `read`.
        like: `(params, state)`, whole or in part, concrete or abstract. It gives each leaf's placement and
            dtype, and the values of keys that are ignored or missing. An array that is already on several
            devices stays there if its `like` is on several too.
        sharding: A `Plan` or one sharding. It wins over `like`.
        dtype: The dtype of floating-point parameters. By default that of `like`, else the declared one.
        strict: If False, missing and unexpected keys give a warning. A wrong shape always raises.
        rename: A function from the state dict's key to the model's, or a mapping from regular expressions
            to replacements, applied in order. With a `*` in the replacement the pattern is a glob, as in
            `{"model.*": "*"}`. None in place of a key or a replacement drops the tensor.
        ignore: Globs of keys to skip, in the state dict and in the model.
        rng: A key to initialise, as `init` would, the skipped parameters that `like` has no values for.

    Raises:
        ValueError: Keys are missing, unexpected or of the wrong shape. The message lists them all.
    """
    found, report = match(model, state_dict, rename, ignore)
    check_placer(model, sharding)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {jnp.dtype(dtype)}.")
    if rng is not None:
        check_key(rng)
    likes = _like_leaves(model, like)
    _check_report(report, strict)
    valueless = [
        slot.keys(layer)[0]
        for slot in slots(model).values()
        if slot.is_param and rng is None and not _has_values(likes.get(slot.name))
        for layer in np.ndindex(slot.stack)
        if layer not in found.get(slot, ())
    ]
    if valueless:
        raise ValueError(
            f"nothing gives the values of {listing(valueless)}. Pass like=(params, state) to keep them, "
            "or rng= to initialise them." + (f"\n{report}" if report else "")
        )
    if report:
        warnings.warn(str(report), stacklevel=2)

    params: Tree = {}
    state: Tree = {}
    jobs = (
        _job(one, found.get(one, {}), likes.get(one.name), sharding, dtype) for one in slots(model).values()
    )
    with contextlib.closing(downloading(jobs)) as begun:
        for job in begun:
            name = job.slot.name
            (params if job.slot.is_param else state)[name] = _load_leaf(job, likes.get(name), rng)
    return nest(params), nest(state)


def load(
    source: Address,
    model: Module,
    like: tuple[Tree | None, Tree | None] | None = None,
    sharding: Placer | Sharding | None = None,
    dtype: DTypeLike | None = None,
    strict: bool = True,
    rename: Rename = None,
    ignore: Ignore = None,
    *,
    rng: jax.Array | None = None,
    revision: str | None = None,
    select: str | None = None,
) -> tuple[Tree, Tree]:
    """`(params, state)` from a file, a folder, a URL or a Hub id: `load_state_dict` of what `read` finds there.

    Each process reads only the slices that its devices hold, and the results do not depend on the files.
    """
    tensors = read(source, revision=revision, select=select)
    return load_state_dict(model, tensors, like, sharding, dtype, strict, rename, ignore, rng=rng)


def diff(
    model: Module,
    tensors: Mapping[str, Any] | Address,
    rename: Rename = None,
    ignore: Ignore = None,
) -> Report:
    """What `load_state_dict` would find missing, unexpected or of the wrong shape. No values are read.

    Args:
        model: The model to compare with.
        tensors: A state dict, or a source that `read` takes.
        rename: As for `load_state_dict`.
        ignore: As for `load_state_dict`.
    """
    return match(
        model,
        read(tensors) if isinstance(tensors, str | os.PathLike | BucketPath) else tensors,
        rename,
        ignore,
    ).report
