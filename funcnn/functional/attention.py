"""Scaled dot-product attention."""

import math
from numbers import Integral, Real

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import product_operands
from funcnn.functional._arguments import required_rng
from funcnn.functional.attention_split import split_attention
from funcnn.functional.dropout import check_probability
from funcnn.ops.attention_masks import Masks, Settings


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: ArrayLike | None = None,
    enable_gqa: bool = False,
    rng: Array | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    window: int | None = None,
    softcap: float | None = None,
    query_offset: ArrayLike = 0,
) -> Array:
    """`softmax(query @ key.mT * scale + mask) @ value`, of shape `(..., heads, L, Ev)`.

    A query sees the keys that `attn_mask`, `is_causal`, `segment_ids` and `window` all allow, and gives zeros if
    there is none. Memory grows linearly with the length, in the backward pass too.

    Four-dimensional half-precision inputs without dropout or a floating-point mask reach cuDNN on a GPU and splash
    attention on a TPU, where the manual's page on attention says so. Every other case takes the portable form.

    Args:
        query: `(..., heads, L, E)`. The leading dimensions broadcast, and there may be none.
        key: `(..., heads, S, E)`.
        value: `(..., heads, S, Ev)`.
        attn_mask: Broadcasts to `(..., heads, L, S)`. A boolean mask is True where a query may see a key; a
            floating-point one is added to the scores.
        dropout_p: The probability of dropping an attention weight. Pass 0 when not training.
        is_causal: Query `i` sees only keys `0` to `i`.
        scale: By default `E ** -0.5`.
        enable_gqa: Grouped queries: `key` and `value` have fewer heads, each shared by neighbouring query heads.
        rng: The key for dropout.
        segment_ids: Integers of shape `(batch, L)`, for packed documents: a query sees the keys that have its id.
            Where queries and keys are different tokens, a pair of shapes `(batch, L)` and `(batch, S)`.
        window: A query sees itself and the `window - 1` keys before it, and unless `is_causal` as many after it.
        softcap: The scores become `softcap * tanh(scores / softcap)` before the mask is added.
        query_offset: For `is_causal` and `window`, query `i` stands at key `query_offset + i`. With a cache, it is
            the number of earlier tokens. It may be traced.
    """
    q, k, v = product_operands(query=query, key=key, value=value)
    check_probability(dropout_p)
    batch = _batch_shape(q.shape, k.shape, v.shape, enable_gqa)
    mask = None if attn_mask is None else _checked_mask(attn_mask, (*batch, q.shape[-2], k.shape[-2]))
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5
    elif isinstance(scale, Array):
        q, scale = (q * scale).astype(q.dtype), 1.0
    ids = _checked_ids(segment_ids, (*batch, q.shape[-2], k.shape[-2]))
    _check_limits(window, softcap)
    offset = _checked_offset(query_offset, bool(is_causal) or window is not None)
    if window is not None and offset is None and window >= max(q.shape[-2], 0 if is_causal else k.shape[-2]):
        window = None
    limits = None if window is None else int(window), None if softcap is None else float(softcap)
    settings = Settings(float(scale), bool(is_causal), float(dropout_p), bool(enable_gqa), *limits)  # type: ignore[arg-type]
    rng = required_rng(rng, "attention with dropout_p", "dropout_p=0") if dropout_p else None
    return split_attention(q, k, v, Masks(mask, *ids, offset), rng, settings)


def _check_limits(window: object, softcap: object) -> None:
    if window is not None and (
        isinstance(window, bool) or not isinstance(window, Integral) or int(window) < 1
    ):
        raise ValueError(f"expected a window that is a positive Python integer, or None, got {window!r}.")
    if softcap is not None and not (isinstance(softcap, Real) and 0 < float(softcap) < math.inf):
        raise ValueError(f"expected a softcap that is a positive Python number, or None, got {softcap!r}.")


def _checked_offset(query_offset: ArrayLike, read: bool) -> Array | None:
    if isinstance(query_offset, Integral) and query_offset == 0:
        return None
    offset = jnp.asarray(query_offset)
    if offset.ndim or not jnp.issubdtype(offset.dtype, jnp.integer):
        raise ValueError(f"expected one integer as query_offset, got {offset.dtype} of shape {offset.shape}.")
    if not read:
        raise ValueError("query_offset places the queries for is_causal or window. Pass one of them as well.")
    return offset.astype(jnp.int32).reshape(1, 1)


def _checked_ids(
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None, scores: tuple[int, ...]
) -> tuple[Array | None, Array | None]:
    """The queries' and the keys' ids, which broadcast to the scores."""
    if segment_ids is None:
        return None, None
    pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
    if len(pair) != 2:
        raise ValueError(f"expected segment_ids as an array or a pair of arrays, got a tuple of {len(pair)}.")

    def row(value: ArrayLike, length: int) -> Array:
        ids = jnp.asarray(value)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"expected integer segment_ids, got {ids.dtype}. Convert them with .astype(int).")
        fits = all(size in (1, full) for size, full in zip(ids.shape[:-1], scores, strict=False))
        if not fits or ids.ndim >= len(scores) or ids.shape[-1:] != (length,):
            raise ValueError(
                f"expected segment_ids of shape {(*scores[:-2][:1], length)}, got {ids.shape}. If the queries "
                "and the keys differ in length, pass a pair: (the queries' ids, the keys' ids)."
            )
        return jnp.expand_dims(ids, range(ids.ndim - 1, len(scores) - 1))

    return row(pair[0], scores[-2]).mT, row(pair[1], scores[-1])


def _batch_shape(
    q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], grouped: bool
) -> tuple[int, ...]:
    """The dimensions of the scores in front of `(L, S)`. Raises if the three shapes do not fit."""
    found = f"got query {q}, key {k} and value {v}"
    if min(len(q), len(k), len(v)) < 2 + grouped or q[-1] != k[-1] or k[-2] != v[-2]:
        heads = "heads, " if grouped else ""
        raise ValueError(
            f"expected shapes (..., {heads}L, E), (..., {heads}S, E) and (..., {heads}S, Ev), {found}."
        )
    if grouped:
        if any(shape[-3] == 0 or q[-3] % shape[-3] for shape in (k, v)):
            raise ValueError(f"expected the key's and the value's heads to divide the query's, {found}.")
        k, v = ((*shape[:-3], q[-3], *shape[-2:]) for shape in (k, v))
    try:
        jnp.broadcast_shapes(q[:-2], k[:-2], v[:-2])
    except ValueError:
        hint = "" if grouped else " For fewer key heads than query heads, pass enable_gqa=True."
        raise ValueError(f"expected batch and head dimensions that broadcast, {found}.{hint}") from None
    return jnp.broadcast_shapes(q[:-2], k[:-2])


def _checked_mask(attn_mask: ArrayLike, scores: tuple[int, ...]) -> Array:
    mask = mask_array(attn_mask, "attn_mask")
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"expected an attn_mask that broadcasts to the scores' shape {scores}, got {mask.shape}. "
            "For a padding mask of shape (N, S), pass mask[:, None, None, :]."
        )
    return jnp.atleast_2d(mask)


def mask_array(mask: ArrayLike, name: str) -> Array:
    """Returns `mask` as an array, and raises unless it is boolean or floating point."""
    array = jnp.asarray(mask)
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"expected a boolean or floating-point {name}, got {array.dtype}. Convert it with .astype(bool)."
        )
    return array
