"""Applies a function to a few rows at a time, so that its intermediate arrays stay small in both passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import accumulator

# A function of (shared arrays, one chunk of each array of rows) that returns one result a row.
RowFunction = Callable[[Any, Any], Array]


def map_rows(function: RowFunction, shared: Any, rows: Any, chunks: int) -> Array:
    """`function(shared, rows)`. The backward pass recomputes each chunk."""
    results = lax.map(jax.checkpoint(partial(function, shared), prevent_cse=False), _dealt(rows, chunks))
    return lax.collapse(results.swapaxes(0, 1), 0, 2)[: _count(rows)]


def sum_rows(function: RowFunction, shared: Any, rows: Any, chunks: int) -> Array:
    """`function(shared, rows).sum()`. Each chunk's gradient is taken with its value, so nothing is recomputed."""
    count = _count(rows)
    real = jnp.arange(count + -count % chunks) < count
    return _total(function, shared, _dealt(rows, chunks), _dealt(real, chunks))


def _count(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def _dealt(rows: Any, chunks: int) -> Any:
    """Deals rows out like cards, so that each chunk of a sharded batch has rows on every device."""

    def deal(x: Array) -> Array:
        if spare := -len(x) % chunks:
            x = jnp.concatenate([x, jnp.repeat(x[-1:], spare, axis=0)])
        return x.reshape(len(x) // chunks, chunks, *x.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(deal, rows)


def _chunk_total(function: RowFunction, shared: Any, rows: Any, real: Array) -> Array:
    return jnp.where(real, function(shared, rows).T, 0).sum()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(function: RowFunction, shared: Any, rows: Any, real: Array) -> Array:
    return lax.map(lambda chunk: _chunk_total(function, shared, *chunk), (rows, real)).sum()


@_total.defjvp
def _total_jvp(
    function: RowFunction, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    shared, rows, real = primals
    differentiate: Callable[..., Any] = jax.value_and_grad(
        partial(_chunk_total, function), argnums=(0, 1), allow_int=True
    )

    def step(so_far: Any, chunk: tuple[Any, Array]) -> tuple[Any, Any]:
        value, (by_shared, by_rows) = differentiate(shared, *chunk)
        return jax.tree.map(jnp.add, so_far, _continuous(by_shared)), (value, _continuous(by_rows))

    values: Any
    zeros = [jnp.zeros_like(leaf, accumulator(leaf.dtype)) for leaf in _continuous(shared)]
    by_shared, (values, by_rows) = lax.scan(step, zeros, (rows, real))
    pairs = zip(_continuous((by_shared, by_rows)), _continuous(tangents), strict=True)
    slopes = [
        (gradient.astype(values.dtype) * tangent.astype(values.dtype)).sum() for gradient, tangent in pairs
    ]
    return values.sum(), jnp.stack(slopes).sum()


def _continuous(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
