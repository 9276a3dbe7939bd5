"""Recurrent cells, and the loop that runs one over time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import accumulator
from funcnn.ops.dispatch import kernel
from funcnn.ops.linear import linear

State = tuple[Array, ...]


class Cell(NamedTuple):
    """One kind of recurrence, without its products.

    Attributes:
        gates: How many blocks of `hidden_size` rows its weights have.
        states: The names of the arrays that it carries, the hidden state first.
        combine: A linear function of the input's and the hidden state's products, to arrays of their shape.
        activate: From the blocks of those and the old state to the new state, and the activations on the way.
    """

    gates: int
    states: tuple[str, ...]
    combine: Callable[[Array, Array], State]
    activate: Callable[[State, State], tuple[State, State]]

    def blocks(self, combined: State) -> State:
        """Each gate's part of each array."""
        return tuple(block for array in combined for block in jnp.split(array, self.gates, axis=-1))

    def update(self, combined: State, state: State) -> State:
        """The new state."""
        return self.activate(self.blocks(combined), state)[0]


def _summed(from_input: Array, from_hidden: Array) -> State:
    return (from_input + from_hidden,)


def _tanh(blocks: State, state: State) -> tuple[State, State]:
    return (jnp.tanh(blocks[0]),), ()


def _relu(blocks: State, state: State) -> tuple[State, State]:
    return (jax.nn.relu(blocks[0]),), ()


def _gru(blocks: State, state: State) -> tuple[State, State]:
    x_reset, x_keep, x_new, h_reset, h_keep, h_new = blocks
    reset, keep = jax.nn.sigmoid(x_reset + h_reset), jax.nn.sigmoid(x_keep + h_keep)
    new = jnp.tanh(x_new + reset * h_new)
    return ((1 - keep) * new + keep * state[0],), (reset, keep, new)


def _lstm(blocks: State, state: State) -> tuple[State, State]:
    write, keep, show = (jax.nn.sigmoid(blocks[index]) for index in (0, 1, 3))
    new = jnp.tanh(blocks[2])
    memory = keep * state[1] + write * new
    shown = jnp.tanh(memory)
    return (show * shown, memory), (write, keep, new, show, shown)


RNN_CELLS = {
    "tanh": Cell(1, ("h",), _summed, _tanh),
    "relu": Cell(1, ("h",), _summed, _relu),
}
GRU_CELL = Cell(3, ("h",), lambda *products: products, _gru)
LSTM_CELL = Cell(4, ("h", "c"), _summed, _lstm)


class Weights(NamedTuple):
    """One direction of one layer. The matrices have the input's dtype, and the biases at least float32."""

    w_ih: Array
    b_ih: Array
    w_hh: Array
    b_hh: Array
    w_hr: Array | None


@kernel
@partial(jax.jit, static_argnames=("cell", "reverse"))
def recur(
    weights: Weights, x: Array, state: State, live: Array | None, *, cell: Cell, reverse: bool
) -> tuple[Array, State]:
    """The hidden state after each step of `x`, `(T, N, size)`, and the last state, both in at least float32.

    `live`, `(T, N, 1)`, is False in the padding, where the state is held.
    """
    # Rounded inside the loop, the matrices have their gradients summed over the steps in at least float32.
    w_hh, w_hr = jax.tree.map(lambda w: w.astype(accumulator(w.dtype)), (weights.w_hh, weights.w_hr))

    def step(state: State, item: tuple[Array, Array | None]) -> tuple[State, Array]:
        from_input, live = item
        from_hidden = project(state[0], w_hh.astype(x.dtype)) + weights.b_hh
        hidden, *rest = cell.update(cell.combine(from_input, from_hidden), state)
        hidden = hidden if w_hr is None else project(hidden, w_hr.astype(x.dtype))
        state = held(live, (hidden, *rest), state)
        return state, state[0]

    # The input's product does not wait for the state, so it precedes the loop.
    items = project(x, weights.w_ih) + weights.b_ih, live
    last, outputs = lax.scan(step, _varying_like(state, (items, state, weights)), items, reverse=reverse)
    return outputs, last


def project(x: Array, weight: Array) -> Array:
    """`x @ weight.T`, multiplied in the weight's dtype and accumulated in at least float32."""
    return linear.reference(x.astype(weight.dtype), weight, None, dtype=accumulator(x.dtype))


def held(live: Array | None, new: State, old: State) -> State:
    """The new state where `live`, and the old one elsewhere."""
    return new if live is None else tuple(jnp.where(live, *pair) for pair in zip(new, old, strict=True))


def _varying_like(state: State, inputs: Any) -> State:
    """Inside `jax.shard_map`, a loop's state must vary from the start over every mesh axis that its inputs do."""
    arrays = jax.tree.leaves(inputs)
    if not any(jax.typeof(array).sharding.mesh.manual_axes for array in arrays):
        return state
    zero = sum(jnp.zeros_like(array, state[0].dtype, shape=()) for array in arrays)
    return tuple(part + zero for part in state)
