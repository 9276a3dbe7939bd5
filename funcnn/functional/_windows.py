"""Checks on the arguments of convolutions and pooling."""

from collections.abc import Sequence

from jax import Array

from funcnn.functional._arguments import integers

Size = int | Sequence[int]
"""One integer for every spatial dimension, or one each."""


def per_axis(value: Size, rank: int, name: str, minimum: int = 1) -> tuple[int, ...]:
    """Returns `value` as `rank` integers, each at least `minimum`."""
    sizes = integers(value, name)
    if len(sizes) not in (1, rank):
        raise ValueError(f"expected {name} to be an integer or {rank} of them, got {value!r}.")
    if min(sizes) < minimum:
        raise ValueError(f"expected {name} to be at least {minimum}, got {value!r}.")
    return sizes * (rank // len(sizes))


def check_rank(x: Array, rank: int) -> None:
    """Raises unless `x` is `(N, C, *spatial)` or `(C, *spatial)`, with `rank` spatial dimensions."""
    if x.ndim not in (rank + 1, rank + 2):
        names = ("L", "H, W", "D, H, W")[rank - 1]
        raise ValueError(f"expected an input of shape (N, C, {names}) or (C, {names}), got shape {x.shape}.")
    if 0 in x.shape[-rank:]:
        raise ValueError(f"expected spatial dimensions that are not empty, got shape {x.shape}.")
