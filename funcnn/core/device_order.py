"""A batch's tokens as one dimension, in which each device's stay together though the sequence is split."""

from typing import NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from funcnn.core.split import Split, current_split


class DeviceOrder(NamedTuple):
    """From `(batch, length, ...)` to `(batch * length, ...)` and back, with no traffic.

    Attributes:
        split: None unless several rows have a split sequence, and both divide. Else the order is a plain reshape's.
    """

    batch: int
    length: int
    split: Split | None

    @classmethod
    def of(cls, batch: int, length: int) -> "DeviceOrder":
        """The order for the call that is running."""
        split = current_split()
        if split is None or batch == 1 or split.context is None or not split.held:
            return cls(batch, length, None)
        even = batch % split.ways == 0 and length % split.mesh.shape[split.context] == 0
        return cls(batch, length, split if even else None)

    def joined(self, x: Array) -> Array:
        rest = x.shape[2:]
        if self.split is not None:
            rows, columns = self._parts(self.split)
            x = x.reshape(*rows, *columns, *rest).swapaxes(1, 2)
        return self._held(x.reshape(self.batch * self.length, *rest))

    def parted(self, x: Array) -> Array:
        rest = x.shape[1:]
        if self.split is not None:
            rows, columns = self._parts(self.split)
            x = self._held(x).reshape(rows[0], columns[0], rows[1], columns[1], *rest).swapaxes(1, 2)
        return x.reshape(self.batch, self.length, *rest)

    def _parts(self, split: Split) -> tuple[tuple[int, int], tuple[int, int]]:
        """For each dimension, the number of its parts and their size."""
        ways = split.mesh.shape[split.context]
        return (split.ways, self.batch // split.ways), (ways, self.length // ways)

    def _held(self, x: Array) -> Array:
        if self.split is None or not isinstance(x, jax.core.Tracer):
            return x
        axes = (*self.split.batch, self.split.context)
        spec = PartitionSpec(axes, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.split.mesh, spec))
