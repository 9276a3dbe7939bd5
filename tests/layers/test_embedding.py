"""Embedding and EmbeddingBag against PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data import normal
from tests.oracle import Layer, assert_layer_refused, compare_function, compare_layer, in_both


def ids(shape, count):
    return np.asarray(np.random.default_rng(0).integers(count, size=shape))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3), (2, 3, 1, 2), (4, 0)])
def test_is_exact_for_ids_of_any_rank(shape):
    compare_layer(Layer("Embedding", 5, 3), ids(shape, 5), tol=0)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(-5, 4), st.lists(st.integers(0, 4), max_size=3))
def test_padding_idx_matches_pytorch(count, size, padding_idx, shape):
    compare_layer(Layer("Embedding", count, size, padding_idx), ids(shape, count), tol=0, may_refuse=True)


@pytest.mark.parametrize(
    ("bad", "message"),
    [([0, 5], r"\[0, 5\), got 5"), ([-1], "got -1"), ([1.0], "integer ids"), ([True], "integer ids")],
)
def test_refuses_what_pytorch_refuses(bad, message):
    assert_layer_refused(Layer("Embedding", 5, 3), np.array(bad), match=message)


def each_bag(F, table, words, offsets, factors):
    results = []
    for mode in ("sum", "mean", "max"):
        options = {"mode": mode, "padding_idx": -2, "per_sample_weights": factors if mode == "sum" else None}
        results.append(F.embedding_bag(words, table, offsets, **options))
    return results


@given(
    st.lists(st.integers(0, 3), min_size=8, max_size=8), st.lists(st.integers(0, 8), min_size=3, max_size=3)
)
def test_bags_match_pytorch_with_ties_padding_and_empty_bags(words, starts):
    compare_function(
        in_both(each_bag), np.round(normal(4, 5)), np.array(words), np.sort([0, *starts]), normal(8)
    )


@pytest.mark.parametrize(
    ("words", "offsets"),
    [
        (np.array([[2, 2, 2], [3, 2, 0], [1, 0, 1]]), None),
        (ids(0, 4), np.array([0, 0])),
        (ids(0, 4), ids(0, 4)),
    ],
    ids=["equal bags", "no ids", "no bags"],
)
def test_other_bags_match_pytorch(words, offsets):
    grad_tol = 1e-5 if words.size else None
    compare_function(
        in_both(each_bag), np.round(normal(4, 5)), words, offsets, normal(*words.shape), grad_tol=grad_tol
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_bag_layer_matches_pytorch(mode):
    layer = Layer("EmbeddingBag", 5, 3, mode=mode, include_last_offset=True)
    compare_layer(layer, ids(6, 5), np.array([0, 2, 2, 6]), normal(6) if mode == "sum" else None)


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({"mode": "min"}, ([[0]],), "mode among"),
        ({"padding_idx": 5}, ([[0]],), "padding_idx"),
        ({}, ([[0, 5]],), r"\[0, 5\), got 5"),
        ({}, ([0, 1],), "and no offsets"),
        ({}, ([[0, 1]], [0]), "and offsets"),
        ({}, ([0, 1], [[0]]), "offsets of shape"),
        ({}, ([0, 1], [1]), "start at 0.* got 1"),
        ({}, ([0, 1], [0, 3]), "at most 2.* got 3"),
        ({}, ([0, 1], [0], [1.0, 2.0]), 'mode="sum"'),
        ({"mode": "sum"}, ([0, 1], [0], [1.0]), "input's shape"),
    ],
)
def test_bags_refuse_what_pytorch_refuses(options, args, message):
    assert_layer_refused(Layer("EmbeddingBag", 5, 3, **options), *map(np.array, args), match=message)
