"""A pytree taken off its devices, as the manifest's records and this process's pieces of the arrays."""

import dataclasses
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from funcnn.checkpoint.boxes import block_shape, blocks, box_of, box_shape, whole
from funcnn.checkpoint.files import Location
from funcnn.checkpoint.manifest import PYTHON_KINDS, dtype_name, parse_dtype
from funcnn.checkpoint.safetensors_file import codes, make_header, widest_first, write_safetensors
from funcnn.checkpoint.tensor import as_bytes

# A block is read, checked and copied to its shards while it is still in the processor's cache.
BLOCK_BYTES = 2 << 20

LeafPath = tuple[str | int, ...]


def _segment(entry: Any) -> str | int:
    key = next((getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name)), entry)
    if isinstance(key, int | np.integer):
        return int(key)
    return str.__str__(key) if isinstance(key, str) else str(key)


def path_of(entries: Sequence[Any]) -> LeafPath:
    """One of JAX's key paths, as a manifest holds it."""
    return tuple(map(_segment, entries))


def show(path: Sequence[str | int]) -> str:
    return "/".join(map(str, path)) or "the root"


def flatten(tree: Any) -> tuple[dict[LeafPath, Any], Any]:
    """The leaves by path, `None` among them, and the tree's structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda value: value is None)
    leaves: dict[LeafPath, Any] = {}
    for entries, leaf in pairs:
        path = path_of(entries)
        if path in leaves:
            raise ValueError(f"two leaves have the path {show(path)}. Give them keys that print differently.")
        leaves[path] = leaf
    return leaves, structure


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _describe(path: LeafPath, leaf: Any) -> tuple[dict[str, Any], Any]:
    """A leaf's record without its pieces, and the plain array that holds its values, if it has one."""
    kind = type(leaf).__name__
    if kind in PYTHON_KINDS and type(leaf).__module__ == "builtins":
        return {"kind": kind, "value": PYTHON_KINDS[kind][0](leaf)}, None
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"{show(path)} is being traced, so it has no value yet. Save outside `jax.jit`.")
    record: dict[str, Any]
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise ValueError(f"{show(path)} was donated or deleted. Save the state that the step returned.")
        if is_key(leaf):
            record, leaf = {"kind": "key", "impl": str(jax.random.key_impl(leaf))}, jax.random.key_data(leaf)
        else:
            record = {"kind": "array", "weak_type": True} if leaf.weak_type else {"kind": "array"}
    elif isinstance(leaf, np.ndarray | np.generic) and not isinstance(leaf, np.ma.MaskedArray):
        record, leaf = {"kind": "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar"}, np.asarray(leaf)
    else:
        raise TypeError(
            f"cannot save {show(path)}, a {kind}: a leaf must be an array, a number, a string, bytes or None."
        )
    if leaf.dtype not in codes() and parse_dtype(dtype_name(leaf.dtype)) is None:
        raise TypeError(f"cannot save {show(path)}: its dtype is {leaf.dtype}. Use a numeric dtype.")
    return {**record, "dtype": dtype_name(leaf.dtype), "shape": list(leaf.shape)}, leaf


def unshared_sums(tree: Any) -> dict[LeafPath, int]:
    """A checksum of each leaf that every process holds a copy of, since only process 0 writes those."""
    sums = {}
    for path, leaf in flatten(tree)[0].items():
        record, array = _describe(path, leaf)
        if array is None:
            sums[path] = zlib.crc32(json.dumps(record).encode())
        else:
            is_copy = not isinstance(array, jax.Array) or array.is_fully_addressable
            sums[path] = zlib.crc32(as_bytes(np.asarray(array)).data) if is_copy else 0
    return sums


def _own_parts(array: Any) -> list[tuple[Any, Any]]:
    """The parts of an array that this process writes, by box. Of several replicas, only the first counts."""
    if array.size == 0:
        return []
    if not isinstance(array, jax.Array):
        return [(whole(array.shape), np.array(array, order="C"))] if jax.process_index() == 0 else []
    if array.is_fully_addressable and jax.process_index() != 0:
        return []
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    for shard in shards:
        shard.data.copy_to_host_async()
    return [(box_of(shard.index, array.shape), shard.data) for shard in shards]


@dataclasses.dataclass
class Snapshot:
    """`pieces` pairs a leaf's number with a piece's record; `arrays` has the values under its tensor name."""

    leaves: list[dict[str, Any]]
    pieces: list[tuple[int, dict[str, Any]]]
    arrays: dict[str, np.ndarray]

    @classmethod
    def take(cls, tree: Any) -> "Snapshot":
        """Waits for the tree's values. Nothing done to the tree afterwards can change them."""
        leaves, pieces, parts = [], [], {}
        for number, (path, leaf) in enumerate(flatten(tree)[0].items()):
            record, array = _describe(path, leaf)
            leaves.append({"path": list(path), **record})
            for box, part in [] if array is None else _own_parts(array):
                start, shape = [first for first, _ in box], list(box_shape(box))
                name = f"{number}:{show(path)}@{','.join(map(str, start))}"
                block = block_shape(shape, BLOCK_BYTES // array.dtype.itemsize)
                pieces.append((number, {"tensor": name, "start": start, "shape": shape, "block": block}))
                parts[name] = part
        # On a CPU this is a view, and JAX never lets a step overwrite a buffer that numpy can see.
        return cls(leaves, pieces, {name: np.asarray(part) for name, part in parts.items()})

    def checksums(self) -> dict[str, list[int]]:
        """The CRC-32 of each block of each piece."""
        sums: dict[str, list[int]] = {}
        for _, piece in self.pieces:
            array = self.arrays[piece["tensor"]]
            data, position = as_bytes(array), 0
            sums[piece["tensor"]] = []
            for block in blocks(whole(array.shape), piece["block"]):
                size = math.prod(box_shape(block)) * array.itemsize
                sums[piece["tensor"]].append(zlib.crc32(data[position : position + size].data))
                position += size
        return sums

    def write(self, path: Location) -> dict[str, int]:
        """Writes the pieces as one safetensors file, and returns the manifest's entry for it."""
        arrays = widest_first(
            {
                name: array if array.dtype in codes() else as_bytes(array)
                for name, array in self.arrays.items()
            }
        )
        header = make_header(arrays, {"format": "funcnn"})
        write_safetensors(path, header, arrays.values(), sum(array.nbytes for array in arrays.values()))
        return {"bytes": path.stat().st_size, "header_crc32": zlib.crc32(header)}

    def report(self, path: Location, file: dict[str, int], sums: dict[str, list[int]]) -> dict[str, Any]:
        """This process's part of the manifest, from the results of `write` and `checksums`."""
        shapes = [[leaf["path"], leaf.get("dtype"), leaf.get("shape")] for leaf in self.leaves]
        return {
            "name": path.name,
            "file": file,
            "pieces": [(leaf, {**piece, "crc32": sums[piece["tensor"]]}) for leaf, piece in self.pieces],
            "tree": zlib.crc32(json.dumps(shapes).encode()),
        }
