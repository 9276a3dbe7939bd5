"""Between a list of sequences and one padded batch, as in `torch.nn.utils.rnn`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from funcnn.core.batch import is_tensor, on_host


def pad_sequence(
    sequences: Iterable[Any],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Any:
    """Pads `N` sequences of shape `(L_i, ...)` to the longest, and stacks them as `(L, N, ...)`.

    Lists, NumPy arrays and PyTorch tensors give a NumPy array, so a collate function compiles nothing.

    Args:
        sequences: The sequences, which differ only in their first dimension.
        batch_first: The result is `(N, L, ...)`.
        padding_value: What fills the rest.
        padding_side: Where it goes: `"right"` or `"left"`.
    """
    if padding_side not in ("right", "left"):
        raise ValueError(f"expected padding_side 'right' or 'left', got {padding_side!r}.")
    given = list(sequences)
    xp: Any = jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given)) else np
    arrays = [xp.asarray(on_host(x) if is_tensor(x) else x) for x in given]
    if len({x.shape[1:] for x in arrays}) != 1 or not all(x.ndim for x in arrays):
        shapes = list(dict.fromkeys(x.shape for x in arrays))
        raise ValueError(
            f"expected sequences that differ only in their first dimension, got shapes {shapes}."
        )
    # An empty list has no dtype of its own.
    dtype = xp.result_type(*{x.dtype for x in arrays if x.size} or {arrays[0].dtype})
    length = max(map(len, arrays))

    def padded(x: Any) -> Any:
        fill = xp.full((length - len(x), *x.shape[1:]), padding_value, dtype)
        return xp.concatenate([x.astype(dtype), fill][:: 1 if padding_side == "right" else -1])

    return xp.stack([padded(x) for x in arrays], int(not batch_first))


def unpad_sequence(padded_sequences: Any, lengths: ArrayLike, batch_first: bool = False) -> list[Any]:
    """The sequences of a batch that is padded on the right. `lengths` sets their shapes, so it cannot be traced."""
    batch = padded_sequences if batch_first else padded_sequences.swapaxes(0, 1)
    sizes = np.asarray(lengths)
    if sizes.shape != batch.shape[:1] or ((sizes < 0) | (sizes > batch.shape[1])).any():
        raise ValueError(f"expected {len(batch)} lengths from 0 to {batch.shape[1]}, got {sizes.tolist()}.")
    return [batch[index, :size] for index, size in enumerate(sizes.tolist())]
