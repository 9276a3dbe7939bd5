"""A Manager's step in its folder: checked, and read back onto any devices."""

import collections
import functools
import math
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcnn.checkpoint.boxes import Box, blocks, box_at, box_of, box_shape, overlap, whole, within
from funcnn.checkpoint.bucket import CONNECTIONS, RANGE_BYTES, BucketPath
from funcnn.checkpoint.files import CheckpointError, Location, listed, require_file
from funcnn.checkpoint.manifest import MANIFEST, PYTHON_KINDS, read_manifest
from funcnn.checkpoint.migration import restore_migrated
from funcnn.checkpoint.placing import requested_sharding
from funcnn.checkpoint.reforming import HINT, Guesses, conversion, forms_in
from funcnn.checkpoint.report import section
from funcnn.checkpoint.safetensors_file import read_header, read_safetensors
from funcnn.checkpoint.snapshot import flatten, show
from funcnn.checkpoint.tensor import FileTensor, as_bytes
from funcnn.core import Module
from funcnn.core.memory import aligned_zeros

# More than the cores, since some are waiting for the disk.
_THREADS = min(8, 2 * (os.cpu_count() or 1))
# Below this, handing a block to another thread takes longer than reading it.
_THREADED_BYTES = 256 << 10
# How far reading may run ahead of the transfer to the devices.
_AHEAD_BYTES = 256 << 20

Record = dict[str, Any]
Buffers = dict[Box, np.ndarray]


class _Block(NamedTuple):
    box: Box
    tensor: FileTensor
    start: int
    size: int
    crc32: int


def _runs(blocks: Iterable[_Block]) -> list[list[_Block]]:
    """The blocks, in groups of neighbours that one request can fetch."""
    runs: list[list[_Block]] = []
    for block in blocks:
        run = runs[-1] if runs else []
        follows = run and run[-1].tensor is block.tensor and run[-1].start + run[-1].size == block.start
        if follows and block.start + block.size - run[0].start <= RANGE_BYTES:
            run.append(block)
        else:
            runs.append([block])
    return runs


def _on_device(record: Record, like: Any) -> bool:
    if isinstance(like, np.ndarray | np.generic):
        return record["kind"] == "key"
    return (
        record["kind"] in ("array", "key")
        or isinstance(like, jax.Array)
        or requested_sharding(like) is not None
    )


@functools.cache
def _key_type(impl: str) -> Any:
    """The dtype of a key and the shape of its data."""
    key = jax.eval_shape(lambda: jax.random.key(0, impl=impl))
    return key.dtype, jax.eval_shape(jax.random.key_data, key).shape


def _difference(record: Record, like: Any) -> str | None:
    """Why the saved leaf cannot take the place of `like`."""
    kind = record["kind"]
    if (kind == "NoneType") != (like is None):
        return f"saved {'None' if kind == 'NoneType' else kind}, `like` has {type(like).__name__}"
    if kind in PYTHON_KINDS:
        return f"saved {kind}, `like` has shape {like.shape}" if getattr(like, "shape", ()) else None
    shape, dtype = tuple(record["shape"]), jnp.dtype(record["dtype"])
    if kind == "key":
        try:
            dtype, data_shape = _key_type(record["impl"])
        except ValueError:
            return f"saved a key of the generator {record['impl']!r:.60}, which this JAX does not have"
        shape = shape[: len(shape) - len(data_shape)]
    elif not _on_device(record, like):
        # Host arrays keep their saved size: a history grows, and `eval_shape` narrows their dtype.
        if kind != "array":
            return None
    elif jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return f"saved {dtype}, which a device holds only with jax_enable_x64"
    wanted_shape, wanted_dtype = tuple(getattr(like, "shape", ())), getattr(like, "dtype", dtype)
    if (shape, dtype) != (wanted_shape, wanted_dtype):
        return f"saved {dtype}{list(shape)}, `like` has {wanted_dtype}{list(wanted_shape)}"
    return None


def _shaped_like(record: Record, like: Any) -> Record:
    return record | {"shape": list(like.shape)}


def _weaken(array: jax.Array) -> jax.Array:
    """The same values with a weak type, which no conversion in JAX's public API gives."""
    return jnp.full(array.shape, np.zeros((), array.dtype).item()).at[...].set(array)


def _finish(record: Record, like: Any, buffers: Buffers) -> Any:
    """The leaf, from the buffers that hold this process's parts of it."""
    sharding = requested_sharding(like)
    if record["kind"] in PYTHON_KINDS:
        value = PYTHON_KINDS[record["kind"]][1](record["value"])
        return value if value is None or not _on_device(record, like) else jax.device_put(value, sharding)
    shape = tuple(record["shape"])
    if not _on_device(record, like):
        array = buffers[whole(shape)]
        return array[()] if record["kind"] == "numpy_scalar" else array
    if sharding is None:
        result = jax.device_put(buffers[whole(shape)])
    else:
        result = jax.make_array_from_callback(
            shape, sharding, lambda index: buffers[box_of(index or (), shape)], jnp.dtype(record["dtype"])
        )
    if record["kind"] == "key":
        return jax.random.wrap_key_data(result, impl=record["impl"])
    if record.get("weak_type") and jnp.result_type(np.zeros((), result.dtype).item()) == result.dtype:
        return jax.jit(_weaken, out_shardings=sharding)(result)
    return result


def _allocate(record: Record, like: Any) -> Buffers:
    """One empty buffer for each distinct part of the leaf that this process's devices hold."""
    if record["kind"] in PYTHON_KINDS:
        return {}
    shape, sharding = tuple(record["shape"]), requested_sharding(like)
    boxes = {whole(shape)}
    if sharding is not None:
        indices = sharding.addressable_devices_indices_map(shape).values()
        boxes = {box_of(index or (), shape) for index in indices}
    return {box: aligned_zeros(box_shape(box), jnp.dtype(record["dtype"])) for box in boxes}


class StoredStep:
    """Opening a step checks its manifest, and the size and header of every shard."""

    def __init__(self, folder: Location) -> None:
        self.folder = listed(folder)
        self._threads = CONNECTIONS if isinstance(folder, BucketPath) else _THREADS
        self.manifest = read_manifest(self.folder / MANIFEST)
        self._tensors = {name: self._open(name, entry) for name, entry in self.manifest["files"].items()}
        self._scratch = threading.local()

    def _open(self, name: str, entry: dict[str, int]) -> dict[str, FileTensor]:
        path = self.folder / name
        size = require_file(path).st_size
        header = read_header(path) if size >= 10 else None
        if header is not None and zlib.crc32(header) != entry["header_crc32"]:
            raise CheckpointError(f"{path}: the header's checksum does not match, so the file is damaged.")
        if size != entry["bytes"]:
            cause = "truncated" if size < entry["bytes"] else "too long"
            raise CheckpointError(f"{path}: the file is {cause}: {size:,} bytes, not {entry['bytes']:,}.")
        return read_safetensors(path, header)

    def _blocks(self, record: Record, wanted: Iterable[Box]) -> Iterator[_Block]:
        """The blocks of a leaf that overlap any of the boxes."""
        for piece in record.get("pieces", ()) if record["kind"] not in PYTHON_KINDS else ():
            itemsize = jnp.dtype(record["dtype"]).itemsize
            tensor = self._tensors[piece["file"]].get(piece["tensor"])
            if tensor is None or tensor.nbytes != math.prod(piece["shape"]) * itemsize:
                raise CheckpointError(
                    f"{self.folder / piece['file']}: it lacks the piece of {show(record['path'])} "
                    "that the manifest describes."
                )
            box, start = box_at(piece["start"], piece["shape"]), 0
            near = [other for other in wanted if overlap(box, other) is not None]
            for part, crc32 in zip(blocks(box, piece["block"]), piece["crc32"], strict=True) if near else ():
                size = math.prod(box_shape(part)) * itemsize
                if any(overlap(part, other) is not None for other in near):
                    yield _Block(part, tensor, start, size, crc32)
                start += size

    def _read_block(self, record: Record, block: _Block, buffers: Buffers) -> None:
        """Reads a block once, checks it, and copies it into every buffer that it overlaps."""
        parts = [(box, common) for box in buffers if (common := overlap(box, block.box)) is not None]
        direct = len(parts) == 1 and parts[0][1] == block.box
        values = buffers[parts[0][0]][within(block.box, parts[0][0])] if direct else None
        if values is None or not values.flags.c_contiguous:
            if len(getattr(self._scratch, "memory", ())) < block.size:
                self._scratch.memory = np.empty(block.size, np.uint8)
            values = np.ndarray(box_shape(block.box), jnp.dtype(record["dtype"]), self._scratch.memory)
        else:
            parts = []
        # A restore follows a check without buffers, and processes on one machine share the page cache.
        once = bool(buffers) and block.size >= _THREADED_BYTES and jax.process_count() == 1
        block.tensor.read_into(values, block.start, once)
        self._deliver(record, block, values, {box: buffers[box] for box, _ in parts})

    def _download(self, record: Record, run: list[_Block], buffers: Buffers) -> None:
        data = run[0].tensor.download(run[0].start, sum(block.size for block in run))
        for block in run:
            values = np.ndarray(
                box_shape(block.box), jnp.dtype(record["dtype"]), data, block.start - run[0].start
            )
            self._deliver(record, block, values, buffers)

    def _deliver(self, record: Record, block: _Block, values: np.ndarray, buffers: Buffers) -> None:
        if zlib.crc32(as_bytes(values).data) != block.crc32:
            raise CheckpointError(
                f"{block.tensor.path}: the checksum of {show(record['path'])} does not match, "
                "so the file is damaged."
            )
        for box, buffer in buffers.items():
            if (common := overlap(box, block.box)) is not None:
                buffer[within(common, box)] = values[within(common, block.box)]

    def _start(
        self, pool: ThreadPoolExecutor, record: Record, wanted: Iterable[Box], buffers: Buffers
    ) -> list[Future[None]]:
        if isinstance(self.folder, BucketPath):  # Even the smallest block waits for an answer.
            runs = _runs(self._blocks(record, wanted))
            return [pool.submit(self._download, record, run, buffers) for run in runs]
        futures = []
        for block in self._blocks(record, wanted):
            if block.size < _THREADED_BYTES:
                self._read_block(record, block, buffers)
            else:
                futures.append(pool.submit(self._read_block, record, block, buffers))
        return futures

    def verify(self) -> None:
        """Checks every block, keeping none."""
        arrays = [record for record in self.manifest["leaves"] if record["kind"] not in PYTHON_KINDS]
        pool = ThreadPoolExecutor(self._threads)
        try:
            for future in [f for leaf in arrays for f in self._start(pool, leaf, [whole(leaf["shape"])], {})]:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _match(
        self, likes: dict[Any, Any], model: Module | None, guesses: Guesses
    ) -> list[tuple[Record, Any]]:
        """The record of each leaf of `like`, and its `conversion`. Raises with every difference between the trees."""
        records = {tuple(record["path"]): record for record in self.manifest["leaves"]}
        common = {path: leaf for path, leaf in likes.items() if path in records}
        forms = forms_in(model, ((path, getattr(leaf, "shape", ())) for path, leaf in common.items()))
        changes = {
            path: conversion(records[path], leaf, forms.get(path), guesses) for path, leaf in common.items()
        }
        differences = {
            path: _difference(_shaped_like(records[path], leaf) if changes[path] else records[path], leaf)
            for path, leaf in common.items()
        }
        sections = {
            "Not in the step": [show(path) for path in likes if path not in records],
            "Not in `like`": [show(path) for path in records if path not in likes],
            "Different": [f"{show(path)}: {cause}" for path, cause in differences.items() if cause],
        }
        if any(sections.values()):
            text = "\n".join(section(title, lines) for title, lines in sections.items() if lines)
            error = ValueError(f"{self.folder} was saved from a tree that differs from `like`.\n{text}")
            if any(cause and len(records[path].get("shape", ())) > 1 for path, cause in differences.items()):
                error.add_note(HINT)
            raise error
        return [(records[path], changes[path]) for path in likes]

    def restore(self, like: Any, model: Module | None = None) -> Any:
        """The tree, placed as `like` is. Only blocks that this process's devices need are read."""
        saved = {tuple(record["path"]) for record in self.manifest["leaves"]}
        return restore_migrated(like, saved, functools.partial(self._read, model))

    def _read(self, model: Module | None, like: Any) -> Any:
        likes, structure = flatten(like)
        leaves: list[Any] = []
        reading: collections.deque[tuple[Record, Any, Any, Buffers, list[Future[None]], int]] = (
            collections.deque()
        )

        def finish_oldest() -> int:
            record, change, leaf, buffers, futures, size = reading.popleft()
            for future in futures:
                future.result()
            if change:
                array, record = change(*buffers.values()), _shaped_like(record, leaf)
                buffers = _allocate(record, leaf)
                for box, buffer in buffers.items():
                    buffer[...] = array[within(box, whole(array.shape))]
            leaves.append(_finish(record, leaf, buffers))
            return size

        pool, ahead, guesses = ThreadPoolExecutor(self._threads), 0, Guesses()
        try:
            for (record, change), leaf in zip(
                self._match(likes, model, guesses), likes.values(), strict=True
            ):
                buffers = _allocate(record, None if change else leaf)
                size = sum(buffer.nbytes for buffer in buffers.values())
                reading.append(
                    (record, change, leaf, buffers, self._start(pool, record, buffers, buffers), size)
                )
                ahead += size
                while ahead > _AHEAD_BYTES and len(reading) > 1:
                    ahead -= finish_oldest()
            while reading:
                finish_oldest()
        finally:
            pool.shutdown(cancel_futures=True)
        guesses.check()
        return jax.tree.unflatten(structure, leaves)
