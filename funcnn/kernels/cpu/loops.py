"""Scans that write over the sequence they read, and that XLA:CPU can run side by side, each on a core.

XLA runs two loops at once only if they share no memory, and it gives the temporary arrays of both the same place. So a
concurrent loop has none: whatever a kernel of its step writes is part of its state. Should XLA store a value that the
step did not name, the loops take turns, and the results are the same.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.kernels.cpu.fusion import computed_once

Step = Callable[[Any, Any, Any], tuple[Any, Any, Any, Any]]
"""From `(carry, slot, item)` to `(carry, slot, output, scratch)`.

`scratch` holds the step's other values that have a kernel of their own: first what its main product reads, then
products, the parts of a concatenation, and costly results with several readers.
"""


def scan_over(step: Step, carry: Any, slots: Any, items: Any, reverse: bool, concurrent: bool) -> Any:
    """`lax.scan` over `(slots, items)`, which returns the last carry, the new slots and the outputs.

    A new slot takes the place of the old one, which is still in the cache. A `concurrent` scan pays a few small
    kernels a step to run beside another.
    """
    loop = _Loop(step, reverse, carry, slots, items)
    if not concurrent:
        return lax.fori_loop(0, loop.steps, lambda count, state: loop.turn(count, state)[0], loop.first)

    def body(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, count, (carry, *sequences), scratch = state
        # All later kernels wait for these, so they can write over what these have read.
        count = _after(scratch, count)
        carry = jax.tree.map(lambda x: computed_once(jnp.where(count >= 0, x, 0)), carry)
        moved, scratch = loop.turn(count, (carry, *sequences))
        # A loop lets another start only when it hands a product to the thread pool, which it does if other kernels
        # are ready too. These two become ready with the product's operand.
        following = _after(scratch[:1], count + 1)
        return following < loop.steps, following, moved, [*scratch, count]

    # The condition is part of the state too.
    zero = np.int32(0)
    first = np.True_, zero, loop.first, [*map(jnp.zeros_like, loop.scratch), zero]
    return lax.while_loop(lambda state: state[0], body, first)[2]


class _Loop:
    """One turn of a scan, on the state `(carry, slots, outputs)`."""

    def __init__(self, step: Step, reverse: bool, carry: Any, slots: Any, items: Any) -> None:
        self._step = jax.jit(partial(_distinct, step))
        self._reverse, self._items = reverse, items
        self.steps = jax.tree.leaves(slots)[0].shape[0]
        *_, output, self.scratch = jax.eval_shape(lambda: self._step(carry, *_read((slots, items), 0)))
        self.first = carry, slots, jax.tree.map(lambda x: jnp.zeros((self.steps, *x.shape), x.dtype), output)

    def turn(self, count: Array, state: tuple[Any, ...]) -> tuple[Any, list[Array]]:
        (carry, slots, outputs), time = state, self.steps - 1 - count if self._reverse else count
        carry, slot, output, scratch = self._step(carry, *_read((slots, self._items), time))
        write = partial(lax.dynamic_update_index_in_dim, index=time, axis=0, allow_negative_indices=False)
        return (carry, *jax.tree.map(write, (slots, outputs), (slot, output))), scratch


def _distinct(step: Step, old: Any, slot: Any, item: Any) -> Any:
    """`step`, with the old carry among its scratch, and no array there twice or also in the new carry."""
    new, slot, output, scratch = step(old, slot, item)
    carried = set(map(id, jax.tree.leaves(new)))
    others = {id(x): x for x in jax.tree.leaves((scratch, old)) if id(x) not in carried}
    return new, slot, output, list(others.values())


def _read(sequences: Any, time: Array | int) -> Any:
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, time, keepdims=False, allow_negative_indices=False), sequences
    )


def _after(arrays: list[Array], count: Array) -> Array:
    """`count`, from a kernel that seems to read `arrays`. XLA drops the parts of a loop's state that nothing reads."""
    corners = [lax.slice(x, [0] * x.ndim, [1] * x.ndim).astype(np.int32) for x in arrays if x.size]
    # XLA would move each corner's reshape out of the sum in turn, and simplify the whole program again after each.
    sums = (reduce(lax.add, same).reshape(()) for _, same in groupby(sorted(corners, key=np.ndim), np.ndim))
    return lax.div(
        count, lax.select(lax.optimization_barrier(np.False_), sum(sums, np.int32(0)), np.int32(1))
    )
