"""Handing each parameter its own number from a vector."""

import jax.numpy as jnp
from jax import Array

from funcnn.ops.dispatch import kernel


@kernel
def entries(vector: Array) -> list[Array]:
    """The scalars in `vector`."""
    return list(jnp.unstack(vector))
