"""Splash attention lowers for a TPU, and gives the plain function's values in Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.attention import context_plan, halved
from tests.forms import assert_same_values, plain
from tests.kernels.splash import interpreted_splash, pretended_tpu


def kernels(run, arrays):
    with pretended_tpu():
        traced = jax.jit(lambda *args: run(*args)).trace(*arrays)
        return traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("padded keys of another length", 130),
        ("window on both sides", 130),
        ("all at once", 520),
    ],
)
def test_splash_gives_the_plain_values(name, length):
    run, arrays = halved(name, length, heads=(2, 1))
    assert kernels(run, arrays) == 3
    with interpreted_splash():
        actual = jax.jit(run)(*arrays)
    assert_same_values(actual, jax.jit(plain(run))(*arrays), 0.03)


def test_data_context_and_model_axes_give_one_devices_numbers():
    plan = context_plan(data=2, context=2, model=2)
    run, arrays = halved("packed", 128, plan=plan)
    split = jax.device_put(arrays, NamedSharding(plan.mesh, P("data", "model", "context")))
    with interpreted_splash():
        lowered = jax.jit(run).lower(*split)
        actual = lowered.compile()(*split)
    assert "dot_general" not in lowered.as_text()
    assert_same_values(actual, jax.jit(plain(halved("packed", 128)[0]))(*arrays), 0.03)


@pytest.mark.parametrize(
    ("length", "changes"),
    [
        (64, {}),
        (128, {"dtype": jnp.float32}),
        (128, {"query_offset": 1}),
        (128, {"segment_ids": np.zeros((2, 4, 128), int)}),
        (128, {"attn_mask": np.tri(128) > 0}),
    ],
)
def test_the_portable_form_takes_the_rest(length, changes):
    assert kernels(*halved("causal", length, **changes)) == 0
