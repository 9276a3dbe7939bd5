"""From `params` and `state` to a state dict, and to safetensors files that PyTorch opens."""

import collections
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.files import Address, Location, json_bytes, locate, names_in, new_token, write_file
from funcnn.checkpoint.folder import locked, replacing
from funcnn.checkpoint.matching import Rename, is_counter, renamer, saved_entries
from funcnn.checkpoint.processes import together
from funcnn.checkpoint.safetensors_file import passes, widest_first, write_with_checksums
from funcnn.checkpoint.sources import INDEX_SUFFIX
from funcnn.core import Module
from funcnn.core.forms import Encoded, Shape
from funcnn.core.paths import Tree, listing
from funcnn.core.scope import checked_leaves
from funcnn.core.slots import Slot
from funcnn.layers.parametrizations import with_estimates

_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}

Companions = Callable[[Location], Mapping[str, bytes | Location | None]]


class Tensor(NamedTuple):
    """A tensor to save, which `make` computes only when its turn comes."""

    shape: Shape
    dtype: np.dtype
    make: Callable[[], Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _leaves(model: Module, params: Tree, state: Tree | None) -> dict[str, Any]:
    buffers = {} if state is None else checked_leaves(model, state, "state")
    return with_estimates(model, checked_leaves(model, params, "params") | buffers)


def _copy_out(part: jax.Array) -> np.ndarray:
    """JAX keeps an array's host copy for as long as the array lives, so a short-lived twin is converted."""
    return np.asarray(jax.make_array_from_single_device_arrays(part.shape, part.sharding, [part]))


def to_host(array: Any) -> np.ndarray:
    """The whole array. With several processes, all of them must call this."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    if array.is_fully_replicated:
        return _copy_out(array.addressable_data(0))
    if not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    values = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            values[shard.index] = _copy_out(shard.data)
    return values


def _wide_dtype(slot: Slot, stored: Any) -> np.dtype | None:
    """PyTorch's 64-bit dtype for a buffer or an integer that a device narrows without jax_enable_x64."""
    declared = slot.leaf.dtype
    if is_counter(slot.name) and declared.kind == "i":
        return np.dtype(np.int64)
    if isinstance(stored, Encoded) or (slot.is_param and declared.kind not in "iu"):
        return None
    return declared if declared != stored.dtype == jax.dtypes.canonicalize_dtype(declared) else None


def _exported(slot: Slot, stored: Any, layer: Shape) -> Any:
    value, wide = slot.logical(stored, layer), _wide_dtype(slot, stored)
    if wide is None or isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(value.shape, wide)
    return np.array(to_host(value), wide)


@dataclasses.dataclass(frozen=True, eq=False)
class Export:
    """The `make` of a tensor that is one layer of a stored leaf."""

    slot: Slot
    stored: Any
    layer: Shape

    def __call__(self) -> Any:
        return _exported(self.slot, self.stored, self.layer)


def state_dict(model: Module, params: Tree, state: Tree | None = None) -> dict[str, Any]:
    """The arrays under PyTorch's keys, in its order and shapes, whatever form the model stores them in.

    A tied weight is one array under each of its keys. Arrays stay on their devices, except that a buffer
    declared with 64 bits, such as `num_batches_tracked`, is a numpy array of that dtype. Without `state`
    the buffers are left out.
    """
    entries = saved_entries(model)
    leaves = _leaves(model, params, state)
    export = functools.cache(lambda slot, layer: _exported(slot, leaves[slot.name], layer))
    return {key: export(slot, layer) for key, slot, layer in entries if slot.name in leaves}


def plan_tensors(
    model: Module, params: Tree, state: Tree | None, rename: Rename = None, aliases: bool = True
) -> dict[str, Tensor]:
    """What `save` would write, by name. No value is computed yet."""
    entries, change = saved_entries(model), renamer(rename)
    leaves = _leaves(model, params, state)
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in jax.tree.leaves(leaves)):
        raise TypeError("`save` needs arrays with values, but these are abstract or being traced.")
    named = [(name, slot, layer) for key, slot, layer in entries if (name := change(key)) is not None]
    if lost := [name for name, slot, _ in named if slot.name not in leaves]:
        raise ValueError(f"the model has buffers ({listing(lost, 3)}), so `save` needs its state too.")
    tensors: dict[str, Tensor] = {}
    seen = set()
    for name, slot, layer in named:
        if not aliases and (slot, layer) in seen:
            continue
        seen.add((slot, layer))
        if name in tensors:
            raise ValueError(f"rename gives two tensors the name {name!r}.")
        stored = leaves[slot.name]
        values = jax.eval_shape(type(stored).dequantize, stored) if isinstance(stored, Encoded) else stored
        wide = _wide_dtype(slot, stored)
        dtype = values.dtype if wide is None else wide
        tensors[name] = Tensor(slot.leaf.shape, dtype, Export(slot, stored, layer))
    return tensors


def _parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT]?)(I?)B)?", str(size).strip().upper())
    count = int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""]) if found else 0
    if count < 1:
        raise ValueError(f"max_shard_size must be a number of bytes or a size such as '2GB', got {size!r}.")
    return count


def _split(tensors: dict[str, Tensor], limit: float) -> list[dict[str, Tensor]]:
    """Shards of at most `limit` bytes. A larger tensor gets one to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if shards[-1] and used + tensor.nbytes > limit:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    return [widest_first(shard) for shard in shards]


def _target(path: Address) -> Location:
    target = locate(path)
    has_suffix = target.suffix[1:].isalpha() and not str(path).endswith(("/", os.sep))
    # In a bucket, the rights to a folder do not cover asking for an object of its name.
    is_file = not target.is_dir() if has_suffix else not isinstance(target, BucketPath) and target.is_file()
    return target if is_file else target / "model.safetensors"


def _shard_names(target: Location, count: int) -> list[str]:
    if count == 1:
        return [target.name]
    stems = [f"{target.stem}-{number:05d}-of-{count:05d}" for number in range(1, count + 1)]
    # Writing over the shards of the last save would leave a mixture of the two after a crash.
    # In a bucket, a paused writer could still finish an upload over its successor's shard.
    taken = isinstance(target, BucketPath) or any(
        (target.parent / f"{stem}{target.suffix}").exists() for stem in stems
    )
    mark = f"-{new_token()}" if taken else ""
    return [f"{stem}{mark}{target.suffix}" for stem in stems]


def _shards_of(name: str, present: Sequence[str]) -> list[str]:
    stem, suffix = map(re.escape, os.path.splitext(name))
    pattern = re.compile(rf"{stem}-\d{{5}}-of-\d{{5}}(-[0-9a-f]{{16}})?{suffix}")
    return [name for name in present if pattern.fullmatch(name)]


def _write(
    target: Location,
    shards: list[dict[str, Tensor]],
    arrays: Iterator[np.ndarray],
    companions: Mapping[str, bytes | Location | None],
    rivals: Sequence[str],
    metadata: Mapping[str, str],
) -> None:
    folder, forms = target.parent, [target.name, *rivals]
    names = _shard_names(target, len(shards))
    index = [target.name + INDEX_SUFFIX] if len(shards) > 1 else []
    entries = [name + suffix for name in forms for suffix in ("", INDEX_SUFFIX)]
    present = names_in(folder)
    old_shards = [shard for name in forms for shard in _shards_of(name, present)]
    with replacing(folder, names + index, entries, old_shards, companions) as place:
        for name, shard in zip(names, shards, strict=True):
            write_with_checksums(place(name), shard, arrays, metadata)
        if index:
            size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
            places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
            write_file(place(index[0]), json_bytes({"metadata": {"total_size": size}, "weight_map": places}))


def write_weights(
    target: Location,
    tensors: dict[str, Tensor],
    max_shard_size: int | str | None = None,
    *,
    companions: Companions = lambda folder: {},
    rivals: Sequence[str] = (),
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Replaces a folder's weights and the files that go with them, all at once. Every process must call it.

    Args:
        target: The weights' file.
        tensors: From `plan_tensors`.
        max_shard_size: As for `save`. None writes one file.
        companions: Gives the other files by name: their content, a file to copy, or None to delete them. It
            runs in process 0 under the folder's lock, before anything is written, so it may look and refuse.
        rivals: Other weights' files that readers would open in place of `target`. They are deleted.
        metadata: More entries for the metadata of each file.
    """
    shards = _split(tensors, math.inf if max_shard_size is None else _parse_size(max_shard_size))
    arrays = (to_host(tensor.make()) for shard in shards for tensor in passes(target) * [*shard.values()])
    with together(f"saving {target}"):
        try:
            if jax.process_index() == 0:
                with locked(target.parent) as folder:
                    _write(folder / target.name, shards, arrays, companions(folder), rivals, metadata or {})
        finally:
            if jax.process_count() > 1:
                # Every process takes part in gathering every tensor, even after the writer has failed.
                collections.deque(arrays, maxlen=0)


def save(
    path: Address,
    model: Module,
    params: Tree,
    state: Tree | None = None,
    rename: Rename = None,
    *,
    max_shard_size: int | str = "5GB",
    aliases: bool = True,
) -> None:
    """Writes the state dict as safetensors with checksums, and replaces an earlier save atomically.

    It holds one tensor in memory at a time. With several processes all must call it, and process 0 writes.

    Args:
        path: A file such as `"net.safetensors"`, or a folder, which gets `model.safetensors`. Either may be
            an `s3://` or `gs://` URL.
        model: The model that the trees belong to.
        params: Its parameters.
        state: Its buffers, if it has any.
        rename: From the model's keys to the file's, as for `load_state_dict`.
        max_shard_size: Past this many bytes, or a size such as `"2GB"`, it writes shards and an index.
        aliases: Whether a tied weight is written under each of its keys, as PyTorch's strict loading needs,
            or only under the first, as transformers writes it.
    """
    with together("saving"):
        target = _target(path)
    if target.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ValueError(
            f"save writes safetensors, which torch.load cannot open under the name {target.name!r}. End the "
            "name in .safetensors, and in PyTorch read it with safetensors.torch.load_file."
        )
    write_weights(target, plan_tensors(model, params, state, rename, aliases), max_shard_size)
