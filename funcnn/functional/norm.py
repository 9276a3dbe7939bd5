"""Normalisation. Statistics are taken in at least float32, and the result has the input's dtype."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import floating, weighted_input
from funcnn.functional._arguments import dimension, integers, widened
from funcnn.ops import norm as ops
from funcnn.ops.norm import Axes


def _eps(eps: float, x: Array) -> Array:
    return jnp.array(eps, x.dtype, ndmin=x.ndim)


def _along(x: Array, axes: Axes, **arrays: ArrayLike | None) -> list[Array | None]:
    """Checks that each array has the sizes of `axes` of `x`, and makes it broadcast against `x`."""
    sizes = tuple(x.shape[axis] for axis in axes)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order = sorted(range(len(axes)), key=axes.__getitem__)

    def aligned(name: str, value: ArrayLike) -> Array:
        array = floating(value, name)
        if array.shape == sizes:
            return jnp.expand_dims(array.astype(x.dtype).transpose(order), others)
        if array.ndim == len(axes) == 1:
            check_channels(x.shape, axes[0], array.size, f" to match {name}")
        raise ValueError(
            f"expected {name} of shape {sizes}, for dimensions {axes} of shape {x.shape}, got {array.shape}."
        )

    return [None if value is None else aligned(name, value) for name, value in arrays.items()]


def check_channels(shape: tuple[int, ...], axis: int, channels: int, reason: str = "") -> None:
    """Raises unless dimension `axis` of `shape` has `channels` channels."""
    if len(shape) > axis and shape[axis] == channels:
        return
    message = f"expected {channels} channels in dimension {axis}{reason}, got shape {shape}."
    if len(shape) > axis + 1 and shape[-1] == channels:
        order = (*range(axis), len(shape) - 1, *range(axis, len(shape) - 1))
        message += f" It looks channels-last; try x.transpose{order}."
    raise ValueError(message)


def _check_running(running_mean: ArrayLike | None, running_var: ArrayLike | None) -> None:
    if (running_mean is None) != (running_var is None):
        raise ValueError("expected both running_mean and running_var, or neither, got only one.")


def _blend(running: Array | None, observed: Array, momentum: ArrayLike) -> Array | None:
    """Moves a running statistic towards what was observed."""
    if running is None:
        return None
    running = jnp.asarray(running)
    blended = (1 - momentum) * running.astype(observed.dtype) + momentum * observed.reshape(running.shape)
    return jax.lax.stop_gradient(blended).astype(running.dtype)


def batch_norm(
    input: ArrayLike,
    running_mean: Array | None,
    running_var: Array | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: ArrayLike = 0.1,
    eps: float = 1e-5,
    *,
    axis: int | Sequence[int] = 1,
) -> tuple[Array, Array | None, Array | None]:
    """Normalises each channel over all the other dimensions.

    Args:
        input: `(N, C, ...)`, or any shape with its channels in `axis`.
        running_mean: `(C,)`, or None in training.
        running_var: `(C,)`, or None in training.
        weight: `(C,)` or None.
        bias: `(C,)` or None.
        training: Whether to use the statistics of `input`, and move the running ones towards them.
        momentum: The share of the new statistics. The new variance is the unbiased one.
        eps: Added to the variance.
        axis: The channel dimension, or several: `(C,)` above then stands for their sizes, in this order.

    Returns:
        `(output, running_mean, running_var)`. The statistics are new in training, and otherwise as given.
    """
    wide, dtype = widened(weighted_input(input, weight))
    axes = tuple(dimension(dim, wide.ndim) for dim in integers(axis, "axis"))
    if wide.ndim == 0 or len(set(axes)) != len(axes):
        raise ValueError(f"expected distinct dimensions of shape {wide.shape}, got axis={axis}.")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"expected a positive eps, got {eps}.")
    _check_running(running_mean, running_var)
    mean, variance, weight, bias = _along(
        wide, axes, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    reduced = tuple(dim for dim in range(wide.ndim) if dim not in axes)
    count = math.prod(wide.shape[dim] for dim in reduced)
    if not training:
        if mean is None or variance is None:
            raise ValueError("expected running_mean and running_var outside training, got None.")
        y = ops.standardize_with(
            wide, *jax.lax.stop_gradient((mean, variance)), weight, bias, _eps(eps, wide)
        )
        return y.astype(dtype), running_mean, running_var
    if count == 0:
        return wide.astype(dtype), running_mean, running_var
    if count == 1:
        raise ValueError(
            f"expected more than one value for each channel in training, got shape {wide.shape}. "
            "Use a larger batch, or drop a last batch of one."
        )
    y, mean, variance = ops.standardize(
        wide, weight, bias, _eps(eps, wide), axes=reduced, channels=axes == (1,)
    )
    running_mean = _blend(running_mean, mean.transpose(axes + reduced), momentum)
    running_var = _blend(running_var, variance.transpose(axes + reduced) * (count / (count - 1)), momentum)
    return y.astype(dtype), running_mean, running_var


def instance_norm(
    input: ArrayLike,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: ArrayLike = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, Array | None, Array | None]:
    """Normalises each channel of each sample of `(N, C, ...)` over its positions.

    The other arguments are those of `batch_norm`, with `use_input_stats` for `training`. The running
    statistics move towards the average of the samples' statistics.

    Returns:
        `(output, running_mean, running_var)`.
    """
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    wide, dtype = widened(weighted_input(input, weight))
    count = math.prod(wide.shape[2:])
    if count == 1:
        raise ValueError(f"expected shape (N, C, ...) with more than one position, got {wide.shape}.")
    _check_running(running_mean, running_var)
    *_, weight, bias = _along(
        wide, (1,), running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if wide.size == 0:
        return wide.astype(dtype), running_mean, running_var
    positions = tuple(range(2, wide.ndim))
    y, mean, variance = ops.standardize(wide, weight, bias, _eps(eps, wide), axes=positions, channels=True)
    running_mean = _blend(running_mean, mean.mean(0), momentum)
    running_var = _blend(running_var, variance.mean(0) * (count / (count - 1)), momentum)
    return y.astype(dtype), running_mean, running_var


def check_groups(num_groups: int, channels: int) -> None:
    """Raises unless `channels` split evenly into `num_groups`."""
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"expected num_groups to divide the {channels} channels, got {num_groups}.")


def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """Normalises each sample of `(N, C, ...)` over each of `num_groups` groups of channels.

    `weight` and `bias` have shape `(C,)`.
    """
    wide, dtype = widened(weighted_input(input, weight))
    if wide.ndim < 2:
        raise ValueError(f"expected shape (N, C, ...), got {wide.shape}. Add the batch dimension.")
    weight, bias = _along(wide, (1,), weight=weight, bias=bias)
    check_groups(num_groups, wide.shape[1])
    if wide.size == num_groups:
        raise ValueError(f"expected more than one value for each of {num_groups} groups, got {wide.shape}.")
    if wide.size == 0:
        return wide.astype(dtype)
    positions = tuple(range(2, wide.ndim))
    y, *_ = ops.standardize(
        wide, weight, bias, _eps(eps, wide), axes=positions, channels=True, groups=num_groups
    )
    return y.astype(dtype)


def _trailing_axes(x: Array, normalized_shape: int | Sequence[int]) -> Axes:
    shape = integers(normalized_shape, "normalized_shape")
    if not shape:
        raise ValueError("expected normalized_shape to have at least one dimension, got ().")
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"expected an input whose shape ends in {shape}, got {x.shape}.")
    return tuple(range(x.ndim - len(shape), x.ndim))


def layer_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """Normalises `(..., *normalized_shape)` over `normalized_shape`, the shape of `weight` and `bias`."""
    wide, dtype = widened(weighted_input(input, weight))
    axes = _trailing_axes(wide, normalized_shape)
    normalized, *_ = ops.standardize(wide, None, None, _eps(eps, wide), axes=axes)
    return ops.affine(normalized, *_along(wide, axes, weight=weight, bias=bias)).astype(dtype)


def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Array:
    """Divides `(..., *normalized_shape)` by its root mean square over `normalized_shape`.

    `eps` defaults to the machine epsilon of float32, or of float64 for float64 input.
    """
    wide, dtype = widened(weighted_input(input, weight))
    axes = _trailing_axes(wide, normalized_shape)
    if eps is None:
        eps = float(jnp.finfo(wide.dtype).eps)
    weight, *_ = _along(wide, axes, weight=weight)
    return ops.rms_norm(wide, weight, eps, axes).astype(dtype)


def local_response_norm(
    input: ArrayLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """Divides `(N, C, ...)` by `(k + alpha * m) ** beta`; `m` is the mean square of `size` near channels."""
    wide, dtype = widened(input)
    if wide.ndim < 3:
        raise ValueError(f"expected shape (N, C, ...) with at least 3 dimensions, got {wide.shape}.")
    if size < 1:
        raise ValueError(f"expected a positive size, got {size}.")
    widths = [(0, 0), (size // 2, (size - 1) // 2), *[(0, 0)] * (wide.ndim - 2)]
    squares = jnp.pad(jnp.square(wide), widths)
    total = sum(squares[:, start : start + wide.shape[1]] for start in range(size))
    return (wide / (k + alpha / size * total) ** beta).astype(dtype)
