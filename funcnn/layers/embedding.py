"""A table of vectors, looked up by id."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import funcnn.functional as F
from funcnn import init
from funcnn.core import Module, Param
from funcnn.functional.embedding import check_bag_mode, padding_row
from funcnn.functional.ids import checked_ids
from funcnn.layers.layouts import Padded, laid_out

__all__ = ["Embedding", "EmbeddingBag"]


@dataclass(frozen=True)
class _NormalWithZeroRow:
    """Draws a standard normal table whose row `row` is zero."""

    row: int

    def __call__(self, rng: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return init.normal(0.0, 1.0)(rng, shape, dtype).at[self.row].set(0)


def _table(rows: int, size: int, zero_row: int | None, dtype: DTypeLike | None) -> Param:
    return Param(
        (rows, size), init.normal(0.0, 1.0) if zero_row is None else _NormalWithZeroRow(zero_row), dtype
    )


class Embedding(Module):
    """Maps integer ids of shape `(...)` to rows of `weight`, `(..., embedding_dim)`.

    An id that is negative or too large raises `IndexError`, or under `jax.jit` gives a row of NaN.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The size of a row.
        padding_idx: A row that starts at zero and gets no gradient.
        dtype: The dtype of `weight`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = _table(num_embeddings, embedding_dim, self.padding_idx, dtype)

    def forward(self, input: ArrayLike) -> Array:
        layout = vars(self)["weight"].layout
        if not (isinstance(layout, Padded) and layout.axis == 0):
            return F.embedding(input, self.weight, self.padding_idx)
        ids = checked_ids(input, self.num_embeddings)
        # A traced id in the padding must give NaN, as any other unknown id does.
        ids = jnp.where(ids < self.num_embeddings, ids, layout.size)
        return F.embedding(ids, laid_out(self, "weight"), self.padding_idx)


class EmbeddingBag(Module):
    """The sum, mean or maximum of the rows of `weight` in each bag of ids, `(bags, embedding_dim)`.

    It takes ids of shape `(bags, length)`, or all bags joined end to end and the `offsets` at which they start.
    `funcnn.functional.embedding_bag` has the details.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The size of a row.
        mode: `"sum"`, `"mean"` or `"max"`.
        include_last_offset: Whether one more offset says where the last bag ends.
        padding_idx: A row that starts at zero, and is left out of every bag.
        dtype: The dtype of `weight`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.mode = check_bag_mode(mode)
        self.include_last_offset = include_last_offset
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = _table(num_embeddings, embedding_dim, self.padding_idx, dtype)

    def forward(
        self, input: ArrayLike, offsets: ArrayLike | None = None, per_sample_weights: ArrayLike | None = None
    ) -> Array:
        return F.embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
