"""Reading files that may be damaged, and writing files that survive a crash."""

import contextlib
import errno
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np

MAX_JSON_BYTES = 100_000_000
MAX_JSON_DEPTH = 64

# `Path` turns "s3://" into "s3:/", and a single letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*:[/\\]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = re.compile(r"[^\[\]{}]++")


class CheckpointError(ValueError):
    """A file is damaged or is not a checkpoint. The message names the file and the cause."""


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded, made absolute so that a later `chdir` cannot redirect a lazy read."""
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"expected a local or mounted path, got the URL {path}. Mount the bucket, or use a local folder "
            "and copy it."
        )
    return Path(path).expanduser().absolute()


def identity(stat: os.stat_result) -> tuple[int, int, int]:
    """What changes when a file is replaced or rewritten."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def require_file(path: Path) -> os.stat_result:
    """The status of a regular file that a checkpoint needs."""
    if not os.path.isfile(path):
        raise CheckpointError(f"{path}: the file is missing. Copy or download the checkpoint again.")
    return path.stat()


def inside(listing: Path, name: object) -> Path:
    """The file that `listing` names, which must lie in or below the folder of `listing`.

    The test is on the name alone, because the Hub cache links every file to a blob outside its folder.
    """
    if isinstance(name, str) and name.isprintable() and PurePosixPath(name).name:
        windows = PureWindowsPath(name)
        if not windows.anchor and ".." not in windows.parts:
            return listing.parent / name
    raise CheckpointError(f"{listing}: the shard {name!r:.200} is not a file name inside the folder.")


def is_sizes(value: object) -> bool:
    """Whether a JSON value is a list of integers, none of them negative."""
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


def check_json_size(size: int, path: Path, what: str) -> None:
    if size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path}: the {what} takes {size:,} bytes, over the limit of 100 MB.")


def json_depth(text: str) -> int:
    """How deeply JSON text nests, found without the parser's recursion."""
    brackets = np.frombuffer(_NOT_BRACKETS.sub("", _STRING.sub("", text)).encode(), np.uint8)
    depth = deepest = 0
    for start in range(0, len(brackets), 1 << 16):
        part = brackets[start : start + (1 << 16)]
        levels = depth + np.where((part == ord("[")) | (part == ord("{")), 1, -1).cumsum()
        depth, deepest = int(levels[-1]), max(deepest, int(levels.max()))
    return deepest


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r:.200} appears twice with different values")
        found[key] = value
    return found


def parse_json(data: bytes, path: Path, what: str) -> dict[str, Any]:
    """The JSON object in `data`, which is the `what` of the file `path`."""
    try:
        text = data.decode(json.detect_encoding(data))
        if json_depth(text) > MAX_JSON_DEPTH:
            raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise CheckpointError(f"{path}: the {what} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{path}: the {what} must be a JSON object, found {type(document).__name__}.")
    return document


def read_json(path: Path, what: str) -> dict[str, Any]:
    check_json_size(require_file(path).st_size, path, what)
    return parse_json(path.read_bytes(), path, what)


def sync_folder(folder: Path) -> None:
    """Makes the folder's new and renamed entries durable."""
    if os.name == "nt":  # Windows cannot open a folder, and journals renames by itself.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Creates a folder and its parents, durably."""
    if not folder.is_dir():
        folder = Path(os.path.realpath(folder))  # It may be a link to a folder that is yet to be made.
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def new_token() -> str:
    """Sixteen hexadecimal digits that tell one attempt to save from every other."""
    return secrets.token_hex(8)


@contextlib.contextmanager
def create(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is synced when the block ends. Errors name it."""
    try:
        with open(path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def json_bytes(document: Any) -> bytes:
    """JSON for people to read."""
    return json.dumps(document, indent=2).encode() + b"\n"


def write_json(path: Path, document: Any, what: str) -> None:
    """Writes a file of a draft or a staging folder, so that it appears whole or not at all."""
    data = json.dumps(document, separators=(",", ":")).encode() + b"\n"
    check_json_size(len(data), path, what)
    partial = path.with_name(f"{path.name}.partial")
    with create(partial) as file:
        file.write(data)
    os.replace(partial, path)
    sync_folder(path.parent)
