"""The prompts that `generate` takes, and the shapes that it compiles for."""

from typing import Any

import numpy as np


def padded(input_ids: Any, attention_mask: Any, pad: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids, and a boolean mask if the caller or the lengths of the lists give one. Both are `(batch, length)`."""
    lists = isinstance(input_ids, list | tuple) and all(np.ndim(row) == 1 for row in input_ids)
    if lists and attention_mask is None and len(lengths := {len(row) for row in input_ids}) > 1:
        width = max(lengths)
        attention_mask = [np.arange(width) >= width - len(row) for row in input_ids]
        input_ids = [[pad] * (width - len(row)) + np.asarray(row).tolist() for row in input_ids]
    ids = np.asarray(input_ids)
    if ids.ndim != 2 or ids.size == 0:
        raise ValueError(
            f"expected input_ids of shape (batch, length) with at least one token, got {ids.shape}. "
            "For one prompt, pass [ids]."
        )
    if not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(
            f"expected integer input_ids, got {ids.dtype}. Run the text through its tokenizer first."
        )
    mask = None if attention_mask is None else np.asarray(attention_mask) != 0
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(f"expected an attention_mask of the ids' shape {ids.shape}, got {mask.shape}.")
    return ids.astype(np.int32), mask


def inferred_mask(ids: np.ndarray, pad: int | None, special: list[Any]) -> np.ndarray:
    """False at the padding. `special` holds the tokens that start and end a text."""
    if pad is None or pad not in special:
        return ids != pad
    # This token can be text too. It is padding only in front of a row, and one that opens every row starts them.
    leading = np.cumprod(ids == pad, axis=1).sum(1)
    if leading.min() > 1:
        raise ValueError(
            f"every prompt begins with several of the token {pad}, which both pads and starts or ends a text. "
            "Pass an attention_mask."
        )
    return np.arange(ids.shape[1]) >= (leading - leading.min())[:, None]


def bucket(length: int) -> int:
    """The length that is compiled for: a power of two from 32 to 256, and past that at most a quarter more."""
    power = 1 << (length - 1).bit_length()
    step = max(power, 32) if power <= 256 else max(power // 8, 128)
    return -(-length // step) * step


def right_aligned(ids: np.ndarray, mask: np.ndarray, bucketed: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The prompts with all their padding on the left, and if `bucketed`, as much more as fills a bucket."""
    spans = [slice(row.argmax(), len(row) - row[::-1].argmax()) for row in mask]
    width = int(max(span.stop - span.start for span in spans))
    width = bucket(width) if bucketed else width
    aligned, aligned_mask = np.zeros((len(ids), width), np.int32), np.zeros((len(ids), width), bool)
    for row, span in enumerate(spans):
        aligned_mask[row, span.start - span.stop :] = mask[row, span]
    aligned[aligned_mask] = ids[mask]
    return aligned, aligned_mask


def features(inputs: Any, attention_mask: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The input of an encoder that takes no tokens, and its mask."""
    values = np.asarray(inputs)
    if values.ndim < 2 or values.size == 0 or values.dtype.kind in "iubOU":
        raise TypeError(
            f"expected a batch of floating-point features, as the model's processor makes them, got {values.dtype} "
            f"of shape {values.shape}."
        )
    return values, None if attention_mask is None else np.asarray(attention_mask) != 0


def decoder_prompts(decoder_input_ids: Any, batch: int) -> np.ndarray:
    """The decoder's first tokens as `(batch, length)`. One row serves for all."""
    ids, mask = padded(decoder_input_ids, None, 0)
    if mask is not None or len(ids) not in (1, batch):
        raise ValueError(f"expected decoder_input_ids with one row, or {batch} rows of the same length.")
    return np.broadcast_to(ids, (batch, ids.shape[1]))
