"""Checksums in a safetensors file's metadata: one for the header, and one for each block of each tensor.

Other tools change a file's tensors and keep its metadata, and the result is not damaged. They all parse the
header and print it anew, which drops the spaces that follow the checksums' key here. So the checksums count
only while those spaces are there. No single flipped bit takes them away and leaves valid JSON.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from funcnn.checkpoint.files import CheckpointError, Location

BLOCK_BYTES = 1 << 20

_OPENING = b'{"__metadata__":{"format":"pt","funcnn.crc32'
_SPACES = b'"   :"'
_START = len(_OPENING + _SPACES)


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def block_sums(data: np.ndarray) -> list[int]:
    """The CRC-32 of each block of a tensor's bytes."""
    return [zlib.crc32(data[start : start + BLOCK_BYTES].data) for start in range(0, len(data), BLOCK_BYTES)]


def sealed_header(entries: Mapping[str, Any], metadata: Mapping[str, str], sums: Iterable[int]) -> bytes:
    """A header with these tensors and checksums. Its length does not depend on their values."""
    digits = "".join(f"{value:08x}" for value in sums)
    header = {"__metadata__": {"format": "pt", "funcnn.crc32": digits, **metadata}, **entries}
    rest = json.dumps(header, separators=(",", ":")).encode().removeprefix(_OPENING + b'":"')
    rest += b" " * (-(_START + len(rest)) % 8)
    return b"%s%08x%s" % (_OPENING + _SPACES, zlib.crc32(_OPENING + _SPACES + rest), rest)


def read_sums(path: Location, header: bytes, sizes: Sequence[int]) -> list[Sequence[int]] | None:
    """The checksums of tensors of these sizes, in the file's order. None if the file has none that count."""
    if not header.startswith(_SPACES, len(_OPENING)):
        return None
    own, rest = header[_START : _START + 8], header[_START + 8 :]
    digits = rest.partition(b'"')[0]
    length = 8 * sum(map(block_count, sizes))
    intact = own == b"%08x" % zlib.crc32(header[:_START] + rest)
    if not intact or len(digits) != length or not re.fullmatch(rb"[0-9a-f]*", digits):
        raise CheckpointError(f"{path}: the header's checksum does not match, so the file is damaged.")
    values = (int(digits[start : start + 8], 16) for start in range(0, length, 8))
    return [[next(values) for _ in range(block_count(size))] for size in sizes]


class Checksums:
    """One tensor's checksums. Each block is checked the first time that any of it is read."""

    def __init__(self, path: Location, name: str, sums: Sequence[int]) -> None:
        self._path, self._name, self._sums = path, name, sums
        self._checked: set[int] = set()

    def check(self, copy: np.ndarray, start: int, size: int, fetch: Callable[[int, int], np.ndarray]) -> None:
        """Checks the blocks that `copy` overlaps. It lies `start` bytes into a tensor of `size` bytes.

        `fetch` gives a range of those, for the parts of a block that `copy` lacks.
        """
        for block in range(start // BLOCK_BYTES, block_count(start + len(copy))):
            if block in self._checked:
                continue
            first, last = block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, size)
            begin, end = max(first, start), min(last, start + len(copy))
            crc32 = zlib.crc32(fetch(first, begin).data)
            crc32 = zlib.crc32(copy[begin - start : end - start].data, crc32)
            if zlib.crc32(fetch(end, last).data, crc32) != self._sums[block]:
                raise CheckpointError(
                    f"{self._path}: the checksum of {self._name!r:.200} does not match, so the file is "
                    "damaged. Copy or download it again."
                )
            self._checked.add(block)
