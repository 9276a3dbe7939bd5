"""The affine map."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from funcnn.core.precision import accumulator, product_precision
from funcnn.ops.dispatch import kernel


@kernel
def linear(x: Array, weight: Array, bias: Array | None, *, dtype: DTypeLike | None = None) -> Array:
    """`x @ weight.T + bias`. `x` and `weight` have one dtype, which is the result's unless `dtype` is given."""
    y = jnp.tensordot(x, weight, (-1, -1), precision=product_precision(x.dtype), preferred_element_type=dtype)
    return y if bias is None else plus_bias(y, bias)


def plus_bias(y: Array, bias: Array) -> Array:
    """`y + bias` in the dtype of `y`.

    The gradient of a broadcast is summed in the dtype of the addition, and a bfloat16 sum stops growing
    after a few hundred terms. So the addition is done in at least float32.
    """
    wide = accumulator(y.dtype)
    return (y.astype(wide) + bias.astype(y.dtype).astype(wide)).astype(y.dtype)
