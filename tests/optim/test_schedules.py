"""Schedules at large steps, with bad arguments, and inside a run. Needs no PyTorch."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import funcnn as fn
from funcnn import optim
from tests.core.toys import KEY, assert_same

BIG = 10**9
MODEL = fn.Sequential(fn.Linear(2, 2), fn.Linear(2, 1))
BATCH = np.arange(8, dtype=np.float32).reshape(4, 2) / 8
HALVING, PLATEAU = optim.exponential_lr(0.5, 0.5), optim.reduce_lr_on_plateau(0.1, patience=1)
COSINE, CYCLE = optim.cosine_annealing_lr(0.5, 10), optim.one_cycle_lr(0.1, 10)


@pytest.mark.parametrize(
    "schedule",
    [
        optim.exponential_lr(1.0, 1 - 1e-9),
        optim.step_lr(1.0, BIG),
        optim.multi_step_lr(1.0, [BIG, 10**12]),
        optim.linear_lr(1.0, 1.0, 0.0, BIG),
        optim.polynomial_lr(1.0, BIG, 2),
        optim.cosine_annealing_lr(1.0, BIG),
        optim.cosine_annealing_lr(1.0, 7.3),
        optim.cosine_annealing_lr(1.0, 10**10),
        optim.cosine_annealing_warm_restarts(1.0, 7),
        optim.cosine_annealing_warm_restarts(1.0, BIG // 4, 3),
        optim.cyclic_lr(0.0, 1.0, 3, 4),
        optim.one_cycle_lr(1.0, BIG),
        optim.get_linear_schedule_with_warmup(1.0, 1000, BIG),
        optim.get_cosine_schedule_with_warmup(1.0, 1000, BIG),
        optim.lambda_lr(1.0, lambda step: 1 / (1 + step * step)),
    ],
)
def test_float32_keeps_its_digits_at_large_steps(schedule):
    steps = np.array([0, 1, 2**24 + 1, BIG - 100, BIG - 1, BIG, BIG + 1, 2**31 - 1])
    np.testing.assert_allclose(jax.jit(schedule)(steps), schedule(steps), rtol=3e-6)


@pytest.mark.parametrize(
    ("schedule", "last"),
    [
        (optim.one_cycle_lr(1.0, 10, anneal_strategy="linear"), 4e-6),
        (optim.one_cycle_lr(1.0, 10, pct_start=0.1).momentum, 0.95),
        (optim.lambda_lr(2.0, math.sqrt, total_steps=10), 6.0),
    ],
)
def test_a_schedule_of_fixed_length_keeps_its_last_value(schedule, last):
    np.testing.assert_allclose(jax.jit(schedule)(np.array([9, 10, BIG])), last, rtol=1e-6)


def test_a_sequence_takes_optax_schedules_and_parts_that_count_epochs():
    schedule = optim.sequential_lr([optax.linear_schedule(0, 0.5, 2), optim.per_epoch(HALVING, 2)], [2])
    np.testing.assert_allclose(jax.jit(schedule)(np.arange(6)), [0, 0.25, 0.5, 0.5, 0.25, 0.25], rtol=1e-6)


def test_a_base_rate_may_be_traced():
    rates = jax.jit(jax.vmap(lambda lr: optim.cosine_annealing_lr(lr, 10)(jnp.int32(5))))(
        np.array([1.0, 3.0])
    )
    np.testing.assert_allclose(rates, [0.5, 1.5], rtol=1e-6)


def fresh(opt):
    return opt.init({"w": np.ones(1, np.float32)})


def updated(opt):
    weights = {"w": np.ones(1, np.float32)}
    return jax.eval_shape(lambda: opt.update(weights, fresh(opt), weights))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.step_lr(optim.sgd(), 3), TypeError, "base rate in place of the optimizer"),
        (lambda: optim.step_lr(-1, 3), ValueError, "lr >= 0"),
        (lambda: optim.step_lr(1, 0), ValueError, "step_size >= 1"),
        (lambda: optim.step_lr(1, 3, last_epoch=5), ValueError, "a restored run goes on"),
        (lambda: optim.multi_step_lr(1, [7.5]), ValueError, "whole number for each milestone"),
        (lambda: optim.constant_lr(1, 1.5), ValueError, "factor <= 1"),
        (lambda: optim.linear_lr(1, 0), ValueError, "start_factor > 0"),
        (lambda: optim.cosine_annealing_lr(1, 0), ValueError, "T_max > 0"),
        (lambda: optim.cosine_annealing_warm_restarts(1, 5, 1.5), ValueError, "whole number for T_mult"),
        (lambda: optim.lambda_lr(1, math.cos), TypeError, "Pass total_steps="),
        (lambda: optim.lambda_lr(1, lambda step: 1 if step < 5 else 0), TypeError, "Pass total_steps="),
        (lambda: optim.lambda_lr(1, [abs, abs]), TypeError, "groups="),
        (lambda: optim.multiplicative_lr(1, lambda step: 1 / step), TypeError, "Pass total_steps="),
        (lambda: optim.cyclic_lr(0, 1, scale_fn=math.sin), TypeError, "scale_fn cannot be traced"),
        (lambda: optim.cyclic_lr(0, 1, mode="square"), ValueError, "'triangular' or"),
        (lambda: optim.one_cycle_lr([1, 2], 10), TypeError, "groups="),
        (lambda: optim.one_cycle_lr(1, epochs=3), ValueError, "both epochs and steps_per_epoch"),
        (lambda: optim.one_cycle_lr(1, 10, pct_start=30), ValueError, "pct_start <= 1"),
        (lambda: optim.sgd(CYCLE, momentum=COSINE), ValueError, "cycle_momentum=False"),
        (lambda: fresh(optax.inject_hyperparams(optim.adam)(CYCLE)), TypeError, "only its rate"),
        (lambda: fresh(optax.inject_hyperparams(optim.adam)(PLATEAU)), TypeError, "static_args"),
        (lambda: updated(optim.adam(lambda step: 2 * CYCLE(step))), ValueError, "only their rate"),
        (
            lambda: updated(optim.sgd(optax.join_schedules([COSINE, CYCLE], [3]))),
            ValueError,
            "only their rate",
        ),
        (lambda: updated(optim.sgd(groups={"w": {"lr_scale": CYCLE}})), ValueError, "only their rate"),
        (lambda: reported(optax.adam(CYCLE)), ValueError, "only their rate"),
        (lambda: reported(optim.muon(CYCLE, rest=optax.adam(CYCLE))), ValueError, "only their rate"),
        (lambda: updated(optim.sgd(lambda step: 1 if step < 5 else 0)), TypeError, r"lambda_lr\(1.0"),
        (lambda: updated(optim.sgd(weight_decay=math.cos)), TypeError, "weight_decay cannot be traced"),
        (lambda: COSINE.step(), AttributeError, "leave this call out.*per_epoch"),
        (lambda: PLATEAU.step(0.5), TypeError, r"run = scheduler.step\(run"),
        (lambda: optim.adam(eps=COSINE), TypeError, "a number for eps"),
        (lambda: optim.sequential_lr(0.1, [COSINE]), TypeError, "no optimizer and no rate"),
        (lambda: optim.sequential_lr([COSINE, COSINE], []), ValueError, "expected 1 milestones"),
        (lambda: optim.sequential_lr([COSINE] * 3, [5, 2]), ValueError, "rising order"),
        (lambda: optim.sequential_lr([optim.chained_scheduler([HALVING])], []), ValueError, "join_schedules"),
        (lambda: optim.sequential_lr([COSINE, PLATEAU], [3]), ValueError, "lr_scale"),
        (lambda: optim.chained_scheduler([]), ValueError, "at least one"),
        (lambda: optim.chained_scheduler([HALVING, COSINE]), ValueError, "Pass total_steps="),
        (lambda: optim.chained_scheduler([HALVING, optim.linear_lr(1)]), ValueError, "one base rate"),
        (lambda: optim.chained_scheduler([optim.per_epoch(HALVING, 2)]), ValueError, "around the whole"),
        (lambda: optim.reduce_lr_on_plateau(1, factor=1), ValueError, "factor < 1"),
        (lambda: optim.reduce_lr_on_plateau(1, "low"), ValueError, "'min' or 'max'"),
        (
            lambda: optim.sgd(PLATEAU, groups={"w": {"lr": optim.reduce_lr_on_plateau(1)}}),
            ValueError,
            "together",
        ),
        (lambda: optim.sgd(PLATEAU).update({"w": 1.0}, fresh(optim.sgd())), ValueError, "Create it again"),
        (lambda: PLATEAU.step(fresh(optim.sgd()), 1.0), ValueError, "no optimizer that reduces"),
        (lambda: PLATEAU.step(fresh(optim.sgd(PLATEAU)), {"loss": 1.0}), TypeError, "one number"),
        (lambda: optim.linear_lr(1, total_iters=math.inf), ValueError, "finite"),
        (lambda: optim.step_lr(COSINE, 3), TypeError, "To combine schedules"),
        (lambda: optim.adagrad(CYCLE), ValueError, "no momentum or betas"),
        (
            lambda: PLATEAU.step(dict.fromkeys("DG", fresh(optim.sgd(PLATEAU))), 1),
            ValueError,
            "only=.*'D', 'G'",
        ),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def loss(model, batch):
    return (model(batch) ** 2).mean()


def reported(opt, objective=loss, batches=(BATCH,) * 3, **options):
    run, step = fn.TrainState.create(MODEL.init(KEY), opt), fn.train_step(MODEL, objective, opt, **options)
    history = []
    for batch in batches:
        run, metrics = step(run, batch)
        history.append(metrics)
    return {name: [float(row[name]) for row in history] for name in metrics if name.startswith("lr")}


HALVES = [0.5, 0.25, 0.125]
TWO = {"0.*": optim.sgd(HALVING), "1.*": optim.sgd(0.25)}


@pytest.mark.parametrize(
    ("opt", "options", "expected"),
    [
        (
            optax.chain(optax.clip(1), optim.sgd(HALVING, groups={"0.*": {"lr_scale": 0.1}})),
            {},
            {"lr": HALVES},
        ),
        (optim.sgd(groups={"0.*": {"lr": 0.1}, "1.*": {"lr": HALVING}}), {}, {"lr": HALVES}),
        (optax.MultiSteps(optim.sgd(HALVING), 2), {}, {"lr": [0.5, 0.5, 0.25]}),
        (optax.inject_hyperparams(optim.sgd)(HALVING), {}, {"lr": HALVES}),
        (optax.inject_hyperparams(optax.sgd)(HALVING), {}, {"lr": HALVES}),
        (optax.inject_hyperparams(lambda top: optim.sgd(optim.step_lr(top, 1)))(0.5), {}, {}),
        (optax.sgd(HALVING), {}, {}),
        (optim.muon(HALVING, rest=optim.sgd(PLATEAU)), {}, {"lr": HALVES}),
        (TWO, {}, {"lr/0.*": HALVES, "lr/1.*": [0.25] * 3}),
        (TWO, {"only": "1.*"}, {"lr": [0.25] * 3}),
        (optim.sgd(0.1), {"objective": lambda *args: (loss(*args[:2]), {"lr": 7.0})}, {"lr": [7.0] * 3}),
    ],
)
def test_the_metrics_have_the_rate_that_was_used(opt, options, expected):
    assert reported(opt, **options) == {name: pytest.approx(rates) for name, rates in expected.items()}


@pytest.mark.parametrize(
    "opt",
    [
        optim.sgd(lambda step: CYCLE(step + 3), momentum=lambda step: CYCLE.momentum(step + 3)),
        optim.sgd(lambda step: COSINE(step) * CYCLE(3)),
        optim.muon(optim.per_epoch(optim.sequential_lr([COSINE, CYCLE], [2]), 2), rest=optim.adam(CYCLE)),
        optax.chain(optim.sgd(1.0, momentum=CYCLE.momentum), optax.scale_by_schedule(CYCLE)),
        optax.inject_hyperparams(optax.adam)(lambda step: CYCLE(step), b1=CYCLE.momentum),
        optax.adam(optim.one_cycle_lr(0.1, 10, cycle_momentum=False)),
    ],
)
def test_a_cycle_whose_momentum_is_passed_on_is_accepted(opt):
    run = fn.TrainState.create(jax.eval_shape(MODEL.init, KEY), opt)
    _, metrics = fn.train_step(MODEL, loss, opt).trace(run, BATCH).out_info
    assert "loss" in metrics


def test_a_skipped_step_does_not_move_the_schedule():
    with pytest.warns(RuntimeWarning, match="changed nothing"):
        rates = reported(optim.sgd(HALVING), batches=[BATCH, BATCH * np.nan, *[BATCH] * 5])
    assert rates["lr"][:4] == pytest.approx([0.5, 0.25, 0.25, 0.125])


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_run_resumes_bit_for_bit_and_compiles_once(on_mesh, tmp_path):
    early, late = optim.reduce_lr_on_plateau(0.1, patience=1), optim.reduce_lr_on_plateau(1.0, "max", 0.5, 2)
    opt = {
        "0.*": optax.chain(optax.clip(1), fn.fp8.adamw(early)),
        "1.weight": optim.adamw(CYCLE, groups={"*": {"lr_scale": late}}),
        "1.bias": optim.sgd(optim.per_epoch(HALVING, 2), weight_decay=COSINE),
    }
    params, traces = MODEL.init(KEY), []
    if on_mesh:
        params = jax.device_put(params, NamedSharding(Mesh(jax.devices()[:2], "data"), PartitionSpec()))
    step = fn.train_step(MODEL, lambda model, batch: traces.append(1) or loss(model, batch), opt)

    def trained(run, metrics):
        rates = []
        for metric in metrics:
            run, found = step(run, BATCH)
            rates.append([found["lr/0.*"].item(), found["lr/1.weight"].item()])
            run = late.step(early.step(run, metric, only="0.*"), -metric, only="1.weight")
        return run, rates

    run, first = trained(fn.TrainState.create(params, opt), [2.0, 1.0, 1.0])
    traced = len(traces)
    with fn.checkpoint.Manager(tmp_path) as manager:
        manager.save(3, run)
        run, rates = trained(run, [1.5] * 4)
        resumed, again = trained(manager.restore(like=fn.TrainState.create(params, opt)), [1.5] * 4)
    assert again == rates
    assert_same(resumed, run)
    expected = [[0.1] * 4 + [0.01] * 2 + [0.001], CYCLE(np.arange(7)) * [1, 1, 1, 1, 1, 1, 0.5]]
    np.testing.assert_allclose(np.transpose(first + rates), expected, rtol=1e-5)
    assert len(traces) == traced == 1
