"""The sum, mean or maximum of bags of rows. An empty bag gives zeros, and of equal maxima the first counts."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def of_equal_bags(rows: Array, kept: Array, mode: str) -> Array:
    """From `(bags, length, features)` to `(bags, features)`, over the rows that are `kept`."""
    kept = kept[..., None]
    values = jnp.where(kept, rows, 0)
    if mode == "max" and rows.size:
        first = jnp.where(kept, rows, -jnp.inf).argmax(1, keepdims=True)
        return jnp.take_along_axis(values, first, 1, mode="clip").squeeze(1)
    return values.sum(1) / jnp.maximum(kept.sum(1), 1) if mode == "mean" else values.sum(1)


def of_ragged_bags(rows: Array, kept: Array, starts: Array, count: int, mode: str) -> Array:
    """From `(length, features)` to `(count, features)`. Rows from `starts[count]` on, if it exists, are in no bag."""
    bags = jnp.cumsum(jnp.zeros(len(rows), jnp.int32).at[starts].add(1, mode="drop")) - 1
    bags = jnp.where(kept, bags, count)
    if mode == "max" and rows.size and count:
        # The NaN of an unknown id must win.
        scores = jnp.where(jnp.isnan(rows), jnp.inf, lax.stop_gradient(rows))
        largest = jax.ops.segment_max(scores, bags, count).at[bags].get(mode="clip")
        places = jnp.where(scores == largest, jnp.arange(len(rows))[:, None], len(rows))
        first = jnp.full((count, rows.shape[1]), len(rows)).at[bags].min(places, mode="drop")
        return jnp.take_along_axis(rows, first, 0, "fill", 0)
    total = jax.ops.segment_sum(rows, bags, count)
    if mode != "mean":
        return total
    return total / jnp.maximum(jax.ops.segment_sum(jnp.ones_like(bags), bags, count), 1)[:, None]
