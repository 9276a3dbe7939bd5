"""Attention of a sequence that is split over devices, and of arrays on Explicit axes.

The devices trade their parts of the sequence for whole sequences of fewer heads, and trade back afterwards. Each then
has the same work under a causal mask, and runs the kernel that one device would.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from funcnn.core.placement import mesh_of
from funcnn.core.split import axes_in, current_split
from funcnn.ops.attention import attention
from funcnn.ops.attention_masks import Masks, Settings, filled


class _Axes(NamedTuple):
    """The mesh axes that split the dimensions of `(batch, heads, length, size)` arrays."""

    mesh: Any
    batch: tuple[str, ...]
    heads: tuple[str, ...]
    length: tuple[str, ...]

    def ways(self, *axes: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def hold(self, x: Array, traded: bool) -> Array:
        heads, length = (self.heads + self.length, ()) if traded else (self.heads, self.length)
        dims = zip((self.batch, heads, length), x.shape, strict=False)
        spec = PartitionSpec(*(axes if axes and size > 1 else None for axes, size in dims))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))


def split_attention(
    q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, settings: Settings
) -> Array:
    """`attention`, wherever its arrays are."""
    arrays = q, k, v, masks, rng
    if any(mesh_of(x).explicit_axes for x in jax.tree.leaves(arrays)):
        return _explicit(*arrays, settings)
    split = current_split()
    if split is None or split.context is None:
        return attention(*arrays, settings=settings)
    return _on(_Axes(split.mesh, split.batch, axes_in(split.model), (split.context,)), *arrays, settings)


@partial(jax.jit, static_argnames="settings")
def _explicit(q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, settings: Settings) -> Array:
    """The result is split as the queries are, but for its last dimension."""
    arrays = q, k, v, masks, rng
    mesh = next(mesh for mesh in map(mesh_of, jax.tree.leaves(arrays)) if mesh.explicit_axes)
    spec = (*jax.typeof(q).sharding.spec, *[None] * q.ndim)[: q.ndim - 1]
    result = PartitionSpec(*[None] * (max(k.ndim, v.ndim) - q.ndim), *spec)

    def run(q: Array, k: Array, v: Array, masks: Masks, rng: Array | None) -> Array:
        if q.ndim != 4:
            return attention(q, k, v, masks, rng, settings=settings)
        batch, heads, length = map(axes_in, spec)
        return _on(
            _Axes(jax.sharding.get_abstract_mesh(), batch, heads, length), q, k, v, masks, rng, settings
        )

    return jax.sharding.auto_axes(run, out_sharding=NamedSharding(mesh, result))(*arrays)


def _on(
    axes: _Axes, q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, settings: Settings
) -> Array:
    usual = q.ndim == k.ndim == v.ndim == 4 and k.shape[1] == v.shape[1] <= q.shape[1] and k.size > 0
    # A few new tokens leave a cache where it is.
    if usual and axes.length and q.shape[2] >= axes.ways(*axes.length):
        return _traded(axes, settings, q, k, v, masks, rng)
    return attention(q, k, v, masks, rng, settings=settings)


@partial(jax.jit, static_argnums=(0, 1))
def _traded(
    axes: _Axes, settings: Settings, q: Array, k: Array, v: Array, masks: Masks, rng: Array | None
) -> Array:
    ways, heads, groups = axes.ways(*axes.heads, *axes.length), q.shape[1], k.shape[1]
    # Each device needs the keys of its queries, so a key head that several devices use is copied.
    copies = math.lcm(groups, ways) // groups if heads % ways == 0 else heads // groups
    k, v = (jnp.repeat(x, copies, 1) for x in (k, v))
    # Dropout draws by the shape, so its heads stay as they are, and XLA pads them.
    if heads % ways and rng is None:
        q, k, v = (filled(x, ways, 1) for x in (q, k, v))
        masks = jax.tree.map(lambda x: filled(x, ways, -3) if x.shape[-3:-2] > (1,) else x, masks)
    q, k, v = (axes.hold(axes.hold(x, False), True) for x in (q, k, v))
    masks = jax.tree.map(lambda x: axes.hold(jax.lax.broadcast_to_rank(x, 4), True), masks)
    y = attention(q, k, v, masks, rng, settings=settings._replace(grouped=True))
    return axes.hold(axes.hold(y, True), False)[:, :heads]
