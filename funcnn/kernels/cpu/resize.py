"""Resizing with the channels last, where convolutions have them, and as kernels of its own.

Fused with a norm or an activation, the search for each value's source keeps their kernels from vectorising.
"""

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn.kernels.cpu.fusion import store_gradient, stored
from funcnn.ops import resize as ops
from funcnn.ops.dispatch import differentiated

# Up to this many taps are added one by one, which fuses; more would only make the program long.
_UNROLLED_TAPS = 4


def _resize(x: Array, **settings: Any) -> Array:
    y = ops.by_axis(store_gradient(stored(jnp.moveaxis(x, 1, -1))), 1, _sum_of_rows, **settings)
    return jnp.moveaxis(store_gradient(stored(y)), -1, 1)


def _sum_of_rows(x: Array, axis: int, indices: np.ndarray, weights: np.ndarray) -> Array:
    # XLA:CPU gathers whole rows of the first axis at the speed of a copy, but single values slowly. A U-Net's step
    # would take nearly half as long again.
    rows, count = jnp.moveaxis(x, axis, 0), indices.shape[1]
    if count > _UNROLLED_TAPS:
        return jnp.moveaxis(ops.weighted_sum(rows, 0, indices, weights), 0, axis)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1))
    terms = (jnp.take(rows, indices[:, tap], 0, mode="clip") * weights[:, tap] for tap in range(count))
    return jnp.moveaxis(reduce(jnp.add, terms), 0, axis)


ops.resize.register("cpu", **differentiated(_resize))
