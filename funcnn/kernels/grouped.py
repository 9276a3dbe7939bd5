"""Grouped products. The plain function multiplies every row by every matrix, so cut the groups into equal tiles."""

import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import product_precision
from funcnn.ops.dispatch import differentiated
from funcnn.ops.grouped import grouped_product


def tiled(x: Array, weights: Array, ends: Array) -> Array:
    """Each group is padded to whole tiles, which makes at most twice the rows."""
    rows, groups = len(x), len(weights)
    height = -(-rows // groups)
    count = min(rows, rows // height + groups)
    sizes = jnp.diff(ends, prepend=0)
    tiles = -(-sizes // height)
    last_tiles = jnp.cumsum(tiles)
    shifts = (last_tiles - tiles) * height - (ends - sizes)
    row = jnp.arange(rows)
    group = jnp.searchsorted(ends, row, side="right", method="compare_all")
    places = jnp.where(group < groups, row + jnp.take(shifts, group, mode="clip"), count * height)
    padded = jnp.zeros((count * height, x.shape[1]), x.dtype).at[places].add(x, mode="drop")
    owners = jnp.searchsorted(last_tiles, jnp.arange(count), side="right", method="compare_all")
    matrices = jnp.take(weights, owners, 0, mode="clip")
    y = jnp.matmul(padded.reshape(count, height, -1), matrices, precision=product_precision(x.dtype))
    return jnp.take(y.reshape(count * height, -1), places, 0, mode="fill", fill_value=0)


def _ragged(x: Array, weights: Array, ends: Array) -> Array:
    return lax.ragged_dot(x, weights, jnp.diff(ends, prepend=0), precision=product_precision(x.dtype))


# On these two, XLA turns `ragged_dot` into the plain function.
for _platform in ("cpu", "cuda"):
    grouped_product.register(
        _platform,
        when=lambda x, weights, ends: len(weights) > 2 and x.size * weights.size > 0,
        **differentiated(tiled),
    )
grouped_product.register("tpu", **differentiated(_ragged))
