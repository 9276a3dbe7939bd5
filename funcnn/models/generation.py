"""Generating tokens with any model that has `prefill` and `decode`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core import Module, Wrapper
from funcnn.core.explicit import on_auto_axes
from funcnn.core.node import altered
from funcnn.functional.ids import checked_ids
from funcnn.models import prompts
from funcnn.models.generation_config import Defaults, check_sampling, read_defaults
from funcnn.models.generation_steps import compiled_steps
from funcnn.models.restrictions import Restrictions
from funcnn.models.sampling import choose, first, settings

_NEW_TOKENS = 64


@on_auto_axes
def generate(
    model: Module,
    params: Mapping[str, Any],
    input_ids: ArrayLike | Sequence[Sequence[int]],
    max_new_tokens: int | None = None,
    *,
    attention_mask: ArrayLike | None = None,
    decoder_input_ids: ArrayLike | Sequence[Sequence[int]] | None = None,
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
    It compiles its own steps and runs them from Python, so do not wrap it in `jax.jit`. On a mesh, it splits the
    prompts and the cache by rows.

    Args:
        model: A language model from `from_pretrained`, or your own with `prefill` and `decode` methods.
        params: Its parameters.
        input_ids: `(batch, length)`, or lists of ids of different lengths, which are padded on the left.
            For a model that encodes sound or images, such as Whisper, its features.
        max_new_tokens: The most tokens to add to a row; 64 if the checkpoint sets no limit.
        attention_mask: `(batch, length)`, zero at the padding, which can be on either side. By default
            the padding is where `input_ids` hold `pad_token_id`.
        decoder_input_ids: The first tokens of an imported encoder-decoder model's output, its start token included.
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
        An encoder-decoder model gives its decoder's first tokens in place of the prompts.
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
    if getattr(model, "takes_features", False):
        aligned, aligned_mask = ids, _ = prompts.features(input_ids, attention_mask)
    else:
        special = [*ends, *np.ravel(first(defaults.eos_token_id, ())), defaults.bos_token_id]
        ids, mask = _text(input_ids, attention_mask, pad, known_pad, special)
        aligned, aligned_mask = getattr(model, "arrange", prompts.right_aligned)(ids, mask)
    start = getattr(model, "decoder_start_token_id", None)
    if start is not None and defaults.decoder_start_token_id not in (None, start):
        start = defaults.decoder_start_token_id
        model = _starting_with(model, start)
    prefill, decode = compiled_steps(model, params, len(ids))

    def logits_after(tokens: np.ndarray) -> Array:
        return prefill(params, state, aligned, aligned_mask, tokens.shape[1], tokens)[0]

    opening = _opening(model, decoder_input_ids, len(ids), logits_after)
    if start is None:
        columns, longest, held = [ids], int(mask.sum(1).max()), aligned.shape[1]
    elif opening is None:
        columns, longest, held = [np.full((len(ids), 1), start, np.int32)], int(mask.sum(1).max()), 0
    else:
        columns, longest, held = [opening], opening.shape[1], opening.shape[1]
    width = columns[0].shape[1]
    count = _count(model, max_new_tokens, defaults, width, longest)
    if count == 0:
        return columns[0]

    logits, cache = prefill(params, state, aligned, aligned_mask, held + prompts.bucket(count), opening)
    vocabulary = logits.shape[-1]
    if start is None:
        checked_ids(ids[mask], vocabulary, "input_ids")
    elif opening is not None:
        checked_ids(opening, vocabulary, "decoder_input_ids")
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


def _text(
    input_ids: Any, attention_mask: Any, pad: int, known_pad: int | None, special: list[Any]
) -> tuple[np.ndarray, np.ndarray]:
    ids, mask = prompts.padded(input_ids, attention_mask, pad)
    if mask is None:
        mask = prompts.inferred_mask(ids, known_pad, special)
    if not mask.any(1).all():
        raise ValueError(
            f"the prompt in row {mask.any(1).argmin()} is empty. Give it at least a start token, and an "
            "attention_mask if that token is the padding too."
        )
    return ids, mask


def _opening(model: Any, given: Any, batch: int, logits_after: Callable[..., Array]) -> np.ndarray | None:
    """The decoder's first tokens, for a model whose `prefill` takes them."""
    if hasattr(model, "opening"):
        return model.opening(batch, logits_after) if given is None else prompts.decoder_prompts(given, batch)
    if given is not None:
        raise TypeError(
            "decoder_input_ids is for an imported encoder-decoder model, such as BART or Whisper."
        )
    return None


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
