"""Rectangular parts of an array, each written as one `(start, stop)` pair an axis."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

Box = tuple[tuple[int, int], ...]


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    """The box of a shard's index. Slices cannot be hashed before Python 3.12, and may be open-ended."""
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def box_at(start: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple((first, first + size) for first, size in zip(start, shape, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def union(boxes: Collection[Box]) -> Box | None:
    """The box that these disjoint ones make up, if they leave no gap in it."""
    hull = tuple((min(spans)[0], max(spans)[1]) for spans in zip(*boxes, strict=True))
    return hull if math.prod(box_shape(hull)) == sum(math.prod(box_shape(box)) for box in boxes) else None


def within(part: Box, outer: Box) -> tuple:
    """The index of `part` in an array that holds `outer`. It always gives a view, also of a scalar."""
    pairs = zip(part, outer, strict=True)
    return (*(slice(start - first, stop - first) for (start, stop), (first, _) in pairs), ...)


def block_shape(shape: Sequence[int], limit: int) -> list[int]:
    """The largest block of at most `limit` elements that is contiguous in a row-major array."""
    block: list[int] = []
    for size in reversed(shape):
        block.insert(0, max(1, min(size, limit)))
        limit //= max(1, size)
    return block


def blocks(box: Box, block: Sequence[int]) -> Iterator[Box]:
    """`box` cut into blocks, in row-major order. The last along an axis may be shorter."""
    axes = [
        [(first, min(first + size, stop)) for first in range(start, stop, size)]
        for (start, stop), size in zip(box, block, strict=True)
    ]
    return itertools.product(*axes)


def tile(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether `boxes` are the cells of a grid that covers an array of `shape` exactly."""
    if math.prod(shape) == 0:
        return not boxes
    cells = 1
    for axis, size in enumerate(shape):
        ranges = sorted({box[axis] for box in boxes})
        if [0, *(stop for _, stop in ranges)] != [*(start for start, _ in ranges), size]:
            return False
        cells *= len(ranges)
    return len(set(boxes)) == len(boxes) == cells
