"""Embeddings, attention and recurrent layers."""

import numpy as np

import funcnn as fn
from tests.catalogue.row import Row
from tests.data import normal

X, MEMORY, STEP = normal(2, 3, 4), normal(2, 5, 4, seed=1), normal(2, 4)
PADDING = np.array([[False, False, True], [False, False, False]])
SIZES = {
    "d_model": 4,
    "nhead": 2,
    "dim_feedforward": 3,
    "batch_first": True,
    "norm_first": True,
    "dropout": 0.0,
}
ENCODER, DECODER = fn.TransformerEncoderLayer(**SIZES), fn.TransformerDecoderLayer(**SIZES)


class Mixer(fn.Module):
    """Stands in for a stack's layer. The real ones have rows of their own, and take long to compile."""

    def __init__(self):
        self.linear = fn.Linear(4, 4)

    def forward(self, x, *memory, **masks):
        return self.linear(x) + sum(part.mean(1, keepdims=True) for part in memory)


STACKS = {
    "custom_encoder": fn.TransformerEncoder(Mixer(), 2),
    "custom_decoder": fn.TransformerDecoder(Mixer(), 2),
}
ROWS = [
    Row(fn.Embedding(5, 3), np.array([[0, 4, 4], [1, 2, 0]])),
    Row(fn.EmbeddingBag(5, 3, padding_idx=0), np.array([[0, 4, 4], [1, 2, 3]]), label="equal"),
    Row(fn.EmbeddingBag(5, 3, mode="max"), np.array([0, 4, 4, 1]), np.array([0, 1, 1]), label="ragged"),
    Row(fn.RotaryEmbedding(4), X),
    Row(fn.MultiheadAttention(4, 2, 0.2, add_bias_kv=True, batch_first=True), X, MEMORY, MEMORY, train=True),
    Row(ENCODER, X, src_key_padding_mask=PADDING),
    Row(DECODER, X, MEMORY),
    Row(STACKS["custom_encoder"], X),
    Row(STACKS["custom_decoder"], X, MEMORY),
    Row(fn.Transformer(4, **STACKS), MEMORY, X),
    Row(fn.RNNCell(4, 3), STEP),
    Row(fn.GRUCell(4, 3), STEP, normal(2, 3)),
    Row(fn.LSTMCell(4, 3), STEP, (normal(2, 3), normal(2, 3, seed=1))),
    Row(fn.RNN(4, 3), X, batch_axis=1),
    Row(fn.GRU(4, 3), X, batch_axis=1),
    Row(fn.LSTM(4, 3, batch_first=True, proj_size=2), X, lengths=np.array([2, 3])),
]
