"""Pooling along one axis, counted from the end.

`collect` is a linear primitive, so that its transpose can gather. The one JAX derives scatters or pads, which is
several times slower on a CPU.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from funcnn.functional._fusion import stored
from funcnn.functional._primitives import primitive
from funcnn.ops.windows import Adaptive, Sliding, along, sources, span, take

Window = Sliding | Adaptive

# More terms than this go through one gather and a reduction: an operation for each would compile slowly.
_MOST_TERMS = 16


def lowest(x: Array) -> float:
    """The value that no element of `x` is less than."""
    return jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf


def collect(x: Array, axis: int, window: Window, winner: Array | None = None) -> Array:
    """The sum of each window, or only its value at the tap `winner`."""
    operands = (x,) if winner is None else (x, winner)
    return _primitive.bind(*operands, axis=axis, window=window, transposed=False)


def axis_max(x: Array, axis: int, window: Window) -> tuple[Array, Array]:
    """The maximum of each window, and the tap that holds it."""
    best, winner = _contest(lax.stop_gradient(x), axis, window)
    return _as_collected(axis, window, x, best, winner), winner


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _as_collected(axis: int, window: Window, x: Array, best: Array, winner: Array) -> Array:
    """`best`, with the derivative of `collect(x, axis, window, winner)`."""
    return best


@_as_collected.defjvp
def _as_collected_jvp(axis: int, window: Window, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _as_collected(axis, window, *primals), collect(tangents[0], axis, window, primals[2])


def _contest(x: Array, axis: int, window: Window) -> tuple[Array, Array]:
    # Where every value is -inf, the first tap inside the input wins, and not the padding before it.
    first = along(window.taps()[1].argmax(1).astype(np.int32), x.ndim + axis, x.ndim)
    taps = _slices(x, axis, window, lowest(x))
    if taps is None:
        stacked = _stacked(x, axis, window, lowest(x))
        best = stacked.max(axis)
        last_nan = stacked.shape[axis] - 1 - jnp.flip(stacked != stacked, axis).argmax(axis)
        return best, jnp.where(best != best, last_nan, jnp.maximum(stacked.argmax(axis), first))
    best, winner = taps[0], jnp.zeros_like(taps[0], np.int32) + first
    for tap, values in enumerate(taps[1:], 1):
        wins = (values > best) | (values != values)
        best, winner = jnp.where(wins, values, best), jnp.where(wins, tap, winner)
    return best, winner.astype(np.int8)


def _slices(x: Array, axis: int, window: Window, fill: float) -> list[Array] | None:
    """For each tap, its value in every window, unless the windows are uneven or long."""
    if not isinstance(window, Sliding) or window.kernel > _MOST_TERMS:
        return None
    x, length = _padded(x, axis, window, fill), span(window.outputs, window.stride)
    starts = range(0, window.kernel * window.dilation, window.dilation)
    return [lax.slice_in_dim(x, start, start + length, window.stride, axis) for start in starts]


def _stacked(x: Array, axis: int, window: Window, fill: float) -> Array:
    """`x` with `axis` replaced by two: the window, and at `axis` the tap."""
    index = x.ndim + axis
    if isinstance(window, Sliding) and window.tiles:
        shape = (*x.shape[:index], window.outputs, window.kernel, *x.shape[index + 1 :])
        return _padded(x, axis, window, fill).reshape(shape)
    return take(x, index, *window.taps(), fill)


def _padded(x: Array, axis: int, window: Sliding, fill: float) -> Array:
    config = [(*window.sides, 0) if i == axis else (0, 0, 0) for i in range(-x.ndim, 0)]
    return lax.pad(x, np.array(fill, x.dtype), config)


def _collect(x: Array, winner: Array | None = None, *, axis: int, window: Window) -> Array:
    taps = _slices(x, axis, window, 0)
    if taps is not None:
        kept = taps if winner is None else [jnp.where(winner == i, tap, 0) for i, tap in enumerate(taps)]
        return reduce(lax.add, kept)
    return _winners(_stacked(x, axis, window, 0), winner, axis).sum(axis, dtype=x.dtype)


def _winners(stacked: Array, winner: Array | None, axis: int) -> Array:
    """Zeroes all taps but the winner, if there is one."""
    if winner is None:
        return stacked
    tap = lax.broadcasted_iota(winner.dtype, stacked.shape, stacked.ndim + axis)
    return jnp.where(tap == jnp.expand_dims(winner, axis), stacked, 0)


def _spread(y: Array, winner: Array | None = None, *, axis: int, window: Window) -> Array:
    """The transpose of `_collect`: each position sums the windows that took it."""
    index = y.ndim + axis
    y, winner = jax.tree.map(stored, (y, winner))
    if isinstance(window, Sliding) and window.tiles:
        stacked = jnp.broadcast_to(
            jnp.expand_dims(y, axis), (*y.shape[: index + 1], window.kernel, *y.shape[index + 1 :])
        )
        config = [(-window.sides[0], -window.sides[1], 0) if i == index else (0, 0, 0) for i in range(y.ndim)]
        return lax.pad(
            lax.collapse(_winners(stacked, winner, axis), index, index + 2), np.zeros((), y.dtype), config
        )

    def terms(windows: np.ndarray, taps: np.ndarray, valid: np.ndarray) -> Array:
        if winner is None:
            return take(y, index, windows, valid)
        # An entry that is not valid has the tap -1, which never wins.
        values, winners = (take(array, index, windows) for array in (y, winner))
        return jnp.where(winners == along(taps.astype(winner.dtype), index, values.ndim), values, 0)

    tables = sources(window)
    if len(tables[0]) > _MOST_TERMS:
        return terms(*tables).sum(index)
    return reduce(lax.add, (terms(*rows) for rows in zip(*tables, strict=True)))


def _shape(x: tuple[int, ...], *_: Any, axis: int, window: Window, transposed: bool) -> tuple[int, ...]:
    index = len(x) + axis
    return (*x[:index], window.size if transposed else window.outputs, *x[index + 1 :])


def _lowered(x: Array, *winner: Array, transposed: bool, **params: Any) -> Array:
    if 0 in x.shape:
        return lax.full_like(x, 0, shape=_shape(x.shape, transposed=transposed, **params))
    return (_spread if transposed else _collect)(x, *winner, **params)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> tuple[Array, Array]:
    tangent = ad.instantiate_zeros(tangents[0])
    return _primitive.bind(*primals, **params), _primitive.bind(tangent, *primals[1:], **params)


def _transpose(cotangent: Any, _: Any, *winner: Array, transposed: bool, **params: Any) -> list[Array | None]:
    gradient = _primitive.bind(ad.instantiate_zeros(cotangent), *winner, transposed=not transposed, **params)
    return [gradient, *[None] * len(winner)]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    mapped = list(zip(operands, dims, strict=True))
    count = next(x.shape[dim] for x, dim in mapped if dim is not None)
    return _primitive.bind(*(batching.bdim_at_front(x, dim, count) for x, dim in mapped), **params), 0


_primitive = primitive("funcnn_collect", _shape)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_lowered, multiple_results=False))
