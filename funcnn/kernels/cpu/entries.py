"""Reading a vector at positions that are data, so that weights of one shape share the kernel that updates them.

XLA:CPU would fuse each fixed position into its reader, and compile a kernel for every weight. A ResNet would take
a tenth longer to compile, and an EfficientNet a quarter.
"""

import numpy as np
from jax import Array, lax

from funcnn.ops.entries import entries


def _indirectly(vector: Array) -> list[Array]:
    # XLA would fuse a scalar constant too, so each position is the first of a pair.
    pairs = lax.optimization_barrier([np.array([index, 0], np.uint32) for index in range(len(vector))])
    positions = (lax.index_in_dim(pair, 0, keepdims=False) for pair in pairs)
    return [lax.dynamic_index_in_dim(vector, position, keepdims=False) for position in positions]


entries.register("cpu", forward=_indirectly)
