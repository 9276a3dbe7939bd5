"""Reading an image or a volume at given points."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


@partial(jax.jit, static_argnames=("mode", "padding", "align_corners"))
def grid_sample(x: Array, grid: Array, *, mode: str, padding: str, align_corners: bool) -> Array:
    """`x` of `(N, C, *sizes)` at the points of `grid`, `(N, *outputs, len(sizes))`, which name the last axis first."""
    # Otherwise every tap's values would be kept for the backward pass: up to 16 times the result.
    return jax.checkpoint(jax.vmap(partial(_sampled, mode, padding, align_corners)))(x, grid)


def _sampled(mode: str, padding: str, align_corners: bool, image: Array, grid: Array) -> Array:
    """One image. A single gather reads every tap of every point, each as a row of channels."""
    points, sizes = lax.collapse(grid, 0, grid.ndim - 1), image.shape[1:]
    rows, weights = jnp.zeros((1, 1), int), [jnp.ones((), grid.dtype)]
    for axis, size in enumerate(sizes):
        pixels, shares = _taps(points[:, ~axis], size, mode, padding, align_corners)
        # Each axis gains a first pixel of zeros, which stands for all that is outside.
        pixels = jnp.where((pixels >= 0) & (pixels < size), pixels + 1, 0).astype(int)
        rows = lax.collapse(rows[:, None] * (size + 1) + pixels, 0, 2)
        weights = [weight * share for weight in weights for share in shares]
    table = lax.collapse(jnp.pad(image, [(0, 0), *[(1, 0)] * len(sizes)]), 1).T
    values = table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
    # Terms that are added one by one fuse with the gather, and a reduction does not.
    terms = [value * weight[:, None] for value, weight in zip(jnp.unstack(values), weights, strict=True)]
    return sum(terms[1:], terms[0]).T.reshape(len(image), *grid.shape[:-1])


def _taps(point: Array, size: int, mode: str, padding: str, align_corners: bool) -> tuple[Array, list[Array]]:
    """The pixels along one axis that each point reads, and their weights, both `(taps, points)`."""
    place = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
    place = place if mode == "bicubic" else _padded(place, size, padding, align_corners)
    if mode == "nearest":
        return jnp.round(place)[None], [jnp.ones_like(place)]
    below = jnp.floor(place)
    part = place - below
    if mode == "bilinear":
        return below + jnp.arange(2)[:, None], [1 - part, part]
    pixels = _padded(below + jnp.arange(-1, 3)[:, None], size, padding, align_corners)
    return pixels, [_far(part + 1), _near(part), _near(1 - part), _far(2 - part)]


def _padded(place: Array, size: int, padding: str, align_corners: bool) -> Array:
    """A coordinate in pixels, moved into the image. As in PyTorch, it has no slope on the edge, and NaN moves to 0."""
    if padding == "zeros":
        return place
    if padding == "reflection":
        low, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
        folded = jnp.abs(place - low) % (2 * span)
        place = low + jnp.where(folded < span, folded, 2 * span - folded)
    return jnp.where(place > 0, jnp.where(place < size - 1, place, size - 1), 0)


def _near(distance: Array) -> Array:
    """Keys' cubic kernel with a = -0.75, within one pixel."""
    return (1.25 * distance - 2.25) * distance**2 + 1


def _far(distance: Array) -> Array:
    """The same, from one pixel to two."""
    return -0.75 * (((distance - 5) * distance + 8) * distance - 4)
