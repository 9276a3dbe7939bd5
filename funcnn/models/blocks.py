"""A decoder's causal attention, and the way through its blocks with their caches: in a list, or under a `Scan`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array, lax

from funcnn.core import Module
from funcnn.core.node import walk
from funcnn.layers import Scan
from funcnn.models.cache import KVCache, StackedCache
from funcnn.models.family import Attend, merge_heads
from funcnn.models.tokens import Tokens
from funcnn.models.varying import Varying

# A `KVCache` for each block, or one `StackedCache` for a `Scan`.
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

    def forward(self, q: Array, k: Array, v: Array, tokens: Tokens, cache: Any) -> tuple[Array, Any]:
        """A cache is empty, or else it is extended by a single token."""
        if self.divisor != 1:
            q = q / self._of_layer(self.divisor).astype(q.dtype)

        def to_cached(keys: Array, values: Array, mask: Array) -> Array:
            # A cache holds just what the newest token sees, so the order of its places does not matter.
            return merge_heads(self.attend.prepared(q, keys, values, mask)())

        if isinstance(cache, StackedCache):
            cache = cache.with_token(k, v)
            return cache.read(to_cached), cache
        grown = cache and cache.append(k, v, tokens.mask)
        if cache is not None and cache.keys is not None:
            return to_cached(grown.keys, grown.values, grown.mask), grown
        attend = partial(self.attend.prepared(q, k, v, tokens.mask), segment_ids=tokens.documents)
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
            if cache is not None and cache.keys is None:
                cache = KVCache(cache.length, window=_window(block))
            x, cache = block(x, tokens, cache)
            grown.append(cache)
        return x, caches and grown
    if caches is None:
        return blocks._loop(lambda block, x, _: block(x, tokens, None), x)[0], None
    x, cache = (_extend if isinstance(caches[0], StackedCache) else _prefill)(blocks, x, tokens, caches[0])
    return x, [cache]


def _window(block: Module) -> Any:
    """The window of the attention in a block, or in a `Scan`."""
    return next(layer.window for _, layer in walk(block) if isinstance(layer, CausalAttend))


def _prefill(blocks: Scan, x: Array, tokens: Tokens, cache: Any) -> tuple[Array, StackedCache]:
    x, layers = blocks._loop(lambda block, x, _: block(x, tokens, KVCache(x.shape[1])), x)
    window = _window(blocks)
    windows = window if isinstance(window, tuple) else (window,) * len(blocks)
    return x, StackedCache.of(cache.length, windows, layers.keys, layers.values, tokens.mask)


def _extend(blocks: Scan, x: Array, tokens: Tokens, cache: Any) -> tuple[Array, StackedCache]:
    def step(block: Module, carry: tuple[Array, StackedCache], index: Array) -> Any:
        x, grown = block(carry[0], tokens, dataclasses.replace(carry[1], layer=index))
        return (x, dataclasses.replace(grown, layer=None)), None

    return blocks._loop(step, (x, cache.advanced(len(x), tokens.mask)))[0]
