"""Products in half precision whose weight's gradient is summed over devices in float32.

XLA adds up the devices' parts of a product in the dtype of its result, and so would round at each device. The weight
is still narrowed before it is gathered.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from funcnn.core.placement import is_staging, mesh_of
from funcnn.core.split import current_split
from funcnn.ops.dispatch import kernel
from funcnn.ops.linear import linear


def is_half_on_mesh(x: Array, weight: Array) -> bool:
    """Whether `weight` may be differentiated, in a half-precision product with `x` on several devices."""
    is_half = isinstance(weight, jax.core.Tracer) and x.dtype.itemsize == 2 and weight.dtype.itemsize <= 4
    return is_half and max(mesh_of(x).size, mesh_of(weight).size) > 1


@jax.custom_jvp
def standing_for(narrow: Array, wide: Array) -> Array:
    """The value of `narrow`, with the derivative of `wide`."""
    return narrow


standing_for.defjvp(lambda arrays, slopes: (standing_for(*arrays), slopes[1].astype(arrays[0].dtype)))


@kernel
def wide_linear(x: Array, weight: Array, bias: Array | None) -> Array:
    """`linear` in the dtype of `x`."""
    return narrowed_linear(x, weight, bias, lax.stop_gradient(weight).astype(x.dtype))


@jax.custom_jvp
def narrowed_linear(x: Array, weight: Array, bias: Array | None, narrow: Array) -> Array:
    """`wide_linear`, given the weight's values in the dtype of `x`. `weight` itself is never read."""
    return linear(x, narrow, bias)


@partial(narrowed_linear.defjvp, symbolic_zeros=True)
def _narrowed_linear_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, weight, bias, narrow = primals
    moving = {i: t for i, t in enumerate(tangents[:3]) if not isinstance(t, SymbolicZero | None)}
    change = moving.pop(1, None)

    def of_the_others(others: dict[int, Array]) -> Array:
        return linear(others.get(0, x), standing_for(narrow, weight), others.get(2, bias))

    if not moving:
        return of_the_others({}), _widened_product(x, change)
    y, tangent = jax.jvp(of_the_others, ({i: primals[i] for i in moving},), (moving,))
    return y, tangent if change is None else tangent + _widened_product(x, change)


def _widened_product(x: Array, change: Any) -> Array:
    """`x @ change.T`. Its transpose multiplies values that half precision holds, and leaves the result wide."""
    wide = change.astype(jnp.float32)
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if x.dtype == jnp.bfloat16 else "default"
    y = jnp.tensordot(x, wide, (-1, -1), precision=precision, preferred_element_type=jnp.float32)
    return y.astype(x.dtype)


def wide_matmul(a: Array, b: Array) -> Array:
    """`a @ b` of one dtype, where a matrix `b` may be a weight."""
    is_weight = b.ndim == 2 and jnp.issubdtype(a.dtype, jnp.floating) and is_half_on_mesh(a, b)
    return wide_linear(a, b.T, None) if is_weight else a @ b


def wide_rows(look_up: Callable[[Array, Array], Array], table: Array, ids: Array) -> Array:
    """`look_up(table, ids)`. The rows travel in the table's dtype, and their gradients add up in float32."""
    if table.dtype not in (jnp.float16, jnp.bfloat16) or max(mesh_of(table).size, mesh_of(ids).size) < 2:
        return look_up(table, ids)

    @jax.custom_jvp
    def rows(table: Array, ids: Array) -> Array:
        return look_up(table, ids)

    rows.defjvps(lambda change, y, _, ids: look_up(change.astype(jnp.float32), ids).astype(y.dtype), None)
    return rows(table, ids)


def on_own_rows(product: Callable[[Array, Array], Array], x: Array, weight: Array) -> Array:
    """`product(x, weight)` in the dtype of `x`, for one that cannot give a wide gradient, such as a convolution.

    Each device narrows the weight for its own rows, so it widens its part of the gradient before the sum.
    """
    split = current_split() if is_half_on_mesh(x, weight) and is_staging() else None
    if split is None or not split.batch or not isinstance(x.shape[0], int) or x.shape[0] % split.ways:
        return product(x, weight.astype(x.dtype))
    rows = split.rows.spec

    @jax.shard_map(
        mesh=split.mesh, in_specs=(rows, PartitionSpec()), out_specs=rows, axis_names={*split.batch}
    )
    def each(x: Array, weight: Array) -> Array:
        return product(x, lax.pcast(weight.astype(jnp.float32), split.batch, to="varying").astype(x.dtype))

    return each(x, weight)
