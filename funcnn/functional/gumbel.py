"""Differentiable draws from a categorical distribution."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funcnn.functional._arguments import dimension, widened


def gumbel_softmax(
    logits: ArrayLike, tau: ArrayLike = 1, hard: bool = False, *, dim: int = -1, rng: Array | None = None
) -> Array:
    """`softmax((logits + noise) / tau)` with Gumbel noise, whose largest element is a draw from `softmax(logits)`.

    Args:
        logits: Log-probabilities, up to a constant.
        tau: The temperature. It may be traced, for a schedule.
        hard: Whether to return that draw as a one-hot vector, with the gradient of the soft one.
        dim: The dimension of the classes.
        rng: The key. It is needed in evaluation too.
    """
    if rng is None:
        raise ValueError(
            "gumbel_softmax draws random numbers, but got no key. Pass rng=self.next_rng() inside forward."
        )
    x, dtype = widened(logits, "logits")
    axis = dimension(dim, x.ndim)
    noisy = jnp.atleast_1d(x + jax.random.gumbel(rng, x.shape, x.dtype)) / tau
    y = jax.nn.softmax(noisy, axis)
    if hard:
        chosen = jax.nn.one_hot(noisy.argmax(axis), y.shape[axis], dtype=y.dtype, axis=axis)
        y = chosen + (y - lax.stop_gradient(y))
    return (y if x.ndim else y[0]).astype(dtype)
