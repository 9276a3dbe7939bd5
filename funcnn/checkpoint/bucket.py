"""An object or a prefix in a bucket, with as much of `pathlib.Path`'s interface as checkpoints use."""

import collections
import contextlib
import dataclasses
import fnmatch
import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from funcnn.checkpoint.bucket_client import NoAnswerError, store, translated

# One connection carries a small part of what a machine can take.
CONNECTIONS = min(32, 8 * (os.cpu_count() or 1))
RANGE_BYTES = 4 << 20
_PART_BYTES = 8 << 20
# The limits of S3. Those of Cloud Storage are no lower.
_MAX_PARTS = 10_000
_MAX_COPY_BYTES = 5 << 30
# Cloud Storage would serve an old version of a public object for an hour.
_ATTRIBUTES = {"Cache-Control": "no-cache"}
_thread = threading.local()


def _each(request: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Makes requests side by side. A thread that is feeding an upload may make none itself, or obstore panics."""
    is_threaded = len(items) > 1 or getattr(_thread, "is_uploading", False)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list((pool.map if is_threaded else map)(request, items))


class Stat(NamedTuple):
    st_size: int
    etag: str


class Guard(Protocol):
    """What a writer holds while it changes a folder."""

    failure: NoAnswerError | None

    def confirm(self) -> None: ...


class _Listing:
    """Every object under a prefix, at one time."""

    def __init__(self, root: PurePosixPath, objects: Iterable[Any]) -> None:
        self.root = root
        self.files = {PurePosixPath(one["path"]): Stat(one["size"], one["e_tag"]) for one in objects}
        self.names: dict[PurePosixPath, set[str]] = collections.defaultdict(set)
        for key in self.files:
            while key != root and key.name not in self.names[key.parent]:
                self.names[key.parent].add(key.name)
                key = key.parent
        for folder in (root, *self.names):  # Consoles and mounts mark a folder with an empty object.
            self.files.pop(folder, None)


@dataclasses.dataclass(frozen=True, repr=False)
class BucketPath:
    """It is no `os.PathLike`, so that nothing can mistake it for a local path.

    Paths that are derived from it share its `listing`, which answers questions without a request, and its
    `guard`, which is confirmed before an object is moved or deleted.
    """

    scheme: str
    bucket: str
    key: PurePosixPath
    listing: _Listing | None = dataclasses.field(default=None, compare=False)
    guard: Guard | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def parse(cls, scheme: str, rest: str) -> "BucketPath":
        """The path `scheme://rest`. One that is refused may hold a secret, so it is not repeated."""
        bucket, _, key = rest.lstrip("/").partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or "?" in key:
            raise ValueError(
                f"expected {scheme}://bucket/path, with no credentials, port or query. Those come from the "
                "environment, as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
            )
        if ".." in key.split("/") or not key.isprintable():
            raise ValueError(
                f"a path in {scheme}://{bucket} cannot hold '..' or control characters: {key!r}."
            )
        return cls(scheme, bucket, PurePosixPath(key.lstrip("/")))

    def __str__(self) -> str:
        return "/".join([f"{self.scheme}://{self.bucket}", *self.key.parts])

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def _at(self, key: PurePosixPath) -> "BucketPath":
        listing = self.listing if self.listing and key.is_relative_to(self.listing.root) else None
        return BucketPath(self.scheme, self.bucket, key, listing, self.guard)

    def __truediv__(self, name: str) -> "BucketPath":
        return self._at(self.key / name)

    def with_name(self, name: str) -> "BucketPath":
        return self.parent / name

    def relative_to(self, folder: Any) -> PurePosixPath:
        return self.key.relative_to(folder.key)

    @property
    def parent(self) -> "BucketPath":
        return self._at(self.key.parent)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def _text(self) -> str:
        return "/".join(self.key.parts)

    @contextlib.contextmanager
    def _request(self, patient: bool = False) -> Iterator[Any]:
        if self.guard and self.guard.failure:
            raise NoAnswerError(*self.guard.failure.args)  # Cleaning up would wait as long again, and again.
        try:
            yield store(self.scheme, self.bucket, patient)
        except Exception as error:
            if (failure := translated(error, self)) is None:
                raise
            error.args = failure.args  # It stays the context, which some loggers print.
            if self.guard and isinstance(failure, NoAnswerError):
                self.guard.failure = failure
            raise failure from None

    def _listing(self) -> _Listing:
        if self.listing:
            return self.listing
        with self._request() as client:
            return _Listing(self.key, client.list(self._text).collect())

    def listed(self) -> "BucketPath":
        """This folder as it is now. Reading a file that has changed since raises `FileNotFoundError`."""
        return dataclasses.replace(self, listing=self._listing())

    def names(self) -> list[str]:
        """What lies directly in the folder."""
        if self.listing:
            return list(self.listing.names.get(self.key, ()))
        with self._request() as client:
            found = client.list_with_delimiter(self._text)
        keys = map(PurePosixPath, [*found["common_prefixes"], *(one["path"] for one in found["objects"])])
        return list({key.name for key in keys if key != self.key})

    def glob(self, pattern: str) -> list["BucketPath"]:
        paths = [self.listed()]
        for part in pattern.split("/"):
            paths = [
                path / name for path in paths for name in path.names() if fnmatch.fnmatchcase(name, part)
            ]
        return paths

    def stat(self) -> Stat:
        if self.listing and self.key in self.listing.files:
            return self.listing.files[self.key]
        if self.listing or not self.name:
            raise FileNotFoundError(f"{self} does not exist.")
        with self._request() as client:
            found = client.head(self._text)
        return Stat(found["size"], found["e_tag"])

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        """Unlike `is_file`, this tells a missing bucket from a missing path, and raises."""
        if self.listing:
            return self.key in self.listing.names
        with self._request() as client:
            return any(client.list(self._text, chunk_size=1)) or not self.name

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_symlink(self) -> bool:
        return False

    def read_bytes(self) -> bytes:
        return self.read_version()[0]

    def read_version(self) -> tuple[bytes, dict[str, str]]:
        """The content, and the `mode` with which `write_bytes` replaces just that."""
        options = {"if_match": self.stat().etag} if self.listing else {}
        with self._request() as client:
            found = client.get(self._text, options=options)
            version = {name: value for name in ("e_tag", "version") if (value := found.meta[name])}
            return bytes(found.bytes()), version

    def read_range(self, offset: int, size: int, version: Stat) -> np.ndarray:
        """Bytes of one version of the object, in one request."""
        options = {"range": (offset, offset + size), "if_match": version.etag}
        with self._request() as client:
            return np.frombuffer(client.get(self._text, options=options).bytes(), np.uint8)

    def read_into(self, target: np.ndarray, offset: int, version: Stat) -> None:
        """Fills an array of bytes, over several connections."""

        def read(start: int) -> None:
            part = target[start : start + RANGE_BYTES]
            part[:] = self.read_range(offset + start, len(part), version)

        _each(read, range(0, len(target), RANGE_BYTES))

    def open(self, mode: str) -> BinaryIO:
        if mode != "rb":
            raise ValueError(f"an object opens only with the mode 'rb', got {mode!r}.")
        return io.BufferedReader(_Reader(self), 32 << 10)

    def write_bytes(self, data: bytes, mode: Any = "overwrite") -> None:
        """The object appears whole or not at all. `mode` may be `"create"`, or a version to replace."""
        with self._request() as client:
            client.put(self._text, data, mode=mode, attributes=_ATTRIBUTES)

    def upload(self, arrays: Iterable[np.ndarray], size: int) -> None:
        """Writes arrays of `size` bytes in all, straight from their memory."""
        step = max(_PART_BYTES, -(-size // _MAX_PARTS))
        parts = (data[start : start + step].data for data in arrays for start in range(0, len(data), step))
        if size <= step:
            return self.write_bytes(b"".join(parts))
        with self._request() as client:
            _thread.is_uploading = True
            try:
                client.put(self._text, parts, chunk_size=step, attributes=_ATTRIBUTES)
            finally:
                _thread.is_uploading = False

    def replace(self, target: Any) -> None:
        """A copy and a deletion. As with a rename, whoever deletes this object first keeps it from arriving."""
        try:
            version = self.stat()
            self._confirm()
            if version.st_size > _MAX_COPY_BYTES:
                target.upload(self._stream(version), version.st_size)
            else:
                with self._request(patient=version.st_size > _PART_BYTES) as client:
                    client.copy(self._text, target._text)
        except FileNotFoundError:
            self._confirm()  # If the lock was lost, that is the cause.
            raise
        self._delete([self._text])

    def _stream(self, version: Stat) -> Iterator[np.ndarray]:
        for start in range(0, version.st_size, CONNECTIONS * RANGE_BYTES):
            data = np.empty(min(CONNECTIONS * RANGE_BYTES, version.st_size - start), np.uint8)
            self.read_into(data, start, version)
            yield data
        _each(BucketPath._confirm, [self])

    def delete(self, names: Sequence[str]) -> None:
        """Deletes those of these files of the folder that exist."""
        if names:
            self._confirm()
            self._delete([(self / name)._text for name in names])

    def delete_all(self) -> None:
        self.delete([key.relative_to(self.key).as_posix() for key in self._listing().files])

    def _delete(self, keys: list[str]) -> None:
        try:
            with self._request() as client:
                client.delete(keys)
        except FileNotFoundError:  # Cloud Storage stops at one that is missing.
            for key in keys if len(keys) > 1 else ():
                self._delete([key])

    def _confirm(self) -> None:
        if self.guard:
            self.guard.confirm()


class _Reader(io.RawIOBase):
    """obstore's own reader would go on in a newer version of the object, and raise its own errors."""

    def __init__(self, path: BucketPath) -> None:
        self._path, self._version, self._position = path, path.stat(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._version.st_size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        # One range needs no thread, which a save that outlives the main thread could not start.
        size = min(RANGE_BYTES, max(0, self._version.st_size - self._position))
        target = np.frombuffer(buffer, np.uint8)[:size]
        self._path.read_into(target, self._position, self._version)
        self._position += len(target)
        return len(target)
