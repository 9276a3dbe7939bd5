"""Dependencies that change no value, and only tell XLA:CPU which kernel comes first."""

from collections.abc import Sequence
from functools import reduce
from itertools import compress, groupby
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from funcnn.functional._primitives import has_typed_axes, lowering


def seeming_to_read(arrays: Sequence[Array], x: Array | np.number) -> Array:
    """`x`, from a kernel that depends on a corner of each of `arrays`. For use in CPU lowerings."""
    corners = [lax.slice(y, [0] * y.ndim, [1] * y.ndim).astype(x.dtype) for y in arrays if y.size]
    # XLA would move each corner's reshape out of the sum in turn, and simplify the whole program again after each.
    sums = (reduce(lax.add, same).reshape(()) for _, same in groupby(sorted(corners, key=np.ndim), np.ndim))
    unused = lax.broadcast(sum(sums, np.zeros((), x.dtype)), x.shape)
    return lax.select(lax.optimization_barrier(np.False_), unused, x)


def gradient_last(x: Array, *others: Array) -> Sequence[Array]:
    """Its arguments. On one CPU device, the gradient of `x` waits for those of the `others`."""
    return (x, *others) if has_typed_axes(x, *others) else _ordered.bind(x, *others, waits=False)


def _unchanged(*arrays: Any, waits: bool) -> Sequence[Any]:
    return arrays


def _on_cpu(x: Array, *others: Array, waits: bool) -> Sequence[Array]:
    # After `gradient_last`, `vmap` can still add a mesh axis, or a symbolic size that may be 0.
    can_wait = not has_typed_axes(x, *others) and all(isinstance(y.size, int) for y in others)
    return seeming_to_read(others, x) if waits and can_wait else x, *others


def _on_nonzero(arrays: Sequence[Any], waits: bool) -> list[Any]:
    """The primitive on tangents or gradients. Zeros stay symbolic, or a frozen weight would get a gradient."""
    present = [x for x in arrays if not isinstance(x, ad.Zero)]
    if len(present) < 2 or isinstance(arrays[0], ad.Zero):
        return list(arrays)
    results = iter(_ordered.bind(*present, waits=waits))
    return [x if isinstance(x, ad.Zero) else next(results) for x in arrays]


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, waits: bool) -> Any:
    return primals, _on_nonzero(tangents, waits)


def _transpose(cotangents: Sequence[Any], *operands: Any, waits: bool) -> list[Any]:
    gradients = _on_nonzero(cotangents, not waits)
    return [g if ad.is_undefined_primal(x) else None for x, g in zip(operands, gradients, strict=True)]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], *, waits: bool) -> Any:
    return _ordered.bind(*operands, waits=waits), dims


def _prune(used: list[bool], *arguments: Any) -> tuple[list[bool], Any]:
    """Drops the arrays that nothing else reads. Before jax 0.12, pruning does not reach into a `while_loop`."""
    equation = arguments[-1]  # jax 0.12 passes one more argument before it.
    inputs, outputs = (list(compress(each, used)) for each in (equation.invars, equation.outvars))
    params = {"waits": equation.params["waits"] and used[0] and len(inputs) > 1}
    return used, equation.replace(invars=inputs, outvars=outputs, params=params) if inputs else None


# The identity. With `waits`, its first result depends on the other operands. Transposition flips that, so gradients
# wait and tangents do not.
_ordered = Primitive("funcnn_ordered")
_ordered.multiple_results = True
_ordered.def_impl(_unchanged)
_ordered.def_abstract_eval(_unchanged)
ad.primitive_jvps[_ordered] = _differentiate
ad.primitive_transposes[_ordered] = _transpose
batching.primitive_batchers[_ordered] = _batch
partial_eval.dce_rules[_ordered] = _prune
mlir.register_lowering(_ordered, lambda context, *arrays, waits: arrays)
mlir.register_lowering(_ordered, lowering(_on_cpu, _unchanged, multiple_results=True), platform="cpu")
