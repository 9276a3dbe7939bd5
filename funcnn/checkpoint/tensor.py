"""A tensor that stays in its file until a slice of it is asked for."""

import dataclasses
import math
import mmap
from typing import Any, cast

import numpy as np

from funcnn.checkpoint.bucket import BucketPath, Stat
from funcnn.checkpoint.checksums import Checksums
from funcnn.checkpoint.files import CheckpointError, Identity, Location, identity, require_file
from funcnn.checkpoint.uncached import read_uncached
from funcnn.core.memory import aligned_zeros


def aligned_copy(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A contiguous copy of `array` that a CPU device can adopt."""
    copy = aligned_zeros(array.shape, array.dtype if dtype is None else np.dtype(dtype))
    np.copyto(copy, array, casting="unsafe")
    return copy


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of `array` in row-major order: a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


@dataclasses.dataclass(frozen=True, repr=False)
class FileTensor:
    """A tensor in a file. Indexing reads those elements alone, into a numpy array of their own."""

    path: Location
    version: Identity
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    checksums: Checksums | None = dataclasses.field(default=None, compare=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_remote(self) -> bool:
        """Whether reading the same bytes again costs as much again, for want of a page cache."""
        return isinstance(self.path, BucketPath)

    @property
    def T(self) -> "FileTensor":
        """The transpose, still unread."""
        return dataclasses.replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __repr__(self) -> str:
        return f"FileTensor({self.dtype.name}{list(self.shape)} in {self.path.name})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor in a file cannot be read without a copy")
        return self[...] if dtype is None else self[...].astype(dtype, copy=False)

    def __getitem__(self, index: Any) -> np.ndarray:
        if self.size == 0:
            return np.empty(self.shape, self.dtype)[index]
        span = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        data = self._map(span + self.dtype.itemsize)

        def fetch(first: int, last: int) -> np.ndarray:
            if self.is_remote and first < last:
                self.read_into(data[first:last], first)
            return data[first:last]

        whole = np.ndarray(self.shape, self.dtype, data, 0, self.strides)
        part = np.asarray(whole[index])
        if part.size == 0:
            return aligned_copy(part)
        is_view = np.may_share_memory(part, whole)
        bounds = np.lib.array_utils.byte_bounds(part if is_view else whole)
        start, stop = (address - whole.ctypes.data for address in bounds)
        if is_view and part.flags.c_contiguous:
            # One read is faster than a page fault for every few pages, and keeps them out of this process.
            result = aligned_zeros(part.shape, self.dtype)
            self.read_into(result, start)
            copy = as_bytes(result)
        else:
            copy = fetch(start, stop)
            result = aligned_copy(np.asarray(whole[index]) if self.is_remote else part)
        if self.checksums is not None:
            self.checksums.check(copy, start, len(data), fetch)
        return result

    def _map(self, size: int) -> np.ndarray:
        """The tensor's bytes. For an object it is only room for them, which takes no memory until it is filled."""
        if isinstance(self.path, BucketPath):
            return np.zeros(size, np.uint8)
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        self._check_unchanged()
        with open(self.path, "rb") as file:
            mapped = mmap.mmap(
                file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=self.offset - skipped
            )
        self._check_unchanged()
        return np.frombuffer(mapped, np.uint8, offset=skipped)

    def read_into(self, target: np.ndarray, start: int, once: bool = False) -> None:
        """Fills a contiguous array with the bytes that lie `start` bytes into the tensor.

        `once` says that nothing will read them again, so they need not enter the page cache.
        """
        target = as_bytes(target)
        if isinstance(self.path, BucketPath):
            try:
                return self.path.read_into(target, self.offset + start, cast(Stat, self.version))
            except FileNotFoundError:
                raise self._changed() from None
        self._check_unchanged()
        if not (once and read_uncached(self.path, self.offset + start, target)):
            with open(self.path, "rb") as file:
                file.seek(self.offset + start)
                file.readinto(target.data)
        self._check_unchanged()

    def download(self, start: int, size: int) -> np.ndarray:
        """A few megabytes of a tensor in a bucket, in the memory in which they arrived."""
        try:
            return cast(BucketPath, self.path).read_range(self.offset + start, size, cast(Stat, self.version))
        except FileNotFoundError:
            raise self._changed() from None

    def _check_unchanged(self) -> None:
        if identity(require_file(self.path)) != self.version:
            raise self._changed()

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path}: the file has changed since it was opened. Read it again.")
