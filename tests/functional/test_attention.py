"""Scaled dot-product attention against PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn.functional as F
from tests.data import normal
from tests.oracle import assert_function_refused, compare_function, torch

pytestmark = pytest.mark.optimized

NAME = "scaled_dot_product_attention"
X = normal(2, 4, 3, 8)


@st.composite
def masks(draw, scores):
    """A boolean or additive mask that broadcasts to `scores`, often with fully masked rows."""
    shape = [size if draw(st.booleans()) else 1 for size in scores[draw(st.integers(0, len(scores) - 2)) :]]
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    visible = (rng.random(shape) < 0.7) & (rng.random((*shape[:-1], 1)) < 0.7)
    return visible if draw(st.booleans()) else np.where(visible, normal(*shape), -np.inf).astype(np.float32)


@given(st.data(), st.sampled_from([(), (3,), (2, 4), (2, 1, 2)]), *[st.integers(1, 6)] * 4)
def test_matches_pytorch(data, batch, length, keys, size, value_size):
    options = {"scale": data.draw(st.sampled_from([None, 0.0, 2.0])), "enable_gqa": data.draw(st.booleans())}
    heads = [(*batch[:-1], data.draw(st.sampled_from([batch[-1], 1, 2]))) if batch else () for _ in range(2)]
    q, k, v = (
        normal(*batch, length, size),
        normal(*heads[0], keys, size, seed=1),
        normal(*heads[1], keys, value_size),
    )
    q, k = data.draw(
        st.sampled_from([(q, k), (np.round(q), np.round(k)), (0 * q, k), (q, k + 30), (30 * q, k)])
    )
    if data.draw(st.booleans()):
        options["is_causal"] = data.draw(st.booleans())
    else:
        options["attn_mask"] = data.draw(masks((*batch, length, keys)))
    compare_function(NAME, q, k, v, tol=1e-4, double=True, may_refuse=True, **options)


@pytest.mark.parametrize(
    ("length", "keys", "causal", "mask"),
    [
        (300, 300, True, None),
        (300, 140, True, None),
        (1100, 1100, True, None),
        (600, 700, False, normal(600, 700)),
        (640, 520, False, normal(2, 1, 1, 520) > 0),
        (3, 0, False, None),
        (0, 3, True, None),
    ],
    ids=[
        "spans",
        "fewer keys",
        "long causal",
        "long with a bias",
        "long with padding",
        "no keys",
        "no queries",
    ],
)
def test_blocks_match_pytorch(length, keys, causal, mask):
    q, k, v = normal(2, 2, length, 4), normal(2, 1, keys, 4, seed=1), normal(2, 1, keys, 4, seed=2)
    compare_function(NAME, q, k, v, mask, is_causal=causal, enable_gqa=True)


def test_a_mask_and_is_causal_both_apply():
    def reference(q, k, v, mask, is_causal):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask & torch.ones(3, 3).tril().bool()
        )

    padding = np.array([[False, True, True], [True, True, False]])[:, None, None]
    compare_function((F.scaled_dot_product_attention, reference), X, X + 1, X - 1, padding, is_causal=True)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((X, X[..., :4], X), {}, "expected shapes"),
        ((X[0], X[0], X[0, :, :2]), {}, "expected shapes"),
        ((X[0, 0, 0],) * 3, {}, "expected shapes"),
        ((X, X[:, :2], X[:, :2]), {}, "enable_gqa=True"),
        ((X, X[:, :3], X[:, :3]), {"enable_gqa": True}, "divide"),
        ((X, X, X, np.ones((3, 3), int)), {}, "boolean or floating-point"),
        ((X, X, X, np.ones((2, 3), bool)), {}, "padding mask"),
        ((X, X, X), {"dropout_p": 1.5}, "probability"),
        ((X.astype(int),) * 3, {}, "floating-point query"),
    ],
)
def test_refuses_what_pytorch_refuses(args, options, message):
    assert_function_refused(NAME, *args, match=message, **options)
