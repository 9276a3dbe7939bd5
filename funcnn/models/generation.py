"""Generating tokens with any model that has `prefill` and `decode`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core import Module, Wrapper
from funcnn.core.explicit import on_auto_axes
from funcnn.core.initialize import check_key
from funcnn.core.node import altered
from funcnn.core.placement import check_alive
from funcnn.functional.ids import checked_ids
from funcnn.models import prompts
from funcnn.models.generation_config import Options, first, settled, stored_options
from funcnn.models.generation_loops import Column, Run, searched, token_by_token
from funcnn.models.generation_steps import compiled_steps, row_axes
from funcnn.models.restrictions import restrictions
from funcnn.models.sampling import check_chosen, sampling

_NEW_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class Stop:
    """What a `stream` returns to end rows after the tokens that it has just got.

    Attributes:
        rows: One boolean for each row of the result, or one for all.
    """

    rows: ArrayLike | Sequence[bool] = True


@on_auto_axes
def generate(
    model: Module,
    params: Mapping[str, Any],
    input_ids: ArrayLike | Sequence[Sequence[int]],
    max_new_tokens: int | None = None,
    *,
    attention_mask: ArrayLike | None = None,
    decoder_input_ids: ArrayLike | Sequence[Sequence[int]] | None = None,
    do_sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    rng: Array | None = None,
    num_return_sequences: int | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    early_stopping: bool | str | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    min_new_tokens: int | None = None,
    bad_words_ids: Sequence[Sequence[int]] | None = None,
    suppress_tokens: Sequence[int] | None = None,
    begin_suppress_tokens: Sequence[int] | None = None,
    forced_bos_token_id: int | None = None,
    forced_eos_token_id: int | Sequence[int] | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    stream: Callable[[np.ndarray], Any] | None = None,
    return_log_probs: bool = False,
    state: Mapping[str, Any] | None = None,
) -> Any:
    """Continues a batch of prompts. An option that is None comes from the checkpoint's generation configuration.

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
        do_sample: Whether to sample. By default it does if one of the next four is given, or if `rng` is and the
            checkpoint sets `do_sample`.
        temperature: Divides the logits before sampling. 0 is greedy.
        top_k: Sample from this many of the likeliest tokens. 0 means all.
        top_p: Sample from the fewest likeliest tokens that hold this much of the probability.
        min_p: Sample from the tokens that have at least this share of the likeliest one's probability.
        rng: A random key, which only sampling uses.
        num_return_sequences: The rows for each prompt: separate samples, or the best beams in order.
        num_beams: Above 1, searches for the likeliest text with this many candidates.
        length_penalty: A finished beam's log-probability is divided by its new tokens' count to this power.
        early_stopping: When a search ends: with `True` once `num_beams` have finished, with `False` once no beam
            would beat them if it ended now, and with `"never"` once none can.
        repetition_penalty: Above 1, makes the tokens so far less likely.
        no_repeat_ngram_size: No sequence of this many tokens comes twice. 0 allows all.
        min_new_tokens: No end token comes before this many others.
        bad_words_ids: Sequences of tokens that never come.
        suppress_tokens: Tokens that never come.
        begin_suppress_tokens: Tokens that do not begin the new text.
        forced_bos_token_id: The first new token after a single start token, such as a translation's language.
        forced_eos_token_id: The token or tokens that end a row that reaches `max_new_tokens`.
        eos_token_id: The token or tokens that end a row. `()` never ends early.
        pad_token_id: The padding, which also follows a row's end. Without one, the first end token does.
        stream: Called with each step's new tokens, `(rows,)`, as soon as they are certain, which in a beam search
            is when that has ended. It can return a `Stop`.
        return_log_probs: Whether to return the new tokens' log-probabilities too.
        state: The model's buffers, if it has any.

    Returns:
        `(rows, length + new)`: the prompts and their continuations, up to the step at which all have ended. A
        prompt's `num_return_sequences` rows are neighbours. An encoder-decoder model gives its decoder's first
        tokens in place of the prompts. With `return_log_probs`, a pair of that and `(rows, new)`: the model's own
        log-probabilities, which no option changes, and 0 after a row's end.
    """
    arguments = dict(locals())
    if not all(callable(getattr(model, name, None)) for name in ("prefill", "decode")):
        raise TypeError(
            f"generate needs a model with prefill and decode methods, and {type(model).__name__} lacks them. "
            "Load a language model, or add them as the manual's page on pretrained models shows."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, input_ids, rng))):
        raise TypeError("generate compiles its own steps. Call it outside jax.jit and other transforms.")
    check_alive((params, state), "an array of params or state")
    config = getattr(model, "config", None)
    stored = stored_options(config)
    options = settled(config, stored, arguments, rng is not None)
    if options.do_sample:
        check_key(rng)
    ends = np.ravel(first(options.eos_token_id, ())).astype(int).tolist()
    pad = first(options.pad_token_id, *ends, 0)
    if getattr(model, "takes_features", False):
        aligned, aligned_mask = ids, _ = prompts.features(input_ids, attention_mask)
    else:
        special = [*ends, *np.ravel(first(stored.eos_token_id, ())), stored.bos_token_id]
        ids, mask = _text(input_ids, attention_mask, pad, options.pad_token_id, special)
        aligned, aligned_mask = getattr(model, "arrange", prompts.right_aligned)(ids, mask)
    start = getattr(model, "decoder_start_token_id", None)
    if start is not None and options.decoder_start_token_id not in (None, start):
        start = options.decoder_start_token_id
        model = _starting_with(model, start)

    def logits_after(tokens: np.ndarray) -> Array:
        prefill, _ = compiled_steps(model, params, len(ids))
        return prefill(params, state, aligned, aligned_mask, tokens.shape[1], tokens)[0]

    opening = _opening(model, decoder_input_ids, len(ids), logits_after)
    if start is None:
        given, longest, held = ids, int(mask.sum(1).max()), aligned.shape[1]
    elif opening is None:
        given, longest, held = np.full((len(ids), 1), start, np.int32), int(mask.sum(1).max()), 0
    else:
        given, longest, held = opening, opening.shape[1], opening.shape[1]
    count = _count(model, max_new_tokens, stored, given.shape[1], longest)
    beams, sequences = options.num_beams or 1, options.num_return_sequences or 1
    columns: Iterable[Column] = ()
    if count:
        copies, length = max(beams, sequences), held + prompts.bucket(count)
        inputs = jax.tree.map(lambda x: np.repeat(x, copies, 0), (aligned, aligned_mask, opening))
        prefill, decode = compiled_steps(model, params, len(ids) * copies // beams, beams)
        logits, cache = prefill(params, state, *inputs[:2], length, inputs[2])
        real = mask if start is None else np.ones(given.shape, bool)
        checked_ids(given[real], logits.shape[-1], "input_ids" if start is None else "decoder_input_ids")
        rules = restrictions(options, ends, given.shape[1], count, logits.shape[-1])
        rows = [row[kept] for row, kept in zip(given, real, strict=True) for _ in range(copies)]
        step = functools.partial(decode, params, state)
        if beams > 1:
            axes = row_axes(model, params, state, inputs[: 2 + (opening is not None)], length, cache)
            step = functools.partial(step, axes=axes)
        run = Run(step, logits, cache, count, rules, rules.history(rows, length), sampling(options, rng))
        columns = searched(run, options, ends) if beams > 1 else token_by_token(run, return_log_probs)
    tokens, log_probs = _collected(np.repeat(given, sequences, 0), columns, ends, pad, stream)
    return (tokens, log_probs) if return_log_probs else tokens


def _collected(
    given: np.ndarray, columns: Iterable[Column], ends: list[int], pad: int, stream: Callable[..., Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and their log-probabilities, up to the column in which the last row ends."""
    ended = np.zeros(len(given), bool)
    tokens, log_probs = [given], [np.zeros((len(given), 0), np.float32)]
    for chosen, scores in columns:
        check_chosen(chosen[~ended])
        column = np.where(ended, pad, chosen).astype(np.int32)
        tokens.append(column[:, None])
        if scores is not None:
            log_probs.append(np.where(ended, 0, scores)[:, None])
        if stream is not None and isinstance(answer := stream(column.copy()), Stop):
            rows = np.asarray(answer.rows)
            if rows.dtype != bool or rows.shape not in ((), ended.shape):
                raise ValueError(
                    f"expected a Stop with one boolean for each of the {len(ended)} rows, got {answer.rows!r}."
                )
            ended |= rows
        ended |= np.isin(column, ends)
        if ended.all():
            break
    return np.concatenate(tokens, axis=1), np.concatenate(log_probs, axis=1)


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


def _count(model: Module, asked: int | None, defaults: Options, width: int, prompt: int) -> int:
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
    if limit is not None and prompt + asked > limit:
        raise ValueError(
            f"a prompt of {prompt} tokens and {asked} new ones are longer than the {limit} that this model allows. "
            "Shorten the prompt or lower max_new_tokens."
        )
    return int(asked)
