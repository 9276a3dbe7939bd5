"""What the core must know of meshes: pickling, placing arrays, and where gradients go."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, Sharding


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


def sharding_of(leaf: Any) -> Sharding | None:
    """The placement that an array, or an abstract one, is committed to."""
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", True):
        return None
    return getattr(leaf, "sharding", None)


def is_deleted(tree: Any) -> bool:
    """Whether an array of `tree` has lost its memory, as one does that is donated."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, Array) and not isinstance(x, jax.core.Tracer))
    return any(array.is_deleted() for array in arrays)


def check_alive(tree: Any, what: str) -> None:
    """Raises, in place of JAX's bare "Array has been deleted", if a step has used up an array of `tree`."""
    if is_deleted(tree):
        raise ValueError(
            f"{what} was donated: an earlier step used up this run. Go on with the one that it returned, "
            "run, metrics = step(run, batch), and read that one's arrays. To keep some across a step, copy them "
            "first: jax.tree.map(jnp.copy, run.params)."
        )


def mesh_of(array: Any) -> Any:
    """The abstract mesh in the type of an array, which a traced one has too. Off a mesh it is empty."""
    return jax.typeof(array).sharding.mesh


def is_staging() -> bool:
    """Whether operations are being collected into a program, and do not run as they come."""
    return isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)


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


def placing_gradient(param: Any) -> Any:
    """`param`, such that on a mesh its gradient is placed as it is. Left alone, XLA replicates gradients."""
    if not isinstance(param, jax.core.Tracer) or not jnp.issubdtype(param.dtype, jnp.floating):
        return param
    mesh = mesh_of(param)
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
