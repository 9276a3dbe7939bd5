"""The margin and likelihood losses against PyTorch, where its own samples in the catalogue do not reach."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn as fn
import funcnn.functional as F
from tests.data import ids, normal
from tests.oracle import Layer, assert_function_refused, compare_function, compare_layer, constant, in_both

X, Y, Z = (normal(3, 4, seed=seed) for seed in range(3))
SIGNS, WEIGHT = ids(3, 3, 4) - 1, constant(np.float32([0.5, 1, 0, 2]))
IDS, LISTS = np.array([1, 0, 3]), np.array([[3, 0, 3, -1], [-1, 1, 2, 2], [0, 1, 2, 3]])


def each_loss(F, x, y, z, signs, ids, lists, weight):
    each = {"reduction": "none"}
    return {
        "ranking": F.margin_ranking_loss(x, y[:1], signs, 1.0, **each),
        "hinge": F.hinge_embedding_loss(x, signs, **each),
        "cosine": F.cosine_embedding_loss(x + 0.1, y[:1] + 0.3, signs[:, 0], -0.2, **each),
        "triplet": F.triplet_margin_loss(x, y, z, 1.0, 1, 0.0, True, **each),
        "distance": F.triplet_margin_with_distance_loss(
            x, y, z, distance_function=lambda a, b: a * b, **each
        ),
        "soft": F.soft_margin_loss(x, signs[0], **each),
        "soft labels": F.multilabel_soft_margin_loss(x, y, weight, **each),
        "classes": F.multi_margin_loss(x, ids, **each),
        "squared": F.multi_margin_loss(x, ids, 2, 2.0, weight, **each),
        "lists": F.multilabel_margin_loss(x, lists, **each),
        "poisson": F.poisson_nll_loss(x * x, y * y + 0.5, False, True, eps=0.1, **each),
        "gaussian": F.gaussian_nll_loss(x, y, z[:, 0] ** 2, True, 0.3, **each),
        "one variance": F.gaussian_nll_loss(x, y[0], 2.0, **each),
    }


BOTH = in_both(each_loss)


@given(st.integers(0, 999), st.booleans())
def test_losses_match_pytorch_also_on_their_kinks(seed, whole):
    scores = [normal(3, 4, seed=seed + i) for i in range(3)]
    labels = ids(3, 3, 4, seed=seed) - 1, ids(4, 3, seed=seed), ids(5, 3, 4, seed=seed) - 1
    compare_function(BOTH, *(map(np.round, scores) if whole else scores), *labels, WEIGHT)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("multi_margin_loss", (X[0], IDS[:1])),
        ("multi_margin_loss", (np.array(X[0, 0]), np.array(0))),
        ("multilabel_margin_loss", (np.float32([1, -np.inf, -np.inf, 2]), LISTS[0])),
        ("cosine_embedding_loss", (0 * X[0], Y[0], np.array(1))),
    ],
    ids=["unbatched", "scalar", "masked classes", "zero vector"],
)
def test_corners_match_pytorch(name, args):
    compare_function(name, *args, reduction="none")


@pytest.mark.parametrize(
    "layer",
    [
        Layer("TripletMarginLoss", 2.0, 3.0, 0.1, True, reduction="sum"),
        Layer("TripletMarginWithDistanceLoss", margin=2.0, swap=True, reduction="none"),
        Layer("TripletMarginWithDistanceLoss", distance_function=Layer("Bilinear", 4, 4, 1)),
    ],
    ids=repr,
)
def test_triplet_modules_match_pytorch(layer):
    compare_layer(layer, X, Y, Z)


def test_a_triplet_module_can_be_called_outside_a_model():
    np.testing.assert_allclose(
        *jax.jit(lambda *xs: (fn.TripletMarginWithDistanceLoss()(*xs), F.triplet_margin_loss(*xs)))(X, Y, Z)
    )


def test_many_labels_need_no_array_of_all_pairs():
    compiled = jax.jit(jax.grad(F.multilabel_margin_loss)).lower(normal(2, 2000), ids(9, 2, 2000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2000**2


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("multi_margin_loss", (IDS + 1,), IndexError, r"in \[0, 4\), got 4"),
        ("multi_margin_loss", (IDS[[0, 2, 1]] - 1,), IndexError, "got -1"),
        ("multilabel_margin_loss", (LISTS + np.array([[0], [0], [1]]),), IndexError, "from -1 to 3, got 4"),
        ("gaussian_nll_loss", (Y, np.float32([1, 0, -2])), ValueError, "var of at least 0, got -2"),
    ],
)
def test_a_bad_value_raises_or_under_jit_gives_nan(name, args, error, message):
    with pytest.raises(error, match=message):
        getattr(F, name)(X, *args)
    losses = jax.jit(getattr(F, name), static_argnames="reduction")(X, *args, reduction="none")
    assert np.isnan(np.reshape(losses, (3, -1))).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("margin_ranking_loss", (X, Y, SIGNS[0]), "same number of dimensions"),
        ("hinge_embedding_loss", (X, SIGNS.T), "broadcast"),
        ("cosine_embedding_loss", (X, Y, SIGNS), r"target of \(N,\)"),
        ("cosine_embedding_loss", (X, Y, SIGNS[0]), "broadcast"),
        ("triplet_margin_loss", (X, Y, Z, 0.0), "positive margin"),
        ("triplet_margin_loss", (X, Y, Z[0]), "same number of dimensions"),
        ("soft_margin_loss", (X[0], SIGNS), "to the input's shape"),
        ("multi_margin_loss", (X, IDS, 3), "1 or 2"),
        ("multi_margin_loss", (X, IDS[:2]), r"shape \(3,\)"),
        ("multi_margin_loss", (X, IDS, 1, 1.0, WEIGHT[:3]), "one weight for each class"),
        ("multi_margin_loss", (X[None], IDS), r"\(N, C\)"),
        ("multilabel_margin_loss", (X, IDS), "padded with -1"),
        ("multilabel_margin_loss", (X, np.float32(LISTS)), "integer class ids"),
        ("gaussian_nll_loss", (X, Y, Z[0] ** 2), "var of the input's shape"),
        ("gaussian_nll_loss", (X, Y, -1.0), "at least 0"),
    ],
)
def test_refuses_what_pytorch_refuses(name, args, message):
    assert_function_refused(name, *args, match=message)
