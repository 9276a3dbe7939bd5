"""The activations that have a faster form. The others are a line each in `funcnn.functional`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.ops.dispatch import kernel


@kernel
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * jax.nn.sigmoid(x)


def leak(x: Array, slope: ArrayLike) -> Array:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return jnp.where(x > 0, x, (x * slope).astype(x.dtype))


@kernel
def prelu(x: Array, slope: Array) -> Array:
    """`leak` with a slope for each channel, which has the rank of `x`."""
    return leak(x, slope)
