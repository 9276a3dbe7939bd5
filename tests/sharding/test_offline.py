"""`estimate` on simulated devices, and the errors of `offline_devices`. `tests/gpu_compiler` has the rest."""

import importlib.util

import jax
import jax.numpy as jnp
import pytest

import funcnn as fn
from funcnn.sharding import Plan, estimate, mesh, offline_devices


def test_an_estimate_counts_one_devices_bytes_and_no_donated_array_twice():
    plan = Plan(mesh(data=4))
    x = plan.shard_batch(jax.ShapeDtypeStruct((8, 256), jnp.float32))
    kept = estimate(jax.jit(lambda x: x - x.mean(0)), x)
    donated = estimate(jax.jit(lambda x: x - x.mean(0), donate_argnums=0), x)
    assert (kept.count, kept.arguments, kept.results, donated.results) == (4, 2048, 2048, 0)
    assert kept.memory == 4096 + kept.temporary
    assert (kept.traffic, kept.capacity) == (1024, None)
    assert "4 x cpu" in str(kept)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: offline_devices("v100"), ValueError, "a100.*h100.*got 'v100'"),
        (lambda: offline_devices("h100", 12), ValueError, "whole hosts of 8, got 12"),
        (lambda: offline_devices("h100", 0), ValueError, "got 0"),
        (lambda: estimate(fn.Linear(2, 2).apply), TypeError, "Wrap it in jax.jit"),
    ],
)
def test_misuse_names_the_fix(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.skipif(importlib.util.find_spec("jax_plugins") is not None, reason="a plugin is installed")
def test_a_missing_compiler_names_its_extra():
    with pytest.raises(ImportError, match=r"`gpu-compiler` extra.*pip install"):
        offline_devices("h100", 8)
