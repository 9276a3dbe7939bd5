"""Packed documents, windows, soft caps and offsets against PyTorch with dense masks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.attention import CASES, attend, dense_mask, operands, with_gradients
from tests.data import normal
from tests.forms import abstract, assert_same_values, gradient, plain, scratch_bytes
from tests.oracle import torch


def pytorch(arrays, g, options):
    q, k, v = leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    mask = torch.tensor(dense_mask(q.shape[2], k.shape[2], **options))
    if cap := options.get("softcap"):
        # PyTorch has no soft cap, so the difference that it makes goes in as a bias.
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / q.shape[-1] ** 0.5
        mask = (cap * torch.tanh(scores / cap) - scores).masked_fill(~mask, -torch.inf)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return [x.detach().numpy() for x in (y, *torch.autograd.grad(y, leaves, torch.tensor(g).double()))]


LONG = "left padding and holes", "window on both sides", "later tokens of a cache", "all at once"


@pytest.mark.parametrize(
    ("name", "length"), [*((name, 23) for name in CASES), *((name, 531) for name in LONG)]
)
def test_matches_pytorch_with_a_dense_mask(name, length):
    arrays, g, options = operands(name, length)
    run = with_gradients(partial(attend, **options))
    expected = pytorch(arrays, g, options)
    for actual in jax.jit(lambda *args: (run(*args), plain(run)(*args)))(g, *arrays):
        assert_same_values(actual, expected, 2e-5)


def test_a_cache_gives_the_rows_of_the_whole_sequence():
    q, k, v = (normal(2, 2, 40, 4, seed=seed) for seed in range(3))
    windowed = partial(attend, is_causal=True, window=5)
    step = jax.jit(lambda at: windowed(jax.lax.dynamic_slice_in_dim(q, at, 2, 2), k, v, query_offset=at))
    assert_same_values(np.concatenate([step(at) for at in range(0, 40, 2)], 2), windowed(q, k, v))


def test_a_long_row_that_a_finite_bias_hides_is_the_mean_of_the_values():
    arrays, g, _ = operands("causal", 531)
    bias = np.where(np.arange(531)[:, None] % 2, np.finfo(np.float32).min, 0).astype(np.float32)
    run = with_gradients(partial(attend, attn_mask=bias))
    actual, expected = jax.jit(lambda *args: (run(*args), plain(run)(*args)))(g, *arrays)
    assert_same_values(actual, expected)
    assert_same_values(actual[0][:, ::2, 1], arrays[2].mean(2))


def everything(ids, padding, *arrays, window=None):
    options = {"segment_ids": ids, "window": window, "softcap": 30.0, "is_causal": True}
    return gradient(partial(attend, attn_mask=padding, **options))(*arrays)


def long_operands(length):
    masks = abstract(1, length, dtype=jnp.int32), abstract(1, 1, 1, length, dtype=bool)
    return *masks, *(abstract(1, heads, length, 16) for heads in (4, 2, 2))


def test_no_mask_is_as_large_as_the_scores():
    length = 32768
    assert scratch_bytes(partial(everything, window=4096), *long_operands(length)) < length**2 / 16


def test_the_program_does_not_grow_with_the_length():
    short, long = (jax.jit(everything).lower(*long_operands(n)).as_text().count("\n") for n in (2048, 65536))
    assert long <= short


@pytest.mark.parametrize("reference", [False, True])
def test_values_far_outside_a_window_are_never_read(reference):
    q, k, v = (normal(1, 1, 2048, 2, seed=seed) for seed in range(3))
    v[:, :, [0, -1]] = np.nan
    run = partial(attend, window=100)
    assert np.isfinite((plain(run) if reference else run)(q, k, v)[:, :, 900:1100]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "positive Python integer"),
        ({"window": 2.5}, "positive Python integer"),
        ({"softcap": 0.0}, "positive Python number"),
        ({"segment_ids": np.zeros((2, 3), np.float32)}, "integer segment_ids"),
        ({"segment_ids": np.zeros((3, 3), int)}, r"shape \(2, 3\)"),
        ({"segment_ids": np.zeros((2, 3), int)}, "pass a pair"),
        ({"query_offset": 2}, "is_causal or window"),
        ({"query_offset": np.array([1, 2]), "is_causal": True}, "one integer"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attend(normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4), **options)
