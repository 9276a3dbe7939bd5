"""Recurrent networks: one step of a cell, and layers of cells over a sequence."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.checks import check_values
from funcnn.core.precision import accumulator, floating, product_operands
from funcnn.functional._arguments import required_rng
from funcnn.functional.dropout import check_probability, dropout
from funcnn.functional.linear import check_features
from funcnn.ops import recurrence as ops
from funcnn.ops.linear import linear
from funcnn.ops.recurrence import GRU_CELL, LSTM_CELL, RNN_CELLS, Cell, State

Weights = Mapping[str, Array]
Layers = Sequence[Sequence[Weights]]


def rnn_cell(
    input: ArrayLike,
    hx: ArrayLike | None,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
    nonlinearity: str = "tanh",
) -> Array:
    """One step of an Elman network, from `(N, input_size)` and `(N, hidden_size)` to the new hidden state.

    `N` may be left out, and `hx=None` means zeros. `nonlinearity` is `"tanh"` or `"relu"`.
    """
    return _step(elman_cell(nonlinearity), input, hx, w_ih, w_hh, b_ih, b_hh)[0]


def gru_cell(
    input: ArrayLike,
    hx: ArrayLike | None,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
) -> Array:
    """One step of a GRU, shaped as `rnn_cell`. The weights' rows are the reset, update and new gates."""
    return _step(GRU_CELL, input, hx, w_ih, w_hh, b_ih, b_hh)[0]


def lstm_cell(
    input: ArrayLike,
    hx: tuple[ArrayLike, ArrayLike] | None,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
) -> tuple[Array, Array]:
    """One step of an LSTM, to the new `(h, c)`. The weights' rows are the input, forget, cell and output gates."""
    h, c = _step(LSTM_CELL, input, hx, w_ih, w_hh, b_ih, b_hh)
    return h, c


def rnn(
    input: ArrayLike, hx: ArrayLike | None, layers: Layers, *, nonlinearity: str = "tanh", **options: Any
) -> tuple[Array, Array]:
    """An Elman network over a sequence. Returns `(output, h_n)`; the arguments are those of `lstm`."""
    output, (h,) = _run(elman_cell(nonlinearity), input, hx, layers, **options)
    return output, h


def gru(input: ArrayLike, hx: ArrayLike | None, layers: Layers, **options: Any) -> tuple[Array, Array]:
    """A GRU over a sequence. Returns `(output, h_n)`; the arguments are those of `lstm`."""
    output, (h,) = _run(GRU_CELL, input, hx, layers, **options)
    return output, h


def lstm(
    input: ArrayLike, hx: tuple[ArrayLike, ArrayLike] | None, layers: Layers, **options: Any
) -> tuple[Array, tuple[Array, Array]]:
    """An LSTM over a sequence. Returns `(output, (h_n, c_n))`.

    Args:
        input: `(T, N, input_size)` or `(T, input_size)`.
        hx: The first `(h, c)`, each `(layers * directions, N, size)`, or None for zeros.
        layers: For each layer, one mapping for the forward direction and optionally one for the reverse. A
            mapping holds `weight_ih` and `weight_hh`, and may hold `bias_ih`, `bias_hh` and `weight_hr`.
        **options: `batch_first=False`; `lengths=None`, as the `LSTM` layer takes it; and `dropout_p=0.0`, the
            dropout between layers, with its key `rng`.
    """
    output, (h, c) = _run(LSTM_CELL, input, hx, layers, **options)
    return output, (h, c)


def elman_cell(nonlinearity: str) -> Cell:
    """The cell for `"tanh"` or `"relu"`."""
    if nonlinearity not in RNN_CELLS:
        raise ValueError(f'expected the nonlinearity "tanh" or "relu", got {nonlinearity!r}.')
    return RNN_CELLS[nonlinearity]


def _step(
    cell: Cell, input: ArrayLike, hx: Any, w_ih: Array, w_hh: Array, b_ih: Array | None, b_hh: Array | None
) -> State:
    x, w_ih, w_hh = product_operands(input=input, w_ih=w_ih, w_hh=w_hh)
    if x.ndim not in (1, 2):
        raise ValueError(f"expected an input of shape (N, input_size) or (input_size,), got {x.shape}.")
    check_features(x, w_ih.shape[1])
    state = _first_state(cell, hx, [(*x.shape[:-1], w_hh.shape[1])] * len(cell.states), x.dtype)
    combined = cell.combine(_affine(x, w_ih, b_ih), _affine(state[0], w_hh, b_hh))
    return tuple(part.astype(x.dtype) for part in cell.update(combined, state))


def _run(
    cell: Cell,
    input: ArrayLike,
    hx: Any,
    layers: Layers,
    *,
    batch_first: bool = False,
    lengths: ArrayLike | None = None,
    dropout_p: float = 0.0,
    rng: Array | None = None,
) -> tuple[Array, State]:
    passes = [weights for layer in layers for weights in layer]
    x, _ = product_operands(input=input, weight_ih=passes[0]["weight_ih"])
    batched = x.ndim == 3
    if x.ndim not in (2, 3) or x.shape[batched and batch_first] == 0:
        layout = "(N, T, input_size)" if batch_first else "(T, N, input_size)"
        raise ValueError(
            f"expected an input of shape {layout} or (T, input_size) with T above 0, got {x.shape}."
        )
    check_probability(dropout_p)
    rows, size = passes[0]["weight_hh"].shape
    check_features(x, passes[0]["weight_ih"].shape[1])
    x = x.swapaxes(0, 1) if batched and batch_first else x

    shapes = [(len(passes), *x.shape[1:-1], width) for width in (size, rows // cell.gates)]
    first = _first_state(cell, hx, shapes[: len(cell.states)], x.dtype)
    live = None
    if lengths is not None:
        x, live = _padded(x, lengths)

    states: list[State] = []
    for depth, layer in enumerate(layers):
        if depth and dropout_p:
            x = dropout(
                x, dropout_p, rng=jax.random.fold_in(required_rng(rng, "dropout_p", "dropout_p=0"), depth)
            )
        outputs = []
        for reverse, weights in enumerate(layer):
            state = tuple(part[len(states)] for part in first)
            output, last = _pass(cell, bool(reverse), x, state, weights, live)
            outputs.append(output)
            states.append(last)
        x = jnp.concatenate(outputs, axis=-1)
    final = tuple(jnp.stack(parts).astype(x.dtype) for parts in zip(*states, strict=True))
    return x.swapaxes(0, 1) if batched and batch_first else x, final


def _pass(
    cell: Cell, reverse: bool, x: Array, state: State, weights: Weights, live: Array | None
) -> tuple[Array, State]:
    """One direction of one layer."""
    zeros = np.zeros(len(weights["weight_hh"]))
    b_ih, b_hh = (jnp.asarray(weights.get(name, zeros), state[0].dtype) for name in ("bias_ih", "bias_hh"))
    w_ih, w_hh = (jnp.asarray(weights[name], x.dtype) for name in ("weight_ih", "weight_hh"))
    w_hr = jnp.asarray(weights["weight_hr"], x.dtype) if "weight_hr" in weights else None
    arrays = ops.Weights(w_ih, b_ih, w_hh, b_hh, w_hr)
    outputs, last = ops.recur(arrays, x, state, live, cell=cell, reverse=reverse)
    return (outputs if live is None else jnp.where(live, outputs, 0)).astype(x.dtype), last


def _affine(x: Array, weight: Array, bias: Array | None) -> Array:
    y = linear(x.astype(weight.dtype), weight, None, dtype=accumulator(weight.dtype))
    return y if bias is None else y + jnp.asarray(bias, y.dtype)


def _first_state(cell: Cell, hx: Any, shapes: Sequence[tuple[int, ...]], dtype: jnp.dtype) -> State:
    """The state in at least float32, so that rounding does not build up over the steps."""
    if hx is None:
        return tuple(jnp.zeros(shape, accumulator(dtype)) for shape in shapes)
    paired = isinstance(hx, tuple | list)
    given = hx if paired else [hx]
    if len(given) != len(shapes) or paired != (len(shapes) > 1):
        expected = "a pair (h, c)" if len(shapes) > 1 else "one array"
        raise TypeError(
            f"expected hx to be {expected}, got {f'{len(given)} items' if paired else 'one array'}."
        )
    for name, part, shape in zip(cell.states, given, shapes, strict=True):
        if jnp.shape(part) != shape:
            raise ValueError(f"expected the state {name} to have shape {shape}, got {jnp.shape(part)}.")
    return tuple(floating(part, "state").astype(accumulator(dtype)) for part in given)


def _padded(x: Array, lengths: ArrayLike) -> tuple[Array, Array]:
    """`x` with zeros in its padding, which may have held anything, and a mask of the steps that count."""
    steps = len(x)
    counts = lengths if isinstance(lengths, Array) else np.asarray(lengths)
    if not jnp.issubdtype(counts.dtype, jnp.integer):
        raise TypeError(
            f"expected integer lengths, got {counts.dtype}. Convert them with .astype(jnp.int32)."
        )
    if counts.shape != x.shape[1:-1]:
        raise ValueError(f"expected lengths of shape {x.shape[1:-1]}, one a sequence, got {counts.shape}.")
    wrong = (counts < 1) | (counts > steps)
    check_values(counts, wrong, ValueError, f"expected lengths from 1 to {steps}, the input's, got {{}}.")
    wrong = jnp.expand_dims(wrong, -1)
    live = wrong | (jax.lax.broadcasted_iota(jnp.int32, (*x.shape[:-1], 1), 0) < jnp.expand_dims(counts, -1))
    return jnp.where(wrong, jnp.nan, jnp.where(live, x, 0)), live
