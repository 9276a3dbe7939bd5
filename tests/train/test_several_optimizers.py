"""`{glob: optimizer}`, `only=` and `max_grad_norm`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnn as fn
from tests.core.toys import KEY, X, assert_same


def pair(nn):
    return nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 2)})


def loss(model, x):
    return ((model["b"](model["a"](x)) - 1) ** 2).mean()


MODEL = pair(fn)
SGD = fn.optim.sgd(0.1)


def host(tree):
    return jax.tree.map(np.array, tree)


def test_each_optimizer_clips_counts_and_schedules_by_itself_as_in_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    twin = pair(torch.nn)
    opts = {
        "a.*": optax.chain(optax.clip_by_global_norm(0.1), fn.optim.adamw(lambda n: 0.05 * 0.5**n)),
        "*": optax.sgd(0.1, momentum=0.9),
    }
    theirs = {
        "a": torch.optim.AdamW(twin["a"].parameters(), 0.05),
        "b": torch.optim.SGD(twin["b"].parameters(), 0.1, momentum=0.9),
    }
    scheduler = torch.optim.lr_scheduler.ExponentialLR(theirs["a"], 0.5)
    run = fn.TrainState.create(fn.checkpoint.load_state_dict(MODEL, twin.state_dict())[0], opts)
    steps = {name: fn.train_step(MODEL, loss, opts, only=f"{name}.*") for name in "ab"}
    steps["ab"] = fn.train_step(MODEL, loss, opts, accumulate=2, loss_scale="dynamic", max_grad_norm=0.5)
    for which in "b", "b", "a", "ab", "b", "a", "ab":
        run, metrics = steps[which](run, X)
        twin.zero_grad()
        loss(twin, torch.tensor(X)).backward()
        trained = [p for name in which for p in twin[name].parameters()]
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.5 if which == "ab" else np.inf)
        np.testing.assert_allclose(metrics["grad_norm"], norm, rtol=1e-4)
        torch.nn.utils.clip_grad_norm_(twin["a"].parameters(), 0.1)
        for name in which:
            theirs[name].step()
        if "a" in which:
            scheduler.step()
    for key, value in fn.checkpoint.state_dict(MODEL, run.params).items():
        np.testing.assert_allclose(value, twin.state_dict()[key], atol=1e-5, err_msg=key)


@pytest.mark.parametrize("opt", [optax.adamw(0.1), {("a.*", "b.bias"): optax.adamw(0.1), "*": SGD}])
def test_only_spares_an_optimizers_other_leaves_and_takes_no_gradient_for_them(opt):
    @jax.custom_vjp
    def opaque(x):
        return x

    opaque.defvjp(lambda x: (x, None), lambda *_: pytest.fail("the gradient of `a` was taken"))
    run = fn.TrainState.create(MODEL.init(KEY), opt)
    run, _ = fn.train_step(MODEL, loss, opt)(run, X)
    before = host(run)
    run, _ = fn.train_step(MODEL, lambda m, x: m["b"](opaque(m["a"](x))).sum(), opt, only=["b.*"])(run, X)
    for (path, new), old in zip(jax.tree.leaves_with_path(run), jax.tree.leaves(before), strict=True):
        name = jax.tree_util.keystr(path)
        if "['a']" in name or "['b']" in name:
            assert np.array_equal(new, old) == ("['a']" in name), name


def test_a_sharded_stack_of_fp8_weights_trains_as_with_one_optimizer_and_resumes(tmp_path):
    model = fn.Sequential(fn.Scan(fn.Linear(16, 16), 2), fn.Linear(16, 2))
    model = fn.freeze(fn.fp8.convert_to_float8_training(model, "0.*", weight_dtype=jnp.float16), "1.bias")
    mesh = fn.sharding.mesh(data=2, devices=jax.devices()[:2])
    plan = fn.sharding.Plan(mesh, {"*.weight": jax.P(None, "data")})
    params, batch = model.init(KEY, sharding=plan), plan.shard_batch(np.tile(X, 4))
    adamw = fn.fp8.adamw(0.01)

    def start(opt):
        run = fn.TrainState.create(params, opt, model=model, ema=0.5)
        return run, fn.train_step(model, lambda model, x: (model(x) ** 2).mean(), opt)

    (one, step_one), (run, step) = start(adamw), start({"0.*": adamw, "1.weight": adamw})
    moment = run.opt_state["1.weight"].moments["exp_avg"]["1"]["weight"].value
    assert moment.sharding == params["1"]["weight"].sharding and not moment.sharding.is_fully_replicated
    run, _ = step(run, batch)
    with fn.checkpoint.Manager(tmp_path) as manager:
        manager.save(1, run)
        resumed, _ = step(manager.restore(run), batch)
    run, _ = step(run, batch)
    assert_same(resumed, run)
    one = step_one(step_one(one, batch)[0], batch)[0]
    assert_same(fn.fp8.dequantize((run.params, run.ema)), fn.fp8.dequantize((one.params, one.ema)), 1e-6)


def test_an_optimizer_that_reads_shapes_gets_its_layers_one_by_one():
    opts = {"*.weight": optax.lamb(0.1), "*": SGD}

    def trained(model):
        run = fn.TrainState.create(model.init(KEY), opts, model=model)
        run, _ = fn.train_step(model, lambda model, x: (model(x) ** 2).mean(), opts)(run, X)
        return fn.checkpoint.state_dict(model, run.params)

    plain = fn.Sequential(fn.Linear(4, 4), fn.Linear(4, 4))
    assert_same(dict(trained(fn.Scan(fn.Linear(4, 4), 2))), dict(trained(plain)), 1e-6)


@pytest.mark.parametrize(
    ("opt", "error", "message"),
    [
        ({"a.*": SGD}, ValueError, r"no optimizer's glob matches 'b.bias', 'b.weight'.*\"\*\""),
        ({"c.*": SGD, "*": SGD}, ValueError, "'c.\\*', in an optimizer's key, matches no parameter"),
        ({"a": SGD, "*": SGD}, ValueError, r"write 'a.\*'"),
        ({"*": SGD, "a.*": SGD}, ValueError, "first match wins"),
        ({"*": 0.1}, TypeError, r"got float for '\*'"),
        ({0: SGD}, TypeError, "must be a glob"),
        ({}, ValueError, "empty"),
    ],
)
def test_globs_that_do_not_share_out_the_parameters_are_refused(opt, error, message):
    with pytest.raises(error, match=message):
        fn.TrainState.create(jax.eval_shape(MODEL.init, KEY), opt)


@pytest.mark.parametrize(
    ("model", "opt", "options", "message"),
    [
        (MODEL, SGD, {}, "made for another optimizer"),
        (MODEL, {"a.*": SGD, "*": SGD}, {}, "not made for optimizers of"),
        (MODEL, {"a.*": SGD, "b.*": fn.optim.adam()}, {}, "made for another optimizer"),
        (MODEL, None, {"only": "c.*"}, "in only=, matches no parameter"),
        (fn.freeze(MODEL, "a"), None, {"only": "a.*"}, r"all that match 'a.\*' are frozen"),
        (MODEL, None, {"max_grad_norm": 0}, "max_grad_norm must be"),
    ],
)
def test_a_step_that_does_not_fit_the_run_is_refused(model, opt, options, message):
    opts = {"a.*": SGD, "b.*": SGD}
    run = fn.TrainState.create(jax.eval_shape(MODEL.init, KEY), opts)
    with pytest.raises(ValueError, match=message):
        fn.train_step(model, loss, opt or opts, **options).trace(run, X)
