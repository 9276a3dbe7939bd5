"""Products in which each run of rows has a matrix of its own, as the tokens of an expert do."""

import jax.numpy as jnp
from jax import Array

from funcnn.core.precision import product_precision
from funcnn.ops.dispatch import kernel


@kernel
def grouped_product(x: Array, weights: Array, ends: Array) -> Array:
    """`x[ends[g - 1] : ends[g]] @ weights[g]` for each group `g`. Rows after the last group give zeros."""
    groups = (jnp.arange(len(x))[:, None] >= ends[None]).sum(1)
    own = jnp.where(jnp.arange(len(weights))[:, None, None] == groups[None, :, None], x[None], 0)
    return jnp.einsum("gri,gio->ro", own, weights, precision=product_precision(x.dtype))
