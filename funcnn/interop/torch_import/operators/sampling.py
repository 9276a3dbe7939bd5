"""Reading an image at given points."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.interop.torch_import.operators.bridge import widened
from funcnn.interop.torch_import.registry import aten, rule

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(place: Array, size: int, padding: int, align_corners: bool) -> Array:
    """A coordinate in pixels, moved into the image."""
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION:
        low, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
        folded = (place - low) % (2 * span)
        place = low + jnp.where(folded < span, folded, 2 * span - folded)
    return jnp.where(place <= 0, 0, jnp.where(place >= size - 1, size - 1, place))


def _cubic(distance: Array, is_near: bool) -> Array:
    """Keys' kernel with a = -0.75."""
    if is_near:
        return (1.25 * distance - 2.25) * distance**2 + 1
    return -0.75 * (((distance - 5) * distance + 8) * distance - 4)


def _taps(point: Array, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Array, Array]]:
    """The pixels along one axis that a point reads, each with its weight."""
    place = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
    place = place if mode == _CUBIC else _padded(place, size, padding, align_corners)
    below = jnp.floor(place)
    part = place - below
    if mode == _NEAREST:
        return [(jnp.round(place), jnp.ones_like(place))]
    if mode == _LINEAR:
        return [(below, 1 - part), (below + 1, part)]
    distances = {-1: part + 1, 0: part, 1: 1 - part, 2: 2 - part}
    return [
        (_padded(below + step, size, padding, align_corners), _cubic(distance, step in (0, 1)))
        for step, distance in distances.items()
    ]


@rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Array, grid: Array, *options: Any) -> Array:
    def sample(image: Array, points: Array) -> Array:
        axes = [_taps(points[..., ~axis], size, *options) for axis, size in enumerate(image.shape[:-1])]
        total = jnp.zeros((), points.dtype)
        for corner in itertools.product(*axes):
            place = image.at[tuple(pixel.astype(int) for pixel, _ in corner)]
            values = place.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            for _, weight in corner:
                values *= weight[..., None]
            total += values
        return total

    return jnp.moveaxis(jax.vmap(sample)(jnp.moveaxis(widened(x), 1, -1), widened(grid)), -1, 1)
