"""The loss of connectionist temporal classification, against PyTorch."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn.functional as F
from tests.data import ids, normal
from tests.oracle import assert_function_refused, compare_function, in_both

X = normal(6, 4, 3)
TARGETS = np.array([[1, 1, 2], [2, -100, 9], [1, 2, 1], [2, 2, 2]])
STEPS, LENGTHS = np.array([6, 2, 0, 5]), np.array([3, 1, 0, 3])
JOINED = np.array([1, 1, 2, 2, 2, 2, 2])
losses = jax.jit(lambda *args: F.ctc_loss(*args, reduction="none", zero_infinity=True))


@given(st.integers(0, 999), st.booleans())
def test_any_lengths_match_pytorch_also_where_nothing_aligns(seed, zero_infinity):
    steps, lengths, targets = ids(7, 4, seed=seed), ids(4, 4, seed=seed + 1), ids(2, 4, 3, seed=seed) + 1
    # These are no log-probabilities, so the term that a log_softmax would cancel is compared too.
    compare_function("ctc_loss", X, targets, steps, lengths, reduction="none", zero_infinity=zero_infinity)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((X, JOINED, STEPS, LENGTHS), {}),
        ((X[:, 0], JOINED[:3] - 1, np.array(5), np.array(3)), {"blank": 2, "reduction": "none"}),
        ((X[:2, :2], JOINED[:4], np.array([2, 2]), np.array([3, 1])), {"zero_infinity": True}),
        ((X, JOINED[:0], (6, 2, 0, 5), (0, 0, 0, 0)), {"reduction": "sum"}),
    ],
    ids=["joined", "unbatched", "more labels than steps", "no labels"],
)
def test_corners_match_pytorch(args, options):
    compare_function("ctc_loss", *args, **options)


def test_a_long_input_keeps_its_accuracy():
    def loss(F, x, *rest):
        return F.ctc_loss(F.log_softmax(x, -1), *rest, reduction="sum")

    args = 3 * normal(400, 2, 9), ids(8, 2, 60) + 1, (400, 300), (60, 40)
    compare_function(in_both(loss), *args, double=True)


def test_every_derivative_is_that_of_one_function():
    def loss(x):
        return F.ctc_loss(x, TARGETS, STEPS, LENGTHS)

    @jax.jit
    def slopes(x, change):
        return [jax.jvp(f, (x,), (change,))[1] for f in (loss, lambda x: jax.value_and_grad(loss)(x)[0])]

    with jax.enable_x64(True):
        x, change = np.float64(X), np.float64(normal(6, 4, 3, seed=1))
        np.testing.assert_allclose(*slopes(x, change))
        # Behind a log_softmax they are the true ones.
        gradient = jax.grad(lambda x: loss(F.log_softmax(x, -1)))
        second = jax.jit(lambda x: jax.jvp(gradient, (x,), (change,)))
        difference = (second(x + 1e-5 * change)[0] - second(x - 1e-5 * change)[0]) / 2e-5
        np.testing.assert_allclose(second(x)[1], difference, atol=1e-8)


def test_padding_of_any_kind_changes_nothing():
    expected = losses(X, TARGETS, STEPS, LENGTHS)
    x = np.where((np.arange(6)[:, None] < STEPS)[..., None], X, np.nan)
    padded = np.float32(np.pad(JOINED, (0, 3), constant_values=-1))
    np.testing.assert_allclose(losses(x, padded, tuple(STEPS), LENGTHS), expected, rtol=1e-6)
    assert np.isfinite(jax.jit(jax.grad(F.ctc_loss))(x, TARGETS, STEPS, LENGTHS)).all()


def changed(array, value):
    return np.concatenate([np.full_like(array[:1], value), array[1:]])


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((changed(TARGETS, 3), STEPS, LENGTHS), IndexError, "targets from 0 to 2, got 3"),
        ((changed(JOINED, -1), STEPS, LENGTHS), IndexError, "targets from 0 to 2, got -1"),
        ((TARGETS, changed(STEPS, 7), LENGTHS), ValueError, "input_lengths from 0 to 6, got 7"),
        ((TARGETS, STEPS, changed(LENGTHS, 4)), ValueError, "target_lengths from 0 to 3, got 4"),
        ((TARGETS, STEPS, changed(LENGTHS, -1)), ValueError, "got -1"),
        ((JOINED, STEPS, changed(LENGTHS, 4)), ValueError, "add up .* got 8"),
        ((JOINED, STEPS, changed(LENGTHS, 2)), ValueError, "add up .* got 6"),
    ],
)
def test_a_bad_label_or_length_raises_or_under_jit_gives_nan(args, error, message):
    with pytest.raises(error, match=message):
        F.ctc_loss(X, *args)
    assert np.isnan(losses(X, *args)[0])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X.swapaxes(0, 1), TARGETS, STEPS, LENGTHS), "batch looks first"),
        ((X, TARGETS[:3], STEPS, LENGTHS), r"targets of shape \(4, S\)"),
        ((X, TARGETS, np.float32(STEPS), LENGTHS), "integer input_lengths"),
        ((X, TARGETS, STEPS, LENGTHS, 3), r"blank in \[0, 3\)"),
        ((X[None], TARGETS, STEPS, LENGTHS), r"\(T, N, C\)"),
    ],
)
def test_refuses_what_pytorch_refuses(args, message):
    assert_function_refused("ctc_loss", *args, match=message)
