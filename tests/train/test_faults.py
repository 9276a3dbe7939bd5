"""A step computes what was asked for its batch, or changes nothing and says so."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnn as fn
import funcnn.functional as F
from funcnn.core.memory import aligned_zeros
from tests.core.toys import KEY, X, assert_same

OPT = fn.optim.adamw(0.1)
GOOD = np.arange(6) % 3
BAD = np.array([0, 1, 2, 0, 3, 2])


class Net(fn.Module):
    def __init__(self):
        self.embed = fn.Remat(fn.Embedding(3, 4))
        self.norm = fn.BatchNorm1d(4)
        self.head = fn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.norm(x))


def labels(model, ids):
    return F.cross_entropy(model(X), ids)


def start(opt=OPT, **options):
    return fn.TrainState.create(Net().init(KEY, **options), opt, state=Net().init_state(), rng=KEY)


def doubled_past_nine(n):
    return jax.lax.while_loop(lambda n: n < 9, lambda n: 2 * n, n)


def arrays(run):
    return jax.tree.map(np.array, (run.params, run.state, run.opt_state))


@pytest.mark.parametrize(
    ("loss", "options", "error", "message"),
    [
        (labels, {}, IndexError, r"class ids in \[0, 3\) .* got 3"),
        (lambda m, ids: m(m.embed(ids)).std(), {}, IndexError, r"embed: expected ids in \[0, 3\), got 3"),
        (
            lambda m, ids: m(m.embed(ids)).std(),
            {"accumulate": 2, "loss_scale": "dynamic"},
            IndexError,
            "got 3",
        ),
        (lambda m, ids: jax.vmap(F.cross_entropy)(m(X), ids).mean(), {}, IndexError, "got 3"),
        (lambda m, ids: (m(X) * F.one_hot(ids, 3)).sum(), {}, IndexError, "got 3"),
        (lambda m, ids: F.binary_cross_entropy(F.sigmoid(m(X))[:, 0], ids / 2), {}, ValueError, "got 1.5"),
    ],
)
def test_a_bad_value_changes_nothing_and_raises_with_the_run_still_usable(loss, options, error, message):
    step = fn.train_step(Net(), loss, OPT, **options)
    run, _ = step(start(), GOOD)
    before = arrays(run)
    run, metrics = step(run, BAD)
    assert np.isnan(metrics["loss"])
    assert_same(arrays(run), before)
    with pytest.raises(error, match=message):
        step(run, GOOD)
    run, metrics = step(run, GOOD)
    assert np.isfinite(metrics["loss"])
    assert run.step == 3


def test_a_bad_label_raises_within_four_steps_on_a_mesh_although_no_result_is_read():
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, devices=jax.devices()[:2]), fsdp="data")
    run, step = start(sharding=plan), fn.train_step(Net(), labels, OPT)
    with pytest.raises(IndexError, match="got 3"):
        for ids in BAD, GOOD, GOOD, GOOD, GOOD:
            run, _ = step(run, plan.shard_batch(ids))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays(run)))


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: model(x / x[0, 0]).sum(),
        lambda model, x: jnp.sqrt(model(x).std() * x[0, 0]),
        lambda model, x: model(x).sum() + 1 / x[0, 0],
        lambda model, x: model(x).sum() / x[0, 0] + jax.vmap(doubled_past_nine)(jnp.arange(1, 3)).sum(),
    ],
    ids=["buffers", "gradient", "loss", "a loop that checkify refuses"],
)
def test_a_step_that_is_not_finite_changes_nothing_and_warns(loss):
    step = fn.train_step(Net(), loss, OPT)
    run, _ = jax.block_until_ready(step(start(), X - X[0, 0]))
    assert_same(arrays(run), arrays(start()))
    with pytest.warns(RuntimeWarning, match="changed nothing"):
        step(run, np.abs(X))


def test_the_error_names_a_layer_whatever_its_name_and_under_a_transform():
    model = fn.ModuleDict({"<{a}>": fn.Embedding(3, 4)})
    evaluate = fn.eval_step(model, lambda model, ids: jax.vmap(model["<{a}>"])(ids).sum())
    run = fn.TrainState.create(model.init(KEY), OPT)
    jax.block_until_ready(evaluate(run, BAD))
    with pytest.raises(IndexError, match=r"^<\{a\}>: expected ids"):
        evaluate(run, GOOD)


def test_evaluation_raises_for_a_bad_label():
    evaluate = fn.eval_step(Net(), labels)
    assert np.isnan(evaluate(start(), BAD)["loss"])
    with pytest.raises(IndexError, match="got 3"):
        evaluate(start(), GOOD)


@pytest.mark.parametrize("way", ["train", "evaluate", "shard_batch", "apply"])
def test_a_batch_is_read_as_it_was_at_the_call(way):
    model, opt = fn.Linear(256, 256), fn.optim.sgd(0.0)
    loss = lambda model, x: (model(model(x)).mean(), {"seen": x[-1, -1]})  # noqa: E731
    run, step, evaluate = fn.TrainState.create(model.init(KEY), opt), fn.train_step(model, loss, opt), None
    evaluate, plan = fn.eval_step(model, loss), fn.sharding.Plan(fn.sharding.mesh(data=-1))
    buffer, seen = aligned_zeros((512, 256), np.float32), []
    for index in range(20):
        buffer[...] = index
        if way == "train":
            run, metrics = step(run, buffer)
        elif way == "apply":
            metrics = {"seen": model.apply(run.params, buffer, method=lambda m, x: 0 * m(m(x)) + x)}
        else:
            metrics = evaluate(run, buffer) if way == "evaluate" else {"seen": plan.shard_batch(buffer)}
        seen.append(metrics["seen"])
    assert [np.max(value) for value in seen] == list(range(20))


def test_reused_parameters_do_not_follow_their_numpy_source():
    source = aligned_zeros((256, 256), np.float32)
    params = jax.block_until_ready(fn.Linear(256, 256).init(KEY, reuse={"weight": source}))
    source += 1
    assert not params["weight"].any()


def test_evaluation_draws_afresh_for_each_batch_and_a_pass_repeats():
    evaluate = fn.eval_step(Net(), lambda model, batch: jax.random.normal(model.next_rng()))
    batches = [{"x": X, "y": GOOD}, {"x": X[::-1], "y": GOOD}, {"x": X + 1, "y": GOOD}, {"x": X, "y": BAD}]
    first, second = ([float(evaluate(start(), batch)["loss"]) for batch in batches] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(batches)


def test_clipping_half_precision_gradients_gives_a_step_of_that_norm():
    model, opt = fn.Linear(4, 4), optax.chain(optax.clip_by_global_norm(1.0), fn.optim.sgd(1.0))
    params = model.init(KEY, dtype=jnp.float16)
    step = fn.train_step(model, lambda model, x: 50 * model(x).sum(), opt)
    run, metrics = step(fn.TrainState.create(params, opt), X.astype(np.float16))
    assert metrics["grad_norm"] > 256  # its square overflows float16
    np.testing.assert_allclose(optax.tree.norm(optax.tree.sub(run.params, params)), 1, rtol=5e-3)


def test_a_function_first_traced_in_a_sharded_step_is_traced_again_outside_it():
    plan, model = fn.sharding.Plan(fn.sharding.mesh(data=-1), fsdp="data"), fn.Sequential(fn.Linear(8, 8))
    teacher, params, x = jax.jit(model.apply), model.init(KEY), np.ones((8, 8), np.float32)
    step = fn.train_step(model, lambda student, _: F.mse_loss(student(x), teacher(params, x)), OPT)
    step(fn.TrainState.create(model.init(KEY, sharding=plan), OPT), plan.shard_batch(x))
    assert len(teacher(params, x).devices()) == 1
