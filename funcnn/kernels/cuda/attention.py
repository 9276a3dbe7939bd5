"""cuDNN's fused attention.

One call takes a causal mask, with a window or with padding on the right. JAX's public API has no packed documents, so
they and every other boolean mask go tile by tile, and cuDNN gets each tile's mask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.kernels import attention_fused as fused
from funcnn.kernels import attention_tiles as tiles
from funcnn.kernels.attention_tiles import Rows, Tile
from funcnn.ops.attention_masks import Masks, Settings, filled, visible

# The queries of a tile, over all rows and heads. Fewer would leave multiprocessors idle, and more would skip less.
_TILE_QUERIES = 65536
_TILE_SIDES = 1024, 2048, 4096


def _cards() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


@cache
def available() -> bool:
    """Whether there is a recent enough GPU. JAX looks for cuDNN while it traces, so the platform is not enough."""
    return min((float(card.compute_capability) for card in _cards()), default=0) >= 8


def _largest_head() -> int:
    """JAX allows 256 on later cards too, where cuDNN then fails to compile the gradient."""
    return 256 if {card.compute_capability for card in _cards()} == {"9.0"} else 128


def _applies(settings: Settings, q: Any, k: Any, *_: Any) -> bool:
    fits = min(q.shape[2], k.shape[2]) > 1 and settings.softcap is None and settings.scale > 0
    if not (fits and available() and q.shape[3] <= _largest_head()):
        return False
    # JAX's own checks refuse an old or missing cuDNN.
    x = jax.ShapeDtypeStruct((1, 2, 1, q.shape[3]), q.dtype)
    try:
        jax.eval_shape(_kernel(settings), x, x, x)
    except RuntimeError:
        return False
    return True


def _kernel(settings: Settings, **masks: Any) -> Callable[..., Array]:
    """A function of `(N, L, heads, E)` arrays. JAX takes its gradient only at even lengths."""
    return partial(jax.nn.dot_product_attention, scale=settings.scale, implementation="cudnn", **masks)


def _forward(kernel: Callable[..., Array], *arrays: Array) -> tuple[Array, Array]:
    y, totals = fused.with_totals(kernel, *(x.swapaxes(1, 2) for x in arrays))
    return y.swapaxes(1, 2), totals


def _backward(
    kernel: Callable[..., Array], q: Array, k: Array, v: Array, y: Array, totals: Array, g: Array
) -> Any:
    q, k, v, y, g = (x.swapaxes(1, 2) for x in (q, k, v, y, g))
    return tuple(x.swapaxes(1, 2) for x in fused.pulled_back(kernel, q, k, v, y, totals, g))


class _Whole:
    """One call, in which each row sees as many of its first keys as its mask allows."""

    def __init__(self, settings: Settings, q: Array, k: Array, v: Array, masks: Masks) -> None:
        self.length, self.keys = q.shape[2], k.shape[2]
        seen = self.length if settings.causal else self.keys
        self.arrays = [filled(x, 2) for x in (q, k[:, :, :seen], v[:, :, :seen])]
        self.counts = None
        # A causal mask already hides the key that makes the length even.
        if masks.mask is not None or (seen % 2 and not settings.causal):
            mask = jnp.broadcast_to(True if masks.mask is None else masks.mask, (len(q), 1, 1, self.keys))
            self.counts = mask[..., :seen].sum(3, jnp.int32, keepdims=True)
        self.kernel = _kernel(
            settings,
            is_causal=settings.causal,
            local_window_size=None if settings.window is None else (settings.window - 1, 0),
            # A row without keys is given one, and its result is dropped.
            key_value_seq_lengths=None if self.counts is None else jnp.maximum(self.counts.ravel(), 1),
        )

    def value(self) -> tuple[Array, Array]:
        y, totals = (x[:, :, : self.length] for x in _forward(self.kernel, *self.arrays))
        return self._within_counts(y, 0), totals

    def gradients(self, y: Array, totals: Array, g: Array) -> tuple[Array, ...]:
        given = (filled(x, 2) for x in (y, totals, self._within_counts(g, 0)))
        g_q, *others = _backward(self.kernel, *self.arrays, *given)
        # cuDNN need not write the gradients of the keys that it skips.
        others = [self._within_counts(x, jnp.arange(x.shape[2])[:, None])[:, :, : self.keys] for x in others]
        return g_q[:, :, : self.length], *(filled(x, self.keys) for x in others)

    def _within_counts(self, x: Array, position: Array | int) -> Array:
        return x if self.counts is None else jnp.where(position < self.counts, x, 0)


@dataclass(frozen=True)
class _Tiled:
    """The engine of `attention_tiles` that calls cuDNN."""

    most: tuple[int, int]

    @classmethod
    def of(cls, q: Array) -> "_Tiled":
        side = next((n for n in _TILE_SIDES if n * q.shape[0] * q.shape[1] >= _TILE_QUERIES), _TILE_SIDES[-1])
        return cls((side, side))

    def attend(self, tile: Tile) -> Rows:
        mask = self._mask(tile)
        y, totals = _forward(_kernel(tile.settings, mask=mask), *tile[:3])
        # JAX hides a key by a finite bias, so a query that sees none of these would get their mean.
        sees = jnp.broadcast_to(mask.any(3, keepdims=True), totals.shape)
        peak = jnp.where(sees, totals, jnp.finfo(totals.dtype).min)
        return Rows(jnp.where(sees, y, 0).astype(totals.dtype), peak, sees.astype(totals.dtype))

    def gradients(self, tile: Tile, rows: Rows, g: Array) -> tuple[Any, ...]:
        kernel = _kernel(tile.settings, mask=self._mask(tile))
        return *_backward(kernel, *tile[:3], rows.y, rows.peak, g), None

    def _mask(self, tile: Tile) -> Array:
        shape = 1, 1, tile.q.shape[2], tile.k.shape[2]
        mask = visible(tile.masks, tile.settings, tile.corner, shape)
        return jnp.ones(shape, bool) & (True if mask is None else mask)


def _either(settings: Settings, q: Array, k: Array, masks: Masks, whole: Any, tiled: Any) -> Any:
    """`whole()` if one call computes this attention, which may depend on the masks' values, or else `tiled()`."""
    if (
        masks.offset is not None
        or not fused.is_padding(masks.mask)
        or (settings.causal and q.shape[2] > k.shape[2])
    ):
        return tiled()
    # JAX passes on only a window that looks back. Together with lengths, one could leave a query without keys.
    if settings.window is not None and (masks.mask is not None or not settings.causal):
        return tiled()
    conditions = []
    if masks.mask is not None:
        conditions.append((masks.mask[..., 1:] <= masks.mask[..., :-1]).all())
    if masks.query_ids is not None:
        conditions += [jnp.all(ids == masks.query_ids[:, :, :1]) for ids in (masks.query_ids, masks.key_ids)]
    return lax.cond(jnp.stack(conditions).all(), whole, tiled) if conditions else whole()


def _value(settings: Settings, q: Array, k: Array, v: Array, masks: Masks) -> tuple[Array, Array]:
    def tiled() -> tuple[Array, Array]:
        rows = tiles.forward(_Tiled.of(q), q, k, v, masks, None, settings=settings)
        return rows.y, rows.peak + jnp.log(rows.total)

    return _either(settings, q, k, masks, lambda: _Whole(settings, q, k, v, masks).value(), tiled)


def _gradients(
    settings: Settings, q: Array, k: Array, v: Array, masks: Masks, y: Array, totals: Array, g: Array
) -> tuple[Array, ...]:
    def whole() -> tuple[Array, ...]:
        return _Whole(settings, q, k, v, masks).gradients(y, totals, g)

    def tiled() -> tuple[Array, ...]:
        rows = Rows(y, totals, jnp.ones_like(totals))
        return tiles.backward(_Tiled.of(q), rows, g, q, k, v, masks, None, settings=settings)[:3]

    return _either(settings, q, k, masks, whole, tiled)


fused.register("cuda", _value, _gradients, _applies, multiple=8)
tiles.register("cuda", tiles.Products((1024, 1024)))
