"""Scaled dot-product attention."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import product_operands
from funcnn.functional._arguments import required_rng
from funcnn.functional.dropout import check_probability
from funcnn.ops import attention as ops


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
) -> Array:
    """`softmax(query @ key.mT * scale + mask) @ value`, of shape `(..., heads, L, Ev)`.

    Memory grows linearly with the length, in the backward pass too. A query that may see no key gives zeros.

    On a GPU of compute capability 8.0 or later, cuDNN's fused kernel runs for four-dimensional half-precision
    inputs whose head size is a multiple of 8 up to 128, without `attn_mask` or dropout. Its gradient needs
    even lengths. Every other case takes the portable form.

    Args:
        query: `(..., heads, L, E)`. The leading dimensions broadcast, and there may be none.
        key: `(..., heads, S, E)`.
        value: `(..., heads, S, Ev)`.
        attn_mask: Broadcasts to `(..., heads, L, S)`. A boolean mask is True where a query may see a key; a
            floating-point one is added to the scores.
        dropout_p: The probability of dropping an attention weight. Pass 0 when not training.
        is_causal: Query `i` sees only keys `0` to `i`, and of those the ones that `attn_mask` allows.
        scale: By default `E ** -0.5`.
        enable_gqa: Grouped queries: `key` and `value` have fewer heads, each shared by neighbouring query heads.
        rng: The key for dropout.
    """
    q, k, v = product_operands(query=query, key=key, value=value)
    check_probability(dropout_p)
    batch = _batch_shape(q.shape, k.shape, v.shape, enable_gqa)
    mask = None if attn_mask is None else _checked_mask(attn_mask, (*batch, q.shape[-2], k.shape[-2]))
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5
    elif isinstance(scale, Array):
        q, scale = (q * scale).astype(q.dtype), 1.0
    settings = ops.Settings(float(scale), bool(is_causal), float(dropout_p), bool(enable_gqa))  # type: ignore[arg-type]
    rng = required_rng(rng, "attention with dropout_p") if dropout_p else None
    return ops.attention(q, k, v, mask, rng, settings=settings)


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
