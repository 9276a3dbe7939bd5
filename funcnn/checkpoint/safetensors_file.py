"""One safetensors file: an 8-byte length, a JSON header, then the tensors' bytes.

The library's numpy reader has no float8, and its writer needs every tensor in memory at once, so the
bytes are read and written here.
"""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.checksums import Checksums, block_count, block_sums, read_sums, sealed_header
from funcnn.checkpoint.files import (
    MAX_JSON_BYTES,
    CheckpointError,
    Location,
    check_json_size,
    create,
    identity,
    is_sizes,
    parse_json,
    require_file,
)
from funcnn.checkpoint.tensor import FileTensor, as_bytes, row_major_strides

_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_MAX_RANK = 32
_WRITE_BYTES = 16 << 20


@cache
def codes() -> dict[np.dtype, str]:
    """The format's name for each dtype that it has."""
    from safetensors import TensorSpec  # A program that touches no file runs without the package.

    return {
        jnp.dtype(name): TensorSpec(dtype=name, shape=(), data_ptr=0, data_len=0).dtype for name in _NAMES
    }


@cache
def _dtypes() -> dict[str, np.dtype]:
    return {code: dtype for dtype, code in codes().items()}


def is_shape(value: Any) -> bool:
    """Whether a JSON value is a shape that numpy can hold."""
    if not is_sizes(value) or len(value) > _MAX_RANK:
        return False
    return math.prod(size or 1 for size in value) < 1 << 58


def read_header(path: Location) -> bytes:
    """The bytes of the JSON header, once its length is known to be sane."""
    size = require_file(path).st_size
    with path.open("rb") as file:
        start = file.read(512)
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path}: this is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if size < 10:
            raise CheckpointError(f"{path}: the file is {'truncated' if size else 'empty'} ({size} bytes).")
        length = int.from_bytes(start[:8], "little")
        if length > MAX_JSON_BYTES and start[257:262] == b"ustar":
            raise CheckpointError(
                f"{path}: this is a tar archive. Unpack it; or if it is in PyTorch's earliest format, which "
                "`weights_only=True` cannot read, and you trust it, open it in PyTorch and save it again."
            )
        if length > MAX_JSON_BYTES and start[8:9] != b"{":
            raise CheckpointError(
                f"{path}: expected safetensors, JSON or a PyTorch file, but it starts with {start[:24]!r}."
            )
        check_json_size(length, path, "header")
        if 8 + length > size:
            raise CheckpointError(
                f"{path}: the file is truncated: its header takes {length:,} bytes, and it has {size:,}."
            )
        file.seek(8)
        return file.read(length)


def read_metadata(path: Location) -> dict[str, Any]:
    metadata = parse_json(read_header(path), path, "header").get("__metadata__")
    return metadata if isinstance(metadata, dict) else {}


def _parse_entry(path: Location, name: str, entry: Any) -> tuple[np.dtype, tuple[int, ...], int, int]:
    def refuse(cause: str) -> CheckpointError:
        return CheckpointError(f"{path}: the header's entry for {name!r:.200} {cause}.")

    if not isinstance(entry, dict):
        raise refuse("is not an object")
    code, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets", ())
    if not isinstance(code, str) or code not in _dtypes():
        raise refuse(f"has the unsupported dtype {code!r:.40}")
    if not is_shape(shape):
        raise refuse(f"has the invalid shape {shape!r:.100}")
    if not is_sizes(offsets) or len(offsets) != 2:
        raise refuse(f"has the invalid offsets {offsets!r:.100}")
    dtype, sizes = _dtypes()[code], tuple(entry["shape"])
    if offsets[1] - offsets[0] != math.prod(sizes) * dtype.itemsize:
        raise refuse(f"has the offsets {offsets!r:.100}, which do not fit {dtype.name}{shape}")
    return dtype, sizes, offsets[0], offsets[1]


def read_safetensors(path: Location, raw: bytes | None = None) -> dict[str, FileTensor]:
    """The file's tensors, unread. The header, which the caller may have as `raw`, is checked in full first."""
    stat = require_file(path)
    raw = read_header(path) if raw is None else raw
    header = parse_json(raw, path, "header")
    header.pop("__metadata__", None)
    entries = {name: _parse_entry(path, name, entry) for name, entry in header.items()}
    available, position = stat.st_size - 8 - len(raw), 0
    in_order = sorted(entries, key=lambda name: entries[name][2:])
    for name in in_order:
        begin, end = entries[name][2:]
        if end > available:
            raise CheckpointError(
                f"{path}: the file is truncated: {name!r:.200} ends {end - available:,} bytes past the end."
            )
        if begin != position:
            raise CheckpointError(f"{path}: the offsets of {name!r:.200} overlap a tensor or leave a gap.")
        position = end
    if position != available:
        raise CheckpointError(f"{path}: {available - position:,} bytes follow the last tensor.")
    sums = read_sums(path, raw, [entries[name][3] - entries[name][2] for name in in_order])
    checksums = {name: Checksums(path, name, own) for name, own in zip(in_order, sums or (), strict=False)}
    return {
        name: FileTensor(
            path,
            identity(stat),
            8 + len(raw) + begin,
            shape,
            dtype,
            row_major_strides(shape, dtype.itemsize),
            checksums.get(name),
        )
        for name, (dtype, shape, begin, _) in entries.items()
    }


def widest_first(specs: Mapping[str, Any]) -> dict[str, Any]:
    """`specs` in the order that keeps every tensor of a file aligned to its item size."""
    return dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))


def _entries(specs: Mapping[str, Any]) -> dict[str, Any]:
    header = {}
    position = 0
    for name, spec in specs.items():
        if spec.dtype not in codes():
            raise TypeError(f"safetensors cannot store {name!r}, which is {spec.dtype}. Cast it first.")
        end = position + math.prod(spec.shape) * spec.dtype.itemsize
        header[name] = {"dtype": codes()[spec.dtype], "shape": spec.shape, "data_offsets": (position, end)}
        position = end
    return header


def make_header(specs: Mapping[str, Any], metadata: Mapping[str, str]) -> bytes:
    """The header for tensors with the `shape` and `dtype` of `specs`, stored in that order."""
    data = json.dumps({"__metadata__": dict(metadata), **_entries(specs)}, separators=(",", ":")).encode()
    return data + b" " * (-len(data) % 8)


def _write_array(file: BinaryIO, array: np.ndarray) -> None:
    data = as_bytes(array)
    for start in range(0, len(data), _WRITE_BYTES):
        size = file.write(data[start : start + _WRITE_BYTES].data)
        if size >= 1 << 20 and hasattr(os, "posix_fadvise"):
            # Linux starts writing these pages to disk now, and not at the next fsync.
            os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)


def write_safetensors(path: Location, header: bytes, arrays: Iterable[np.ndarray], size: int) -> None:
    """Writes a new file of the arrays that `header` describes, which take `size` bytes."""
    check_json_size(len(header), path, "header")
    start = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
    if isinstance(path, BucketPath):
        return path.upload(itertools.chain([start], map(as_bytes, arrays)), len(start) + size)
    with create(path) as file:
        file.write(start.data)
        for array in arrays:
            _write_array(file, array)


def passes(path: Location) -> int:
    """How often `write_with_checksums` needs the arrays. An upload cannot go back to fill in the header."""
    return 2 if isinstance(path, BucketPath) else 1


def write_with_checksums(
    path: Location, specs: Mapping[str, Any], arrays: Iterator[np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Writes a new file for PyTorch, holding one array at a time. It takes each from `arrays` `passes` times."""

    def one_pass() -> Iterator[np.ndarray]:
        return map(as_bytes, itertools.islice(arrays, len(specs)))

    entries = _entries(specs)
    if isinstance(path, BucketPath):
        header = sealed_header(entries, metadata, itertools.chain.from_iterable(map(block_sums, one_pass())))
        return write_safetensors(path, header, one_pass(), sum(spec.nbytes for spec in specs.values()))
    length = len(
        sealed_header(entries, metadata, [0] * sum(block_count(spec.nbytes) for spec in specs.values()))
    )
    check_json_size(length, path, "header")
    sums = []
    with create(path) as file:
        file.seek(8 + length)
        for array in one_pass():
            _write_array(file, array)
            sums += block_sums(array)
            del array  # Otherwise it lives on while the next one is made.
        file.seek(0)
        file.write(length.to_bytes(8, "little") + sealed_header(entries, metadata, sums))
