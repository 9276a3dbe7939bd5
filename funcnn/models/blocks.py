"""A decoder's causal attention, and the way through its blocks with their caches: in a list, or under a `Scan`."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from funcnn.core import Module
from funcnn.layers import Scan
from funcnn.models.cache import KVCache, written
from funcnn.models.family import Attend, merge_heads
from funcnn.models.tokens import Tokens
from funcnn.models.varying import Varying

# One for each block. A `Scan` has one in all, whose keys are `(batch, heads, layers, length, width)`.
Caches = Sequence[Any] | None


class CausalAttend(Varying):
    """Attention of each token to itself and those before it, or to the last `window` of those.

    The scores are divided by `divisor`. Under a `Scan`, that and `window` can be tuples with an entry for each layer.
    """

    varying = ("window", "divisor")

    def __init__(
        self,
        dropout: float,
        scale: float | None = None,
        window: int | None = None,
        divisor: int = 1,
        softcap: float | None = None,
    ) -> None:
        if window is not None and window <= 0:
            raise ValueError(f"expected a positive sliding window or none, got {window}.")
        self.attend = Attend(dropout, scale, softcap)
        self.window: Any = window
        self.divisor: Any = divisor

    def forward(
        self, q: Array, k: Array, v: Array, tokens: Tokens, cache: KVCache | None
    ) -> tuple[Array, KVCache | None]:
        grown: Any = cache and cache.append(k, v, tokens.mask)
        if self.divisor != 1:
            q = q / self._of_layer(self.divisor).astype(q.dtype)
        attend: Callable[..., Array]
        if cache is None or cache.keys is None:
            attend = partial(self.attend.prepared(q, k, v, tokens.mask), segment_ids=tokens.documents)
        else:
            attend = self.attend.prepared(q, grown.keys, grown.values, grown.mask)
            attend = partial(attend, query_offset=cache.filled)
        if not isinstance(self.window, tuple):
            return merge_heads(attend(is_causal=True, window=self.window)), grown
        # A window sets the shapes within attention, so each width is a branch.
        widths = list(dict.fromkeys(self.window))
        branches = [partial(attend, is_causal=True, window=width) for width in widths]
        return merge_heads(lax.switch(self._of_layer(tuple(map(widths.index, self.window))), branches)), grown


def through(blocks: Any, x: Array, tokens: Tokens, caches: Caches) -> tuple[Array, Caches]:
    """The output of bound blocks, each of which maps `(x, tokens, cache)` to `(x, cache)`, and their caches."""
    if not isinstance(blocks, Scan):
        grown = []
        for block, cache in zip(blocks, caches or [None] * len(blocks), strict=True):
            x, cache = block(x, tokens, cache)
            grown.append(cache)
        return x, caches and grown
    if caches is None:
        return blocks._loop(lambda block, x, _: block(x, tokens, None), x)[0], None
    x, cache = (_prefill if caches[0].keys is None else _extend)(blocks, x, tokens, caches[0])
    return x, [cache]


def _prefill(blocks: Scan, x: Array, tokens: Tokens, cache: KVCache) -> tuple[Array, KVCache]:
    x, layers = blocks._loop(lambda block, x, _: block(x, tokens, KVCache(x.shape[1])), x)
    return x, cache.append(jnp.moveaxis(layers.keys, 0, 2), jnp.moveaxis(layers.values, 0, 2), tokens.mask)


def _extend(blocks: Scan, x: Array, tokens: Tokens, cache: KVCache) -> tuple[Array, KVCache]:
    """The loop carries all layers' keys and values, and writes only the new ones, in place."""

    def step(block: Module, carry: tuple[Array, Array, Array], index: Array) -> Any:
        x, keys, values = carry
        own = {"keys": keys, "values": values}
        own = {name: lax.dynamic_index_in_dim(part, index, 2, keepdims=False) for name, part in own.items()}
        x, grown = block(x, tokens, dataclasses.replace(cache, **own))  # type: ignore[arg-type]

        def updated(stack: Array, layer: Array) -> Array:
            new = lax.dynamic_slice_in_dim(layer, cache.filled, x.shape[1], 2)
            flat = written(lax.collapse(stack, 2, 4), new, index * cache.length + cache.filled, 2)
            return flat.reshape(stack.shape)

        return (x, updated(keys, grown.keys), updated(values, grown.values)), (grown.mask, grown.filled)

    (x, keys, values), (mask, filled) = blocks._loop(step, (x, cache.keys, cache.values))
    return x, KVCache(cache.length, keys, values, mask[0], filled[0])
