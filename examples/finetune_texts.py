"""For finetune.py: from a text file to packed rows of tokens, and from rows to batches."""

import re
import sys
import unicodedata

import numpy as np

HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 16


def read_text(path, encoding="utf-8"):
    """The text of a file, with plain line ends and composed accents whichever system saved it."""
    try:
        text = path.expanduser().read_text(encoding)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except (UnicodeError, LookupError) as error:
        if isinstance(error, UnicodeDecodeError):
            line = error.object[: error.start].count(b"\n") + 1
            error = f"{error}, in line {line}"
        sys.exit(f"{path} cannot be read as {encoding}: {error}. Save it as UTF-8, or name its --encoding.")
    if "\0" in text:
        sys.exit(f"{path} is not plain text. Save it as UTF-8, or name its encoding with --encoding.")
    text = unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
    if not text.strip():
        sys.exit(f"{path} is empty. Give a file with some text to learn from.")
    return text


def tokenize(tokenizer, text, separator, end):
    """The ids of each document. It starts as a prompt does, and ends with `end` so that the model learns to stop."""
    texts = [part for part in re.split(separator, text) if part.strip()]
    ending = [] if end is None else np.ravel(end)[:1].tolist()
    return [one.ids + ([] if one.ids[-1:] == ending else ending) for one in tokenizer.encode_batch(texts)]


def pack(documents, length):
    """Full rows of `length` tokens. Positions start again with each document, and where a row has cut one."""
    ids = np.array([token for document in documents for token in document], np.int32)
    count = len(ids) // length
    if count < 2:
        sys.exit(
            f"The text is too short: it has {len(ids)} tokens, and --length {length} needs {2 * length} to "
            "train on one sequence and hold one out. Give more text, or a smaller --length."
        )
    positions = np.concatenate([np.arange(len(document), dtype=np.int32) for document in documents])
    ids, positions = (array[: count * length].reshape(count, length) for array in (ids, positions))
    return {"input_ids": ids, "position_ids": np.minimum(positions, np.arange(length, dtype=np.int32))}


def take(rows, index):
    return {name: array[index] for name, array in rows.items()}


def split(rows):
    """The rows to train on, and rows from the end of the text to hold out."""
    held = int(np.clip(len(rows["input_ids"]) * HELD_OUT_SHARE, 1, HELD_OUT_MOST))
    return take(rows, slice(-held)), take(rows, slice(-held, None))


def batch_at(rows, step, size, seed):
    """The rows of one step. They depend on the step alone, so a resumed run sees the same ones."""
    count = len(rows["input_ids"])
    epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
    orders = {epoch: np.random.default_rng([seed, epoch]).permutation(count) for epoch in set(epochs)}
    return take(rows, [orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)])
