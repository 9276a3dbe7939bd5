"""A convolution and its two gradients, with channels first."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from funcnn.core.precision import product_precision
from funcnn.ops.dispatch import Bilinear, kernel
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


def native_padding(axis: Sliding) -> tuple[int, int]:
    """Of the paddings that give `axis.outputs` windows, the most symmetric: libraries pad only that way."""
    low, least = axis.sides
    return low, min(max(low, least), least + axis.stride - 1)


@kernel
def convolution(a: Array, b: Array, *, result: Role, geometry: Geometry) -> Array:
    """`result` from the other two of input, weight and output, which are batched and of one dtype.

    Within each group, `output[n, o, p] = sum(weight[o, i, t] * input[n, i, p * stride + t * dilation - padding])`.
    """

    def convolve(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(
            x,
            w,
            window_strides=[axis.stride for axis in geometry.axes],
            padding=[native_padding(axis) for axis in geometry.axes],
            rhs_dilation=[axis.dilation for axis in geometry.axes],
            feature_group_count=geometry.groups,
            precision=product_precision(x.dtype),
        )

    shape = geometry.shape(result, a.shape, b.shape)
    if 0 in a.shape + b.shape:
        return lax.full_like(a, 0, shape=shape)
    if result == "output":
        return convolve(a, b)
    linear = (lambda x: convolve(x, a)) if result == "input" else (lambda w: convolve(a, w))
    return jax.linear_transpose(linear, lax.full_like(b, 0, shape=shape))(b)[0]


def _transpose(index: int, cotangent: Array, other: Array, *, result: Role, geometry: Geometry) -> Array:
    wanted, known = others(result)[index], others(result)[1 - index]
    arrays = {known: other, result: cotangent}
    return convolution(*(arrays[role] for role in others(wanted)), result=wanted, geometry=geometry)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, result: Role, geometry: Geometry
) -> tuple[Array, int]:
    """The mapped axis joins the batch if one weight serves all of it. Otherwise it multiplies the groups."""
    mapped = list(zip(others(result), operands, dims, strict=True))
    count = next(x.shape[dim] for _, x, dim in mapped if dim is not None)
    shared_weight = any(role == "weight" and dim is None for role, _, dim in mapped)

    def joined_at(role: Role) -> int:
        return 0 if shared_weight or role == "weight" else 1

    def join(role: Role, x: Array, dim: int | None) -> Array:
        if shared_weight and role == "weight":
            return x
        axis = joined_at(role)
        return lax.collapse(jnp.moveaxis(batching.bdim_at_front(x, dim, count), 0, axis), axis, axis + 2)

    a, b = (x.shape if dim is None else x.shape[:dim] + x.shape[dim + 1 :] for _, x, dim in mapped)
    shape, axis = geometry.shape(result, a, b), joined_at(result)
    if not shared_weight:
        geometry = geometry._replace(groups=geometry.groups * max(count, 1))
    joined = convolution(*(join(*entry) for entry in mapped), result=result, geometry=geometry)
    return joined.reshape(*shape[:axis], count, *shape[axis:]), axis


convolution.bilinear = Bilinear(_transpose, _batch)
