"""Explicit axes, under `jax.set_mesh` and on arrays that users place themselves."""

import contextlib
import functools
import pickle

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
import funcnn.functional as F
from funcnn.sharding import Plan, parallelize, vocab_parallel_cross_entropy
from tests.catalogue.test_catalogue import ROWS, Call
from tests.data import normal
from tests.sharding.nets import KEY, LanguageModel, assert_trees_close, drawn

IDS = np.random.default_rng(0).integers(10, size=(4, 6), dtype=np.int32)
PLAIN = LanguageModel(10, 8, fn.Sequential(fn.Linear(8, 8, bias=False), fn.Dropout(0.1), fn.BatchNorm1d(6)))
OPT = fn.optim.sgd(0.1, momentum=0.9)
WAYS = ["context", "arrays"]


def grid():
    return jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])


@contextlib.contextmanager
def explicit(way):
    """Gives the model, the plan, and a function that does to the plan's arrays what the user would."""

    def by_hand(tree):
        return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(grid(), x.sharding.spec)), tree)

    model = parallelize(PLAIN, grid(), {"wte": "vocab", "body.0": ("column", 2)})
    with jax.set_mesh(grid()) if way == "context" else contextlib.nullcontext():
        yield model, Plan(grid(), fsdp="data"), (lambda tree: tree) if way == "context" else by_hand


def loss(model, ids):
    return vocab_parallel_cross_entropy(model(ids), ids)


def types(tree):
    return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, tree)


def steps(model, trees, ids, folder):
    run, step = fn.TrainState.create(trees[0], OPT, state=trees[1], rng=KEY), fn.train_step(model, loss, OPT)
    run, first = step(run, ids)
    with fn.checkpoint.Manager(folder) as manager:
        manager.save(1, run)
        run, second = step(manager.restore(run), ids)
    assert types((run.params, run.state)) == types(trees)
    weights = dict(fn.checkpoint.state_dict(model, run.params, run.state))
    return jax.device_get((first, second, fn.eval_step(model, loss)(run, ids), weights))


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    return steps(PLAIN, drawn(PLAIN), IDS, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("way", WAYS)
def test_training_resuming_and_evaluating_equal_one_devices(way, one_device, tmp_path):
    with explicit(way) as (model, plan, place):
        trees, ids = place((drawn(model, plan), plan.shard_batch(IDS)))
        assert jax.typeof(ids).sharding.spec == P("data", None)
        found = steps(model, trees, ids, tmp_path)
    assert_trees_close(found, one_device, 1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_a_step_of_ones_own_equals_one_devices(way):
    def step(model, grid, params, state, ids):
        def objective(params):
            logits, after = model.apply_with_state(params, state, ids, train=True, rng=KEY)
            return vocab_parallel_cross_entropy(logits, ids, mesh=grid), (logits, after)

        grads, (logits, state) = jax.grad(objective, has_aux=True)(params)
        opt = fn.optim.adamw(1e-2)
        return optax.apply_updates(params, opt.update(grads, opt.init(params), params)[0]), state, logits

    *expected, expected_logits = jax.jit(functools.partial(step, PLAIN, None))(*drawn(PLAIN), IDS)
    with explicit(way) as (model, plan, place):
        trees, ids = place((drawn(model, plan), plan.shard_batch(IDS)))
        *after, logits = jax.jit(functools.partial(step, model, grid()))(*trees, ids)
        assert types(tuple(after)) == types(trees)
        assert jax.typeof(logits).sharding.spec == P("data", None, None)
        weights = jax.device_get(dict(fn.checkpoint.state_dict(model, *after)))
    assert_trees_close(
        (weights, logits), (dict(fn.checkpoint.state_dict(PLAIN, *expected)), expected_logits), 1e-4
    )


@pytest.mark.parametrize("way", WAYS)
def test_weights_are_made_converted_saved_and_loaded(way, tmp_path):
    expected = dict(fn.checkpoint.state_dict(PLAIN, PLAIN.init(KEY), PLAIN.init_state()))
    with explicit(way) as (model, plan, place):
        params, state = place((model.init(KEY, sharding=plan), model.init_state(sharding=plan)))
        if way == "context":
            assert types(jax.eval_shape(functools.partial(model.init, sharding=plan), KEY)) == types(params)
        fn.checkpoint.save(tmp_path / "model.safetensors", model, params, state)
        plain, _ = place(fn.checkpoint.load(tmp_path / "model.safetensors", PLAIN, sharding=plan))
        adapted = fn.lora(model, "body.0", rank=2)
        _, merged = fn.merge_lora(adapted, place(adapted.init(KEY, reuse=plain, sharding=plan)))
        weights = dict(fn.checkpoint.state_dict(model, merged, state))
        loaded = fn.checkpoint.load_state_dict(model, weights, like=(params, state))
        assert types(loaded) == types((params, state))
        weights = jax.device_get(dict(fn.checkpoint.state_dict(model, *loaded)))
    assert_trees_close(weights, expected)


def test_every_layer_has_a_gradient_of_its_arguments_types():
    def split(axis, leaf):
        dims = [dim for dim, size in enumerate(leaf.shape) if size % 2 == 0][:1]
        spec = P(*(axis if dim in dims else None for dim in range(leaf.ndim)))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(grid(), spec))

    def gradient(call, point, others):
        outputs, pullback = jax.vjp(lambda point: call.forward(point, others)[0], point)
        return pullback(
            jax.tree.map(lambda y: y if y.dtype.kind == "f" else np.zeros(y.shape, jax.float0), outputs)
        )[0]

    for row in (row for row in ROWS if not type(row.layer).__module__.startswith("funcnn.sharding")):
        call = Call(row.layer, row.inputs, row.train)
        params = jax.tree.map(functools.partial(split, "model"), call.point[0])
        floats, others = jax.tree.map(functools.partial(split, "data"), (call.point[1], call.others))
        with jax.set_mesh(grid()):
            grads = jax.eval_shape(functools.partial(gradient, call), (params, floats), others)
        assert types(grads) == types((params, floats)), row.name


@pytest.mark.parametrize("way", WAYS)
def test_functions_outside_a_model_keep_their_inputs_split(way):
    def results(table, ids):
        def objective(table):
            rows = F.linear(F.embedding(ids, table), table[:, ::-1])
            pooled = F.adaptive_avg_pool1d(F.group_norm(input=rows, num_groups=3), 4)
            return F.cross_entropy(pooled, ids[:, :4] % 6), pooled

        return jax.grad(objective, has_aux=True)(table)

    table = normal(10, 8)
    expected = jax.jit(results)(table, IDS)
    with explicit(way):
        table, ids = jax.device_put((table, IDS), NamedSharding(grid(), P("data")))
        grad, pooled = jax.jit(results)(table, ids)
        assert types((grad, F.embedding(ids, table))) == types((table, pooled))
        assert jax.typeof(pooled).sharding.spec == P("data", None, None)
    assert_trees_close((grad, pooled), expected)
    assert pickle.loads(pickle.dumps(F.embedding)) is F.embedding


@pytest.mark.parametrize("way", WAYS)
def test_vmap_gives_each_of_the_split_rows_its_gradient(way):
    model = fn.Linear(8, 10)
    each = jax.vmap(jax.grad(lambda params, x, y: F.cross_entropy(model.apply(params, x), y)), (None, 0, 0))
    params, batch = jax.device_get(drawn(model)[0]), (normal(4, 8), IDS[:, 0])
    with explicit(way):
        grads = jax.jit(each)(params, *jax.device_put(batch, NamedSharding(grid(), P("data"))))
    assert jax.typeof(grads["weight"]).sharding.spec == P("data", None, None)
    assert_trees_close(grads, jax.jit(each)(params, *batch))
