"""The routing in a mixture of experts: its tokens' choices, and how even they are."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import accumulator, floating
from funcnn.ops.routing import Routes, largest


def check_top_k(top_k: int, experts: int) -> None:
    """Raises unless a token can choose `top_k` of so many experts."""
    if isinstance(top_k, bool) or not hasattr(top_k, "__index__") or not 1 <= top_k <= experts:
        raise ValueError(f"expected a top_k from 1 to the {experts} experts, got {top_k!r}.")


def _choices(logits: Array, top_k: int) -> tuple[Array, Array, Array]:
    """The probabilities, the chosen experts, and those as `(..., top_k, experts)` flags."""
    probabilities = jax.nn.softmax(logits.astype(accumulator(logits.dtype)))
    chosen = largest(probabilities, top_k)
    return probabilities, chosen, jax.nn.one_hot(chosen, logits.shape[-1], dtype=bool)


def top_routes(logits: Array, top_k: int, normalize: bool) -> Routes:
    """Each token's most probable experts, whose shares are their probabilities, or those scaled to a sum of 1."""
    probabilities, chosen, flags = _choices(logits, top_k)
    shares = jnp.where(flags, probabilities[..., None, :], 0).sum(-1)
    return Routes(chosen, shares / shares.sum(-1, keepdims=True) if normalize else shares)


def load_balancing_loss(
    router_logits: Sequence[ArrayLike], top_k: int, attention_mask: ArrayLike | None = None
) -> Array:
    """The Switch Transformer's penalty on uneven routing, as transformers computes it. Even routing gives `top_k`.

    It is `experts * sum(f * p)`, where `f` is the fraction of tokens that chose an expert, and `p` is its mean
    probability. Both are taken over all layers together.

    Args:
        router_logits: One `(..., experts)` array for each layer, as `fn.with_router_logits` gives them.
        top_k: How many experts a token chooses.
        attention_mask: `(...)`, zero at the padding, which does not count.
    """
    if not isinstance(router_logits, Sequence):
        raise TypeError(
            f"expected a list with each layer's router logits, got {type(router_logits).__name__}."
        )
    shapes = {jnp.shape(layer) for layer in router_logits}
    if len(shapes) != 1 or () in shapes:
        raise ValueError(
            f"expected router logits of one shape (..., experts), got {sorted(shapes) or 'none'}."
        )
    ((*tokens, experts),) = shapes
    check_top_k(top_k, experts)
    real = jnp.ones(tokens, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
    if real.shape != tuple(tokens):
        raise ValueError(
            f"expected an attention_mask of shape {tuple(tokens)}, one flag a token, got {real.shape}."
        )
    logits = jnp.stack([floating(layer, "router_logits") for layer in router_logits])
    probabilities, _, flags = _choices(jnp.where(real[..., None], logits, 0), top_k)
    count = len(logits) * jnp.maximum(real.sum(dtype=probabilities.dtype), 1)
    fractions, means = (
        jnp.where(real[..., None], each, 0).sum(tuple(range(logits.ndim - 1))) / count
        for each in (flags.sum(-2, probabilities.dtype), probabilities)
    )
    return experts * (fractions * means).sum()
