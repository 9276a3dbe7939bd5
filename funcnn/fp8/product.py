"""The FP8 matrix product and its derivatives.

It is a JAX primitive that counts as bilinear: each of its derivatives, of any order and in either mode, is
another FP8 product. A `custom_vjp` would give the backward pass, but no `jvp` and no Hessian.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from funcnn.fp8.rounding import E4M3, E5M2, largest, narrow, scale_for

Scaling = Literal["tensorwise", "rowwise", "blockwise"]

BLOCK = 128
# Blocks that are multiplied at once. Each holds a whole partial result, so more would cost memory,
# and fewer would leave a contraction that is split over devices nothing to split.
_LANES = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """One side of a product.

    Attributes:
        matrix: The values before rounding. Under `vmap` it gains leading dimensions, which broadcast.
        role: A gradient is rounded to e5m2, the others to e4m3. Blocks of a weight are square.
        axis: The dimension that is summed over, 0 or 1.
        rounded: The FP8 matrix's bytes and its one scale, if they are known. The product then does not read
            `matrix`, so XLA keeps one byte an element for the backward pass. As float8, a CPU would widen it.
    """

    matrix: Any
    role: Literal["input", "weight", "gradient"] = field(metadata={"static": True})
    axis: int = field(metadata={"static": True})
    rounded: tuple[Array, Array] | None = None

    @property
    def format(self) -> jnp.dtype:
        return E5M2 if self.role == "gradient" else E4M3

    def round(self, amax: Array | None = None) -> "Operand":
        """This operand with one scale, which fits `amax` or else its own largest element."""
        if self.rounded is not None:
            return self
        matrix = lax.stop_gradient(self.matrix)
        scale = scale_for(largest(matrix) if amax is None else lax.stop_gradient(amax), self.format)
        return replace(
            self, rounded=(lax.bitcast_convert_type(narrow(matrix, scale, self.format), jnp.uint8), scale)
        )


def product(a: Operand, b: Operand, scaling: Scaling, dtype: DTypeLike) -> Array:
    """Sums `a` and `b` over their `axis` in FP8. The result's rows come from `a`, its columns from `b`."""
    # Under shard_map, an operand that is the same on every device needs its gradient summed over them.
    varying = [jax.typeof(side.matrix).manual_axis_type.varying for side in (a, b)]
    a = replace(a, matrix=lax.pcast(a.matrix, tuple(varying[1] - varying[0]), to="varying"))
    b = replace(b, matrix=lax.pcast(b.matrix, tuple(varying[0] - varying[1]), to="varying"))
    leaves, tree = jax.tree.flatten((a, b))
    return _product_p.bind(*leaves, tree=tree, scaling=scaling, dtype=jnp.dtype(dtype))


@partial(jax.jit, static_argnames=("tree", "scaling", "dtype"))
def _fp8_product(*leaves: Array, tree: Any, scaling: Scaling, dtype: jnp.dtype) -> Array:
    if leaves[0].ndim > 2:
        inner = partial(_fp8_product, tree=tree, scaling=scaling, dtype=dtype)
        axes = [None if len(leaf) == 1 else 0 for leaf in leaves]
        args = [leaf[0] if axis is None else leaf for leaf, axis in zip(leaves, axes, strict=True)]
        return jax.vmap(inner, axes)(*args) if 0 in axes else inner(*args)[None]
    a, b = tree.unflatten(leaves)
    # Fast accumulation is accurate enough forward; gradients ask for the exact one.
    precision = lax.Precision.HIGHEST if "gradient" in (a.role, b.role) else lax.Precision.DEFAULT
    dot = partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)
    if scaling == "blockwise" and a.matrix.shape[a.axis] > 0:
        return _blockwise(a, b, dot).astype(dtype)
    if scaling == "tensorwise":
        (left, left_scale), (right, right_scale) = a.round().rounded, b.round().rounded
        left, right = lax.bitcast_convert_type(left, a.format), lax.bitcast_convert_type(right, b.format)
    else:
        (left, left_scale), (right, right_scale) = _round_rows(a), _round_rows(b)
        left_scale = left_scale[:, None]
    # Bfloat16 has float32's range, and the scales are powers of two, so the sum can be rounded before it is scaled.
    result = dtype if dtype == jnp.bfloat16 else jnp.float32
    sums = dot(left, right, (((a.axis,), (b.axis,)), ((), ())), preferred_element_type=result)
    return (sums * (left_scale * right_scale).astype(result)).astype(dtype)


def _round_rows(side: Operand) -> tuple[Array, Array]:
    scale = scale_for(largest(side.matrix, side.axis), side.format)
    return narrow(side.matrix, jnp.expand_dims(scale, side.axis), side.format), scale


def _round_blocks(side: Operand) -> tuple[Array, Array]:
    """FP8 values `(lanes, steps, block, rows)` and their scales `(lanes, steps, rows)`."""
    matrix = side.matrix.T if side.axis else side.matrix
    length, rows = matrix.shape
    block = min(BLOCK, length)
    count = -(-length // block)
    lanes = math.gcd(count, _LANES)
    blocks = jnp.pad(matrix, ((0, -length % block), (0, 0))).reshape(lanes, count // lanes, block, rows)
    amax = largest(blocks, 2)
    if side.role == "weight":
        padded = jnp.pad(amax, ((0, 0), (0, 0), (0, -rows % BLOCK)))
        squares = padded.reshape(*amax.shape[:2], -(-rows // BLOCK), BLOCK).max(-1)
        amax = jnp.repeat(squares, BLOCK, axis=-1)[..., :rows]
    scale = scale_for(amax, side.format)
    return narrow(blocks, scale[:, :, None], side.format), scale


def _blockwise(a: Operand, b: Operand, dot: Any) -> Array:
    (left, left_scale), (right, right_scale) = _round_blocks(a), _round_blocks(b)

    def term(step: Any) -> Array:
        partial_sums = dot(left[:, step], right[:, step], (((1,), (1,)), ((0,), (0,))))
        return partial_sums * (left_scale[:, step, :, None] * right_scale[:, step, None, :])

    total = term(0)
    if (steps := left.shape[1]) > 1:
        total = lax.fori_loop(1, steps, lambda step, total: total + term(step), total)
    return total.sum(0)


def _abstract_eval(*avals: Any, **settings: Any) -> Any:
    return jax.make_jaxpr(partial(_fp8_product, **settings))(*avals).out_avals[0]


def _jvp(leaves: Any, tangents: Any, *, tree: Any, scaling: Scaling, dtype: jnp.dtype) -> tuple[Array, Any]:
    a, b = tree.unflatten(leaves)
    da, db = (replace(side, rounded=None) for side in tree.unflatten(tangents))
    result = product(a, b, scaling, dtype)
    terms = [
        product(left, right, scaling, dtype)
        for left, right in ((da, b), (a, db))
        if not isinstance(left.matrix, ad.Zero) and not isinstance(right.matrix, ad.Zero)
    ]
    return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)


def _transpose(cotangent: Any, *leaves: Any, tree: Any, scaling: Scaling, dtype: jnp.dtype) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(leaves)
    a, b = tree.unflatten(leaves)
    wants_a = ad.is_undefined_primal(a.matrix)
    wanted, known = (a, b) if wants_a else (b, a)
    # Tensor cores refuse two e5m2 operands, which a second derivative would give them.
    grad = Operand(cotangent, "input" if known.role == "gradient" else "gradient", axis=int(wants_a))
    known = replace(known, axis=1 - known.axis)
    aval = wanted.matrix.aval
    left, right = (grad, known) if wanted.axis else (known, grad)
    result = product(left, right, scaling, aval.dtype)
    broadcast = tuple(axis for axis in range(aval.ndim - 2) if aval.shape[axis] == 1)
    result = result.sum(broadcast, keepdims=True)
    return [result if leaf is wanted.matrix else None for leaf in leaves]


def _batch(leaves: Any, axes: Any, **settings: Any) -> tuple[Array, int]:
    pairs = zip(leaves, axes, strict=True)
    leading = [leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    return _product_p.bind(*leading, **settings), 0


_product_p = Primitive("fp8_product")
_product_p.def_impl(_fp8_product)
_product_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_product_p, mlir.lower_fun(_fp8_product, multiple_results=False))
ad.primitive_jvps[_product_p] = _jvp
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
