"""Argument handling and small steps that several families share."""

import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.precision import accumulator, floating


def widened(x: ArrayLike, name: str = "input") -> tuple[Array, jnp.dtype]:
    """Returns `x` in at least float32, and its own dtype, which the result is rounded to once."""
    array = floating(x, name)
    return array.astype(accumulator(array.dtype)), array.dtype


def broadcastable(**operands: ArrayLike) -> list[Array]:
    """Returns the operands in their common dtype, and raises unless their shapes broadcast together."""
    arrays = {name: jnp.asarray(x) for name, x in operands.items()}
    shapes = {name: x.shape for name, x in arrays.items()}
    try:
        jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(f"expected shapes that broadcast together, got {shapes}.") from None
    dtype = jnp.result_type(*arrays.values())
    return [x.astype(dtype) for x in arrays.values()]


def magnitude(x: Array) -> Array:
    """`abs(x)` with PyTorch's slope of 0 at zero, where that of `jnp.abs` is 1."""
    return x * jnp.sign(x)


def dimension(dim: int, ndim: int) -> int:
    """Returns `dim` counted from the front. As in PyTorch, a scalar has the dimensions 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= operator.index(dim) < rank:
        raise IndexError(f"expected a dimension from {-rank} to {rank - 1} for {ndim}-D input, got {dim}.")
    return dim % rank


def integers(value: Any, name: str, repeat: int = 1) -> tuple[int, ...]:
    """Returns a sequence of integers as a tuple, and one integer `repeat` times."""
    try:
        if isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0:
            return tuple(operator.index(item) for item in value)
        return (operator.index(value),) * repeat
    except TypeError:
        raise TypeError(f"expected {name} to be an integer or a sequence of them, got {value!r}.") from None


def required_rng(rng: Array | None, function: str, off: str = "training=False") -> Array:
    """Returns `rng`, and raises if it is missing. `off` is the argument with which `function` draws nothing."""
    if rng is None:
        raise ValueError(
            f"{function} draws random numbers in training, but got no key. "
            f"Pass rng=self.next_rng() inside forward, or {off}."
        )
    return rng
