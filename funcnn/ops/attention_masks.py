"""Which keys a query sees. A mask is made for one rectangle of the scores at a time, and never for all of them."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Index = Array | int


class Settings(NamedTuple):
    """The static arguments of one attention. If `grouped`, neighbouring query heads share a key head."""

    scale: float
    causal: bool
    dropout_p: float
    grouped: bool
    window: int | None = None
    softcap: float | None = None


class Masks(NamedTuple):
    """The arrays that hide keys. Each broadcasts to the scores, `(..., L, S)`, and has two dimensions or more.

    Attributes:
        mask: Boolean, or a term of the scores.
        query_ids: `(..., L, 1)`. A query sees the keys that have its id.
        key_ids: `(..., 1, S)`.
        offset: `(1, 1)`, the place of the first query among the keys. None stands for 0.
        real: `(1, S)`, false at keys that only fill up the last tile.
    """

    mask: Array | None = None
    query_ids: Array | None = None
    key_ids: Array | None = None
    offset: Array | None = None
    real: Array | None = None

    @property
    def shift(self) -> Index:
        return 0 if self.offset is None else self.offset.reshape(())

    @property
    def bias(self) -> Array | None:
        return None if self.mask is None or self.mask.dtype == bool else self.mask


def cut(arrays: Any, start: Index, size: int, axis: int = -2) -> Any:
    """A part of each array that does not broadcast along `axis`."""

    def part(x: Array) -> Array:
        if x.shape[axis] in (1, size):
            return x
        if isinstance(start, int):
            return lax.slice_in_dim(x, start, start + size, axis=axis)
        return lax.dynamic_slice_in_dim(x, start, size, axis % x.ndim, allow_negative_indices=False)

    return jax.tree.map(part, arrays)


def visible(
    masks: Masks, settings: Settings, corner: tuple[Index, Index], shape: tuple[int, ...]
) -> Array | None:
    """Where a query sees a key, in the scores of `shape` that start at `corner`. `masks` are cut to those."""
    queries = masks.shift + corner[0] + jnp.arange(shape[-2])[:, None]
    keys = corner[1] + jnp.arange(shape[-1])
    terms = [x for x in (masks.mask, masks.real) if x is not None and x.dtype == bool]
    terms += in_reach(settings, (queries, queries), (keys, keys))
    if masks.query_ids is not None:
        terms.append(jnp.asarray(masks.query_ids == masks.key_ids))
    return reduce(operator.and_, terms) if terms else None


def in_reach(settings: Settings, queries: tuple[Array, Array], keys: tuple[Array, Array]) -> list[Array]:
    """The conditions for any query to reach any key, given the first and the last position of each."""
    terms = [keys[0] <= queries[1]] if settings.causal else []
    if settings.window is not None:
        terms.append(queries[0] - keys[1] < settings.window)
        if not settings.causal:
            terms.append(keys[0] - queries[1] < settings.window)
    return terms


def band(settings: Settings, queries: int) -> int | None:
    """How many keys are within the window of any of these neighbouring queries."""
    return (
        None if settings.window is None else queries + (settings.window - 1) * (1 if settings.causal else 2)
    )


def additive(mask: Array, dtype: jnp.dtype) -> Array:
    """A mask as a term of the scores."""
    return (jnp.where(mask, 0.0, -jnp.inf) if mask.dtype == bool else mask).astype(dtype)


def tile_size(length: int, most: int) -> int:
    """The size of the fewest equal tiles that cover `length`. It is a multiple of 8, as `most` must be."""
    return -(-length // (8 * -(-length // most))) * 8


def filled(x: Array, multiple: int, axis: int = -2, mode: str = "constant") -> Array:
    """`x`, padded at the end of `axis` to a multiple."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, mode) if widths[axis][1] else x


def whole_tiles(
    q: Array, k: Array, v: Array, masks: Masks, tile: tuple[int, int]
) -> tuple[Array, Array, Array, Masks]:
    """The arrays, padded to whole tiles of `(queries, keys)`. No query sees the new keys."""

    def fill(x: Array) -> Array:
        for axis in (-2, -1):
            x = x if x.shape[axis] == 1 else filled(x, tile[axis], axis, "edge")
        return x

    masks = jax.tree.map(fill, masks)
    if k.shape[-2] % tile[1]:
        masks = masks._replace(real=filled(jnp.ones((1, k.shape[-2]), bool), tile[1], -1))
    return filled(q, tile[0]), filled(k, tile[1]), filled(v, tile[1]), masks


def stacked(x: Array, size: int) -> Array:
    """From `(..., L, E)` to `(L // size, ..., size, E)`."""
    return jnp.moveaxis(x.reshape(*x.shape[:-2], x.shape[-2] // size, size, x.shape[-1]), -3, 0)


def unstacked(x: Array, length: int) -> Array:
    """The first `length` rows of what was `stacked`."""
    return lax.collapse(jnp.moveaxis(x, 0, -3), -3, -1)[..., :length, :]
