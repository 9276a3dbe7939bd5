"""Stored forms of one dimension of a weight, which let devices split it: padded, or fused from parts.

Reading such a weight's logical array would move data between devices, so `Linear` and `Embedding` compute
on the stored array and put their result in logical order.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from funcnn.core import Module, stored
from funcnn.core.forms import Encoded, Layout, Region, Shape

# Most mesh sizes divide this, so the shape of a padded vocabulary seldom depends on the mesh.
VOCABULARY_MULTIPLE = 128


def laid_out(module: Module, name: str) -> Array:
    """A bound module's leaf, decoded but still in its layout."""
    leaf = stored(module, name)
    return leaf.dequantize() if isinstance(leaf, Encoded) else leaf


def _with(items: tuple[Any, ...], start: int, count: int, *new: Any) -> tuple[Any, ...]:
    """`items` with `new` in place of `count` entries."""
    return (*items[:start], *new, *items[start + count :])


def _cut(array: Any, axis: int, start: int, stop: int) -> Any:
    return array[(*[slice(None)] * axis, slice(start, stop))]


@dataclass(frozen=True)
class AxisLayout(Layout):
    """A layout that changes the logical dimension `axis` alone."""

    axis: int

    def stored_spec(self, spec: tuple[Any, ...]) -> tuple[Any, ...]:
        """The entries of a `PartitionSpec` for the stored dimensions, from those for the logical ones."""
        return spec

    def arrange(self, stored: Array) -> Array:
        """The stored array with the logical number of dimensions, made without moving data."""
        return stored

    @abstractmethod
    def restore(self, output: Array, size: int) -> Array:
        """Brings the last dimension of `output` from the order of `arrange` to `size` logical entries."""


@dataclass(frozen=True)
class Padded(AxisLayout):
    """Zeros after the end of `axis`, up to `size`."""

    size: int

    def shape(self, logical: Shape) -> Shape:
        return _with(logical, self.axis, 1, self.size)

    def pieces(self, logical: Shape, region: Region) -> Iterator[tuple[Region, Region]]:
        start, stop = region[self.axis].start, min(region[self.axis].stop, logical[self.axis])
        if start < stop:
            filled = _with(region, self.axis, 1, slice(start, stop))
            yield filled, filled

    def pack(self, logical: Array) -> Array:
        extra = self.size - logical.shape[self.axis]
        return jnp.pad(logical, _with(((0, 0),) * logical.ndim, self.axis, 1, (0, extra)))

    def unpack(self, stored: Any, logical: Shape) -> Any:
        return _cut(stored, self.axis, 0, logical[self.axis])

    def restore(self, output: Array, size: int) -> Array:
        return output[..., :size]


@dataclass(frozen=True)
class Fused(AxisLayout):
    """`axis` joins several `parts`, such as query, key and value, and each must split by itself.

    It is stored as two dimensions, `(bands, groups)`, where `groups` is the greatest common divisor of the
    parts. A part of `k * groups` entries takes `k` bands, and group `g` holds its entries `g * k` to
    `(g + 1) * k`. So splitting the groups over any number of devices gives each an unbroken run of every
    part. Equal parts are simply stacked. `shards` only sets the order of `arrange`.
    """

    parts: tuple[int, ...]
    shards: int

    @property
    def groups(self) -> int:
        return math.gcd(*self.parts)

    def _bands(self) -> list[tuple[int, int]]:
        """Each part's first band and the one after its last."""
        edges = itertools.accumulate((part // self.groups for part in self.parts), initial=0)
        return list(itertools.pairwise(edges))

    def shape(self, logical: Shape) -> Shape:
        return _with(logical, self.axis, 1, sum(self.parts) // self.groups, self.groups)

    def axes(self, dimension: int) -> tuple[int, ...]:
        return (
            (dimension, dimension + 1) if dimension == self.axis else (dimension + (dimension > self.axis),)
        )

    def stored_spec(self, spec: tuple[Any, ...]) -> tuple[Any, ...]:
        return _with(spec, self.axis, 0, None)

    def pieces(self, logical: Shape, region: Region) -> Iterator[tuple[Region, Region]]:
        bands, groups = region[self.axis : self.axis + 2]
        for first, last in self._bands():
            low, high, width = max(first, bands.start), min(last, bands.stop), last - first
            if low >= high:
                continue
            # A part of several bands is stored transposed, so only one group of it is a run in both arrays.
            runs = [groups] if width == 1 else [slice(g, g + 1) for g in range(groups.start, groups.stop)]
            for run in runs:
                start = first * self.groups + run.start * width + low - first
                source = slice(start, start + (run.stop - run.start) * (high - low))
                yield _with(region, self.axis, 2, slice(low, high), run), _with(region, self.axis, 2, source)

    def pack(self, logical: Array) -> Array:
        bands = [
            _cut(logical, self.axis, first * self.groups, last * self.groups)
            .reshape(_with(logical.shape, self.axis, 1, self.groups, last - first))
            .swapaxes(self.axis, self.axis + 1)
            for first, last in self._bands()
        ]
        return jnp.concatenate(bands, self.axis)

    def unpack(self, stored: Any, logical: Shape) -> Any:
        parts = [
            _cut(stored, self.axis, *band)
            .swapaxes(self.axis, self.axis + 1)
            .reshape(_with(logical, self.axis, 1, size))
            for band, size in zip(self._bands(), self.parts, strict=True)
        ]
        return stored.__array_namespace__().concatenate(parts, self.axis)

    def split_rows(self, matrix: Array) -> list[Array]:
        """The parts of the rows of a replicated matrix. Plain slices would make XLA split and shuffle it."""
        bands = matrix.reshape(-1, self.groups, matrix.shape[1])
        return [bands[first:last].reshape(-1, matrix.shape[1]) for first, last in self._bands()]

    def arrange(self, stored: Array) -> Array:
        split = stored.reshape(_with(stored.shape, self.axis + 1, 1, self.shards, self.groups // self.shards))
        by_shard = split.swapaxes(self.axis, self.axis + 1)
        return by_shard.reshape(_with(stored.shape, self.axis, 2, sum(self.parts)))

    def restore(self, output: Array, size: int) -> Array:
        leading = output.shape[:-1]
        by_shard = output.reshape(*leading, self.shards, size // self.groups, self.groups // self.shards)
        parts = [
            by_shard[..., first:last, :].swapaxes(-1, -2).reshape(*leading, part)
            for (first, last), part in zip(self._bands(), self.parts, strict=True)
        ]
        # No sharding describes this array. It costs nothing only because XLA cancels the caller's split
        # against the concatenation before it partitions the program, so no operation may come after it.
        return jnp.concatenate(parts, -1)
