"""Recurrent layers, their cells, and packed sequences, whose lengths must be known while tracing."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.context import next_key
from funcnn.interop.torch_import.operators.bridge import through_jax
from funcnn.interop.torch_import.registry import aten, rewrite, rule


def _layers(function: Callable[..., Any], x: Array, state: Any, weights: list[Array], *options: Any) -> Any:
    has_biases, depth, dropout, train, bidirectional, batch_first, lengths = options
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * has_biases, "weight_hr"]
    names, given = names[: len(weights) // (depth * (1 + bidirectional))], iter(weights)
    layers = [[dict(zip(names, given, strict=False)) for _ in range(1 + bidirectional)] for _ in range(depth)]
    drops = {"dropout_p": dropout, "rng": next_key()} if train and dropout and depth > 1 else {}
    return tuple(
        jax.tree.leaves(function(x, state, layers, batch_first=batch_first, lengths=lengths, **drops))
    )


def _whole(function: Callable[..., Any], *args: Any) -> Any:
    return through_jax(partial(_layers, function), *args, None)


def _live(batch_sizes: Tensor) -> Tensor:
    """Which sequences each step holds."""
    counts = torch.tensor(batch_sizes.tolist())
    return torch.arange(int(counts[0])) < counts[:, None]


def _unpacked(data: Tensor, live: Tensor, padding: float = 0) -> Tensor:
    return data.new_full((*live.shape, *data.shape[1:]), padding).index_put(live.nonzero().unbind(1), data)


def _packed(function: Callable[..., Any], data: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    live = _live(batch_sizes)
    output, *state = through_jax(partial(_layers, function), _unpacked(data, live), *args, False, live.sum(0))
    return output[live], *state


for _name, _function, _cell in (
    ("lstm", F.lstm, F.lstm_cell),
    ("gru", F.gru, F.gru_cell),
    ("rnn_tanh", F.rnn, F.rnn_cell),
    ("rnn_relu", partial(F.rnn, nonlinearity="relu"), partial(F.rnn_cell, nonlinearity="relu")),
):
    # Not rules, since the meta device would run every step.
    rewrite(getattr(aten, _name).input)(partial(_whole, _function))
    rewrite(getattr(aten, _name).data)(partial(_packed, _function))
    rule(getattr(aten, f"{_name}_cell"))(_cell)


@rewrite(aten._pack_padded_sequence.default)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x, counts = x.transpose(0, 1) if batch_first else x, lengths.tolist()
    if counts[-1] < 1 or counts[0] > len(x) or any(a < b for a, b in itertools.pairwise(counts)):
        raise ValueError(f"expected lengths from {len(x)} down to 1, longest first, got {counts}.")
    live = torch.arange(counts[0])[:, None] < torch.tensor(counts)
    return x[: counts[0]][live], live.sum(1)


@rewrite(aten._pad_packed_sequence)
def unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, steps: int) -> Any:
    live = _live(batch_sizes)
    live = torch.nn.functional.pad(live, (0, 0, 0, max(steps - len(live), 0)))
    x = _unpacked(data, live, padding)
    return x.transpose(0, 1) if batch_first else x, live.sum(0)
