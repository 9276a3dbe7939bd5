from functools import partial

import numpy as np

import funcnn.functional as F
from tests.kernels.row import Row

NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
GATES = {"rnn": 1, "gru": 3, "lstm": 4}
branch = partial(Row, every_transform=False)


def case(kind, batch, size, steps=2, options=False):
    """A function and its shapes. The options are a first state, two directions, lengths and an LSTM's projection."""
    rows, narrow = GATES[kind] * size, size - (options and kind == "lstm")
    shapes = [(rows, 2), (rows, narrow), (rows,), (rows,), (narrow, size)][: 4 + (narrow < size)]
    states = [(2, batch, narrow), (2, batch, size)][: options * (1 + (kind == "lstm"))]

    def run(x, *arrays):
        weights = {name: w / size**0.5 for name, w in zip(NAMES, arrays[: len(shapes)], strict=False)}
        if not options:
            return getattr(F, kind)(x, None, [[weights]], batch_first=True)
        hx, lengths = arrays[-2:] if kind == "lstm" else arrays[-1], np.arange(batch) % steps + 1
        return getattr(F, kind)(x, hx, [[weights] * 2], batch_first=True, lengths=lengths)

    return run, [(batch, steps, 2), *shapes, *states]


ROWS = [
    Row("lstm", *case("lstm", 2, 3)),
    branch("lstm with every option", *case("lstm", 3, 3, 3, options=True)),
    branch("gru with every option, large batch", *case("gru", 65, 3, 3, options=True)),
    Row("rnn in lanes", *case("rnn", 32, 128)),
    branch("lstm in lanes with every option", *case("lstm", 16, 96, 3, options=True)),
    branch("gru in lanes, one step", *case("gru", 16, 112, 1)),
    branch("lstm in lanes, half", *case("lstm", 16, 96), dtype="bfloat16", tol=0.03),
]
