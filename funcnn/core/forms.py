"""The stored-form hook: how a leaf can be kept otherwise than `forward` sees it.

A logical array is laid out (padded, say), then encoded (scaled, say), then stacked by each `Scan`
around it. `Slot` composes the three steps, so that nothing else needs to know a form by name.
Subclasses are frozen dataclasses, because models compare, hash and pickle.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from jax import Array

Shape = tuple[int, ...]
Region = tuple[slice, ...]
"""One slice for each dimension, each with an integer start and stop and no step."""


class Layout(ABC):
    """An index map from a logical array to a stored one. Positions that it leaves out hold zeros."""

    @abstractmethod
    def shape(self, logical: Shape) -> Shape:
        """The stored shape."""

    @abstractmethod
    def pieces(self, logical: Shape, region: Region) -> Iterable[tuple[Region, Region]]:
        """The (stored, logical) regions, of equal size, that fill `region` of the stored array."""

    @abstractmethod
    def pack(self, logical: Array) -> Array:
        """The stored array."""

    @abstractmethod
    def unpack(self, stored: Any, logical: Shape) -> Any:
        """The logical array. It uses only indexing and array methods, so NumPy arrays work too."""

    def axes(self, dimension: int) -> tuple[int, ...]:
        """The stored dimensions that hold a logical one."""
        return (dimension,)


class Encoded(ABC):
    """A pytree that stands for one floating-point array, and can give it back without a model."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of the array that it stands for."""

    @abstractmethod
    def dequantize(self) -> Array:
        """The array that it stands for, with any stacked leading dimensions."""


class Encoding(ABC):
    """A change of representation that runs on the device, on one layer's laid-out array."""

    is_coarse: ClassVar[bool] = False
    """Whether encoding would round a small change of the values away."""

    def holds(self, value: object) -> bool:
        """Whether a stored leaf must be taken as it is, since decoding and encoding it again could change it."""
        return False

    @abstractmethod
    def encode(self, array: Array) -> Encoded:
        """The stored pytree."""
