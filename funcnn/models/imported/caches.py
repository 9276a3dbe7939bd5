"""The steps of generation for transformers' models, with a cache whose shapes never change.

This is PyTorch code, which runs while JAX traces.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from transformers import GenerationMixin, cache_utils

from funcnn.interop import TracingError
from funcnn.interop.torch_import.boundary import to_jax
from funcnn.interop.torch_import.tensor import array_of, wrap
from funcnn.models.cache import written

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_IMAGE_TOKEN = ("image_token_id", "image_token_index")


class Filling(cache_utils.DynamicLayer):
    """One layer's keys and values, which fill their room from the left. The mask hides the rest, and any window."""

    room: int
    is_initialized: bool
    filled: Any = 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        first, start = not self.is_initialized, self.filled
        self.is_initialized, self.filled = True, torch.as_tensor(start + keys.shape[2])
        if first:
            self.keys, self.values = (_padded(new, 0, self.room - new.shape[2]) for new in (keys, values))
            return keys, values
        self.keys, self.values = (
            wrap(written(array_of(old), array_of(new.to(old.dtype)), array_of(start), axis=2))
            for old, new in ((self.keys, keys), (self.values, values))
        )
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.filled

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.room if self.is_initialized else query_length, 0


class Shifting(cache_utils.DynamicLayer):
    """The same for code that takes the last key to be the newest. The unused room is more left padding."""

    room: int
    is_initialized: bool
    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.is_initialized:
            keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        self.keys, self.values = (
            _padded(new, self.room - new.shape[2], 0)[:, :, 1:] for new in (keys, values)
        )
        self.is_initialized = True
        return keys, values


class Sliding(cache_utils.DynamicLayer):
    """The last keys and values of a layer that has a window, in order. `room` is the width of the mask.

    While there are fewer tokens, the first places have negative columns. Those wrap around to the mask's unused end.
    """

    room: int
    shifting: bool
    sliding_window: int
    is_initialized: bool
    keys: Tensor
    values: Tensor
    filled: Any = 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.filled = self.room - 1 if self.shifting else torch.as_tensor(self.filled + keys.shape[2])
        if self.is_initialized:
            keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        spare = keys.shape[2] - (self.sliding_window - 1)
        self.keys, self.values = (
            _padded(x[:, :, max(spare, 0) :], max(-spare, 0), 0) for x in (keys, values)
        )
        self.is_initialized = True
        return keys, values

    def get_seq_length(self) -> Any:
        return self.filled

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        if not self.is_initialized:
            return query_length, 0
        first = self.filled + 1 - self.sliding_window
        return self.sliding_window, first if self.shifting else _Column(first)


class _Column:
    """The traced column of a window's first key, which transformers adds to the keys' indices.

    It also adds it to their number, to ask in Python whether they outrun the mask. They never do.
    """

    def __init__(self, column: Tensor) -> None:
        self.column = column

    def __radd__(self, other: Any) -> Any:
        return other + self.column if isinstance(other, Tensor) else other


class FillingWithState(Filling, cache_utils.LinearAttentionAndFullAttentionLayer):
    """For a layer that has both attention and a recurrent state."""


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    return wrap(jnp.pad(array_of(x), ((0, 0), (0, 0), (before, after), (0, 0))))


def _unsupported(module: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(f"generate does not support {type(module).__name__}: {reason}.")


def _takes(module: Any, name: str) -> bool:
    return name in inspect.signature(type(module).forward).parameters


def ignores_padding(module: Any) -> bool:
    """Whether more left padding surely changes nothing: the model takes positions, and has no recurrence."""
    if not _takes(module, "position_ids") or not module._supports_default_dynamic_cache():
        return False
    layers = cache_utils.DynamicCache(config=module.config.get_text_config(decoder=True)).layers
    return all(type(layer) in _ATTENTION for layer in layers)


def most_keys(module: Any) -> int | None:
    """The side of the causal mask, for a model that keeps one as a buffer and takes the last key to be the newest."""
    masks = [mask for mask in module.buffers() if mask.dtype == torch.bool and mask.ndim == 4]
    return min(mask.shape[-1] for mask in masks) if masks and _shifts(module) else None


def _shifts(module: Any) -> bool:
    # A model that transformers cannot compile has not been tried with a cache that is partly empty.
    return ignores_padding(module) and not module._can_compile_fullgraph


def _empty_cache(module: Any, room: int, shifting: bool) -> Any:
    if not module._supports_default_dynamic_cache():
        return None
    cache = cache_utils.DynamicCache(config=module.config.get_text_config(decoder=True))
    for layer in cache.layers:
        kind, sliding = type(layer), getattr(layer, "is_sliding", False)
        if kind is cache_utils.DynamicSlidingWindowLayer and layer.sliding_window < room:
            layer.__class__, layer.shifting = Sliding, shifting
        elif kind in _ATTENTION:
            layer.__class__ = Shifting if shifting else Filling
        elif not isinstance(layer, cache_utils.DynamicLayer):
            continue
        elif isinstance(layer, cache_utils.LinearAttentionLayer):
            layer.__class__ = FillingWithState
        else:
            raise _unsupported(module, f"its cache has a {kind.__name__}")
        layer.room, layer.is_sliding = room, sliding
    return cache


def _step(module: Any, ids: Tensor, cache: Any, first: bool, **inputs: Any) -> tuple[Tensor, Any]:
    """The last token's logits, and the cache."""
    if type(module).generate is not GenerationMixin.generate and not hasattr(module, "detect_language"):
        raise _unsupported(module, "transformers gives it a way of generating of its own")
    if _takes(module, "logits_to_keep"):
        inputs["logits_to_keep"] = 1
    inputs |= {"cache": cache, "use_cache": True}
    if module.config.is_encoder_decoder:
        # Their hook would take the last column of the mask for the newest token's.
        inputs["decoder_input_ids"] = ids
    else:
        inputs = module.prepare_inputs_for_generation(ids, is_first_iteration=first, **inputs) | {
            "cache": cache
        }
    output = module(**inputs | {"return_dict": True})
    if output.get("cache") is None:
        raise _unsupported(module, "it returns no cache")
    return output.logits[:, -1], output.cache


def prefill(module: Any, ids: Tensor, mask: Tensor, length: int) -> tuple[Tensor, dict[str, Any]]:
    if _takes(module, "pixel_values") and not any(hasattr(module.config, name) for name in _IMAGE_TOKEN):
        raise _unsupported(module, "it expects an image before the prompt")
    mask, shifting = mask.long(), _shifts(module)
    length = min(length, most_keys(module) or length)
    positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if _takes(module, "position_ids") else {}
    cache = _empty_cache(module, length, shifting)
    logits, cache = _step(module, ids, cache, True, attention_mask=mask, **positions)
    return logits, _carried(cache, mask, length, shifting)


def encode_and_prefill(
    module: Any, inputs: Tensor, mask: Tensor | None, length: int, ids: Tensor
) -> tuple[Tensor, dict[str, Any]]:
    given = {} if mask is None else {"attention_mask": mask.long()}
    given["encoder_outputs"] = module.get_encoder()(
        **{module.main_input_name: inputs}, **given, return_dict=True
    )
    own, seen = _empty_cache(module, length, shifting=False), torch.ones_like(ids)
    cache = cache_utils.EncoderDecoderCache(own, cache_utils.DynamicCache())
    logits, cache = _step(module, ids, cache, True, decoder_attention_mask=seen, **given)
    return logits, _carried(cache, seen, length, shifting=False) | {"given": given}


def _carried(cache: Any, mask: Tensor, length: int, shifting: bool) -> dict[str, Any]:
    """What one step hands to the next: the cache, the mask of its room, and the column of the next token."""
    spare = mask.new_zeros((len(mask), length - mask.shape[1]))
    columns = torch.cat([spare, mask] if shifting else [mask, spare], 1)
    return {"cache": cache, "mask": columns, "next": None if shifting else torch.tensor(mask.shape[1])}


def decode(module: Any, tokens: Tensor, carried: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    mask, column = carried["mask"], carried["next"]
    if column is None:
        mask = torch.cat([mask[:, 1:], torch.ones_like(mask[:, :1])], 1)
    else:
        mask, column = mask.masked_fill(torch.arange(mask.shape[1]) == column, 1), column + 1
    if "given" in carried:
        inputs = {"decoder_attention_mask": mask, **carried["given"]}
    else:
        inputs = {"attention_mask": mask}
        if _takes(module, "position_ids"):
            inputs["position_ids"] = mask.sum(1, keepdim=True) - 1
    before = _shapes(carried["cache"])
    try:
        with _fixed_tables(module):
            logits, cache = _step(module, tokens[:, None], carried["cache"], False, **inputs)
    except TracingError as error:
        raise _unsupported(module, "its code cannot be traced with a cache of fixed size") from error
    if _shapes(cache) != before:
        raise _unsupported(module, "its cache grows with each token")
    return logits, carried | {"cache": cache, "mask": mask, "next": column}


@contextlib.contextmanager
def _fixed_tables(module: Any) -> Iterator[None]:
    """Keeps tables of sinusoids from growing, which they need not: `generate` stays within their positions."""
    growing = [vars(layer) for layer in module.modules() if hasattr(type(layer), "make_weights")]
    for own in growing:
        own["make_weights"] = lambda *_: None
    try:
        yield
    finally:
        for own in growing:
            del own["make_weights"]


def _shapes(cache: Any) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(to_jax(cache))]
