"""`softmax(q @ k.mT * scale + mask) @ v`. Long inputs take one block of queries at a time, which bounds memory."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from funcnn.core.precision import accumulator, product_precision
from funcnn.ops.attention_masks import (
    Index,
    Masks,
    Settings,
    additive,
    band,
    cut,
    stacked,
    tile_size,
    unstacked,
    visible,
    whole_tiles,
)
from funcnn.ops.dispatch import kernel
from funcnn.ops.dropout import dropout, keep_mask

# With more queries and keys than this, the backward pass recomputes the weights, one block at a time.
LONGEST_KEPT = 512
# The most queries and keys in a tile of a long input. Dropout draws for each tile.
TILE = 256, 256
# A short causal input is split into at most this many spans of queries, each with its own number of keys.
SPANS = 4
# The queries in a span. Smaller ones skip more keys, but their products run slower.
SHORT_BLOCK = 128
# Names what a recomputed block keeps all the same: a few numbers a query, which save a product and two reductions.
_KEPT = "funcnn_attention_row"

Product = Callable[[Array, Array, bool], Array]


@kernel
def attention(q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, *, settings: Settings) -> Array:
    """Attention of `(..., heads, L, E)` queries. `rng` is for dropout."""
    if not settings.grouped:
        return broadcast_attention(q, k, v, masks, rng, settings=settings)
    groups = math.lcm(k.shape[-3], v.shape[-3])

    # The queries that share a key get a dimension of their own, so that keys and values are not repeated.
    def split(x: Array) -> Array:
        if x.ndim < 3 or x.shape[-3] == 1:
            return jnp.expand_dims(x, -3)
        return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:])

    k, v = (x if x.shape[-3] in (1, groups) else jnp.repeat(x, groups // x.shape[-3], -3) for x in (k, v))
    y = broadcast_attention(*jax.tree.map(split, (q, k, v, masks)), rng, settings=settings)
    return lax.collapse(y, -4, -2)


@kernel
@partial(jax.jit, static_argnames="settings")
def broadcast_attention(
    q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, *, settings: Settings
) -> Array:
    """`attention` of arrays whose leading dimensions broadcast."""
    if q.shape[-2] == 0 or k.shape[-2] == 0:
        return product(product(q, k, True), v, False).astype(v.dtype)
    if is_long(q, k):
        return _in_turn(q, k, v, masks, rng, settings)
    # Dropout draws for each span, so all forms must then take the same ones.
    ranges = [(0, q.shape[-2])] if rng is None else spans(q, masks, settings)
    return over_spans(ranges, product, q, k, v, masks, rng, settings)


def product(a: Array, b: Array, transposed: bool) -> Array:
    """`a @ b`, or `a @ b.mT` if `transposed`, in at least float32."""
    right = b.mT if transposed else b
    return jnp.matmul(
        a, right, precision=product_precision(a.dtype), preferred_element_type=accumulator(a.dtype)
    )


def capped(scores: Array, settings: Settings) -> Array:
    """The scores, squashed to within the soft cap."""
    return scores if settings.softcap is None else jnp.tanh(scores / settings.softcap) * settings.softcap


def mask_term(masks: Masks, settings: Settings, corner: tuple[Index, Index], scores: Array) -> Array | None:
    """What the masks add to the scores that start at `corner`."""
    terms = visible(masks, settings, corner, scores.shape), masks.bias
    given = [additive(term, scores.dtype) for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None


def kept(rng: Array, settings: Settings, corner: tuple[Index, Index], shape: tuple[int, ...]) -> Array:
    """The weights that dropout keeps, of those that start at `corner`."""
    return keep_mask(
        jax.random.fold_in(jax.random.fold_in(rng, corner[0]), corner[1]), settings.dropout_p, shape
    )


def _block(
    multiply: Product,
    q: Array,
    k: Array,
    v: Array,
    masks: Masks,
    draw: Callable[[tuple[int, ...]], Array] | None,
    settings: Settings,
    corner: tuple[Index, Index],
) -> Array:
    """Attention of the queries and keys that start at `corner`. `draw` gives dropout's mask of a shape."""
    # Half-precision queries would be rounded again by the scale.
    wide = q.dtype == accumulator(q.dtype)
    scores = multiply(q * settings.scale, k, True) if wide else multiply(q, k, True) * settings.scale
    scores, blind = capped(scores, settings), None
    if (bias := mask_term(masks, settings, corner, scores)) is not None:
        if jax.tree.leaves(masks) or settings.window:
            # A query that sees no key gives zeros, where its softmax would be NaN.
            blind = (bias == -jnp.inf).all(-1, keepdims=True)
            bias = jnp.where(blind, 0, bias)
        scores = scores + bias
    weights = jnp.exp(scores - checkpoint_name(lax.stop_gradient(scores).max(-1, keepdims=True), _KEPT))
    total = checkpoint_name(weights.sum(-1, keepdims=True), _KEPT)
    if draw is not None:
        weights = dropout(weights, draw(weights.shape), settings.dropout_p)
    # Dividing the output, not the weights, saves a pass over the weights in each direction.
    y = checkpoint_name(multiply(weights.astype(v.dtype), v, False), _KEPT) / total
    return (y if blind is None else jnp.where(blind, 0, y)).astype(v.dtype)


def is_long(q: Array, k: Array) -> bool:
    """Whether the weights are too many to keep for the backward pass."""
    return min(q.shape[-2], k.shape[-2]) > LONGEST_KEPT


def spans(q: Array, masks: Masks, settings: Settings) -> list[tuple[int, int]]:
    """Ranges of the queries of a short input."""
    length = q.shape[-2]
    count = min(SPANS, -(-length // SHORT_BLOCK)) if settings.causal and masks.offset is None else 1
    return [(length * index // count, length * (index + 1) // count) for index in range(count)]


def over_spans(
    ranges: list[tuple[int, int]],
    multiply: Product,
    q: Array,
    k: Array,
    v: Array,
    masks: Masks,
    rng: Array | None,
    settings: Settings,
) -> Array:
    """Attention of each range of queries, in any order, to only the keys that it may see."""
    outputs = {}
    for start, stop in ranges:
        end = min(stop, k.shape[-2]) if settings.causal and masks.offset is None else k.shape[-2]
        first, width = _near(masks, settings, start, stop - start, end, 1)
        queries, part = cut((q, masks), start, stop - start)
        keys, values = cut((k, v), first, width)
        draw = None if rng is None else partial(kept, rng, settings, (start, 0))
        part = cut(part, first, width, -1)
        outputs[start] = _block(multiply, queries, keys, values, part, draw, settings, (start, first))
    return jnp.concatenate([outputs[start] for start in sorted(outputs)], axis=-2)


def _near(
    masks: Masks, settings: Settings, start: Index, queries: int, keys: int, step: int
) -> tuple[Index, int]:
    """The first and the number of some keys that include the queries' windows. Both are multiples of `step`."""
    width = band(settings, queries)
    if settings.window is None or width is None or (width := -(-(width + step - 1) // step) * step) >= keys:
        return 0, keys
    first = (masks.shift + start - settings.window + 1) // step * step
    return min(max(first, 0), keys - width) if isinstance(first, int) else first.clip(0, keys - width), width


def _in_turn(q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, settings: Settings) -> Array:
    """Takes one block of queries after another, and keeps none of their weights."""
    length, rows, columns = q.shape[-2], tile_size(q.shape[-2], TILE[0]), tile_size(k.shape[-2], TILE[1])
    q, k, v, masks = whole_tiles(q, k, v, masks, (rows, columns))

    @partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(_KEPT))
    def step(item: tuple[Array, Masks, Array]) -> Array:
        queries, own, start = item
        first, width = _near(masks, settings, start, rows, k.shape[-2], columns)
        part = Masks(*(whole if x is None else x for x, whole in zip(own, masks, strict=True)))

        def draw(rng: Array, shape: tuple[int, ...]) -> Array:
            tiles = jax.vmap(
                lambda column: kept(rng, settings, (start, column), (*shape[:-1], columns)), 0, -2
            )
            return tiles(first + jnp.arange(0, width, columns)).reshape(shape)

        (keys, values), part = cut((k, v), first, width), cut(part, first, width, -1)
        drawn = None if rng is None else partial(draw, rng)
        return _block(product, queries, keys, values, part, drawn, settings, (start, first))

    by_query = jax.tree.map(lambda x: None if x.shape[-2] == 1 else stacked(x, rows), masks)
    return unstacked(lax.map(step, (stacked(q, rows), by_query, jnp.arange(0, q.shape[-2], rows))), length)
