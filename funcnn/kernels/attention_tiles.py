"""Long attention, one tile of the scores at a time, with a running softmax.

Each block of queries visits only the tiles of keys from the first to the last that it may see. That count is known
only at run time, and JAX cannot transpose such a loop, so the backward pass is written out.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import accumulator
from funcnn.ops.attention import TILE, broadcast_attention, capped, is_long, kept, mask_term, product
from funcnn.ops.attention_masks import (
    Index,
    Masks,
    Settings,
    cut,
    filled,
    in_reach,
    stacked,
    tile_size,
    unstacked,
    whole_tiles,
)
from funcnn.ops.dropout import dropout


class Tile(NamedTuple):
    """The operands of the scores that start at `corner`."""

    q: Array
    k: Array
    v: Array
    masks: Masks
    rng: Array | None
    settings: Settings
    corner: tuple[Index, Index]


class Rows(NamedTuple):
    """Each query's output, and its softmax's divisor as `exp(peak) * total`. A large bias would swallow a logarithm."""

    y: Array
    peak: Array
    total: Array


def summed(x: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of a broadcast from `shape`."""
    full = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([axis for axis, size in enumerate(full) if size != x.shape[axis]]).reshape(shape)


def _over_queries(large: Array, small: Array, shape: tuple[int, ...]) -> Array:
    return summed(product(large.mT, small, False), shape)


@dataclass(frozen=True)
class Products:
    """Computes a tile with XLA's products.

    Attributes:
        most: The queries and keys in a tile.
        over_queries: `large.mT @ small`, summed to a shape.
    """

    most: tuple[int, int]
    over_queries: Callable[[Array, Array, tuple[int, ...]], Array] = _over_queries

    def attend(self, tile: Tile) -> Rows:
        """The output is not yet divided by the total."""
        scores = _scores(tile, product(tile.q, tile.k, True), tile.masks.bias)
        peak = jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(scores.dtype).min)
        weights = jnp.exp(scores - peak)
        y = product(_dropout(tile, scores.shape)(weights).astype(tile.v.dtype), tile.v, False)
        return Rows(y, peak, weights.sum(-1, keepdims=True))

    def gradients(self, tile: Tile, rows: Rows, g: Array) -> tuple[Array, Array, Array, Array | None]:
        """The tile's share of the gradients of the queries, keys, values and bias. `rows` are those of all keys."""
        q, k, v = tile[:3]
        scores, pullback = jax.vjp(partial(_scores, tile), product(q, k, True), tile.masks.bias)
        weights, drop = jnp.exp(scores - rows.peak) * (1 / rows.total), _dropout(tile, scores.shape)
        mean = (g.astype(scores.dtype) * rows.y).sum(-1, keepdims=True)
        g_scores, g_bias = pullback(summed(weights * (drop(product(g, v, True)) - mean), scores.shape))
        g_scores = g_scores.astype(q.dtype)
        g_v = self.over_queries(drop(weights).astype(v.dtype), g, v.shape)
        return (
            summed(product(g_scores, k, False), q.shape),
            self.over_queries(g_scores, q, k.shape),
            g_v,
            g_bias,
        )


def _scores(tile: Tile, products: Array, bias: Array | None) -> Array:
    masks = tile.masks if bias is None else tile.masks._replace(mask=bias)
    scores = capped(products * tile.settings.scale, tile.settings)
    term = mask_term(masks, tile.settings, tile.corner, scores)
    return scores if term is None else scores + term


def _dropout(tile: Tile, shape: tuple[int, ...]) -> Callable[[Array], Array]:
    if tile.rng is None:
        return lambda x: x
    return partial(dropout, keep=kept(tile.rng, tile.settings, tile.corner, shape), p=tile.settings.dropout_p)


class _Grid:
    """The operands, padded to whole tiles."""

    def __init__(
        self,
        most: tuple[int, int],
        q: Array,
        k: Array,
        v: Array,
        masks: Masks,
        rng: Array | None,
        settings: Settings,
    ) -> None:
        most = most if rng is None else TILE
        self.rows, self.columns = tile_size(q.shape[-2], most[0]), tile_size(k.shape[-2], most[1])
        self.q, self.k, self.v, self.masks = whole_tiles(q, k, v, masks, (self.rows, self.columns))
        self.rng, self.settings = rng, settings
        self.shape = self.q.shape[-2] // self.rows, self.k.shape[-2] // self.columns

    def tile(self, q: Array, row: Index, column: Index) -> Tile:
        masks = cut(cut(self.masks, row, self.rows), column, self.columns, -1)
        k, v = cut((self.k, self.v), column, self.columns)
        return Tile(q, k, v, masks, self.rng, self.settings, (row, column))

    def blocks(self) -> tuple[Array, Array, tuple[Array, Array]]:
        """Each block's queries, their first position, and the range of tiles outside which they see no key."""
        rows, columns = jnp.arange(self.shape[0]) * self.rows, jnp.arange(self.shape[1]) * self.columns
        first = self.masks.shift + rows[:, None]
        terms = in_reach(self.settings, (first, first + self.rows - 1), (columns, columns + self.columns - 1))
        mask, query_ids, key_ids = self.masks[:3]
        if mask is not None:
            terms.append(self._each(jnp.any, mask if mask.dtype == bool else mask != -jnp.inf))
        if query_ids is not None and key_ids is not None:
            terms.append(self._each(jnp.min, query_ids) <= self._each(jnp.max, key_ids))
            terms.append(self._each(jnp.max, query_ids) >= self._each(jnp.min, key_ids))
        seen = reduce(operator.and_, terms, jnp.ones(self.shape, bool))
        seen = seen.any(range(seen.ndim - 2))
        index = jnp.arange(self.shape[1])
        tiles = jnp.where(seen, index, len(index)).min(1), jnp.where(seen, index + 1, 0).max(1)
        return stacked(self.q, self.rows), rows, tiles

    def _each(self, reduction: Callable[..., Array], x: Array) -> Array:
        rows, columns = (
            (1, 1) if x.shape[axis] == 1 else (self.shape[axis], (self.rows, self.columns)[axis])
            for axis in (-2, -1)
        )
        return reduction(x.reshape(*x.shape[:-2], *rows, *columns), (-3, -1))

    def across(self, tiles: tuple[Array, Array], step: Callable[[Index, Any], Any], carry: Any) -> Any:
        """Folds `step` over the first key of each tile."""
        if self.shape[1] == 1:
            return step(0, carry)
        return lax.fori_loop(*tiles, lambda index, carry: step(index * self.columns, carry), carry)


@partial(jax.jit, static_argnums=0, static_argnames="settings")
def forward(engine: Any, q: Array, *others: Any, settings: Settings) -> Rows:
    """Attention by an engine such as `Products`. It takes the arguments of `attention`."""
    grid = _Grid(engine.most, q, *others, settings=settings)  # type: ignore[misc]

    def block(item: Any) -> Rows:
        queries, row, tiles = item

        def step(column: Index, old: Rows) -> Rows:
            new = engine.attend(grid.tile(queries, row, column))
            peak = jnp.maximum(old.peak, new.peak)
            a, b = jnp.exp(old.peak - peak), jnp.exp(new.peak - peak)
            return Rows(a * old.y + b * new.y, peak, a * old.total + b * new.total)

        types = jax.eval_shape(lambda: engine.attend(grid.tile(queries, row, 0)))
        y, peak, total = (jnp.zeros_like(q, x.dtype, x.shape) for x in types)
        y, peak, total = grid.across(tiles, step, Rows(y, peak + jnp.finfo(peak.dtype).min, total))
        # A query that sees no key gives zeros.
        peak, total = jnp.where(total == 0, 0, peak), jnp.where(total == 0, 1, total)
        return Rows((y / total).astype(q.dtype), peak, total)

    return Rows(*(unstacked(x, q.shape[-2]) for x in lax.map(block, grid.blocks())))


@partial(jax.jit, static_argnums=0, static_argnames="settings")
def backward(
    engine: Any,
    saved: Rows,
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    masks: Masks,
    rng: Any,
    *,
    settings: Settings,
) -> tuple[Any, ...]:
    """The gradients of `forward`'s output."""
    grid, wide = _Grid(engine.most, q, k, v, masks, rng, settings), accumulator(q.dtype)

    def block(sums: Any, item: Any) -> tuple[Any, Array]:
        (queries, row, tiles), rows, g = item

        def step(column: Index, carry: Any) -> Any:
            g_q, (g_k, g_v, g_bias) = carry
            new = engine.gradients(grid.tile(queries, row, column), rows, g)
            g_bias = None if g_bias is None else _added(g_bias, new[3], row, column)
            return g_q + new[0], (_added(g_k, new[1], column, 0), _added(g_v, new[2], column, 0), g_bias)

        g_q, sums = grid.across(tiles, step, (jnp.zeros_like(queries, wide), sums))
        return sums, g_q.astype(q.dtype)

    # A query that only fills up its block has no cotangent, and a huge peak gives it weights of 0.
    spare = [(0, 0)] * (saved.peak.ndim - 2) + [(0, -q.shape[-2] % grid.rows), (0, 0)]
    peak, total = jnp.pad(saved.peak, spare, constant_values=1e30), jnp.pad(saved.total, spare, "edge")
    given = Rows(filled(saved.y, grid.rows), peak, total), filled(g, grid.rows)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, wide), (grid.k, grid.v, grid.masks.bias))
    items = grid.blocks(), *jax.tree.map(lambda x: stacked(x, grid.rows), given)
    sums, g_q = lax.scan(block, zeros, items)
    g_k, g_v, g_bias = jax.tree.map(
        lambda total, x: total[..., : x.shape[-2], : x.shape[-1]].astype(x.dtype), sums, (k, v, masks.bias)
    )
    g_masks = None if g_bias is None else jax.tree.map(jnp.zeros_like, masks)._replace(mask=g_bias)
    return unstacked(g_q, q.shape[-2]), g_k, g_v, g_masks, None


def _added(total: Array, part: Array, row: Index, column: Index) -> Array:
    # Along a dimension that broadcasts, the start is clamped to 0.
    start = [jnp.asarray(x, jnp.int32) for x in (*[0] * (total.ndim - 2), row, column)]
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, start, part.shape) + part, start)


def register(platform: str, engine: Products) -> None:
    """Gives a platform this form for long inputs."""

    def keep(*arrays: Any, settings: Settings) -> tuple[Array, Rows]:
        rows = forward(engine, *arrays, settings=settings)
        return rows.y, rows

    broadcast_attention.register(
        platform,
        forward=lambda *arrays, settings: keep(*arrays, settings=settings)[0],
        keep=keep,
        backward=partial(backward, engine),
        when=lambda q, k, *_, settings: is_long(q, k),
    )
