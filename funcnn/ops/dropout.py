"""Dropout."""

import jax
import jax.numpy as jnp
from jax import Array


def keep_mask(rng: Array, p: float, shape: tuple[int, ...]) -> Array:
    """False with probability `p`."""
    return jax.random.bernoulli(rng, jnp.float32(1 - p), shape)


def dropout(x: Array, keep: Array, p: float) -> Array:
    """`x / (1 - p)` where `keep`, and 0 elsewhere."""
    return jnp.where(keep, x * (1 / (1 - p)), 0) if p < 1 else jnp.zeros_like(x)
