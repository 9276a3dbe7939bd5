import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
import funcnn.functional as F
from funcnn.core.memory import aligned_zeros
from tests.core.toys import KEY, Block, assert_same, names

MLP = fn.Sequential(fn.Linear(4, 4), fn.Linear(4, 4))
BATCH = {"x": np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32), "y": np.arange(8) % 4}
SGD = fn.optim.sgd(0.1, momentum=0.9)


def loss(model, batch):
    logits = model(batch["x"])
    return F.cross_entropy(logits, batch["y"]), {"accuracy": (logits.argmax(-1) == batch["y"]).mean()}


def start(model, opt=SGD, /, **options):
    return fn.TrainState.create(model.init(KEY), opt, state=model.init_state(), rng=KEY, **options)


def trained(model, opt=SGD, batch=BATCH, steps=2, run=None, objective=loss, **options):
    run, step = run or start(model, opt), fn.train_step(model, objective, opt, **options)
    for _ in range(steps):
        run, metrics = step(run, batch)
    return run, metrics


@pytest.mark.parametrize("opt", [SGD, optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1))])
def test_a_step_is_value_and_grad_and_apply_updates(opt):
    @jax.jit
    def by_hand(params):
        (value, extra), grads = jax.value_and_grad(lambda p: MLP.apply(p, BATCH, method=loss), has_aux=True)(
            params
        )
        updates, _ = opt.update(grads, opt.init(params), params)
        return optax.apply_updates(params, updates), {
            "loss": value,
            "grad_norm": optax.tree.norm(grads),
            **({"lr": 0.1} if opt is SGD else {}),
            **extra,
        }

    run, metrics = trained(MLP, opt, steps=1)
    assert_same((run.params, metrics), by_hand(MLP.init(KEY)), 1e-6)
    assert run.step == 1


def test_a_step_that_was_compiled_ahead_gives_the_same_run():
    expected, _ = fn.train_step(MLP, loss, SGD).lower(start(MLP), BATCH).compile()(start(MLP), BATCH)
    assert_same(trained(MLP, steps=1)[0].params, expected.params)


def test_a_step_that_was_compiled_ahead_is_not_traced_again():
    traces = []
    step = fn.train_step(MLP, lambda model, batch: traces.append(1) or loss(model, batch), SGD)
    step.lower(start(MLP), BATCH).compile()
    step(step(start(MLP), BATCH)[0], BATCH)
    assert len(traces) == 1


def test_a_step_sees_an_edit_to_the_run_that_it_returned():
    step = fn.train_step(MLP, loss, SGD)
    run, _ = step(start(MLP), BATCH)
    run.params["1"] = jax.tree.map(jnp.zeros_like, run.params["1"])
    np.testing.assert_allclose(step(run, BATCH)[1]["loss"], np.log(4), rtol=1e-6)


def test_a_run_owns_its_arrays_and_a_step_donates_them():
    params, step = MLP.init(KEY), fn.train_step(MLP, loss, SGD)
    run = fn.TrainState.create(params, SGD, rng=KEY)
    step(run, BATCH)
    assert_same(params, MLP.init(KEY))
    with pytest.raises(ValueError, match="used up this run"):
        step(run, BATCH)


@pytest.mark.parametrize("device", [None, jax.devices()[1]])
@pytest.mark.parametrize(
    "opt", [fn.optim.adamw(), optax.chain(optax.clip(1), optax.inject_hyperparams(fn.optim.adam)(0.1))]
)
def test_a_run_starts_alike_under_jit(opt, device):
    def given(size):
        params = {"a": jnp.ones((size, 3), jnp.bfloat16), "b": jnp.ones(size), "weak": jnp.asarray(2.0)}
        return jax.device_put(params, device)

    params = given(1237)
    run = fn.TrainState.create(params, opt, rng=KEY)
    compiled = jax.jit(lambda params: fn.TrainState.create(params, opt, rng=KEY))(params)
    for ours, expected in zip(jax.tree.leaves(run), jax.tree.leaves(compiled), strict=True):
        assert jax.typeof(ours) == jax.typeof(expected)
        assert (ours.sharding, ours.committed) == (expected.sharding, expected.committed)
        assert (ours == expected).all()
    jax.jit(lambda run: run, donate_argnums=0)(run)
    assert_same(params, given(1237))
    assert not KEY.is_deleted()


def test_a_run_does_not_share_a_numpy_key():
    key = aligned_zeros((2,), np.uint32)
    run = jax.block_until_ready(fn.TrainState.create(MLP.init(KEY), SGD, rng=key))
    key[:] = 9
    assert run.rng.tolist() == [0, 0]


def test_a_run_starts_as_the_context_asks():
    params, other = MLP.init(KEY), jax.devices()[2]
    with jax.default_device(other):
        run = fn.TrainState.create(params, SGD)
    assert all(leaf.devices() == {other} for leaf in jax.tree.leaves(run))
    committed = jax.device_put(params, other)
    with jax.transfer_guard("disallow"):
        run = fn.TrainState.create(committed, SGD)
    assert_same(run.params, params)
    constants = jax.make_jaxpr(lambda: fn.TrainState.create(params, SGD))().consts
    assert sum(np.ndim(constant) > 0 for constant in constants) == len(jax.tree.leaves(params))


ROWS = NamedSharding(Mesh(np.array(jax.devices()[:2]), "data"), P("data"))


@pytest.mark.parametrize(
    ("opt", "init", "batch", "options"),
    [
        (SGD, {}, BATCH, {}),
        (SGD, {}, jax.device_put(BATCH, jax.devices()[1]), {}),
        (SGD, {}, jax.device_put(BATCH, ROWS), {"accumulate": 2}),
        (optax.inject_hyperparams(optax.adam)(0.1), {"sharding": ROWS}, BATCH, {}),
        (optax.adam(0.1), {"dtype": jnp.bfloat16}, BATCH, {"loss_scale": "dynamic"}),
    ],
)
def test_a_step_compiles_once(opt, init, batch, options, caplog):
    model = Block()
    run = fn.TrainState.create(model.init(KEY, **init), opt, state=model.init_state(), rng=KEY)
    step = fn.train_step(model, loss, opt, **options)
    run, _ = step(run, batch)
    with jax.log_compiles():
        run, _ = step(run, batch)
        step(dataclasses.replace(run), batch)
    assert not caplog.records


def test_each_step_and_microbatch_draws_new_keys():
    def noise(model, batch):
        return model(batch).sum(), {"noise": jax.random.uniform(model.next_rng()) * batch[0, :2]}

    step, batch = fn.train_step(MLP, noise, SGD, accumulate=2), np.eye(2, 4, dtype=np.float32)
    run, first = step(start(MLP), batch)
    assert len({*first["noise"].tolist(), *step(run, batch)[1]["noise"].tolist()}) == 4


def test_accumulation_equals_the_whole_batch():
    (whole, expected), (parts, metrics) = trained(MLP), trained(MLP, accumulate=4)
    assert_same((parts.params, metrics), (whole.params, expected), 1e-6)


def test_weighted_accumulation_over_masked_targets_equals_the_whole_batch():
    def masked(model, batch):
        keep = batch["y"] >= 0
        return (F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") * keep).sum() / keep.sum()

    batch = BATCH | {"y": np.array([0, 1, -100, -100, 2, -100, 3, 1]), "epoch": 3}
    whole, expected = trained(MLP, batch=batch, objective=masked)
    parts, metrics = trained(
        MLP, batch=batch, objective=masked, accumulate=4, weight=lambda b: (b["y"] >= 0).sum()
    )
    assert_same((parts.params, metrics), (whole.params, expected), 1e-6)


def test_buffers_see_every_microbatch():
    assert_same(trained(Block(), steps=1, accumulate=4)[0].state, trained(Block(), steps=1)[0].state, 1e-5)


@pytest.mark.parametrize("opt", [fn.optim.adam(0.1, weight_decay=0.1), optax.adamw(0.1, weight_decay=0.1)])
def test_frozen_leaves_get_no_gradient_moments_or_decay(opt):
    model = fn.freeze(MLP, "0")
    lean, metrics = trained(model, opt, run=start(model, opt, model=model))
    full, full_metrics = trained(model, opt)
    assert_same((full.params, full_metrics), (lean.params, metrics), 1e-6)
    assert_same(full.params["0"], MLP.init(KEY)["0"])
    assert not np.allclose(lean.params["1"]["bias"], MLP.init(KEY)["1"]["bias"])
    assert not [name for name in names(lean.opt_state) if name.endswith("0.weight")]
    moving = names(jax.tree.map(lambda leaf: leaf if leaf.any() else None, full.opt_state))
    assert moving == names(lean.opt_state)


def test_loss_scaling_rescues_gradients_that_float16_would_lose():
    def tiny(model, batch):
        return loss(model, batch)[0] * 1e-8

    half = fn.autocast(MLP, jnp.float16)
    expected = trained(MLP, steps=1, objective=tiny)[1]["grad_norm"]
    assert trained(half, steps=1, objective=tiny)[1]["grad_norm"] == 0
    for loss_scale in "dynamic", 2.0**20:
        run, metrics = trained(half, steps=1, objective=tiny, loss_scale=loss_scale)
        np.testing.assert_allclose(metrics["grad_norm"], expected, rtol=0.01)
        assert run.params["0"]["weight"].dtype == jnp.float32


def test_a_step_with_gradients_that_are_not_finite_is_skipped():
    model = Block()
    step = fn.train_step(model, loss, SGD, loss_scale="dynamic")
    run, metrics = step(start(model), BATCH | {"x": BATCH["x"] * np.float32("inf")})
    fresh = start(model)
    assert_same((run.params, run.state, run.opt_state), (fresh.params, fresh.state, fresh.opt_state))
    assert (metrics["skipped"], run.scaler["scale"], run.step) == (True, 2**15, 1)
    run, metrics = step(dataclasses.replace(run, scaler=run.scaler | {"good_steps": jnp.int32(1999)}), BATCH)
    assert (metrics["skipped"], metrics["loss_scale"], run.scaler["scale"]) == (False, 2**15, 2**16)
    assert not np.allclose(run.params["gain"], fresh.params["gain"])


def test_eval_step_does_not_train_and_keeps_the_run():
    run = start(Block())
    metrics = fn.eval_step(Block(), lambda model, batch: (loss(model, batch)[0], {"on": model.training}))(
        run, BATCH
    )
    assert (set(metrics), metrics["on"], run.state["tally"]["total"]) == ({"loss", "on"}, False, 0)


def test_a_step_lowers_from_abstract_shapes_and_runs_under_scan():
    step = fn.train_step(MLP, loss, SGD)
    abstract = fn.TrainState.create(jax.eval_shape(MLP.init, KEY), SGD, rng=KEY)
    assert step.lower(abstract, BATCH).compile().memory_analysis().alias_size_in_bytes >= 2 * 40 * 4
    run, _ = jax.lax.scan(lambda run, _: step(run, BATCH), start(MLP), length=2)
    assert_same(run.params, trained(MLP)[0].params, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "1 or more"),
        ({"loss_scale": "auto"}, "dynamic"),
        ({"loss_scale": True}, "dynamic"),
        ({"weight": lambda batch: batch["y"]}, "one number"),
        ({"objective": lambda model, batch: model(batch["x"])}, "scalar loss"),
        ({"objective": lambda model, batch: None}, "must return a loss"),
        ({"objective": lambda model, batch: (0.0, {"loss": 0.0})}, "another name"),
        ({"run": start(MLP, optax.adam(0.1))}, "another optimizer"),
        ({"run": MLP.init(KEY)}, "expected a TrainState"),
        ({"opt": fn.optim.adam}, "expected an optimizer"),
        ({"model": fn.freeze(MLP, "*")}, "all are frozen"),
    ],
)
def test_misuse_names_its_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(**{"model": MLP} | options)


def test_a_step_runs_under_vmap_with_a_traced_rate():
    def bias(rate):
        return trained(MLP, fn.optim.sgd(rate), steps=1)[0].params["1"]["bias"]

    assert_same(jax.vmap(bias)(jnp.array([0.1, 0.2])), np.stack([bias(0.1), bias(0.2)]), 1e-6)
