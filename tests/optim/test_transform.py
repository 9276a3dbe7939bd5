"""What the optimizers do with trees, dtypes, groups, shardings and bad arguments. Needs no PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import funcnn as fn
import funcnn.functional as F
from funcnn import optim

ONE = {"w": np.ones(2, np.float32)}
WITH_MOMENTS = [
    pytest.param(optim.sgd(0.1, momentum=0.9), id="sgd"),
    pytest.param(optim.adamw(0.1, amsgrad=True), id="adamw"),
    pytest.param(optim.rmsprop(0.1, momentum=0.9, centered=True), id="rmsprop"),
]


def one_step(opt, params, grads):
    @jax.jit
    def step(params, grads):
        updates, state = opt.update(grads, opt.init(params), params)
        return optax.apply_updates(params, updates), state

    return step(params, grads)


@pytest.mark.parametrize(
    ("opt", "gradient", "expected"),
    [
        (optim.adam(0.1, weight_decay=0.1), 0.0, 0.9),
        (optim.adamw(0.1, weight_decay=0.1), 0.0, 0.99),
        (optim.rmsprop(1.0, alpha=0.99, eps=0.01), 0.1, 1 - 5.0),
        (optim.sgd(0.1, momentum=0.9, dampening=0.5), 1.0, 0.9),
        (optim.adam(0.1, betas=(0.0, 0.0)), 3.0, 0.9),
        (optax.chain(optax.clip(0.5), optim.sgd(0.1)), 7.0, 0.95),
        (optax.inject_hyperparams(optim.adamw)(0.1, weight_decay=0.1), 0.0, 0.99),
        (optax.inject_hyperparams(optim.sgd)(0.1, momentum=0.5, nesterov=True), 1.0, 0.85),
    ],
)
def test_a_first_step_from_one_has_its_known_value(opt, gradient, expected):
    params, _ = one_step(opt, ONE, {"w": np.full(2, gradient, np.float32)})
    np.testing.assert_allclose(params["w"], expected, rtol=1e-6)


def test_a_weight_that_appears_twice_is_updated_once():
    layer = fn.Linear(1, 1, bias=False)
    model = fn.Sequential(layer, layer)
    params = {"0": {"weight": np.full((1, 1), 3.0, np.float32)}}
    grads = jax.grad(lambda params: model.apply(params, np.ones(1, np.float32)).sum())(params)
    after, _ = one_step(optim.sgd(0.1), params, grads)
    np.testing.assert_allclose(after["0"]["weight"], 3 - 0.1 * 6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("opt", WITH_MOMENTS)
def test_half_precision_works_with_the_default_epsilon(opt, dtype):
    grads = np.array([0, 1e-5, 300], dtype)  # 0/0, and squares that float16 cannot hold
    params, state = one_step(opt, np.ones(3, dtype), grads)
    expected, _ = one_step(opt, np.ones(3, np.float32), grads.astype(np.float32))
    assert params.dtype == dtype
    assert {moment.dtype for moment in state.moments.values()} == {np.dtype("float32")}
    np.testing.assert_allclose(params.astype(np.float32), expected, atol=1e-2, rtol=1e-2)


def test_every_matching_group_applies_and_the_first_wins():
    groups = {
        "head.bias": {"lr": 0.5},
        "*.bias": {"weight_decay": 0, "lr": 0.2},
        "head.*": {"maximize": True},
    }
    ones = {
        "bias": np.float32(1),
        "head": {"bias": np.float32(1), "weight": np.float32(1)},
        "w": np.float32(1),
    }
    params, _ = one_step(optim.sgd(0.1, weight_decay=2, groups=groups), ones, ones)
    np.testing.assert_allclose(jax.tree.leaves(params), [0.8, 1.5, 0.9, 0.7], rtol=1e-6)


def test_a_frozen_leaf_has_no_moments_and_its_glob_is_no_error():
    tree = {"frozen": None, **ONE}
    opt = optim.adam(groups={"frozen": {"lr": 1.0}})
    updates, state = opt.update(tree, opt.init(tree), tree)
    assert updates["frozen"] is None
    assert [moments["frozen"] for moments in state.moments.values()] == [None, None]


@pytest.mark.parametrize("wrap", [jax.jit, lambda init: init], ids=["jit", "eager"])
@pytest.mark.parametrize("opt", [*WITH_MOMENTS, pytest.param(fn.fp8.adamw(), id="fp8")])
def test_moments_take_their_parameters_sharding(opt, wrap):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), PartitionSpec(None, "x"))
    state = wrap(opt.init)({"w": jax.device_put(np.full((2, 4), np.nan, np.float32), sharding)})
    moments = [leaf for leaf in jax.tree.leaves(state.moments) if leaf.ndim]
    assert moments
    for moment in moments:
        assert moment.sharding.is_equivalent_to(sharding, 2)
        assert not np.asarray(moment, np.float32).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.sgd(-1), ValueError, "0 <= lr"),
        (lambda: optim.sgd(float("nan")), ValueError, "0 <= lr"),
        (lambda: optim.sgd(ONE), TypeError, "takes no parameters"),
        (lambda: optim.sgd(momentum=-0.1), ValueError, "momentum"),
        (lambda: optim.sgd(nesterov=True), ValueError, "nesterov needs"),
        (lambda: optim.sgd(momentum=0.9, dampening=0.1, nesterov=True), ValueError, "nesterov needs"),
        (lambda: optim.adam(betas=(0.9, 1.0)), ValueError, r"betas\[1\] < 1"),
        (lambda: optim.adam(0.1, 0.9), TypeError, "pair"),
        (lambda: optim.adam(eps=-1), ValueError, "eps"),
        (lambda: optim.adamw(weight_decay=-1), ValueError, "weight_decay"),
        (lambda: optim.rmsprop(alpha=-1), ValueError, "alpha"),
        (lambda: optim.adam(groups=[{"lr": 1}]), TypeError, "expected groups such as"),
        (lambda: optim.adam(groups={"w": {"momentum": 1}}), ValueError, "'w' sets .'momentum'"),
        (lambda: optim.adam(groups={"w": {"lr": -1}}), ValueError, "group 'w': expected 0 <= lr"),
        (lambda: optim.adam(groups={"v": {"lr": 1}}).init(ONE), ValueError, "'v' matches no parameter"),
        (lambda: optim.adam().init({"n": np.ones(2, int)}), TypeError, "n: expected a floating-point"),
        (lambda: optim.adamw().update(ONE, optim.adam().init(ONE)), ValueError, "w: weight decay needs"),
        (lambda: optim.adam().update(ONE, optim.adam().init({"w": None})), ValueError, "w: .* no exp_avg"),
        (lambda: one_step(optim.sgd(), ONE, {"w": np.ones(1)}), ValueError, r"w: .* shape \(2,\)"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "opt",
    [
        pytest.param(optax.lamb(0.03), id="lamb"),
        pytest.param(optax.lars(5.0), id="lars"),
        pytest.param(optax.contrib.muon(0.03), id="muon"),
    ],
)
def test_optax_optimizers_train_a_model(opt):
    model = fn.Sequential(fn.Linear(4, 16), fn.ReLU(), fn.Linear(16, 4))
    x = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    step = fn.train_step(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), opt)
    run = fn.TrainState.create(model.init(jax.random.key(0)), opt)
    losses = []
    for _ in range(60):
        run, metrics = step(run, (x, x.argmax(-1)))
        losses.append(float(metrics["loss"]))
    assert losses[-1] < 0.2 * losses[0]


def test_a_group_scales_a_schedule_and_cannot_leave_it_by_accident():
    warm_up, ones = optax.linear_schedule(0, 0.1, 2), {"body": np.float32(1), "head": np.float32(1)}
    opt = optim.sgd(warm_up, groups={"head": {"lr_scale": 10}})
    first, state = opt.update(ones, opt.init(ones))
    np.testing.assert_allclose(jax.tree.leaves((first, opt.update(ones, state)[0])), [0, 0, -0.05, -0.5])
    fixed = {"head": {"lr": 1.0}}
    with pytest.raises(ValueError, match="lr_scale"):
        optim.sgd(warm_up, groups=fixed)
    with pytest.raises(ValueError, match="lr_scale"):
        optim.sgd(warm_up, groups={"head": {"lr": jnp.float32(1)}})
    with pytest.raises(ValueError, match="lr_scale"):
        one_step(optax.inject_hyperparams(optim.sgd)(warm_up, groups=fixed), ones, ones)
