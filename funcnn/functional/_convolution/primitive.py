"""A convolution and its two gradients as one JAX primitive.

The fastest form of a gradient is rarely the transpose of the fastest forward form. `jax.custom_vjp` could say
so, but it gives up forward mode. The three bilinear maps are closed under differentiation, transposition and
batching, so as a primitive they keep every transform, and each picks its form when it is lowered.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from funcnn.functional._convolution import cpu, native
from funcnn.functional._convolution.geometry import Geometry, Role, others
from funcnn.functional._layout import keepable, note_convolution
from funcnn.functional._primitives import has_explicit_sharding, lowering, matmul_precision, primitive

_primitive = primitive("funcnn_convolution", lambda a, b, result, geometry, **_: geometry.shape(result, a, b))


def convolution(result: Role, geometry: Geometry, a: Array, b: Array) -> Array:
    """`result` from the other two of input, weight and output: channels first, batched, and of one dtype."""
    if has_explicit_sharding(a, b):
        return native.compute(result, geometry, a, b)
    # Inside `shard_map`, operands must vary over the same mesh axes.
    first, second = (jax.typeof(x).manual_axis_type.varying for x in (a, b))
    a, b = _varying(a, second - first), _varying(b, first - second)
    y = _primitive.bind(a, b, result=result, geometry=geometry, precision=matmul_precision(), backward=False)
    note_convolution(y)
    return keepable(y)


def _varying(x: Array, axes: frozenset[str]) -> Array:
    return lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x


def _transpose(
    cotangent: Any, a: Any, b: Any, *, result: Role, backward: bool, **params: Any
) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    unknown = 0 if ad.is_undefined_primal(a) else 1
    wanted = others(result)[unknown]
    arrays = dict(zip(others(result), (a, b), strict=True)) | {result: cotangent}
    gradient = _primitive.bind(
        *(arrays[role] for role in others(wanted)), result=wanted, backward=True, **params
    )
    return [gradient, None] if unknown == 0 else [None, gradient]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, result: Role, geometry: Geometry, **params: Any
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
    joined = _primitive.bind(*(join(*entry) for entry in mapped), result=result, geometry=geometry, **params)
    return joined.reshape(*shape[:axis], count, *shape[axis:]), axis


def _on_accelerator(result: Role, geometry: Geometry, a: Array, b: Array) -> Array:
    """The native form, unless XLA would partition it wrongly.

    Before jax 0.12.1, it sums a grouped weight gradient over mesh axes that only replicate the batch, too.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in (a, b))
    several_axes = any(sum(mesh.shape[axis] > 1 for axis in mesh.auto_axes) > 1 for mesh in meshes)
    wrong = result == "weight" and geometry.groups > 1 and several_axes and jax.__version_info__ < (0, 12, 1)
    return (cpu if wrong else native).compute(result, geometry, a, b)


def _lowered(compute: Callable[..., Array], alone: bool = False) -> Callable[..., Array]:
    def lowered(
        a: Array, b: Array, *, result: Role, geometry: Geometry, precision: str | None, backward: bool
    ) -> Array:
        if 0 in a.shape + b.shape:
            return lax.full_like(a, 0, shape=geometry.shape(result, a.shape, b.shape))
        with jax.default_matmul_precision(precision):
            form = partial(compute, alone=True, backward=backward) if alone else compute
            return form(result, geometry, a, b)

    return lowered


ad.defjvp(
    _primitive,
    lambda tangent, a, b, **params: _primitive.bind(tangent, b, **params),
    lambda tangent, a, b, **params: _primitive.bind(a, tangent, **params),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_lowered(_on_accelerator), multiple_results=False))
mlir.register_lowering(
    _primitive, lowering(_lowered(cpu.compute, alone=True), _lowered(cpu.compute)), platform="cpu"
)
