"""Norms on XLA:CPU: channels last, with both sums in one pass over memory, and a gradient in closed form.

Convolutions work channels last here. XLA cancels the transposes around a norm that does so too.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.kernels.cpu.channels_last import moved
from funcnn.kernels.cpu.fusion import computed_once, stored
from funcnn.ops import norm
from funcnn.ops.dispatch import on_one_device
from funcnn.ops.norm import Axes

# A smaller array stays in the cache, where a second pass costs less than a second kernel.
_LEAST_SIZE = 2**15
_VECTOR = 8


def paired_sums(a: Array, b: Array, axes: Axes) -> tuple[Array, Array]:
    """The sums of `a` and of `a * b` over `axes`, which are kept.

    XLA:CPU gives each sum to a library call, and first writes out whatever that call reads. A reduction with two
    results stays in XLA's own code, where it fuses with the arithmetic before it. That saves a twelfth of an
    EfficientNet's step.
    """
    # The last run of summed axes after the first axis is cut into rows.
    stop = start = max(axes, default=0) + 1
    while start > 1 and start - 1 in axes:
        start -= 1
    length, minor = math.prod(a.shape[start:stop]), math.prod(a.shape[stop:])
    rows = (
        _rows(length, minor)
        if on_one_device() and isinstance(a.size, int) and a.size >= _LEAST_SIZE
        else None
    )
    if rows is None:
        return a.sum(axes, keepdims=True), (a * b).sum(axes, keepdims=True)
    cut, along = ((length // rows, rows), start + 1) if minor > 1 else ((rows, length // rows), start)
    terms = [x.reshape(*a.shape[:start], *cut, *a.shape[stop:]) for x in (a, a * b)]
    parts = lax.reduce(terms, [np.zeros((), a.dtype)] * 2, lambda p, q: list(map(lax.add, p, q)), (along,))
    rest = [axis for axis in axes if axis < start] + [start]
    kept = [1 if axis in axes else size for axis, size in enumerate(a.shape)]
    both = jnp.stack([part.sum(rest).reshape(kept) for part in parts])
    return both[0], both[1]


def _rows(length: int, minor: int) -> int | None:
    """How many rows a first kernel adds at a time. LLVM vectorises a reduction only if it can unroll it."""
    most = min(16, length // _VECTOR) if minor == 1 else 8 if minor >= _VECTOR else 0
    return next((n for n in range(most, 3, -1) if length % n == 0), None)


class _Sample(NamedTuple):
    """Which values share their statistics, once an image has its channels last."""

    image: bool
    axes: Axes
    size: int
    groups: int | None

    @classmethod
    def of(cls, x: Array, axes: Axes, channels: bool = False, groups: int | None = None) -> "_Sample":
        image, size = channels and x.ndim > 2, math.prod(x.shape[axis] for axis in axes)
        return cls(image, tuple(max(axis - 1, 0) for axis in axes) if image else axes, size, groups)

    def arranged(self, *arrays: Array | None) -> Any:
        return moved(arrays, 1, -1) if self.image else arrays

    def restored(self, *arrays: Array | None) -> Any:
        return moved(arrays, -1, 1) if self.image else arrays

    def stored(self, x: Array) -> Array:
        """Between convolutions a gradient is a chain of cheap steps, which each of its readers would repeat."""
        return stored(x) if self.image else x

    def mean(self, sums: Array) -> Array:
        means = norm.shared_by_group(sums / self.size, self.groups)
        # Fused into a large kernel, the step from a channel to its group keeps that kernel from vectorising.
        return means if self.groups is None else stored(means)


def _keep(*arrays: Any, **settings: Any) -> Any:
    sample = _Sample.of(arrays[0], **settings)
    x, weight, bias, eps = sample.arranged(*arrays)
    shift = norm.rounded(sample.mean(x.sum(sample.axes, keepdims=True)))
    deviation = x - shift
    residual, square = map(sample.mean, paired_sums(deviation, deviation, sample.axes))
    variance = norm.variance_from(square, residual)
    scale = lax.rsqrt(variance + eps)
    factor = scale if weight is None else scale * weight
    y = deviation * factor + (-residual * factor if bias is None else bias - residual * factor)
    return sample.restored(y, shift + residual, variance), (shift, residual, scale)


def _backward(saved: Any, cotangents: Any, *arrays: Any, **settings: Any) -> Any:
    """In closed form, the gradient compiles to half as many small kernels."""
    sample, (shift, residual, scale) = _Sample.of(arrays[0], **settings), saved
    g, x, weight, bias, eps = sample.arranged(cotangents[0], *arrays)
    g, deviation = sample.stored(g), x - shift
    g_bias, along_deviation = paired_sums(g, deviation, sample.axes)
    g_weight = _as_vector((along_deviation - residual * g_bias) * scale)
    factor = scale if weight is None else scale * weight
    by_variance = g_weight * factor * scale
    g_x = g * factor - sample.mean(g_bias * factor) - (deviation - residual) * sample.mean(by_variance)
    small = map(_summed_like, (g_weight, g_bias, by_variance / -2), (weight, bias, eps))
    return sample.restored(sample.stored(g_x), *small)


def _as_vector(x: Array) -> Array:
    """Stored without its axes of size 1, a weight's gradient shares the optimizer's kernels with the bias's."""
    single = [axis for axis, size in enumerate(x.shape) if size == 1]
    return lax.expand_dims(computed_once(lax.squeeze(x, single)), single)


def _summed_like(x: Array, small: Array | None) -> Array | None:
    if small is None:
        return None
    return x.sum([axis for axis, size in enumerate(small.shape) if size != x.shape[axis]], keepdims=True)


norm.standardize.register(
    "cpu", forward=lambda *arrays, **settings: _keep(*arrays, **settings)[0], keep=_keep, backward=_backward
)
