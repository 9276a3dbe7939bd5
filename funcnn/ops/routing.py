"""Sending each token to some of many experts, and adding up what they make of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import accumulator
from funcnn.ops.dispatch import kernel

Expert = Callable[[Any, Any, Array, Array | None], Array]
"""`expert(learned, fixed, rows, seeds)`, with one expert's arrays. It treats each row alone, and keeps its width."""


class Routes(NamedTuple):
    """Where tokens go. Each array starts with the tokens' dimensions, and then has one for a token's choices.

    Attributes:
        chosen: Distinct experts. A number that is no expert's adds nothing.
        shares: What each expert's output is multiplied by.
        seeds: Random bits along one more dimension, if the experts draw any.
    """

    chosen: Array
    shares: Array
    seeds: Array | None = None


def largest(scores: Array, count: int) -> Array:
    """The indices of the `count` largest scores, of equal ones the first. Unlike `top_k`, XLA partitions this."""
    indices, scores = [], lax.stop_gradient(scores)
    for _ in range(count):
        indices.append(jnp.argmax(scores, -1, keepdims=True).astype(jnp.int32))
        scores = jnp.where(
            indices[-1] == lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1), -jnp.inf, scores
        )
    return jnp.concatenate(indices, -1)


@kernel
def routed(x: Array, routes: Routes, learned: Any, fixed: Any, *, expert: Expert, among: int) -> Array:
    """For each row of `x`, the sum of its experts' outputs times their shares.

    The experts' arrays are stacked in `learned` and `fixed`, and the latter get no gradient. The tokens chose `among`
    so many experts, of which these may be a part.
    """

    @partial(jax.checkpoint, prevent_cse=False)
    def one(index: Array, learned: Any, fixed: Any) -> tuple[Array, Array]:
        hit = routes.chosen == index
        seeds = None if routes.seeds is None else jnp.where(hit[..., None], routes.seeds, 0).max(1)
        own = hit.any(1, keepdims=True)
        y = jnp.where(own, expert(learned, fixed, jnp.where(own, x, 0), seeds), 0)
        return y, (y * jnp.where(hit, routes.shares, 0).sum(1, keepdims=True)).astype(accumulator(y.dtype))

    stacks = jnp.arange(count_of(learned, fixed)), learned, lax.stop_gradient(fixed)
    y, term = one(*jax.tree.map(lambda stack: stack[0], stacks))  # Only for their types.
    total, _ = lax.scan(lambda total, each: (total + one(*each)[1], None), jnp.zeros_like(term), stacks)
    return total.astype(y.dtype)


def count_of(*stacks: Any) -> int:
    """How many experts there are in trees of stacked arrays."""
    return len(jax.tree.leaves(stacks)[0])
