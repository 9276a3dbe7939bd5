"""Where a decoder's tokens stand: their positions, the padding, and the documents that are packed into a row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Tokens(NamedTuple):
    """What every block knows of its input besides the values. Nothing here grows with the square of the length.

    Attributes:
        positions: `(length,)`, `(1, length)` or `(batch, length)`.
        mask: `(batch, 1, 1, length)`, false at the padding.
        documents: `(batch, length)`, the number of each token's document within its row.
    """

    positions: Array
    mask: Array | None = None
    documents: Array | None = None

    def lengths(self) -> Array:
        """`(batch, length)`: one more than the last position in each token's document."""
        documents: Any = self.documents
        positions = jnp.broadcast_to(self.positions, documents.shape)
        positions = positions if self.mask is None else jnp.where(self.mask[:, 0, 0], positions, 0)
        last = jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, len(row))[ids])(positions, documents)
        return last + 1


def packed(position_ids: Any, mask: Array | None, shape: tuple[int, int], limit: int) -> Tokens:
    """Tokens with a new document wherever the positions start again."""
    if np.shape(position_ids) not in (shape, (1, shape[1]), shape[1:]):
        raise ValueError(f"expected position_ids of the ids' shape {shape}, got {np.shape(position_ids)}.")
    if not isinstance(position_ids, jax.core.Tracer) and (last := np.asarray(position_ids).max()) >= limit:
        raise ValueError(f"expected position_ids below {limit}, the most that this model allows, got {last}.")
    given = jnp.asarray(position_ids)
    positions = jnp.broadcast_to(given, shape)
    if mask is None:
        restarts = jnp.pad(positions[:, 1:] <= positions[:, :-1], ((0, 0), (1, 0)))
    else:
        # Padding may have any position, so each token is compared with the last real one before it.
        real = mask[:, 0, 0]
        latest = jax.lax.cummax(jnp.where(real, jnp.arange(shape[1]), -1), axis=1)
        before = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        restarts = real & (before >= 0) & (positions <= jnp.take_along_axis(positions, before, axis=1))
    return Tokens(given, mask, restarts.cumsum(axis=1, dtype=jnp.int32))
