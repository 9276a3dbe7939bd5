"""Reading files that may be damaged, and writing files that survive a crash, on a disk or in a bucket."""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO, cast

import numpy as np

from funcnn.checkpoint.bucket import BucketPath, Stat
from funcnn.checkpoint.bucket_client import SCHEMES

Location = Path | BucketPath
Address = str | os.PathLike[str] | BucketPath
Identity = tuple[int, int, int] | Stat

MAX_JSON_BYTES = 100_000_000
MAX_JSON_DEPTH = 64

# `Path` turns "s3://" into "s3:/", and a single letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*):[/\\]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = re.compile(r"[^\[\]{}]++")


class CheckpointError(ValueError):
    """A file is damaged or is not a checkpoint. The message names the file and the cause."""


def locate(path: Address) -> Location:
    """A place in a bucket, or a local path made absolute so that a later `chdir` cannot redirect a lazy read."""
    if isinstance(path, BucketPath):
        return path
    # The `__fspath__` of a cloud library's path can name a temporary copy.
    url = _URL.match(str(path)) or _URL.match(os.fspath(path))
    if url is None:
        return Path(path).expanduser().absolute()
    if url[1].lower() not in SCHEMES:
        raise ValueError(  # The rest of it may hold a secret.
            f"expected a local path, or a URL that starts with s3:// or gs://, got one with {url[1]}://."
        )
    rest = url.string[url.end() :]
    return BucketPath.parse(url[1].lower(), rest if isinstance(path, str) else rest.replace(os.sep, "/"))


def listed(folder: Location) -> Location:
    """The folder for a series of looks. A bucket answers them all from one listing, made now."""
    return folder.listed() if isinstance(folder, BucketPath) else folder


def names_in(folder: Location) -> list[str]:
    try:
        return sorted(folder.names() if isinstance(folder, BucketPath) else os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def lexists(path: Location) -> bool:
    return path.is_symlink() or path.exists()


def identity(stat: os.stat_result | Stat) -> Identity:
    """What changes when a file is replaced or rewritten."""
    return stat if isinstance(stat, Stat) else (stat.st_ino, stat.st_size, stat.st_mtime_ns)


def require_file(path: Location) -> os.stat_result | Stat:
    """The status of a regular file that a checkpoint needs."""
    with contextlib.suppress(FileNotFoundError):
        if isinstance(path, BucketPath) or os.path.isfile(path):
            return path.stat()
    raise CheckpointError(f"{path}: the file is missing. Copy or download the checkpoint again.")


def inside(listing: Location, name: object) -> Location:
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


def check_json_size(size: int, path: Location, what: str) -> None:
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


def parse_json(data: bytes, path: Location, what: str) -> dict[str, Any]:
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


def read_json(path: Location, what: str) -> dict[str, Any]:
    check_json_size(require_file(path).st_size, path, what)
    return parse_json(path.read_bytes(), path, what)


def sync_folder(folder: Location) -> None:
    """Makes the folder's new and renamed entries durable."""
    # Windows cannot open a folder, and journals renames by itself.
    if isinstance(folder, BucketPath) or os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Location) -> None:
    """Creates a folder and its parents, durably. A bucket needs none."""
    if not isinstance(folder, BucketPath) and not folder.is_dir():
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


def write_file(path: Location, data: bytes) -> None:
    if isinstance(path, BucketPath):
        path.write_bytes(data)
    else:
        with create(path) as file:
            file.write(data)


def move(source: Location, target: Location) -> None:
    """Readers see the old `target` or the new."""
    source.replace(cast(Any, target))


def delete(folder: Location, names: Sequence[str]) -> None:
    """Deletes those of the files that exist, in no particular order."""
    if isinstance(folder, BucketPath):
        folder.delete(names)
    else:
        for name in names:
            (folder / name).unlink(missing_ok=True)


def remove_tree(folder: Location, ignore_errors: bool = False) -> None:
    """A bucket's errors are never ignored: there, the removal is what stops a paused writer."""
    if isinstance(folder, BucketPath):
        folder.delete_all()
    elif folder.exists():
        shutil.rmtree(folder, ignore_errors)


def json_bytes(document: Any) -> bytes:
    """JSON for people to read."""
    return json.dumps(document, indent=2).encode() + b"\n"


def write_json(path: Location, document: Any, what: str) -> None:
    """Writes a file of a draft or a staging folder, so that it appears whole or not at all."""
    data = json.dumps(document, separators=(",", ":")).encode() + b"\n"
    check_json_size(len(data), path, what)
    partial = path.with_name(f"{path.name}.partial")
    write_file(partial, data)
    move(partial, path)
    sync_folder(path.parent)
