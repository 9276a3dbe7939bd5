"""Looking up rows of a table."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funcnn.core.device_order import DeviceOrder
from funcnn.functional.ids import checked_ids
from funcnn.ops.wide import wide_rows


def embedding(input: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Array:
    """The rows of `weight` that `input` names, from `(...)` to `(..., embedding_dim)`.

    Args:
        input: Integer ids of any shape. One that is negative or too large raises `IndexError`, or under
            `jax.jit` gives a row of NaN.
        weight: The table, `(num_embeddings, embedding_dim)`.
        padding_idx: A row that gets no gradient. A negative one counts from the end.
    """
    table = jnp.asarray(weight)
    if table.ndim != 2:
        raise ValueError(f"expected a weight of shape (num_embeddings, embedding_dim), got {table.shape}.")
    ids = checked_ids(input, len(table))
    rows = wide_rows(_looked_up, table, ids)
    if padding_idx is None:
        return rows
    is_padding = ids == padding_row(padding_idx, len(table))
    return jnp.where(is_padding[..., None], lax.stop_gradient(rows), rows)


def _looked_up(table: Array, ids: Array) -> Array:
    if ids.ndim == 2 and (order := DeviceOrder.of(*ids.shape)).split:
        # FSDP splits a table's features. XLA can trade that for a split of one other dimension, but to split two it
        # would give every device every token.
        return order.parted(_looked_up(table, order.joined(ids)))
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


def padding_row(padding_idx: int, num_embeddings: int) -> int:
    """`padding_idx` counted from the start of the table."""
    if not -num_embeddings <= padding_idx < num_embeddings:
        raise ValueError(f"expected padding_idx in [{-num_embeddings}, {num_embeddings}), got {padding_idx}.")
    return padding_idx % num_embeddings
