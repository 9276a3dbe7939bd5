"""Averaged weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from tests.core.toys import KEY, X, assert_same

SGD = fn.optim.sgd(0.1)
LINEAR = fn.Linear(4, 4)


def network(nn):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def loss(model, x):
    return ((model(x) - 1) ** 2).mean()


@pytest.mark.filterwarnings("ignore:a step gave")
@pytest.mark.parametrize("decay", [0.9, lambda count: count / (count + 1)])
def test_the_average_is_pytorchs_and_leaves_out_skipped_steps(decay):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, twin, swa = network(fn), network(torch.nn), torch.optim.swa_utils
    averaged = swa.AveragedModel(
        twin, multi_avg_fn=None if callable(decay) else swa.get_ema_multi_avg_fn(decay)
    )
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    params, state = fn.checkpoint.load_state_dict(model, twin.state_dict())
    run, step = fn.TrainState.create(params, SGD, state=state, ema=decay), fn.train_step(model, loss, SGD)
    assert_same(run.ema, params)
    for _ in range(4):
        run, _ = step(run, X * np.nan)
        run, _ = step(run, X)
        optimizer.zero_grad()
        loss(twin, torch.tensor(X)).backward()
        optimizer.step()
        averaged.update_parameters(twin)
    for key, value in fn.checkpoint.state_dict(model, run.ema, run.state).items():
        np.testing.assert_allclose(value, averaged.module.state_dict()[key], atol=1e-6, err_msg=key)
    found = fn.eval_step(model, loss)(run.with_ema(), X)["loss"]
    np.testing.assert_allclose(found, loss(averaged.eval(), torch.tensor(X)).item(), rtol=1e-5)


def test_a_step_with_only_moves_and_counts_its_own_averages():
    run = fn.TrainState.create(LINEAR.init(KEY), SGD, ema=0.75)
    steps = {name: fn.train_step(LINEAR, loss, SGD, only=name) for name in ("weight", "bias")}
    expected = {}
    for name in "weight", "weight", "bias", "weight", "bias":
        run, _ = steps[name](run, X)
        now = np.array(run.params[name])
        expected[name] = 0.75 * expected.get(name, now) + 0.25 * now
    assert_same(run.ema, expected, 1e-6)


def test_training_goes_on_from_the_average():
    step = fn.train_step(LINEAR, loss, SGD)
    run, _ = step(fn.TrainState.create(LINEAR.init(KEY), SGD, ema=0.5), X)
    start = jax.tree.map(np.array, run.ema)
    run, _ = step(dataclasses.replace(run, params=run.ema), X)
    assert_same(run.ema, jax.tree.map(lambda old, new: (old + new) / 2, start, run.params), 1e-6)


def test_half_precision_parameters_have_a_float32_average_and_frozen_ones_none():
    model, opt = fn.freeze(LINEAR, "weight"), fn.optim.sgd(1 / 64)
    params = jax.tree.map(jnp.ones_like, model.init(KEY, dtype=jnp.bfloat16))
    run = fn.TrainState.create(params, opt, model=model, ema=0.99)
    step, expected = fn.train_step(model, lambda model, _: -model.bias.sum(), opt), 1 + 1 / 64
    for count in range(1, 21):  # No update of the average reaches half the gap between two bfloat16 values.
        run, _ = step(run, X)
        expected += 0.01 * (1 + count / 64 - expected)
    assert run.average.params["weight"] is None and run.ema["weight"] is run.params["weight"]
    np.testing.assert_allclose(run.average.params["bias"], expected, rtol=1e-5)
    assert run.ema["bias"].dtype == jnp.bfloat16 and (run.ema["bias"] == jnp.bfloat16(expected)).all()
    with pytest.raises(ValueError, match="trains 'weight', of which the run keeps no average"):
        fn.train_step(LINEAR, loss, opt)(run, X)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_average_is_placed_like_the_parameters_and_can_start_from_a_checkpoint(kind, tmp_path):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices()[:2])
    params = jax.device_put(LINEAR.init(KEY), jax.NamedSharding(mesh, jax.P("data")))
    fresh, step = fn.TrainState.create(params, SGD, ema=0.5), fn.train_step(LINEAR, loss, SGD)
    plain = fn.TrainState.create(jax.tree.map(jnp.negative, params), SGD)
    with fn.checkpoint.Manager(tmp_path) as manager:
        manager.save(0, {"run": plain})
        run = manager.restore({"run": fresh})["run"]
        assert_same(run.ema, plain.params)
        assert jax.tree.map(lambda x: x.sharding, run) == jax.tree.map(lambda x: x.sharding, fresh)
        run = step(step(run, X)[0], X)[0]
        assert all(run.ema[name].sharding == params[name].sharding for name in params)
        manager.save(2, run)
        assert_same(manager.restore(fresh), run)
        with pytest.raises(ValueError, match=r"holds averaged weights.*Create it with ema="):
            manager.restore(plain)
    assert jax.tree.structure(dataclasses.replace(run, average=None)) == jax.tree.structure(plain)


@pytest.mark.parametrize(
    ("ema", "error"), [(True, TypeError), ("0.9", TypeError), (1.5, ValueError), (lambda _: X, ValueError)]
)
def test_a_bad_decay_is_refused(ema, error):
    with pytest.raises(error, match="ema"):
        fn.TrainState.create(LINEAR.init(KEY), SGD, ema=ema)


def test_a_run_without_an_average_says_how_to_get_one():
    with pytest.raises(AttributeError, match=r"ema=0.999"):
        fn.TrainState.create(LINEAR.init(KEY), SGD).with_ema()
