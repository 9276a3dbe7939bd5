"""Grouped products as XLA's own operation, for accelerators. It lacks `vmap` and second derivatives."""

import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import product_precision
from funcnn.ops.dispatch import differentiated
from funcnn.ops.grouped import grouped_product


def _ragged(x: Array, weights: Array, ends: Array) -> Array:
    return lax.ragged_dot(x, weights, jnp.diff(ends, prepend=0), precision=product_precision(x.dtype))


for _platform in ("cuda", "tpu"):
    grouped_product.register(_platform, **differentiated(_ragged))
