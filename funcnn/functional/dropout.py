"""Dropout of single values and of whole channels."""

import warnings

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.functional._arguments import required_rng, widened
from funcnn.functional.activation import SELU_ALPHA, SELU_SCALE
from funcnn.ops import dropout as ops


def check_probability(p: float) -> None:
    """Raises unless `p` is a probability."""
    if not 0 <= p <= 1:
        raise ValueError(f"expected a dropout probability between 0 and 1, got {p}.")


def _drop(
    x: ArrayLike, p: float, training: bool, rng: Array | None, independent: int, alpha: bool = False
) -> Array:
    """Draws a mask over the first `independent` dimensions, which the others share."""
    check_probability(p)
    x = jnp.asarray(x)
    if not training or p == 0:
        return x
    wide, dtype = widened(x)
    if x.ndim < independent:
        raise ValueError(f"expected a batch and a channel dimension, got shape {x.shape}.")
    if p == 1:
        return jnp.zeros_like(x)
    shape = x.shape[:independent] + (1,) * (x.ndim - independent)
    keep = ops.keep_mask(required_rng(rng, "dropout"), p, shape)
    if not alpha:
        return ops.dropout(wide, keep, p).astype(dtype)
    floor = -SELU_ALPHA * SELU_SCALE
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5
    return (scale * (jnp.where(keep, wide, floor) - p * floor)).astype(dtype)


def dropout(input: ArrayLike, p: float = 0.5, training: bool = True, *, rng: Array | None = None) -> Array:
    """Zeroes each value with probability `p` and scales the others by `1 / (1 - p)`.

    `rng` is needed in training unless `p` is 0 or 1.
    """
    return _drop(input, p, training, rng, jnp.ndim(input))


def dropout1d(input: ArrayLike, p: float = 0.5, training: bool = True, *, rng: Array | None = None) -> Array:
    """Dropout of whole channels of `(N, C, L)` or `(C, L)`."""
    if jnp.ndim(input) not in (2, 3):
        raise ValueError(f"expected shape (N, C, L) or (C, L), got {jnp.shape(input)}.")
    return _drop(input, p, training, rng, jnp.ndim(input) - 1)


def dropout2d(input: ArrayLike, p: float = 0.5, training: bool = True, *, rng: Array | None = None) -> Array:
    """Dropout of whole channels of `(N, C, H, W)`.

    As in PyTorch, any other rank warns, and is read as `(N, C, ...)` too.
    """
    if jnp.ndim(input) != 4:
        warnings.warn(
            f"dropout2d expected shape (N, C, H, W), got {jnp.shape(input)}, and reads it as (N, C, ...). "
            "Add the batch dimension, or use dropout or dropout1d.",
            stacklevel=4,
        )
    return _drop(input, p, training, rng, 2)


def dropout3d(input: ArrayLike, p: float = 0.5, training: bool = True, *, rng: Array | None = None) -> Array:
    """Dropout of whole channels of `(N, C, D, H, W)` or `(C, D, H, W)`.

    As in PyTorch, any other rank warns, and is read as `(C, ...)`.
    """
    if jnp.ndim(input) not in (4, 5):
        warnings.warn(
            f"dropout3d expected shape (N, C, D, H, W) or (C, D, H, W), got {jnp.shape(input)}, and reads it "
            "as (C, ...). Use dropout, dropout1d or dropout2d.",
            stacklevel=4,
        )
    return _drop(input, p, training, rng, 2 if jnp.ndim(input) == 5 else 1)


def alpha_dropout(
    input: ArrayLike, p: float = 0.5, training: bool = False, *, rng: Array | None = None
) -> Array:
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1."""
    return _drop(input, p, training, rng, jnp.ndim(input), alpha=True)


def feature_alpha_dropout(
    input: ArrayLike, p: float = 0.5, training: bool = False, *, rng: Array | None = None
) -> Array:
    """Alpha dropout of whole channels of `(N, C, ...)`."""
    return _drop(input, p, training, rng, 2, alpha=True)


def check_depth_mode(mode: str) -> None:
    """Raises unless `mode` is one of stochastic depth's."""
    if mode not in ("row", "batch"):
        raise ValueError(f"expected mode 'row' or 'batch', got {mode!r}.")


def stochastic_depth(
    input: ArrayLike, p: float, mode: str, training: bool = True, *, rng: Array | None = None
) -> Array:
    """Dropout of a residual branch, as in torchvision: of each `"row"` of `(N, ...)`, or of the whole `"batch"`."""
    check_depth_mode(mode)
    if mode == "row" and jnp.ndim(input) == 0:
        raise ValueError("expected shape (N, ...), got a scalar.")
    return _drop(input, p, training, rng, int(mode == "row"))
