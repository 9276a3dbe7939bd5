"""The loop that runs a cell over time, and its derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import accumulator
from funcnn.functional._cells import Cell, State
from funcnn.functional._fusion import computed_once, opaque, transposed
from funcnn.functional._order import gradient_last
from funcnn.functional._product import product, weight_tangent
from funcnn.functional._scan import scan_over
from funcnn.functional._tree_primitive import linear_map

# Up to this batch, repacking the weight costs a step more than transposing its result.
SMALL_BATCH = 64
# Lanes need enough rows, and enough multiply-adds in a step to hide their extra kernels. Each core reads the whole
# weight, so that must fit its cache.
LEAST_ROWS, LEAST_WORK, LARGEST_WEIGHT = 4, 2**19, 3 * 2**18


class Weights(NamedTuple):
    """One direction of one layer. The matrices have the products' dtype, and the biases at least float32."""

    w_ih: Array
    b_ih: Array
    w_hh: Array
    b_hh: Array
    w_hr: Array | None


class _Plan(NamedTuple):
    """What is static in a pass."""

    cell: Cell
    reverse: bool
    lane: bool  # It has half of the batch, and runs beside the other half.


class _Record(NamedTuple):
    """What the derivatives need, for each step."""

    combined: State
    before: State
    live: Array | None  # (T, N, 1), False in the padding, where the state is held


def project(x: Array, weight: Array, multiply: Callable[..., Array] = product) -> Array:
    """`x @ weight.T`, multiplied in the weight's dtype and accumulated in at least float32."""
    return multiply(x.astype(weight.dtype), weight, accumulator(x.dtype))


def run(
    cell: Cell, reverse: bool, weights: Weights, x: Array, state: State, live: Array | None
) -> tuple[Array, State]:
    """The hidden state after each step of `x`, `(T, N, size)`, and the last state."""

    def whole(batch: Any) -> tuple[Array, State]:
        return _over_time(_Plan(cell, reverse, lane=False), weights, *batch)

    def halved(batch: Any) -> tuple[Array, State]:
        arrays, structure = jax.tree.flatten(batch)
        lanes = map(
            partial(jax.tree.unflatten, structure), zip(*map(_even_and_odd_rows, arrays), strict=True)
        )
        halves = [_over_time(_Plan(cell, reverse, lane=True), weights, *lane) for lane in lanes]
        return jax.tree.map(lambda *parts: lax.collapse(jnp.stack(parts, -2), -3, -1), *halves)

    if _lanes_pay(x, weights.w_hh):
        return lax.platform_dependent((x, state, live), cpu=halved, default=whole)
    return whole((x, state, live))


# Under `jit`, both lanes are traced and lowered once.
@partial(jax.jit, static_argnums=0)
def _over_time(
    plan: _Plan, weights: Weights, x: Array, state: State, live: Array | None
) -> tuple[Array, State]:
    if plan.lane:
        # Left for later, the weights' gradients would come between the lanes of the layer below, which then take turns.
        x, w_ih, w_hh = gradient_last(x, weights.w_ih, weights.w_hh)
        weights = weights._replace(w_ih=w_ih, w_hh=w_hh)
    # The input's product does not wait for the state, so it precedes the loop.
    return _recur(plan, weights, project(x, weights.w_ih), state, live)


def _lanes_pay(x: Array, w_hh: Array) -> bool:
    if x.ndim < 3 or not isinstance(rows := x.shape[1], int) or rows % 2:
        return False
    on_mesh = any(jax.typeof(array).sharding.mesh.size > 1 for array in (x, w_hh))
    return not on_mesh and rows >= LEAST_ROWS and LEAST_WORK / rows <= w_hh.size <= LARGEST_WEIGHT


def _even_and_odd_rows(x: Array) -> tuple[Array, ...]:
    # Unlike halves, these stay on their devices if the batch turns out to be sharded into even parts. Between layers,
    # XLA cancels this against their stacking, in the backward pass too.
    return jnp.unstack(x.reshape(*x.shape[:-2], x.shape[-2] // 2, 2, x.shape[-1]), axis=-2)


def _times(x: Array, matrix: Array) -> Array:
    return jnp.matmul(x.astype(matrix.dtype), matrix, preferred_element_type=accumulator(x.dtype))


def _recurrent_product(h: Array, weight: Array) -> Array:
    if h.ndim < 2 or not isinstance(h.shape[0], int) or len(h) > SMALL_BATCH:
        return project(h, weight)
    # XLA:CPU repacks a transposed right operand at every step, so that had better be the state.
    return computed_once(opaque(product(weight, h, accumulator(h.dtype))).T)


def _held(live: Array | None, new: State, old: State) -> State:
    return new if live is None else tuple(jnp.where(live, *pair) for pair in zip(new, old, strict=True))


def _sliced(arrays: Any) -> Any:
    # XLA:CPU does not vectorise a `tanh` that is fused with a step's slice of a longer array.
    return jax.tree.map(computed_once, arrays)


def _forward(plan: _Plan, weights: Weights, from_input: Array, state: State, live: Array | None) -> Any:
    def step(weights: Weights, state: State, from_input: Array, live: Array | None) -> Any:
        hidden = state[0].astype(weights.w_hh.dtype)
        from_hidden = multiply(hidden, weights.w_hh)
        combined = _sliced(plan.cell.combine(from_input + weights.b_ih, from_hidden + weights.b_hh))
        wide, *rest = plan.cell.update(combined, state)
        narrow = wide if weights.w_hr is None else project(wide, weights.w_hr)
        new = _held(live, (narrow, *rest), state)
        scratch = hidden, from_hidden, combined, wide, narrow, rest
        return new, combined[0], (new[0], combined[1:], state[1:], wide), scratch

    multiply: Callable[[Array, Array], Array] = _recurrent_product
    if plan.lane:
        # A lane has too few rows to fill the vectors of a transposed result.
        multiply, weights = _times, weights._replace(w_hh=transposed(weights.w_hh))
    return scan_over(step, weights, state, from_input, live, reverse=plan.reverse, concurrent=plan.lane)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _recur(
    plan: _Plan, weights: Weights, from_input: Array, state: State, live: Array | None
) -> tuple[Array, State]:
    last, _, (outputs, *_) = _forward(plan, weights, from_input, state, live)
    return outputs, last


@_recur.defjvp
def _recur_jvp(plan: _Plan, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # The weights' tangents multiply states that are known by now, so those products leave the loop. Transposed,
    # each weight gradient is one large product, in place of a small one and a sum at every step.
    (weights, _, state, live), (d, d_from_input, d_state, _) = primals, tangents
    last, combined, (outputs, more_combined, more_before, wide) = _forward(plan, *primals)
    first = state[0][None]
    before = computed_once(jnp.concatenate([outputs[1:], first] if plan.reverse else [first, outputs[:-1]]))
    d_hidden = project(before, d.w_hh, weight_tangent) + d.b_hh
    d_projected = None if d.w_hr is None else project(wide, d.w_hr, weight_tangent)
    fixed = (weights.w_hh, weights.w_hr), _Record((combined, *more_combined), (before, *more_before), live)
    sources = d_state, plan.cell.combine(d_from_input + d.b_ih, d_hidden), d_projected
    forward, backward = (partial(each, plan) for each in (_push_tangents, _pull_gradients))
    return (outputs, last), linear_map(forward, backward, fixed, sources)


def _push_tangents(plan: _Plan, fixed: Any, sources: Any) -> tuple[Array, State]:
    """Linear in `sources`. Recomputing the gates costs less than storing their derivatives."""
    cell, ((w_hh, w_hr), records) = plan.cell, fixed

    @partial(jax.checkpoint, prevent_cse=False)
    def step(d_state: State, item: Any) -> tuple[State, Array]:
        record, d_combined, d_projected = item
        d_hidden = project(d_state[0], w_hh)
        d_combined = jax.tree.map(jnp.add, d_combined, cell.combine(jnp.zeros_like(d_hidden), d_hidden))
        primals = _sliced((record.combined, record.before))
        d_wide, *d_rest = jax.jvp(cell.update, primals, (d_combined, d_state))[1]
        d_new = d_wide if w_hr is None else project(d_wide, w_hr) + d_projected
        d_state = _held(record.live, (computed_once(d_new), *d_rest), d_state)
        return d_state, d_state[0]

    d_first, *d_inputs = sources
    return lax.scan(step, d_first, (records, *d_inputs), reverse=plan.reverse)[::-1]


def _pull_gradients(plan: _Plan, fixed: Any, gradients: tuple[Array, State]) -> Any:
    """The transpose of `_push_tangents`. The gradient of a step's `combined` takes its place."""
    cell, (matrices, records), (g_outputs, g_last) = plan.cell, fixed, gradients

    def step(matrices: Any, g_state: State, combined: State, item: Any) -> Any:
        (w_hh, w_hr), (before, live, g_output) = matrices, item
        combined, memory, g_hidden = _sliced((combined, before[1:], g_state[0] + g_output))
        g_state = (g_hidden, *g_state[1:])
        g_narrow, *g_rest = _held(live, g_state, jax.tree.map(jnp.zeros_like, g_state))
        g_wide = g_narrow if w_hr is None else _times(g_narrow, w_hr)
        _, pull, activations = jax.vjp(
            cell.activate, cell.blocks(combined), (before[0], *memory), has_aux=True
        )
        g_blocks, g_before = pull((g_wide, *g_rest))
        g_combined = cell.joined(g_blocks)
        g_product = g_combined[-1].astype(w_hh.dtype)
        through = _times(g_product, w_hh)
        g_before = _held(live, (g_before[0] + through, *g_before[1:]), g_state)
        scratch = g_product, through, combined, memory, g_hidden, g_narrow, g_wide, activations, g_blocks
        return g_before, g_combined, None if w_hr is None else g_narrow, (scratch, g_combined)

    items = records.before, records.live, g_outputs
    return scan_over(
        step, matrices, g_last, records.combined, items, reverse=not plan.reverse, concurrent=plan.lane
    )
