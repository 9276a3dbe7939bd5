"""Splash attention lowers for a TPU, and gives the plain function's values in Pallas's interpreter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn.functional as F
from tests.attention import operands, with_gradients
from tests.forms import assert_same_values, collectives, plain
from tests.kernels.splash import interpreted_splash, pretended_tpu

attend = partial(F.scaled_dot_product_attention, enable_gqa=True)


def case(name, length, dtype=jnp.bfloat16, **changes):
    arrays, g, options = operands(name, length)
    return with_gradients(partial(attend, **options | changes)), [jnp.asarray(x, dtype) for x in (g, *arrays)]


def kernels(run, arrays):
    with pretended_tpu():
        traced = jax.jit(lambda *args: run(*args)).trace(*arrays)
        return traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("causal", 128),
        ("left padding and holes", 130),
        ("padded keys of another length", 130),
        ("window on both sides", 130),
        ("prefill into a longer cache", 130),
        ("all at once", 600),
    ],
)
def test_splash_gives_the_plain_values(name, length):
    run, arrays = case(name, length)
    assert kernels(run, arrays) == 3
    with interpreted_splash():
        actual = jax.jit(run)(*arrays)
    assert_same_values(actual, jax.jit(plain(run))(*arrays), 0.03)


def test_split_batches_and_heads_stay_on_their_devices():
    run, arrays = case("packed", 128)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    split = jax.device_put(arrays, NamedSharding(mesh, P("data", "model")))
    assert kernels(run, split) == 0  # They appear when XLA has split the program.
    with interpreted_splash():
        assert collectives(run, *split) == set()
        actual = jax.jit(run)(*split)
    assert_same_values(actual, jax.jit(plain(run))(*arrays), 0.03)


@pytest.mark.parametrize(
    ("length", "changes"),
    [
        (64, {}),
        (128, {"dtype": jnp.float32}),
        (128, {"query_offset": 1}),
        (128, {"attn_mask": np.tri(128) > 0}),
    ],
)
def test_the_portable_form_takes_the_rest(length, changes):
    assert kernels(*case("causal", length, **changes)) == 0
