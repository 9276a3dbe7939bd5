"""The weight's gradient of `linear`, in the form that XLA:CPU runs fastest.

That gradient sums over rows, and the fast kernel sums only over the last dimension of its left operand. So either
`x` or the output's gradient has to be transposed. Left alone, XLA takes the latter even if it is far larger, and
fuses the transpose with everything before it, into a loop that is not vectorised.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from funcnn.kernels.cpu.fusion import computed_once, opaque, transposed
from funcnn.ops.linear import linear

# Below this many multiply-adds, XLA emits a loop of its own, whatever the form.
_LEAST_WORK = 2**12


def weight_gradient(x: Array, g: Array, dtype: DTypeLike | None = None) -> Array:
    """From `(..., in)` and the output's gradient `(..., out)` to `(out, in)`, accumulated in `dtype`."""

    def summed_over_rows(left: Array, right: Array) -> Array:
        turned = opaque(jnp.moveaxis(left, -1, 0))
        return jnp.tensordot(turned, right, x.ndim - 1, preferred_element_type=dtype)

    return transposed(summed_over_rows(x, g)) if _turns_input(x, g) else summed_over_rows(g, x)


def _turns_input(x: Array, g: Array) -> bool:
    """Whether transposing `x`, and then the result, moves less than transposing the output's gradient."""
    rows, inputs, outputs = math.prod(x.shape[:-1]), x.shape[-1], g.shape[-1]
    if not isinstance(rows, int):  # A symbolic batch counts as large.
        return inputs < outputs
    return (rows + outputs) * inputs < rows * outputs


def _backward(
    _: None, g: Array, x: Array, weight: Array, bias: Array | None, *, dtype: DTypeLike | None = None
) -> tuple[Any, ...]:
    turns_input = _turns_input(x, g)
    # All three gradients read one stored copy of the output's.
    g = g if turns_input else computed_once(g)
    g_x, g_bias = jax.vjp(lambda x, bias: linear.reference(x, weight, bias, dtype=dtype), x, bias)[1](g)
    return g_x, weight_gradient(computed_once(x) if turns_input else x, g, dtype), g_bias


def _pays(x: Array, weight: Array, *_: Any, **__: Any) -> bool:
    if weight.ndim != 2 or not isinstance(weight.size, int):
        return False
    work = x.size * len(weight)
    return not isinstance(work, int) or work >= _LEAST_WORK


linear.register("cpu", backward=_backward, when=_pays)
