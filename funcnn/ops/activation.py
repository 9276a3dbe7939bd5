"""The activation that has a faster form. The others are a few lines each in `funcnn.functional`."""

import jax
from jax import Array

from funcnn.ops.dispatch import kernel


@kernel
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * jax.nn.sigmoid(x)
