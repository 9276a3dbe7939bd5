"""Applying a function of whole weights to leaves that are stacked, laid out and split over devices.

Left to XLA, each product of a split matrix would need a collective, and each replica would repeat the work. So the
weights are dealt out: every device gets a few of them whole, and hands its results back.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from funcnn.core.placement import mesh_of
from funcnn.core.split import axes_in
from funcnn.optim.stored import Form

Batched = Callable[[Array], Array]


def map_weights(function: Batched, leaves: list[Array], form: Form) -> list[Array]:
    """`function` of a batch `(count, *form.shape)`, applied to all weights in `leaves`, which have that form."""
    if (layout := form.layout) is not None:
        plain, unpack = function, partial(layout.unpack, logical=form.shape)
        function = lambda batch: jax.vmap(layout.pack)(plain(jax.vmap(unpack)(batch)))  # noqa: E731
    place = jax.typeof(leaves[0]).sharding if mesh_of(leaves[0]).explicit_axes else form.place
    if not isinstance(place, NamedSharding) or jax.sharding.get_abstract_mesh().manual_axes:
        return _as_one_batch(function, len(form.stack), leaves)
    local = partial(_as_one_batch, partial(_dealt_out, function, place, len(form.stack)), len(form.stack))
    mapped = jax.shard_map(local, mesh=place.mesh, in_specs=place.spec, out_specs=place.spec, check_vma=False)
    return jax.jit(mapped)(leaves)


def _as_one_batch(function: Batched, stacked: int, leaves: list[Array]) -> list[Array]:
    joined = jnp.stack(leaves)
    batch = lax.collapse(joined, 0, 1 + stacked)
    return list(jnp.unstack(function(batch).reshape(joined.shape)))


def _dealt_out(function: Batched, place: NamedSharding, stacked: int, batch: Array) -> Array:
    """`function` inside `shard_map`, where `batch` has this device's piece of each weight."""
    sizes, count = place.mesh.shape, len(batch)
    entries = enumerate(map(axes_in, tuple(place.spec)[stacked:]), start=1)
    splits = {dim: axes for dim, axes in entries if math.prod(map(sizes.get, axes)) > 1}
    ways = math.prod(sizes[axis] for axes in splits.values() for axis in axes)
    # Replicas share the work too, in teams that are no larger than the number of weights that they hold.
    teams = {}
    for axis in (axis for axis in sizes if axis not in axes_in(place.spec)):
        size = max(n for n in range(1, math.ceil(count / ways) + 1) if sizes[axis] % n == 0)
        if size > 1:
            teams[axis], ways = size, ways * size

    batch = jnp.pad(batch, [(0, -count % ways)] + [(0, 0)] * (batch.ndim - 1))
    for axis, size in teams.items():
        share = len(batch) // size
        batch = lax.dynamic_slice_in_dim(batch, lax.axis_index(axis) % size * share, share)
    for dim, axes in splits.items():
        batch = lax.all_to_all(batch, axes, 0, dim, tiled=True)
    batch = function(batch)
    for dim, axes in reversed(splits.items()):
        batch = lax.all_to_all(batch, axes, dim, 0, tiled=True)
    for axis, size in reversed(teams.items()):
        members = [list(range(first, first + size)) for first in range(0, sizes[axis], size)]
        batch = lax.all_gather(batch, axis, axis_index_groups=members, tiled=True)
    return batch[:count]
