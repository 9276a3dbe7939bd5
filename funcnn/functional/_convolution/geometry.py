"""What a convolution and its two gradients have in common."""

import math
from typing import Literal, NamedTuple

from funcnn.ops.windows import Sliding

Role = Literal["input", "weight", "output"]
"""A convolution ties three arrays together, and each is a bilinear function of the other two.

`"output"` is the convolution, `"input"` the transposed convolution, and `"weight"` the weight's gradient.
"""

ROLES: tuple[Role, ...] = ("input", "weight", "output")


def others(result: Role) -> list[Role]:
    """The roles of the two operands that give `result`, in the order they are passed."""
    return [role for role in ROLES if role != result]


class Geometry(NamedTuple):
    """Where the windows lie along each spatial axis, and how many groups the channels form."""

    axes: tuple[Sliding, ...]
    groups: int = 1

    @property
    def size(self) -> tuple[int, ...]:
        """The input's spatial shape."""
        return tuple(axis.size for axis in self.axes)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The output's spatial shape."""
        return tuple(axis.outputs for axis in self.axes)

    @property
    def kernel(self) -> tuple[int, ...]:
        """The weight's spatial shape."""
        return tuple(axis.kernel for axis in self.axes)

    @property
    def taps(self) -> int:
        """How many positions a window has."""
        return math.prod(self.kernel)

    @property
    def strided(self) -> bool:
        """Whether the windows skip positions along any axis."""
        return any(axis.stride > 1 for axis in self.axes)

    def shape(self, result: Role, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
        """The channels-first shape of `result`, from those of the other two."""
        if result == "output":
            return (a[0], b[0], *self.outputs)
        if result == "input":
            return (b[0], a[1] * self.groups, *self.size)
        return (b[1], a[1] // self.groups, *self.kernel)


def reversed_axis(axis: Sliding) -> Sliding:
    """The windows that lead from an unstrided axis's outputs back to its inputs, with the taps reversed."""
    padding = (axis.kernel - 1) * axis.dilation - axis.padding
    return axis._replace(size=axis.outputs, outputs=axis.size, padding=padding)


def reversed_geometry(geometry: Geometry) -> Geometry:
    """`reversed_axis` along every axis."""
    return geometry._replace(axes=tuple(map(reversed_axis, geometry.axes)))


def native_padding(axis: Sliding) -> tuple[int, int]:
    """Of the paddings that give `axis.outputs` windows, the most symmetric: libraries pad only that way."""
    low, least = axis.sides
    return low, min(max(low, least), least + axis.stride - 1)
