"""Bringing an array to mean 0 and variance 1, then scaling and shifting it: the arithmetic of every norm.

Weights, biases and statistics have the rank of the array, and broadcast against it.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.functional._fusion import computed_once, store_gradient, store_value
from funcnn.functional._layout import is_image, note_image
from funcnn.functional._sums import Axes, affine, paired_sums
from funcnn.functional._tree_primitive import linear_map


def image_order(x: Array) -> Axes | None:
    """The axes of `(N, C, ...)` as they are likely to lie in memory, or None for the order that they have."""
    return (0, *range(2, x.ndim), 1) if is_image(note_image(x)) else None


# Under `jit`, the layers of one shape are traced and differentiated once.
@partial(jax.jit, static_argnums=(4, 5, 6))
def standardize(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    axes: Axes,
    order: Axes | None = None,
    groups: int | None = None,
) -> tuple[Array, Array, Array]:
    """The result, and the mean and variance over `axes` that it used, which get no gradient.

    It is computed with its axes in `order`. With `groups`, the channels of each group share their statistics.
    """
    summed = tuple(sorted(axes if order is None else map(order.index, axes)))
    sample = _Sample(summed, math.prod(x.shape[axis] for axis in axes), groups)
    x = x if order is None else store_gradient(x.transpose(order))
    small = jax.tree.map(
        partial(_arranged, order=order), (jnp.array(eps, x.dtype, ndmin=x.ndim), weight, bias)
    )
    y, mean, variance = _standardize(sample, x, *small)
    return _result(y, order), *lax.stop_gradient((_restored(mean, order), _restored(variance, order)))


def standardize_with(
    x: Array, mean: Array, variance: Array, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    """The result for `(N, C, ...)` with the given statistics, which get no gradient."""
    order = image_order(x)
    arrays = x, *lax.stop_gradient((mean, variance)), weight, bias
    x, mean, variance, weight, bias = jax.tree.map(partial(_arranged, order=order), arrays)
    factor = _times(lax.rsqrt((variance + eps).astype(x.dtype)), weight)
    return _result(
        affine(x - mean, *jnp.broadcast_arrays(factor, jnp.zeros_like(factor) if bias is None else bias)),
        order,
    )


class _Sample(NamedTuple):
    """Which values share their statistics."""

    axes: Axes
    size: int
    groups: int | None

    def mean(self, sums: Array) -> Array:
        """From sums over `axes`."""
        means = sums / self.size
        if self.groups is None:
            return means
        # Fused into a large kernel, the step from a channel to its group keeps that kernel from vectorising.
        grouped = store_gradient(means).reshape(means.shape[0], self.groups, -1)
        shared = jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape)
        return store_value(shared.reshape(means.shape))


class _Centred(NamedTuple):
    """The standardized values are `(deviation - residual) * scale`, where only the first is large."""

    deviation: Array
    residual: Array
    scale: Array
    weight: Array | None


def _forward(sample: _Sample, x: Array, eps: Array, weight: Array | None, bias: Array | None) -> Any:
    # At an offset of 1e4 a float32 mean is off by 1e-3, and E[x²] - E[x]² has no correct digit. So a first
    # mean only moves the values near zero, where the residual mean and the variance are accurate. The
    # result does not depend on that shift, hence no gradient flows through it.
    shift = sample.mean(lax.stop_gradient(x).sum(sample.axes, keepdims=True))
    # Unless it is rounded explicitly, XLA fuses the mean's last product into the subtraction in some kernels
    # and not in others, which then disagree about the shift.
    bits = jnp.finfo(x.dtype)
    shift = lax.reduce_precision(shift, bits.nexp, bits.nmant - 1)
    deviation = x - shift
    residual, square = map(sample.mean, paired_sums(deviation, deviation, sample.axes))
    variance = square - jnp.square(residual)
    variance = jnp.where(variance < 0, 0, variance)
    scale = lax.rsqrt(variance + eps)
    factor = _times(scale, weight)
    y = deviation * factor + (-residual * factor if bias is None else bias - residual * factor)
    return (y, shift + residual, variance), _Centred(deviation, residual, scale, weight)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standardize(sample: _Sample, x: Array, eps: Array, weight: Array | None, bias: Array | None) -> Any:
    return _forward(sample, x, eps, weight, bias)[0]


@_standardize.defjvp
def _standardize_jvp(sample: _Sample, primals: Any, tangents: Any) -> Any:
    # In closed form, the gradient compiles to half as many small kernels.
    results, centred = _forward(sample, *primals)
    shapes = [None if small is None else small.shape for small in primals[1:]]
    dy = linear_map(
        partial(_push_tangents, sample), partial(_pull_gradients, sample, shapes), centred, tangents
    )
    return results, (dy, *map(jnp.zeros_like, results[1:]))


def _push_tangents(sample: _Sample, fixed: _Centred, tangents: Any) -> Array:
    (deviation, residual, scale, weight), (dx, d_eps, d_weight, d_bias) = fixed, tangents
    centred = deviation - residual
    level, spread = (sample.mean(term.sum(sample.axes, keepdims=True)) for term in (dx, dx * centred))
    standard = centred * scale
    dy = (dx - level - standard * (spread + d_eps / 2) * scale) * _times(scale, weight)
    dy = dy if d_weight is None else dy + standard * d_weight
    return dy if d_bias is None else dy + d_bias


def _pull_gradients(sample: _Sample, shapes: list[Any], centred: _Centred, g: Array) -> Any:
    """The transpose of `_push_tangents`. `shapes` are those of eps, the weight and the bias."""
    deviation, residual, scale, weight = centred
    g_bias, along_deviation = paired_sums(g, deviation, sample.axes)
    g_weight = _as_vector((along_deviation - residual * g_bias) * scale)
    factor = _times(scale, weight)
    by_variance = g_weight * factor * scale
    g_x = g * factor - sample.mean(g_bias * factor) - (deviation - residual) * sample.mean(by_variance)
    return g_x, *map(_summed_to, (by_variance / -2, g_weight, g_bias), shapes)


def _as_vector(x: Array) -> Array:
    """Stored without its axes of size 1, a weight's gradient shares the optimizer's kernels with the bias's."""
    single = [axis for axis, size in enumerate(x.shape) if size == 1]
    return lax.expand_dims(computed_once(lax.squeeze(x, single)), single)


def _summed_to(x: Array, shape: tuple[int, ...] | None) -> Array | None:
    if shape is None:
        return None
    return x.sum([axis for axis, size in enumerate(shape) if size != x.shape[axis]], keepdims=True)


def _times(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * weight


def _result(y: Array, order: Axes | None) -> Array:
    # Between convolutions the gradient is a chain of cheap steps, which each of its readers would repeat.
    return y if order is None else _restored(store_gradient(y), order)


def _arranged(x: Array, order: Axes | None) -> Array:
    return x if order is None else x.transpose(order)


def _restored(x: Array, order: Axes | None) -> Array:
    return x if order is None else x.transpose(np.argsort(order))
