"""Generating tokens with any model that has `prefill` and `decode`."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core import Module, Wrapper
from funcnn.core.node import altered
from funcnn.functional.ids import checked_ids
from funcnn.models.generation_config import Defaults, check_sampling, read_defaults
from funcnn.models.restrictions import Restrictions
from funcnn.models.sampling import choose, first, settings

_NEW_TOKENS = 64


def generate(
    model: Module,
    params: Mapping[str, Any],
    input_ids: ArrayLike | Sequence[Sequence[int]],
    max_new_tokens: int | None = None,
    *,
    attention_mask: ArrayLike | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    rng: Array | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    stream: Callable[[np.ndarray], Any] | None = None,
    state: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """Continues a batch of prompts. An option that is None comes from the checkpoint's generation configuration.

    It samples if `temperature`, `top_k` or `top_p` is given, or if `rng` is and the checkpoint sets `do_sample`.
    It compiles its own steps and runs them from Python, so do not wrap it in `jax.jit`.

    Args:
        model: A language model from `from_pretrained`, or your own with `prefill` and `decode` methods.
        params: Its parameters.
        input_ids: `(batch, length)`, or lists of ids of different lengths, which are padded on the left.
        max_new_tokens: The most tokens to add to a row; 64 if the checkpoint sets no limit.
        attention_mask: `(batch, length)`, zero at the padding, which can be on either side. By default
            the padding is where `input_ids` hold `pad_token_id`.
        temperature: Divides the logits before sampling. 0 is greedy.
        top_k: Sample from this many of the likeliest tokens. 0 means all.
        top_p: Sample from the fewest likeliest tokens that hold this much of the probability.
        repetition_penalty: Above 1, makes the tokens so far less likely.
        rng: A random key, which only sampling uses.
        eos_token_id: The token or tokens that end a row. `()` never ends early.
        pad_token_id: The padding, which also follows a row's end. Without one, the first end token does.
        stream: Called with each step's new tokens, `(batch,)`, as soon as they exist.
        state: The model's buffers, if it has any.

    Returns:
        `(batch, length + new)`: the prompts and their continuations, up to the step at which all have ended.
        An encoder-decoder model gives its start token in place of the prompts.
    """
    if not all(callable(getattr(model, name, None)) for name in ("prefill", "decode")):
        raise TypeError(
            f"generate needs a model with prefill and decode methods, and {type(model).__name__} lacks them. "
            "Load a language model, or add them as the manual's page on pretrained models shows."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, input_ids, rng))):
        raise TypeError("generate compiles its own steps. Call it outside jax.jit and other transforms.")
    config = getattr(model, "config", None)
    defaults = read_defaults(config)
    sampling, top_k = settings(defaults, temperature, top_k, top_p, repetition_penalty, rng)
    if sampling.temperature is not None:
        check_sampling(config)
    ends = np.ravel(first(eos_token_id, defaults.eos_token_id, ())).astype(int).tolist()
    known_pad = first(pad_token_id, defaults.pad_token_id)
    pad = first(known_pad, *ends, 0)
    ids, mask = _prompts(input_ids, attention_mask, pad)
    if mask is None:
        mask = _inferred_mask(
            ids, known_pad, [*ends, *np.ravel(first(defaults.eos_token_id, ())), defaults.bos_token_id]
        )
    if not mask.any(1).all():
        raise ValueError(
            f"the prompt in row {mask.any(1).argmin()} is empty. Give it at least a start token, and an "
            "attention_mask if that token is the padding too."
        )
    start = getattr(model, "decoder_start_token_id", None)
    if start is not None and defaults.decoder_start_token_id not in (None, start):
        start = defaults.decoder_start_token_id
        model = _starting_with(model, start)
    columns = [ids if start is None else np.full((len(ids), 1), start, np.int32)]
    width = columns[0].shape[1]
    count = _count(model, max_new_tokens, defaults, width, int(mask.sum(1).max()))
    if count == 0:
        return columns[0]

    prefill, decode = _compiled(model)
    aligned, aligned_mask = _right_aligned(ids, mask)
    room = _bucket(count) + (aligned.shape[1] if start is None else 0)
    logits, cache = prefill(params, state, aligned, aligned_mask, room)
    vocabulary = logits.shape[-1]
    if start is None:
        checked_ids(ids[mask], vocabulary, "input_ids")
    rows = [row[real] for row, real in zip(ids, mask, strict=True)] if start is None else list(columns[0])
    seen: Any = None
    if sampling.repetition_penalty is not None:
        seen = np.stack([np.isin(np.arange(vocabulary), row) for row in rows])
    rules, allowed = Restrictions(defaults, ends, width, count), None

    ended = np.zeros(len(ids), bool)
    for step in range(count):
        if rules.apply:
            rows = [np.append(*pair) for pair in zip(rows, columns[-1], strict=True)] if step else rows
            allowed = np.stack([rules.allowed(row, step, vocabulary) for row in rows])
        tokens, seen = choose(logits, seen, allowed, sampling, rng, step, top_k)
        # The next step is on its way while the host looks at this one.
        if step + 1 < count:
            logits, cache = decode(params, state, tokens, cache)
        column = np.where(ended, pad, tokens).astype(np.int32)
        if (column[~ended] < 0).any():
            raise FloatingPointError(
                "the model's logits are NaN. Check the parameters, the dtype, and that the ids are in the vocabulary."
            )
        columns.append(column[:, None])
        if stream is not None:
            stream(column.copy())
        ended |= np.isin(column, ends)
        if ended.all():
            break
    return np.concatenate(columns, axis=1)


def _starting_with(model: Module, token: int | None) -> Module:
    if isinstance(model, Wrapper):
        return model.with_(module=_starting_with(model.module, token))
    return altered(model, {"decoder_start_token_id": token})


def _prompts(input_ids: Any, attention_mask: Any, pad: int) -> tuple[np.ndarray, np.ndarray | None]:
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


def _inferred_mask(ids: np.ndarray, pad: int | None, special: list[Any]) -> np.ndarray:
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


def _count(model: Module, asked: int | None, defaults: Defaults, width: int, prompt: int) -> int:
    """The most new tokens, after `width` columns whose longest prompt has `prompt` tokens."""
    limit = getattr(model, "max_length", None)
    if asked is None:
        asked = defaults.max_new_tokens
        if asked is None and defaults.max_length is not None:
            if width >= defaults.max_length:
                raise ValueError(
                    f"the prompt's {width} tokens fill the checkpoint's max_length of {defaults.max_length}. "
                    "Pass max_new_tokens."
                )
            asked = defaults.max_length - width
        if asked is None:
            asked = _NEW_TOKENS
        elif limit is not None and prompt < limit:
            asked = min(asked, limit - prompt)
    if operator.index(asked) < 0:
        raise ValueError(f"expected max_new_tokens of 0 or more, got {asked}.")
    if limit is not None and prompt + asked > limit:
        raise ValueError(
            f"a prompt of {prompt} tokens and {asked} new ones are longer than the {limit} that this model allows. "
            "Shorten the prompt or lower max_new_tokens."
        )
    return asked


def _bucket(length: int) -> int:
    """The length that is compiled for: a power of two from 32 to 256, and past that at most a quarter more."""
    power = 1 << (length - 1).bit_length()
    step = max(power, 32) if power <= 256 else max(power // 8, 128)
    return -(-length // step) * step


def _right_aligned(ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The prompts with all their padding on the left, and as much more as fills a bucket."""
    spans = [slice(row.argmax(), len(row) - row[::-1].argmax()) for row in mask]
    width = _bucket(int(max(span.stop - span.start for span in spans)))
    aligned, aligned_mask = np.zeros((len(ids), width), np.int32), np.zeros((len(ids), width), bool)
    for row, span in enumerate(spans):
        aligned_mask[row, span.start - span.stop :] = mask[row, span]
    aligned[aligned_mask] = ids[mask]
    return aligned, aligned_mask


@functools.lru_cache(maxsize=16)
def _compiled(model: Module) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def prefill(params: Any, state: Any, ids: Array, mask: Array, length: int) -> Any:
        return model.apply(params, ids, mask, length, state=state, method="prefill")

    def decode(params: Any, state: Any, tokens: Array, cache: Any) -> Any:
        return model.apply(params, tokens, cache, state=state, method="decode")

    return jax.jit(prefill, static_argnames="length"), jax.jit(decode, donate_argnames="cache")
