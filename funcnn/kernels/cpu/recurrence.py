"""The recurrent loop with its weights' gradients as large products after it, and in two lanes where that pays.

A step's product is too small to share between cores. So a lane takes half of the batch, in a loop on a core of its
own. That makes the step of a two-layer LSTM of width 256 about 1.3 times as fast.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import accumulator
from funcnn.kernels.cpu.fusion import computed_once, opaque, transposed
from funcnn.kernels.cpu.linear import weight_gradient
from funcnn.kernels.cpu.loops import scan_over
from funcnn.ops.dispatch import on_one_device
from funcnn.ops.recurrence import Cell, State, Weights, held, recur

# Up to this batch, repacking the weight costs a step more than transposing its result.
_SMALL_BATCH = 64
# Lanes need enough rows, and enough multiply-adds in a step to hide their extra kernels. Each core reads the whole
# weight, so that must fit its cache.
_LEAST_ROWS, _LEAST_WORK, _LARGEST_WEIGHT = 4, 2**19, 3 * 2**18


class _Plan(NamedTuple):
    """What is static in a pass."""

    lanes: int
    cell: Cell
    reverse: bool

    @property
    def concurrent(self) -> bool:
        return self.lanes > 1 and on_one_device()


class _Record(NamedTuple):
    """What the gradient needs of each step. Recomputing the gates costs less than storing them."""

    combined: State
    outputs: Array
    memory: State  # The rest of the state, before the step.
    wide: Array | None  # The hidden state before `w_hr` projects it.


def _keep(lanes: int, weights: Weights, *batch: Any, **settings: Any) -> Any:
    plan = _Plan(lanes, **settings)
    # A lane has too few rows to fill the vectors of a transposed result, so the weight is transposed, once.
    weights = weights._replace(w_hh=transposed(weights.w_hh)) if lanes > 1 else weights
    results, records = zip(*(_forward(plan, weights, *lane) for lane in _dealt(batch, lanes)), strict=True)
    return _gathered(results), records


def _backward(lanes: int, records: Any, g: Any, weights: Weights, *batch: Any, **settings: Any) -> Any:
    run = partial(_gradients, _Plan(lanes, **settings), weights)
    g_weights, g_batch = zip(*map(run, records, _dealt(g, lanes), _dealt(batch, lanes)), strict=True)
    return jax.tree.map(lambda first, *rest: sum(rest, first), *g_weights), *_gathered(g_batch), None


def _dealt(batch: Any, lanes: int) -> list[Any]:
    """The rows of each lane, dealt out like cards. Between layers, XLA cancels this against `_gathered`."""

    # Unlike halves, these stay on their devices if the batch turns out to be sharded into even parts.
    def rows(lane: int, x: Array) -> Array:
        return jnp.unstack(x.reshape(*x.shape[:-2], -1, lanes, x.shape[-1]), axis=-2)[lane]

    return [batch] if lanes == 1 else [jax.tree.map(partial(rows, lane), batch) for lane in range(lanes)]


def _gathered(lanes: Any) -> Any:
    if len(lanes) == 1:
        return lanes[0]
    return jax.tree.map(lambda *parts: lax.collapse(jnp.stack(parts, -2), -3, -1), *lanes)


def _times(x: Array, matrix: Array) -> Array:
    return jnp.matmul(x.astype(matrix.dtype), matrix, preferred_element_type=accumulator(x.dtype))


def _recurrent_product(h: Array, weight: Array) -> Array:
    if h.ndim < 2 or not isinstance(h.shape[0], int) or len(h) > _SMALL_BATCH:
        return _times(h, weight.T)
    # XLA:CPU repacks a transposed right operand at every step, so that had better be the state.
    return computed_once(opaque(_times(weight, h.T)).T)


def _sliced(arrays: Any) -> Any:
    # XLA:CPU does not vectorise a `tanh` that is fused with a step's slice of a longer array.
    return jax.tree.map(computed_once, arrays)


# Under `jit`, both lanes are traced and lowered once.
@partial(jax.jit, static_argnums=0)
def _forward(plan: _Plan, weights: Weights, x: Array, state: State, live: Array | None) -> Any:
    def step(state: State, from_input: Array, live: Array | None) -> Any:
        hidden = state[0].astype(x.dtype)
        from_hidden = (_times if plan.lanes > 1 else _recurrent_product)(hidden, weights.w_hh)
        combined = _sliced(plan.cell.combine(from_input + weights.b_ih, from_hidden + weights.b_hh))
        wide, *rest = plan.cell.update(combined, state)
        narrow = wide if weights.w_hr is None else _times(wide, weights.w_hr.T)
        new = held(live, (narrow, *rest), state)
        scratch = hidden, from_hidden, combined, wide, narrow, rest
        return new, combined[0], (combined[1:], new[0], state[1:], None if narrow is wide else wide), scratch

    from_input = _times(x, weights.w_ih.T)
    last, combined, (more, *rest) = scan_over(step, state, from_input, live, plan.reverse, plan.concurrent)
    record = _Record((combined, *more), *rest)
    return (record.outputs, last), record


@partial(jax.jit, static_argnums=0)
def _gradients(plan: _Plan, weights: Weights, record: _Record, g: tuple[Array, State], batch: Any) -> Any:
    cell, (x, state, live), (g_outputs, g_last) = plan.cell, batch, g

    def step(g_state: State, combined: State, item: Any) -> Any:
        """The gradient of the step's `combined` takes its place."""
        hidden, memory, live, g_output = item
        combined, memory, g_hidden = _sliced((combined, memory, g_state[0] + g_output))
        g_state = (g_hidden, *g_state[1:])
        g_narrow, *g_rest = held(live, g_state, jax.tree.map(jnp.zeros_like, g_state))
        g_wide = g_narrow if weights.w_hr is None else _times(g_narrow, weights.w_hr)
        _, pull, activations = jax.vjp(cell.activate, cell.blocks(combined), (hidden, *memory), has_aux=True)
        g_blocks, g_before = pull((g_wide, *g_rest))
        starts = range(0, len(g_blocks), cell.gates)
        g_combined = tuple(jnp.concatenate(g_blocks[i : i + cell.gates], axis=-1) for i in starts)
        g_product = g_combined[-1].astype(x.dtype)
        through = _times(g_product, weights.w_hh)
        g_before = held(live, (g_before[0] + through, *g_before[1:]), g_state)
        scratch = g_product, through, combined, memory, g_hidden, g_narrow, g_wide, activations, g_blocks
        return g_before, g_combined, None if weights.w_hr is None else g_narrow, (scratch, g_combined)

    def by_weight(inputs: Array, g: Array) -> Array:
        return weight_gradient(inputs.astype(x.dtype), g.astype(x.dtype), g.dtype)

    first, outputs = state[0][None], record.outputs
    before = computed_once(jnp.concatenate([outputs[1:], first] if plan.reverse else [first, outputs[:-1]]))
    items = before, record.memory, live, g_outputs
    g_first, g_combined, g_narrow = scan_over(
        step, g_last, record.combined, items, not plan.reverse, plan.concurrent
    )
    g_input, g_hidden, rows = g_combined[0], g_combined[-1], range(x.ndim - 1)
    g_weights = Weights(
        by_weight(x, g_input),
        g_input.sum(rows),
        by_weight(before, g_hidden),
        g_hidden.sum(rows),
        None if record.wide is None else by_weight(record.wide, g_narrow),
    )
    return g_weights, (_times(g_input, weights.w_ih), g_first)


def _takes(lanes: int, weights: Weights, x: Array, *others: Any, **_: Any) -> bool:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves((weights, x, others))]
    if any(mesh.manual_axes for mesh in meshes):
        return False
    if lanes == 1:
        return True
    if x.ndim < 3 or not isinstance(rows := x.shape[1], int) or rows % lanes or rows < _LEAST_ROWS:
        return False
    return (
        all(mesh.size <= 1 for mesh in meshes) and _LEAST_WORK / rows <= weights.w_hh.size <= _LARGEST_WEIGHT
    )


def _value(lanes: int, *arrays: Any, **settings: Any) -> Any:
    return _keep(lanes, *arrays, **settings)[0]


for _lanes in (2, 1):
    _form = {"forward": _value, "keep": _keep, "backward": _backward, "when": _takes}
    recur.register("cpu", **{name: partial(part, _lanes) for name, part in _form.items()})  # type: ignore[arg-type]
