"""Resizing with the channels last, where convolutions have them, and as kernels of its own.

Fused with a norm or an activation, the search for each value's source keeps their kernels from vectorising.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn.kernels.cpu.fusion import store_gradient, stored
from funcnn.ops import resize as ops
from funcnn.ops.dispatch import differentiated

# Up to this many taps are added one by one, which fuses; more would only make the program long.
_UNROLLED_TAPS = 4


def _as_image(function: Callable[[Array], Array], x: Array) -> Array:
    y = function(store_gradient(stored(jnp.moveaxis(x, 1, -1))))
    return jnp.moveaxis(store_gradient(stored(y)), -1, 1)


def _resize(x: Array, **settings: Any) -> Array:
    return _as_image(partial(ops.by_axis, first=1, weigh=_sum_of_rows, **settings), x)


def _sum_of_rows(x: Array, axis: int, indices: np.ndarray, weights: np.ndarray) -> Array:
    # XLA:CPU gathers whole rows of the first axis at the speed of a copy, but single values slowly.
    rows, count = jnp.moveaxis(x, axis, 0), indices.shape[1]
    if count > _UNROLLED_TAPS:
        return jnp.moveaxis(ops.weighted_sum(rows, 0, indices, weights), 0, axis)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1))
    terms = (jnp.take(rows, indices[:, tap], 0, mode="clip") * weights[:, tap] for tap in range(count))
    return jnp.moveaxis(reduce(jnp.add, terms), 0, axis)


def _pixel_shuffle(x: Array, *, factor: int) -> Array:
    batch, channels, height, width = x.shape

    def shuffled(x: Array) -> Array:
        blocks = x.reshape(*x.shape[:3], channels // factor**2, factor, factor).transpose(0, 1, 4, 2, 5, 3)
        return blocks.reshape(batch, height * factor, width * factor, channels // factor**2)

    return _as_image(shuffled, x)


ops.resize.register("cpu", **differentiated(_resize))
ops.pixel_shuffle.register("cpu", when=lambda x, factor: x.ndim == 4, **differentiated(_pixel_shuffle))
