"""A grouped convolution's weight gradient for the meshes on which XLA partitions its own wrongly."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import product_precision
from funcnn.kernels import compat
from funcnn.ops.convolution import Geometry, Role, convolution
from funcnn.ops.windows import span


def _by_taps(a: Array, b: Array, *, result: Role, geometry: Geometry) -> Array:
    if result != "weight":
        return convolution.reference(a, b, result=result, geometry=geometry)
    axes, shape = geometry.axes, geometry.shape(result, a.shape, b.shape)
    padded = lax.pad(a, jnp.zeros((), a.dtype), [(0, 0, 0), (0, 0, 0), *((*axis.sides, 0) for axis in axes)])
    x, y = (
        z.reshape(z.shape[0], geometry.groups, z.shape[1] // geometry.groups, *z.shape[2:])
        for z in (padded, b)
    )
    windows = [
        [slice(start, start + span(axis.outputs, axis.stride), axis.stride) for start in starts]
        for axis in axes
        for starts in [range(0, axis.kernel * axis.dilation, axis.dilation)]
    ]
    product = partial(jnp.einsum, "ngo...,ngi...->goi", precision=product_precision(a.dtype))
    taps = [product(y, x[..., *window]) for window in itertools.product(*windows)]
    return jnp.stack(taps, -1).reshape(shape)


def _is_needed(a: Array, b: Array, *, result: Role, geometry: Geometry) -> bool:
    meshes = (jax.typeof(x).sharding.mesh for x in (a, b))
    several_axes = any(
        sum(n > 1 for axis, n in m.shape.items() if axis not in m.manual_axes) > 1 for m in meshes
    )
    return geometry.groups > 1 and several_axes and not compat.PARTITIONS_GROUPED_GRADIENTS


for _platform in ("cpu", "cuda", "tpu"):
    convolution.register(_platform, forward=_by_taps, when=_is_needed, essential=True)
