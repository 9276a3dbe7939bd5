"""Tables of positions, with which a gather takes the place of XLA:CPU's slow scatter."""

import math
from typing import NamedTuple

import numpy as np

from funcnn.ops.windows import Adaptive, Sliding


class Joint(NamedTuple):
    """The windows of several axes, along the one axis that they merge into."""

    axes: tuple[Sliding, ...]

    @property
    def size(self) -> int:
        """The merged axis's length."""
        return math.prod(axis.size for axis in self.axes)

    @property
    def kernel(self) -> int:
        """How many taps a window has."""
        return math.prod(axis.kernel for axis in self.axes)

    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """`(outputs, kernel)` positions, and which of them lie in the input."""
        positions, inside = np.zeros((1, 1), int), np.ones((1, 1), bool)
        for axis in self.axes:
            along, valid = axis.taps()
            inside = np.kron(inside, valid)
            positions = (positions[:, None, :, None] * axis.size + along[:, None]).reshape(inside.shape)
        return positions, inside


def sources(axis: Sliding | Adaptive | Joint) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inverse of `axis.taps()`: which windows reach each position, and with which tap.

    Returns:
        Windows, taps, and whether an entry is a real one, each `(most windows at one position, size)`.
    """
    positions, inside = axis.taps()
    order = np.argsort(positions[inside], kind="stable")
    reached = positions[inside][order]
    turn = np.arange(reached.size) - np.searchsorted(reached, reached)
    tables = np.full((2, turn.max(initial=0) + 1, axis.size), -1, np.int32)
    tables[:, turn, reached] = np.stack(np.nonzero(inside))[:, order]
    return tables[0], tables[1], tables[0] >= 0
