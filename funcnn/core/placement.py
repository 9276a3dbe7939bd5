"""What the core must know of meshes: pickling, Explicit axes, and where gradients and activations go."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# `jax.jit` keys its caches on a user context, so a function traced inside a step is traced again outside it.
_batch = jax.make_user_context(None)


class Portable:
    """Pickles a `NamedSharding` by its devices' ids, because devices do not pickle."""

    def __init__(self, sharding: NamedSharding) -> None:
        self.sharding = sharding

    def __reduce__(self) -> tuple[Any, ...]:
        mesh: Any = self.sharding.mesh
        platform = mesh.devices.flat[0].platform
        return _on_devices, (platform, mesh.device_ids, mesh.axis_names, mesh.axis_types, self.sharding.spec)


def _on_devices(platform: str, ids: np.ndarray, names: Any, types: Any, spec: Any) -> NamedSharding:
    devices = {device.id: device for device in jax.devices(platform)}
    if missing := sorted(set(ids.ravel().tolist()) - devices.keys()):
        raise ValueError(
            f"this model was split over {platform} devices {missing}, which are not here. Pickle the plain "
            "model, and call fn.sharding.parallelize after loading it."
        )
    grid = np.array([devices[index] for index in ids.flat]).reshape(ids.shape)
    return NamedSharding(Mesh(grid, names, axis_types=types), spec)


def copied(value: Any) -> Any:
    """`value`, or a copy if it is a NumPy array. JAX reads one after the call that took it has returned."""
    return value.copy() if isinstance(value, np.ndarray) else value


def snapshot(tree: Any) -> Any:
    """`tree` with a copy of each NumPy array."""
    return jax.tree.map(copied, tree)


def put(array: Any, sharding: Any) -> Any:
    """`jax.device_put` that takes abstract arrays too, and spreads any local array over several processes."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    local = isinstance(array, Array) and not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    if not local or sharding is None or sharding.is_fully_addressable:
        return jax.device_put(snapshot(array), sharding)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array), sharding)


def check_auto_axes(*trees: Any) -> None:
    """Raises if the context or an array has Explicit mesh axes, under which most operations need annotations."""
    meshes = {"the jax.set_mesh context has": jax.sharding.get_abstract_mesh()}
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, jax.Array) and (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            meshes["an array has"] = mesh
    for holder, mesh in meshes.items():
        if mesh.explicit_axes:
            raise ValueError(
                f"{holder} the Explicit mesh axes {mesh.explicit_axes}, as jax.make_mesh makes them, and funcnn "
                "needs Auto axes. With plan = fn.sharding.Plan(mesh), place arrays by plan.shard and "
                "plan.shard_batch, and leave out jax.set_mesh or give it plan.mesh."
            )


def placing_gradient(param: Any) -> Any:
    """`param`, such that on a mesh its gradient is placed as it is. Left alone, XLA replicates gradients."""
    if not isinstance(param, jax.core.Tracer) or not jnp.issubdtype(param.dtype, jnp.floating):
        return param
    mesh = jax.typeof(param).sharding.mesh
    return _anchored(param) if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes) else param


@jax.custom_jvp
def _anchored(param: Array) -> Array:
    return param


@_anchored.defjvp
def _anchored_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # A traced array does not tell its placement, but XLA places the operands of an elementwise operation
    # alike. So the tangent meets the parameter in one, whose condition never holds.
    (param,), (tangent,) = primals, tangents
    return param, jnp.where(jnp.isnan(param) & jnp.isinf(param), 0, tangent)


def batch_split(rows: NamedSharding | None, size: int) -> AbstractContextManager[Any]:
    """While tracing within this, layers keep a batch of `size` split as `rows` says, unless that is None.

    FSDP splits weights and the batch over one axis. Without being told which of the two must give way, XLA
    often moves the activations instead of gathering the weights.
    """
    return _batch(None if rows is None else (rows, size))


def keep_batch_split(value: Any) -> Any:
    """A layer's input, held to the placement of `batch_split` if one of its dimensions looks like the batch.

    A wrong guess costs traffic, and changes no value.
    """
    batch = _batch.value
    if (
        batch is None
        or not isinstance(value, jax.core.Tracer)
        or jax.sharding.get_abstract_mesh().manual_axes
    ):
        return value
    rows, size = batch
    flattened = value.ndim == 2 and value.shape[0] % size == 0
    if not flattened and size not in value.shape[:2]:
        return value
    spec = [PartitionSpec.UNCONSTRAINED] * value.ndim
    spec[0 if flattened else value.shape.index(size)] = rows.spec[0]
    return jax.lax.with_sharding_constraint(value, rows.update(spec=PartitionSpec(*spec)))
