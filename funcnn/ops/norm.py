"""The arithmetic of the norms. Weights, biases and statistics have the input's rank, and broadcast against it."""

import jax.numpy as jnp
from jax import Array, lax

from funcnn.ops.dispatch import kernel

Axes = tuple[int, ...]


@kernel
def standardize(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: Array,
    *,
    axes: Axes,
    channels: bool = False,
    groups: int | None = None,
) -> tuple[Array, Array, Array]:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, and those statistics, which get no gradient.

    They are taken over `axes`, along which the weight and the bias must not vary. `channels` says that `x` is
    `(N, C, ...)`. With `groups`, the channels of each group then share their statistics.
    """

    def mean(values: Array) -> Array:
        return shared_by_group(values.mean(axes, keepdims=True), groups)

    # At an offset of 1e4 a float32 mean is off by 1e-3, and E[x²] - E[x]² has no correct digit. So a first mean
    # only moves the values near zero, where the residual mean and the variance are accurate.
    shift = rounded(mean(lax.stop_gradient(x)))
    deviation = x - shift
    residual = mean(deviation)
    variance = variance_from(mean(jnp.square(deviation)), residual)
    y = affine((deviation - residual) * lax.rsqrt(variance + eps), weight, bias)
    return y, *lax.stop_gradient((shift + residual, variance))


@kernel
def standardize_with(
    x: Array, mean: Array, variance: Array, weight: Array | None, bias: Array | None, eps: Array
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`."""
    return affine(x - mean, affine(lax.rsqrt(variance + eps), weight, None), bias)


def affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    """`x * weight + bias`."""
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def rms_norm(x: Array, weight: Array | None, eps: float, axes: Axes) -> Array:
    """`x / sqrt(mean(x²) + eps) * weight`."""
    return affine(x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps), weight, None)


def shared_by_group(means: Array, groups: int | None) -> Array:
    """From each channel's mean, with no other axis than the batch's longer than 1, to that of its group."""
    if groups is None:
        return means
    grouped = means.reshape(means.shape[0], groups, -1)
    return jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(means.shape)


def variance_from(mean_square: Array, mean: Array) -> Array:
    """`E[x²] - E[x]²`, which rounding must not make negative."""
    variance = mean_square - jnp.square(mean)
    return jnp.where(variance < 0, 0, variance)


def rounded(x: Array) -> Array:
    """`x` without its last bit. A fused multiply-add cannot skip this rounding, so all readers see one value."""
    bits = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, bits.nexp, bits.nmant - 1)
