"""Multi-head attention: the projections and masks around scaled dot-product attention."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import accumulator, floating
from funcnn.functional.attention import mask_array, scaled_dot_product_attention
from funcnn.functional.dropout import dropout
from funcnn.functional.linear import check_features, linear
from funcnn.ops.attention import product
from funcnn.ops.attention_masks import additive


def multi_head_attention_forward(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Array | None,
    in_proj_bias: Array | None,
    bias_k: Array | None,
    bias_v: Array | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Array,
    out_proj_bias: Array | None,
    training: bool = True,
    key_padding_mask: ArrayLike | None = None,
    need_weights: bool = True,
    attn_mask: ArrayLike | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Array | None = None,
    k_proj_weight: Array | None = None,
    v_proj_weight: Array | None = None,
    *,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    rng: Array | None = None,
) -> tuple[Array, Array | None]:
    """`MultiheadAttention` as a function of `(L, N, E)` or `(L, E)` inputs. That layer explains the arguments.

    With `use_separate_proj_weight`, the three `*_proj_weight`s stand in for `in_proj_weight`.
    """
    check_features(jnp.asarray(query), embed_dim_to_check)
    y, weights = attend_heads(
        (query, key, value),
        (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else thirds(in_proj_weight),
        thirds(in_proj_bias),
        num_heads,
        (bias_k, bias_v),
        add_zero_attn=add_zero_attn,
        batch_first=False,
        dropout_p=dropout_p if training else 0.0,
        key_padding_mask=key_padding_mask,
        need_weights=need_weights,
        attn_mask=attn_mask,
        average_attn_weights=average_attn_weights,
        is_causal=is_causal,
        rng=rng,
    )
    return linear(y, out_proj_weight, out_proj_bias), weights


def thirds(packed: Array | None) -> Sequence[Array | None]:
    """The query's, key's and value's parts of a weight or bias."""
    # Splitting the weight, not the product, lets each part be sharded by head.
    return [None] * 3 if packed is None else jnp.split(packed, 3)


def head_size(embed_dim: int, num_heads: int) -> int:
    """The features of one head. Raises unless the heads share `embed_dim` evenly."""
    if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
        raise ValueError(
            f"expected a positive embed_dim that num_heads divides, got embed_dim={embed_dim}, num_heads={num_heads}."
        )
    return embed_dim // num_heads


def attend_heads(
    inputs: Sequence[ArrayLike],
    weights: Sequence[Array | None],
    biases: Sequence[Array | None],
    heads: int,
    extra: tuple[Array | None, Array | None],
    *,
    add_zero_attn: bool,
    batch_first: bool,
    dropout_p: float,
    key_padding_mask: ArrayLike | None,
    need_weights: bool,
    attn_mask: ArrayLike | None,
    average_attn_weights: bool,
    is_causal: bool,
    rng: Array | None,
) -> tuple[Array, Array | None]:
    """Everything but the output projection. `extra` is a key and a value to append."""
    arrays = [floating(x) for x in inputs]
    _check_inputs(arrays, batch_first)
    batched = arrays[0].ndim == 3
    q, k, v = (_project(*parts, heads, batch_first) for parts in zip(arrays, weights, biases, strict=True))
    scores = (*q.shape[:3], k.shape[2])
    if is_causal and attn_mask is None:
        raise ValueError(
            "is_causal=True only says that the mask is causal, but there is no mask. "
            "Pass fn.Transformer.generate_square_subsequent_mask(length) as well."
        )
    mask = _merged_mask(attn_mask, key_padding_mask, scores, batched, accumulator(q.dtype))
    # Trusting the hint lets attention skip the masked keys.
    causal = is_causal and key_padding_mask is None and not need_weights
    k, v = _extended(k, v, extra, add_zero_attn)
    if mask is not None:
        widths = [(0, 0)] * 3 + [(0, k.shape[2] - scores[3])]
        mask = None if causal else jnp.pad(mask, widths, constant_values=mask.dtype == bool)

    shown = None
    if need_weights:
        y, shown = _with_weights(q, k, v, mask, dropout_p, rng)
        shown = (shown.mean(1) if average_attn_weights else shown).astype(y.dtype)
    else:
        y = scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, rng=rng)
    y = jax.lax.collapse(y.transpose(0, 2, 1, 3) if batch_first else y.transpose(2, 0, 1, 3), 2)
    if batched:
        return y, shown
    return y.squeeze(0 if batch_first else 1), None if shown is None else shown[0]


def _check_inputs(inputs: Sequence[Array], batch_first: bool) -> None:
    q, k, v = (x.shape for x in inputs)
    batch = 0 if batch_first else 1
    if len(q) in (2, 3) and len(k) == len(q) and k[:-1] == v[:-1] and (len(q) == 2 or q[batch] == k[batch]):
        return
    layout = (
        "(N, L, E), (N, S, kdim) and (N, S, vdim)"
        if batch_first
        else "(L, N, E), (S, N, kdim) and (S, N, vdim)"
    )
    raise ValueError(
        f"expected a query, key and value of shapes {layout}, or all without N, got {q}, {k} and {v}. "
        f"Check the layout: batch_first is {batch_first}."
    )


def _project(x: Array, weight: Array | None, bias: Array | None, heads: int, batch_first: bool) -> Array:
    """One projection, as `(N, heads, length, size)`."""
    if weight is None:
        raise ValueError("expected in_proj_weight, or use_separate_proj_weight=True with all three weights.")
    y = linear(x, weight, bias)
    y = y.reshape(*y.shape[:-1], heads, head_size(y.shape[-1], heads))
    if x.ndim == 2:
        return y.swapaxes(0, 1)[None]
    return y.transpose(0, 2, 1, 3) if batch_first else y.transpose(1, 2, 0, 3)


def _extended(
    k: Array, v: Array, extra: tuple[Array | None, Array | None], zeros: bool
) -> tuple[Array, Array]:
    """The keys and values, followed by the learned pair and then a pair of zeros."""
    if (extra[0] is None) != (extra[1] is None):
        raise ValueError("expected both bias_k and bias_v, or neither.")

    def extend(x: Array, learned: Array | None) -> Array:
        batch, heads, _, size = x.shape
        if learned is not None:
            row = jnp.broadcast_to(learned.astype(x.dtype).reshape(heads, 1, size), (batch, heads, 1, size))
            x = jnp.concatenate([x, row], axis=2)
        return jnp.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) if zeros else x

    return extend(k, extra[0]), extend(v, extra[1])


def _merged_mask(
    attn_mask: ArrayLike | None,
    key_padding_mask: ArrayLike | None,
    scores: tuple[int, ...],
    batched: bool,
    dtype: jnp.dtype,
) -> Array | None:
    """One four-dimensional mask. It stays boolean if it can, as fused kernels take no other."""
    batch, heads, length, keys = scores

    def term(value: ArrayLike, name: str, shapes: dict[tuple[int, ...], tuple[int, ...]]) -> Array:
        mask = mask_array(value, name)
        if mask.shape not in shapes:
            raise ValueError(f"expected {name} of shape {' or '.join(map(str, shapes))}, got {mask.shape}.")
        # Here True hides a key, which is the opposite of `scaled_dot_product_attention`.
        return (~mask if mask.dtype == bool else mask.astype(dtype)).reshape(shapes[mask.shape])

    terms = []
    if attn_mask is not None:
        shapes = {(length, keys): (1, 1, length, keys), (batch * heads, length, keys): scores}
        terms.append(term(attn_mask, "attn_mask", shapes))
    if key_padding_mask is not None:
        shape = (batch, keys) if batched else (keys,)
        terms.append(term(key_padding_mask, "key_padding_mask", {shape: (batch, 1, 1, keys)}))
    if len(terms) < 2:
        return terms[0] if terms else None
    a, b = terms
    return a & b if a.dtype == b.dtype == bool else additive(a, dtype) + additive(b, dtype)


def _with_weights(
    q: Array, k: Array, v: Array, mask: Array | None, dropout_p: float, rng: Array | None
) -> tuple[Array, Array]:
    scores = product(q, k, True) * q.shape[-1] ** -0.5
    scores = scores if mask is None else scores + additive(mask, scores.dtype)
    weights = dropout(jax.nn.softmax(scores), dropout_p, rng=rng)
    return product(weights.astype(v.dtype), v, False).astype(v.dtype), weights
