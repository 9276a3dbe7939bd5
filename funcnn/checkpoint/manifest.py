"""The manifest of a Manager's step. docs/checkpoints.md describes the format."""

import base64
import json
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcnn.checkpoint.boxes import box_at, tile
from funcnn.checkpoint.files import (
    MAX_JSON_DEPTH,
    CheckpointError,
    Location,
    is_sizes,
    json_depth,
    read_json,
    write_json,
)
from funcnn.checkpoint.safetensors_file import is_shape

FORMAT = "funcnn.checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
SHARD_FILE = re.compile(r"shards-[0-9a-f]{16}-\d{5,}\.safetensors")

ARRAY_KINDS = ("array", "key", "numpy", "numpy_scalar")
# Each Python value is stored as text, because JSON has no NaN, and many of its readers no long integers.
PYTHON_KINDS: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "NoneType": (repr, {"None": None}.__getitem__),
    "bool": (repr, {"True": True, "False": False}.__getitem__),
    "int": (hex, lambda text: int(text, 16)),
    "float": (repr, float),
    "complex": (repr, complex),
    "str": (str, str),
    "bytes": (lambda data: base64.b64encode(data).decode(), base64.b64decode),
}


class NewerFormatError(CheckpointError):
    """The step is whole, but a later funcnn wrote it."""


def dtype_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative and dtype.kind not in "SU" else dtype.str


def parse_dtype(name: Any) -> np.dtype | None:
    """The dtype with this name, if its values are plain bytes."""
    if not isinstance(name, str) or not re.fullmatch(r"[<>|]?[A-Za-z]\w{1,30}(\[\w{1,9}\])?", name):
        return None
    try:
        dtype = jnp.dtype(name)
    except (TypeError, ValueError):
        return None
    return dtype if dtype.itemsize > 0 and not dtype.hasobject and dtype_name(dtype) == name else None


def as_json(extra: Any) -> Any:
    """A copy of `extra` as it will be read back."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return value.tolist()
        raise TypeError(f"`extra` must be JSON data, but it holds a {type(value).__name__}.")

    def check_keys(value: Any) -> None:
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise TypeError("`extra` must be JSON data, whose keys are strings. Put other data in the tree.")
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                check_keys(item)

    text = json.dumps(extra, default=plain)
    if json_depth(text) >= MAX_JSON_DEPTH - 1:
        raise ValueError(f"`extra` must be nested less than {MAX_JSON_DEPTH - 1} levels deep.")
    check_keys(extra)
    return json.loads(text)


def checksum(manifest: dict[str, Any]) -> int:
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def write_manifest(path: Location, content: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    write_json(path, {**manifest, "crc32": checksum(manifest)}, "manifest")


def _is_file(entry: Any) -> bool:
    return isinstance(entry, dict) and is_sizes([entry.get("bytes"), entry.get("header_crc32")])


def _is_piece(piece: Any, rank: int, files: dict[str, Any]) -> bool:
    if not isinstance(piece, dict) or not all(isinstance(piece.get(key), str) for key in ("file", "tensor")):
        return False
    if not all(is_shape(piece.get(key)) and len(piece[key]) == rank for key in ("start", "shape", "block")):
        return False
    shape, block = piece["shape"], piece["block"]
    if piece["file"] not in files or 0 in shape or 0 in block or not is_sizes(piece.get("crc32")):
        return False
    # A block is contiguous: past its first axis longer than 1, it spans the piece.
    after = next((axis for axis, size in enumerate(block) if size > 1), rank) + 1
    count = math.prod(-(-size // step) for size, step in zip(shape, block, strict=True))
    return block[after:] == shape[after:] and len(piece["crc32"]) == count


def _leaf_problem(leaf: Any, files: dict[str, Any]) -> str | None:
    path = leaf.get("path") if isinstance(leaf, dict) else None
    if not isinstance(path, list) or not all(isinstance(part, str | int) for part in path):
        return "has no path"
    kind = leaf.get("kind")
    if isinstance(kind, str) and kind in PYTHON_KINDS and isinstance(leaf.get("value"), str):
        try:
            PYTHON_KINDS[kind][1](leaf["value"])
        except (KeyError, ValueError):
            return f"is not a valid {kind}"
        return None
    if kind not in ARRAY_KINDS or (kind == "key" and not isinstance(leaf.get("impl"), str)):
        return f"has the unknown kind {kind!r:.40}"
    if parse_dtype(leaf.get("dtype")) is None or not is_shape(leaf.get("shape")):
        return "has an invalid dtype or shape"
    pieces = leaf.get("pieces")
    if not isinstance(pieces, list) or not all(
        _is_piece(piece, len(leaf["shape"]), files) for piece in pieces
    ):
        return "has an invalid piece"
    if not tile([box_at(piece["start"], piece["shape"]) for piece in pieces], leaf["shape"]):
        return "has pieces that do not cover it exactly"
    return None


def _problem(manifest: dict[str, Any]) -> str | None:
    files, leaves = manifest.get("files"), manifest.get("leaves")
    if not isinstance(files, dict) or not isinstance(leaves, list) or "extra" not in manifest:
        return 'it needs "files", "leaves" and "extra"'
    if type(manifest.get("metric", "")) not in (float, type(None)):
        return "its metric is not a number"
    if not isinstance(manifest.get("extras", []), list):
        return "its extras are not a list"
    for name, entry in files.items():
        if not SHARD_FILE.fullmatch(name):
            return f"{name!r:.200} is not the name of a shard inside the folder"
        if not _is_file(entry):
            return f"{name} has no size or checksum"
    for number, leaf in enumerate(leaves):
        if problem := _leaf_problem(leaf, files):
            return f"leaf {number} {problem}"
    if len({tuple(leaf["path"]) for leaf in leaves}) != len(leaves):
        return "two leaves have the same path"
    return None


def read_manifest(path: Location) -> dict[str, Any]:
    """The manifest, once its version, checksum and every field have been checked."""
    manifest = read_json(path, "manifest")
    version = manifest.get("version")
    if manifest.get("format") != FORMAT or type(version) is not int or version < 1:
        raise CheckpointError(f"{path}: this is not the manifest of a funcnn checkpoint, or it is damaged.")
    intact = manifest.get("crc32") == checksum(manifest)
    if version > VERSION:
        cause = f"{path}: it has the newer format version {version}, and this funcnn reads up to {VERSION}."
        if intact:
            raise NewerFormatError(f"{cause} Upgrade funcnn.")
        raise CheckpointError(f"{cause} Its checksum is wrong too. Upgrade funcnn, or use another step.")
    if not intact:
        raise CheckpointError(f"{path}: the manifest's checksum does not match: it is damaged or was edited.")
    if problem := _problem(manifest):
        raise CheckpointError(f"{path}: the manifest is invalid: {problem}.")
    return manifest
