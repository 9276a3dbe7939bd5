"""`softmax(q @ k.mT * scale + mask) @ v`. Long inputs take one block of queries at a time, which bounds memory."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from funcnn.core.precision import accumulator, product_precision
from funcnn.ops.dispatch import kernel
from funcnn.ops.dropout import dropout, keep_mask

# With more queries and keys than this, the backward pass recomputes the weights, one block at a time.
LONGEST_KEPT = 512
# Queries in a block, of a short and of a long input. Smaller blocks skip more keys, but their products run slower.
SHORT_BLOCK, BLOCK = 128, 256
# Causal queries are split into at most this many spans. Each is compiled apart, for its own number of keys.
SPANS = 4
# Names what a recomputed block keeps all the same: a few numbers a query, which save a product and two reductions.
_KEPT = "funcnn_attention_row"

Product = Callable[[Array, Array, bool], Array]


class Settings(NamedTuple):
    """The static arguments of one attention. If `grouped`, neighbouring query heads share a key head."""

    scale: float
    causal: bool
    dropout_p: float
    grouped: bool


@kernel
def attention(
    q: Array, k: Array, v: Array, mask: Array | None, rng: Array | None, *, settings: Settings
) -> Array:
    """Attention of `(..., heads, L, E)` queries. `mask` has at least two dimensions, and `rng` is for dropout."""
    if not settings.grouped:
        return broadcast_attention(q, k, v, mask, rng, settings=settings)
    groups = math.lcm(k.shape[-3], v.shape[-3])

    # The queries that share a key get a dimension of their own, so that keys and values are not repeated.
    def split(x: Array) -> Array:
        if x.ndim < 3 or x.shape[-3] == 1:
            return jnp.expand_dims(x, -3)
        return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:])

    k, v = (x if x.shape[-3] in (1, groups) else jnp.repeat(x, groups // x.shape[-3], -3) for x in (k, v))
    y = broadcast_attention(*jax.tree.map(split, (q, k, v, mask)), rng, settings=settings)
    return lax.collapse(y, -4, -2)


@kernel
@partial(jax.jit, static_argnames="settings")
def broadcast_attention(
    q: Array, k: Array, v: Array, mask: Array | None, rng: Array | None, *, settings: Settings
) -> Array:
    """`attention` of arrays whose leading dimensions broadcast."""
    if q.shape[-2] == 0 or k.shape[-2] == 0:
        return product(product(q, k, True), v, False).astype(v.dtype)
    # Dropout draws for each span, so all forms must then take the same ones.
    ranges = spans(q, k, settings) if is_long(q, k) or rng is not None else [(0, q.shape[-2])]
    return over_spans(ranges, product, q, k, v, mask, rng, settings)


def _block(
    multiply: Product,
    k: Array,
    v: Array,
    rng: Array | None,
    settings: Settings,
    q: Array,
    mask: Array | None,
    start: Array | int,
) -> Array:
    """Attention of the queries from position `start` on."""
    dtype = accumulator(q.dtype)
    # Half-precision queries would be rounded again by the scale.
    scores = (
        multiply(q * settings.scale, k, True) if q.dtype == dtype else multiply(q, k, True) * settings.scale
    )
    bias, blind = None, None
    if settings.causal:
        bias = additive(jnp.arange(k.shape[-2]) <= start + jnp.arange(q.shape[-2])[:, None], dtype)
    if mask is not None:
        bias = additive(mask, dtype) if bias is None else additive(mask, dtype) + bias
        # A query that sees no key gives zeros, where its softmax would be NaN.
        blind = (bias == -jnp.inf).all(-1, keepdims=True)
        bias = jnp.where(blind, 0, bias)
    if bias is not None:
        scores = scores + bias
    weights = jnp.exp(scores - checkpoint_name(lax.stop_gradient(scores).max(-1, keepdims=True), _KEPT))
    total = checkpoint_name(weights.sum(-1, keepdims=True), _KEPT)
    if rng is not None:
        keep = keep_mask(jax.random.fold_in(rng, start), settings.dropout_p, weights.shape)
        weights = dropout(weights, keep, settings.dropout_p)
    # Dividing the output, not the weights, saves a pass over the weights in each direction.
    y = checkpoint_name(multiply(weights.astype(v.dtype), v, False), _KEPT) / total
    return (y if blind is None else jnp.where(blind, 0, y)).astype(v.dtype)


def product(a: Array, b: Array, transposed: bool) -> Array:
    """`a @ b`, or `a @ b.mT` if `transposed`, in at least float32."""
    right = b.mT if transposed else b
    return jnp.matmul(
        a, right, precision=product_precision(a.dtype), preferred_element_type=accumulator(a.dtype)
    )


def additive(mask: Array, dtype: jnp.dtype) -> Array:
    """A mask as a term of the scores."""
    return (jnp.where(mask, 0.0, -jnp.inf) if mask.dtype == bool else mask).astype(dtype)


def is_long(q: Array, k: Array) -> bool:
    """Whether the weights are too many to keep for the backward pass."""
    return min(q.shape[-2], k.shape[-2]) > LONGEST_KEPT


def spans(q: Array, k: Array, settings: Settings) -> list[tuple[int, int]]:
    """Ranges of queries. Of a long input, each is a whole number of blocks or less than one."""
    length, count = q.shape[-2], SPANS if settings.causal else 1
    if is_long(q, k):
        edges = sorted({length // BLOCK * index // count * BLOCK for index in range(count + 1)} | {length})
    else:
        count = min(count, -(-length // SHORT_BLOCK))
        edges = [length * index // count for index in range(count + 1)]
    return list(pairwise(edges))


def over_spans(
    ranges: list[tuple[int, int]],
    multiply: Product,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    rng: Array | None,
    settings: Settings,
) -> Array:
    """Attention of each range of queries, in any order, to only the keys that it may see."""
    outputs = {}
    for start, stop in ranges:
        seen = slice(0, stop if settings.causal else None)
        part = mask
        if part is not None:
            part = (part if part.shape[-2] == 1 else part[..., start:stop, :])[..., seen]
        block = partial(_block, multiply, k[..., seen, :], v[..., seen, :], rng, settings)
        run = partial(_in_turn, block) if is_long(q, k) else block
        outputs[start] = run(q[..., start:stop, :], part, start)
    return jnp.concatenate([outputs[start] for start in sorted(outputs)], axis=-2)


def _in_turn(block: Callable[..., Array], q: Array, mask: Array | None, start: int) -> Array:
    """Runs `block` on one block of queries after another, and keeps none of their weights."""
    length = q.shape[-2]
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
    if length <= BLOCK:
        return jax.checkpoint(block, policy=policy)(q, mask, start)

    def stacked(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-2], length // BLOCK, BLOCK, x.shape[-1]), -3, 0)

    @partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def step(item: tuple[Array, Array | None, Array]) -> Array:
        queries, rows, first = item
        return block(queries, mask if rows is None else rows, first)

    rows = None if mask is None or mask.shape[-2] == 1 else stacked(mask)
    y = jnp.moveaxis(lax.map(step, (stacked(q), rows, jnp.arange(start, start + length, BLOCK))), 0, -3)
    return lax.collapse(y, -3, -1)
