"""Padding with a constant, a reflection, the edge, or the other side."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.functional._arguments import integers

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}

Widths = list[tuple[int, int]]


def pad(input: ArrayLike, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Array:
    """Pads the last dimensions of `input`.

    Args:
        input: Any array in constant mode. Other modes pad 1 to 3 dimensions of `(N, C, ...)` or `(C, ...)`.
        pad: `(before, after)` for the last dimension, then for the one before it, and so on. A negative
            amount crops.
        mode: `"constant"`, `"reflect"`, `"replicate"` or `"circular"`.
        value: The constant, 0 by default.
    """
    x, amounts = jnp.asarray(input), integers(pad, "pad")
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ValueError(
            f"expected a (before, after) pair for each of at most {x.ndim} dimensions of shape {x.shape}, "
            f"got pad={amounts}."
        )
    padded = len(amounts) // 2
    widths = [(0, 0)] * (x.ndim - padded) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    grow = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == "constant":
        _check_value(value, x.dtype)
        return jnp.pad(_crop(x, widths), grow, constant_values=0 if value is None else value) if padded else x
    if mode not in _NUMPY_MODES:
        raise ValueError(f"expected mode 'constant', 'reflect', 'replicate' or 'circular', got {mode!r}.")
    if value:
        raise ValueError(f"mode {mode!r} takes no value, got {value}. Leave it out, or use mode='constant'.")
    if not 1 <= padded <= 3 or x.ndim - padded not in (1, 2):
        raise ValueError(
            f"mode {mode!r} pads the 1 to 3 dimensions that follow (N, C) or (C,), got pad={amounts} for "
            f"shape {x.shape}. Reshape the input, or give a pair for each of those dimensions."
        )
    if mode == "circular":
        x = _crop(x, widths)
        _check_source(x, widths, padded, mode)
        return jnp.pad(x, grow, _NUMPY_MODES[mode])
    _check_source(x, widths, padded, mode)
    y = _crop(jnp.pad(x, grow, _NUMPY_MODES[mode]), widths)
    if not any(y.shape[-padded:]):
        raise ValueError(f"pad={amounts} leaves nothing of shape {x.shape}. Crop less.")
    return y


def _check_value(value: float | None, dtype: jnp.dtype) -> None:
    """Raises if an integer dtype would wrap `value` around."""
    if value is None or isinstance(value, jax.core.Tracer) or not jnp.issubdtype(dtype, jnp.integer):
        return
    if not jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max:
        raise ValueError(f"expected a value that {dtype} can hold, got {value}. Convert the input first.")


def _crop(x: Array, widths: Widths) -> Array:
    """Applies the negative amounts."""
    starts = [max(-before, 0) for before, _ in widths]
    stops = [size + min(after, 0) for size, (_, after) in zip(x.shape, widths, strict=True)]
    if any(start > stop for start, stop in zip(starts, stops, strict=True)):
        raise ValueError(f"the negative amounts in {widths} remove more than shape {x.shape} has. Crop less.")
    return jax.lax.slice(x, starts, stops)


def _check_source(x: Array, widths: Widths, padded: int, mode: str) -> None:
    """Raises unless `x` has enough values for `mode` to copy."""
    if mode != "circular" and 0 in x.shape[-padded - 1 :]:
        raise ValueError(f"mode {mode!r} allows only the batch to be empty, got shape {x.shape}.")
    if mode == "replicate":
        return
    for axis in range(x.ndim - padded, x.ndim):
        limit = x.shape[axis] - (mode == "reflect")
        if max(widths[axis]) > limit:
            raise ValueError(
                f"mode {mode!r} can pad dimension {axis} of shape {x.shape} by at most {limit}, "
                f"got {widths[axis]}. Pad less, or pad by replication."
            )
