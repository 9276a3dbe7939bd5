"""Looking up rows of a table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from funcnn.core.checks import check_values
from funcnn.core.device_order import DeviceOrder
from funcnn.functional._arguments import widened
from funcnn.functional.ids import checked_ids, integer_array
from funcnn.ops import bags
from funcnn.ops.wide import wide_rows

# In the order of PyTorch's numbers for them.
BAG_MODES = ("sum", "mean", "max")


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


def embedding_bag(
    input: ArrayLike,
    weight: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """The sum, mean or maximum of the rows of `weight` in each bag, `(bags, embedding_dim)`. An empty bag is zero.

    Args:
        input: Integer ids: `(bags, length)`, or all bags joined end to end. One that is negative or too large
            raises `IndexError`, or under `jax.jit` makes its bag NaN.
        weight: The table, `(num_embeddings, embedding_dim)`.
        offsets: For joined bags, where each starts. They may be traced. Unless they rise from 0 and stay within the
            input they raise `ValueError`, or under `jax.jit` give NaN.
        mode: `"sum"`, `"mean"` or `"max"`.
        per_sample_weights: For `"sum"`, a factor for each id.
        include_last_offset: Whether one more offset says where the last bag ends. Ids after that are in no bag.
        padding_idx: An id that is left out of its bag, and out of a mean's divisor.
    """
    check_bag_mode(mode)
    shape = np.shape(input)
    if len(shape) != (2 if offsets is None else 1):
        raise ValueError(
            "expected ids of shape (bags, length) and no offsets, or 1-D ids and their offsets, "
            f"got shape {shape} and {'no ' * (offsets is None)}offsets."
        )
    rows, dtype = widened(embedding(input, weight), "weight")
    if per_sample_weights is not None:
        if mode != "sum":
            raise ValueError(f'per_sample_weights needs mode="sum", got {mode!r}.')
        if (found := np.shape(per_sample_weights)) != shape:
            raise ValueError(f"expected per_sample_weights of the input's shape {shape}, got {found}.")
        rows = rows * widened(per_sample_weights, "per_sample_weights")[0][..., None]
    kept = jnp.ones(shape, bool)
    if padding_idx is not None:
        kept = jnp.asarray(input, jnp.int32) != padding_row(padding_idx, np.shape(weight)[0])
    if offsets is None:
        return bags.of_equal_bags(rows, kept, mode).astype(dtype)
    starts, wrong = _checked_offsets(offsets, len(rows), include_last_offset)
    pooled = bags.of_ragged_bags(rows, kept, starts, len(starts) - bool(include_last_offset), mode)
    return jnp.where(wrong, jnp.nan, pooled).astype(dtype)


def check_bag_mode(mode: str) -> str:
    """Returns `mode`, and raises unless `embedding_bag` has it."""
    if mode not in BAG_MODES:
        raise ValueError(f"expected a mode among {BAG_MODES}, got {mode!r}.")
    return mode


def _checked_offsets(offsets: ArrayLike, length: int, include_last: bool) -> tuple[Array, Any]:
    """The offsets, and whether traced ones are wrong."""
    starts = integer_array(offsets, "offsets")
    if starts.ndim != 1 or len(starts) < include_last:
        raise ValueError(f"expected offsets of shape (bags{' + 1' * include_last},), got {starts.shape}.")
    with jax.ensure_compile_time_eval():
        places = np.arange(len(starts))
        wrong = (starts < starts[np.maximum(places - 1, 0)]) | (starts > np.where(places, length, 0))
        wrong = wrong | (starts < 0)
    message = (
        f"expected offsets that start at 0, never fall and are at most {length}, the number of ids, got {{}}."
    )
    check_values(starts, wrong, ValueError, message)
    return jnp.asarray(starts), wrong.any()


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
