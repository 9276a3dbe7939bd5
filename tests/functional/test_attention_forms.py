"""Blocked attention against the plain formula, and what they cost."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import funcnn.functional as F
from tests.data import normal
from tests.forms import abstract, assert_same, collectives, gradient, scratch_bytes

causal = partial(F.scaled_dot_product_attention, is_causal=True)


def plain(q, k, v, bias=0.0, is_causal=True):
    scores = q @ k.mT / q.shape[-1] ** 0.5 + bias
    return jax.nn.softmax(scores, where=jnp.tri(*scores.shape[-2:], dtype=bool) | (not is_causal)) @ v


def inputs(length, keys, size=2, dtype=np.float32):
    return [
        normal(1, 2, steps, size, seed=seed).astype(dtype) for seed, steps in enumerate((length, keys, keys))
    ]


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(1, 800), st.integers(1, 800), st.booleans(), st.booleans())
def test_any_lengths_equal_the_plain_form(length, keys, is_causal, by_query):
    forms = (partial(form, is_causal=is_causal) for form in (F.scaled_dot_product_attention, plain))
    assert_same("grad", *forms, *inputs(length, keys), normal(length if by_query else 1, keys))


@pytest.mark.parametrize("length", [200, 640])
def test_dropout_scales_the_weights_that_it_keeps_and_is_the_same_backward(length):
    def weights(v):
        zeros = jnp.zeros((length, 1))
        return F.scaled_dot_product_attention(zeros, zeros, v, dropout_p=0.25, rng=jax.random.key(0))

    eye = np.eye(length, dtype=np.float32)
    forward, backward = jax.device_get(jax.jit(lambda: (weights(eye), jax.vjp(weights, eye)[1](eye)[0]))())
    np.testing.assert_allclose(np.unique(forward * length), [0, 1 / 0.75], rtol=1e-5)
    np.testing.assert_allclose(backward.T, forward, rtol=1e-5)
    assert abs((forward == 0).mean() - 0.25) < 0.01
    assert len(np.unique(forward, axis=0)) == length


@pytest.mark.parametrize("length", [20, 200, 800])
def test_grouped_queries_equal_repeated_keys(length):
    def repeated(q, k, v):
        return plain(q, *(jnp.repeat(x, 3, axis=1) for x in (k, v)))

    _, k, v = inputs(length, length)
    assert_same("grad", partial(causal, enable_gqa=True), repeated, normal(1, 6, length, 2), k, v)


def test_dropout_needs_a_key():
    with pytest.raises(ValueError, match="rng="):
        F.scaled_dot_product_attention(*inputs(2, 2), dropout_p=0.1)


def test_scale_may_be_learned():
    def scaled(q, k, v, scale):
        return causal(q, k, v, scale=scale / 2**0.5)

    assert_same("grad", scaled, lambda q, k, v, scale: plain(q * scale, k, v), *inputs(3, 3), np.float32(0.3))


def test_memory_grows_linearly_with_the_length():
    def attend(padding, *arrays):
        return gradient(partial(F.scaled_dot_product_attention, attn_mask=padding, is_causal=True))(*arrays)

    short, long = (
        scratch_bytes(attend, abstract(length, dtype=bool), *[abstract(1, 2, length, 16)] * 3)
        for length in (2048, 20480)
    )
    assert long < 11 * short


@pytest.mark.parametrize("length", [256, 1024])
def test_sharded_batches_and_heads_stay_on_their_devices(length):
    q, kv = (abstract(2, heads, length, 4, spec=("data", "model")) for heads in (4, 2))
    assert collectives(gradient(partial(causal, enable_gqa=True)), q, kv, kv) == set()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_without_cudnn_accelerators_get_six_bare_products(platform):
    traced = jax.jit(gradient(causal)).trace(*[abstract(2, 4, 512, 16)] * 3)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.dot_general") == 6
    assert "barrier" not in text and "while" not in text
