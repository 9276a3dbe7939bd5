"""Warping: reading an image at a grid of points, and the grid of an affine map."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.functional._arguments import integers, widened
from funcnn.ops import sampling as ops

# In the order of PyTorch's numbers for them.
MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")


def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Array:
    """`input` at the points of `grid`, as `(N, C, H_out, W_out)` or `(N, C, D_out, H_out, W_out)`.

    The result has the dtype of `input`. Keep the grid in float32: bfloat16 tells only a few hundred places apart.

    Args:
        input: `(N, C, H, W)` or `(N, C, D, H, W)`.
        grid: `(N, H_out, W_out, 2)` or `(N, D_out, H_out, W_out, 3)`. A point is `(x, y)` or `(x, y, z)`, where `x`
            runs along `W`. -1 and 1 are the two ends of an axis.
        mode: `"bilinear"` (trilinear for a volume), `"nearest"`, or for an image `"bicubic"`.
        padding_mode: What lies outside the input: `"zeros"`, `"border"` or `"reflection"`.
        align_corners: Whether -1 and 1 are the centres of the outer pixels, not their outer edges. None is False.
    """
    if mode not in MODES:
        raise ValueError(f"expected a mode among {MODES}, got {mode!r}.")
    if padding_mode not in PADDING_MODES:
        raise ValueError(f"expected a padding_mode among {PADDING_MODES}, got {padding_mode!r}.")
    (x, dtype), (points, _) = widened(input), widened(grid, "grid")
    if x.ndim not in (4, 5) or 0 in x.shape[2:]:
        raise ValueError(
            f"expected an input of shape (N, C, H, W) or (N, C, D, H, W) with pixels, got {x.shape}."
        )
    if points.ndim != x.ndim or (points.shape[0], points.shape[-1]) != (x.shape[0], x.ndim - 2):
        names = "H_out, W_out" if x.ndim == 4 else "D_out, H_out, W_out"
        raise ValueError(
            f"expected a grid of shape ({x.shape[0]}, {names}, {x.ndim - 2}) for an input of {x.shape}, "
            f"got {points.shape}."
        )
    if mode == "bicubic" and x.ndim == 5:
        raise ValueError(
            f'mode="bicubic" takes only images, (N, C, H, W), got shape {x.shape}. Use "bilinear".'
        )
    y = ops.grid_sample(x, points, mode=mode, padding=padding_mode, align_corners=bool(align_corners))
    return y.astype(dtype)


def affine_grid(theta: ArrayLike, size: Sequence[int], align_corners: bool | None = None) -> Array:
    """The grid for `grid_sample` that has `theta @ (x, y, 1)` at each output point `(x, y)`.

    Args:
        theta: `(N, 2, 3)`, or `(N, 3, 4)` for volumes. The grid has its dtype.
        size: The shape of the output, `(N, C, H, W)` or `(N, C, D, H, W)`.
        align_corners: The same as is given to `grid_sample`. None is False.
    """
    matrix, dtype = widened(theta, "theta")
    shape = integers(size, "size")
    if len(shape) not in (4, 5) or min(shape) < 1:
        raise ValueError(f"expected a positive size (N, C, H, W) or (N, C, D, H, W), got {shape}.")
    rank = len(shape) - 2
    if matrix.shape != (shape[0], rank, rank + 1):
        raise ValueError(
            f"expected theta of shape {(shape[0], rank, rank + 1)} for the size {shape}, got {matrix.shape}."
        )
    columns = jnp.expand_dims(matrix, range(1, rank + 1))
    grid = columns[..., -1]
    for index, count in enumerate(reversed(shape[2:])):
        places = (2 * np.arange(count) + 1 - count) / (max(count - 1, 1) if align_corners else count)
        grid = grid + columns[..., index] * places.astype(matrix.dtype).reshape(-1, *[1] * (index + 1))
    return grid.astype(dtype)
