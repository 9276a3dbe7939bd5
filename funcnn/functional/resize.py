"""Changing the spatial size: interpolation, and trading channels for pixels."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import floating
from funcnn.functional._arguments import integers
from funcnn.functional.pooling import adaptive_avg_pool
from funcnn.ops import resize as ops

# The numbers of spatial dimensions that each mode takes.
_RANKS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
    "lanczos": (2,),
}


def interpolate(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """Resizes `(N, C, *spatial)`, with 1 to 3 spatial dimensions.

    Args:
        input: Floating point, or any dtype in the nearest modes.
        size: The new spatial size. Give this or `scale_factor`.
        scale_factor: Multiplies the spatial size, which is then rounded down.
        mode: `"nearest"`, `"nearest-exact"` or `"area"`; `"linear"` in 1-D; `"bilinear"`, `"bicubic"` or
            `"lanczos"` in 2-D; `"trilinear"` in 3-D.
        align_corners: Whether the centres of the corner pixels stay in place, or their outer edges.
        recompute_scale_factor: Whether positions follow the rounded size instead of `scale_factor`.
        antialias: Whether the filter widens when shrinking, as Pillow's does. For the 2-D modes.
    """
    check_resize(size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    x = jnp.asarray(input)
    rank = x.ndim - 2
    if rank not in _RANKS[mode]:
        ranks = " or ".join(map(str, _RANKS[mode]))
        raise ValueError(f"mode {mode!r} expects (N, C) and {ranks} spatial dimensions, got shape {x.shape}.")
    sizes, factors = _target(x.shape, size, scale_factor)
    if mode == "area":
        return adaptive_avg_pool(rank, x, sizes)
    if min(*x.shape[1:], *sizes) < 1:
        raise ValueError(f"only the batch may be empty, but got shape {x.shape} to resize to {sizes}.")
    grids = tuple(
        ops.Grid(old, new, None if recompute_scale_factor else factor, bool(align_corners))
        for old, new, factor in zip(x.shape[2:], sizes, factors, strict=True)
    )
    x = x if mode.startswith("nearest") else floating(x)
    return ops.resize(x, grids=grids, mode=mode, antialias=bool(antialias))


def check_resize(
    size: object,
    scale_factor: object,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool = False,
) -> None:
    """Raises if these arguments of `interpolate` are wrong for every input."""
    if mode not in _RANKS:
        raise ValueError(f"expected mode to be one of {', '.join(map(repr, _RANKS))}, got {mode!r}.")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"expected one of size and scale_factor, got {size} and {scale_factor}.")
    if recompute_scale_factor and size is not None:
        raise ValueError("recompute_scale_factor has no meaning with size. Leave it out.")
    if align_corners is not None and mode in ("nearest", "nearest-exact", "area"):
        raise ValueError(f"align_corners has no meaning in mode {mode!r}. Leave it out.")
    if antialias and _RANKS[mode] != (2,):
        raise ValueError(f"antialias needs mode 'bilinear', 'bicubic' or 'lanczos', got {mode!r}.")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("mode 'lanczos' needs interpolate's antialias=True, and no align_corners.")


def _target(
    shape: tuple[int, ...], size: int | Sequence[int] | None, scale_factor: float | Sequence[float] | None
) -> tuple[tuple[int, ...], Sequence[float | None]]:
    """Returns the new spatial size, and the scale factor of each dimension if one was given."""
    rank = len(shape) - 2
    factors: Sequence[float | None] = [None] * rank
    if scale_factor is None:
        sizes = integers(size, "size", rank)
    else:
        given = np.asarray(scale_factor, float).tolist()
        given = given if isinstance(given, list) else [given] * rank
        if len(given) != rank:
            raise ValueError(f"expected {rank} scale factors for shape {shape}, got {scale_factor}.")
        sizes = tuple(math.floor(old * factor) for old, factor in zip(shape[2:], given, strict=True))
        factors = given
    if len(sizes) != rank:
        raise ValueError(f"expected {rank} sizes for shape {shape}, got {size}. Leave out N and C.")
    return sizes, factors


def _image(x: ArrayLike, factor: int) -> Array:
    x = jnp.asarray(x)
    if x.ndim < 3:
        raise ValueError(f"expected shape (..., C, H, W), got {x.shape}.")
    if factor < 1:
        raise ValueError(f"expected a positive factor, got {factor}.")
    return x


def pixel_shuffle(input: ArrayLike, upscale_factor: int) -> Array:
    """Rearranges `(..., C * r * r, H, W)` into `(..., C, H * r, W * r)`, where `r` is `upscale_factor`."""
    x, r = _image(input, upscale_factor), upscale_factor
    *batch, channels, height, width = x.shape
    if channels % r**2:
        raise ValueError(f"expected a multiple of {r**2} channels in dimension -3, got shape {x.shape}.")
    blocks = x.reshape(*batch, channels // r**2, r, r, height, width)
    return jnp.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(*batch, channels // r**2, height * r, width * r)


def pixel_unshuffle(input: ArrayLike, downscale_factor: int) -> Array:
    """Rearranges `(..., C, H * r, W * r)` into `(..., C * r * r, H, W)`: the inverse of `pixel_shuffle`."""
    x, r = _image(input, downscale_factor), downscale_factor
    *batch, channels, height, width = x.shape
    if height % r or width % r:
        raise ValueError(f"expected a height and a width that are multiples of {r}, got shape {x.shape}.")
    blocks = x.reshape(*batch, channels, height // r, r, width // r, r)
    return jnp.moveaxis(blocks, (-3, -1), (-4, -3)).reshape(*batch, channels * r**2, height // r, width // r)


def channel_shuffle(input: ArrayLike, groups: int) -> Array:
    """Splits the channels of `(N, C, ...)` into `groups` groups, and interleaves them."""
    x = jnp.asarray(input)
    if x.ndim < 3:
        raise ValueError(f"expected shape (N, C, ...) with at least 3 dimensions, got {x.shape}.")
    batch, channels, *spatial = x.shape
    if groups < 1 or channels % groups:
        raise ValueError(f"expected groups to divide the {channels} channels, got {groups}.")
    return x.reshape(batch, groups, channels // groups, *spatial).swapaxes(1, 2).reshape(x.shape)
