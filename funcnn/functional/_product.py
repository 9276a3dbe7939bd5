"""`x @ weight.T`, with the weight's gradient in the form that XLA:CPU runs fastest.

That gradient sums over rows, and the fast kernel sums only over the last dimension of its left operand. So either
`x` or the output's gradient has to be transposed. Left alone, XLA takes the latter even if it is far larger, and
fuses the transpose with everything before it, into a loop that is not vectorised.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jax.typing import DTypeLike

from funcnn.functional._fusion import computed_once, opaque, transposed
from funcnn.functional._order import gradient_last
from funcnn.functional._primitives import has_typed_axes, matmul_precision, with_transpose
from funcnn.ops.linear import plus_bias

# Below this many multiply-adds, XLA emits a loop of its own, whatever the form.
LEAST_WORK = 2**12
# With more values than this in one array, a layer's gradients gain from running side by side.
_LARGEST_ORDERED = 2**14


def product(x: Array, weight: Array, dtype: DTypeLike | None = None, bias: Array | None = None) -> Array:
    """From `(..., in)` and `(out, in)` to `(..., out)`, accumulated in `dtype`, plus `bias`."""
    return (_tuned if _pays(x, weight) else _biased)(x, weight, bias, dtype)


def weight_tangent(x: Array, d_weight: Array, dtype: DTypeLike | None = None) -> Array:
    """`product` for use in a derivative rule: reverse mode turns it into the tuned gradient."""
    if not _pays(x, d_weight):
        return _plain(x, d_weight, dtype)
    return _tangent.bind(x, d_weight, dtype=dtype, precision=matmul_precision())


def _pays(x: Array, weight: Array) -> bool:
    if weight.ndim != 2 or not isinstance(weight.size, int) or has_typed_axes(x, weight):
        return False
    work = x.size * len(weight)
    return not isinstance(work, int) or work >= LEAST_WORK


def _order_pays(*arrays: Array) -> bool:
    """Whether the weight's gradient should wait for the input's, which is the last to read the weight.

    Otherwise, before jax 0.12, a step that updates its weights in place starts by copying them. Given over eight
    such kernels at once, XLA wakes more threads, which costs a small network more than they gain.
    """
    small = all(isinstance(x.size, int) and x.size <= _LARGEST_ORDERED for x in arrays)
    return small and jax.__version_info__ < (0, 12)


def _turns_input(x: Array, outputs: int) -> bool:
    """Whether transposing `x`, and then the result, moves less than transposing the output's gradient."""
    rows = math.prod(x.shape[:-1])
    if not isinstance(rows, int):  # A symbolic batch counts as large.
        return x.shape[-1] < outputs
    return (rows + outputs) * x.shape[-1] < rows * outputs


def _plain(x: Array, weight: Array, dtype: DTypeLike | None, precision: str | None = None) -> Array:
    return jnp.tensordot(x, weight, (-1, -1), precision=precision, preferred_element_type=dtype)


def _biased(x: Array, weight: Array, bias: Array | None, dtype: DTypeLike | None) -> Array:
    y = _plain(x, weight, dtype)
    return y if bias is None else plus_bias(y, bias)


def _tuned_jvp(
    dtype: DTypeLike | None, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    (x, weight, bias), (dx, d_weight, d_bias) = primals, tangents
    moves = not isinstance(d_weight, SymbolicZero)
    turns_input = _turns_input(x, len(weight))
    x = computed_once(x) if moves and turns_input else x
    y = _biased(x, weight, bias, dtype)
    if moves and not isinstance(dx, SymbolicZero) and _order_pays(x, weight, y):
        d_weight, dx = gradient_last(d_weight, dx)
    parts = [weight_tangent(x, d_weight, dtype)] if moves else []
    if not isinstance(dx, SymbolicZero):
        parts.append(_plain(dx, weight, dtype))
    dy = sum(parts[1:], parts[0]) if parts else jnp.zeros_like(y)
    # Added here, the bias gets its gradient from the one stored copy of the output's.
    if d_bias is not None and not isinstance(d_bias, SymbolicZero):
        dy = plus_bias(dy, d_bias)
    return y, computed_once(dy) if moves and not turns_input else dy


_tuned = jax.custom_jvp(_biased, nondiff_argnums=(3,))
_tuned.defjvp(_tuned_jvp, symbolic_zeros=True)


def _transpose(
    g: Any, x: Any, weight: Any, *, dtype: DTypeLike | None, precision: str | None
) -> list[Array | None]:
    if isinstance(g, ad.Zero):
        return [None, None]

    def summed_over_rows(left: Array, right: Array) -> Array:
        turned = opaque(jnp.moveaxis(left, -1, 0))
        return jnp.tensordot(turned, right, x.ndim - 1, precision=precision, preferred_element_type=dtype)

    turns_input = _turns_input(x, g.shape[-1])
    gradient = transposed(summed_over_rows(x, g)) if turns_input else summed_over_rows(g, x)
    return [None, gradient.astype(weight.aval.dtype)]


def _result_type(x: Any, weight: Any, *, dtype: DTypeLike | None, precision: str | None) -> Any:
    return x.update(
        shape=(*x.shape[:-1], weight.shape[0]), dtype=jnp.dtype(dtype or x.dtype), weak_type=False
    )


_tangent = with_transpose("funcnn_weight_tangent", _plain, _transpose, _result_type)
