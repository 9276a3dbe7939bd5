"""A run, or its arrays, used after a step has donated them."""

import jax
import pytest

import funcnn as fn
from tests.core.toys import KEY, X, assert_same

MODEL, SGD = fn.Linear(4, 2), fn.optim.sgd(0.1)


def loss(model, x):
    return model(x).mean()


class Speaker(fn.Linear):
    prefill = decode = fn.Linear.forward


STEPS = [fn.train_step(MODEL, loss, SGD, only=name) for name in ("weight", "bias")]
USES = {
    "params": lambda run, params, path: run.params,
    "ema": lambda run, params, path: run.ema,
    "the step that returned it": lambda run, params, path: STEPS[0](run, X),
    "the step that took it": lambda run, params, path: STEPS[1](run, X),
    "eval_step": lambda run, params, path: fn.eval_step(MODEL, loss)(run, X),
    "apply": lambda run, params, path: MODEL.apply(params, X),
    "reuse": lambda run, params, path: MODEL.init(KEY, reuse=params),
    "create": lambda run, params, path: fn.TrainState.create(params, SGD),
    "generate": lambda run, params, path: fn.models.generate(Speaker(4, 2), params, [[1]], 1),
    "save": lambda run, params, path: fn.checkpoint.save(path / "model.safetensors", MODEL, params),
    "Manager": lambda run, params, path: fn.checkpoint.Manager(path).save(0, run),
}


@pytest.fixture(scope="module")
def donated():
    old, _ = STEPS[0](fn.TrainState.create(MODEL.init(KEY), SGD, ema=0.5), X)
    return old, old.params, STEPS[1](old, X)[0]


@pytest.mark.parametrize("use", USES)
def test_the_error_names_the_fix(use, donated, tmp_path):
    with pytest.raises(ValueError, match=r"donated.*returned"):
        USES[use](*donated[:2], tmp_path)


def test_a_donated_run_still_serves_as_a_pattern(donated, tmp_path):
    old, _, new = donated
    with fn.checkpoint.Manager(tmp_path) as manager:
        manager.save(2, new)
        assert_same(manager.restore(old), new)


def test_steps_that_take_turns_follow_a_run_that_one_of_them_moved_to_a_mesh():
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, devices=jax.devices()[:2]))
    runs = []
    for batch in X, plan.shard_batch(X):
        run = fn.TrainState.create(MODEL.init(KEY), SGD)
        for which, rows in (0, X), (1, X), (0, batch), (1, X), (0, X):
            run, _ = STEPS[which](run, rows)
        runs.append(run)
    assert_same(*runs, 1e-6)
    assert all(leaf.sharding.num_devices == 2 for leaf in jax.tree.leaves(run))
