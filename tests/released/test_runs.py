"""Runs that `cd5b45e` saved, by running `runs.py`, resume with the losses that it went on to give."""

import json
import shutil

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.released.runs import FOLDER, KEY, NET, RUNS, start, train


def restored(name, tmp_path, like):
    return fn.checkpoint.Manager(shutil.copytree(FOLDER / name, tmp_path / name)).restore(like)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_goes_on_with_the_same_losses(name, tmp_path):
    model, opt, steps = RUNS[name]
    run = restored(name, tmp_path, jax.eval_shape(lambda: start(name)))
    assert run.step == steps
    expected = json.loads((FOLDER / "losses.json").read_text())[name]
    np.testing.assert_allclose(train(model, opt, run, 4)[1], expected, rtol=1e-5)


def test_a_layer_that_a_released_run_kept_frozen_starts_with_its_own_first_step(tmp_path):
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, devices=jax.devices()[:2]), fsdp="data")
    run = restored("adamw", tmp_path, plan.shard(start("adamw"), NET))
    before = np.array(run.params["0"]["weight"])
    run, _ = train(NET, RUNS["adamw"][1], run, 1)
    np.testing.assert_allclose(np.abs(run.params["0"]["weight"] - before), 0.05, rtol=0.01)


def test_an_average_starts_from_a_released_run(tmp_path):
    model, opt, _ = RUNS["lora"]
    like = fn.TrainState.create(model.init(KEY), opt, state=model.init_state(), rng=KEY, model=model, ema=0.9)
    run = restored("lora", tmp_path, like)
    assert run.step == 1
    jax.tree.map(np.testing.assert_array_equal, run.ema, run.params)
