"""FP8 models under train_step, Scan, sharding and the checkpoint manager."""

import re
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnn as fn
from funcnn import fp8
from funcnn.fp8 import convert_to_float8_training as convert
from tests.data import normal
from tests.fp8.helpers import KEY, MLP, RECIPES, assert_identical, error, init, mse, passes, worst_error

BATCH = normal(8, 16), normal(8, 16, seed=1)
LEAN = convert(MLP(), weight_dtype=jnp.float16)


def train(model, opt, steps=1, batch=BATCH, params=None, loss=mse, **options):
    params = init(model) if params is None else params
    run = fn.TrainState.create(params, opt, state=model.init_state(), model=model)
    step, history = fn.train_step(model, loss, opt, **options), []
    for _ in range(steps):
        run, metrics = step(run, batch)
        history.append(metrics)
    return run, history


def movement(model, run):
    return jax.tree.map(np.subtract, *fp8.dequantize((run.params, init(model))))


def test_an_fp8_step_runs_inside_another_program():
    model, opt = convert(fn.Linear(16, 16)), fn.optim.sgd(1.0)
    step = fn.train_step(model, mse, opt)
    nested = jax.jit(step)(fn.TrainState.create(init(model), opt), BATCH)[0]
    assert_identical(nested.params, step(fn.TrainState.create(init(model), opt), BATCH)[0].params)


@pytest.fixture(scope="module")
def float32_step():
    run, (metrics,) = train(MLP(), fn.optim.sgd(1.0))
    return movement(MLP(), run), metrics["grad_norm"]


@pytest.mark.parametrize(
    ("opt", "options"),
    [
        pytest.param(fn.optim.sgd(1.0), {}, id="plain"),
        pytest.param(optax.sgd(1.0, momentum=0.9), {"accumulate": 4}, id="optax, accumulated"),
        pytest.param(fn.optim.sgd(1.0), {"loss_scale": 1000.0}, id="scaled"),
    ],
)
def test_a_low_memory_step_follows_float32s(opt, options, float32_step):
    run, (metrics,) = train(LEAN, opt, **options)
    assert run.params["fc1"]["weight"].dtype == jnp.float16
    assert worst_error(movement(LEAN, run), float32_step[0]) < 0.2
    assert error(metrics["grad_norm"], float32_step[1]) < 0.03


def test_a_step_that_overflows_changes_nothing():
    model, opt = fp8.FP8Linear(16, 16, recipe="delayed", weight_dtype=jnp.float16), fp8.adamw()
    run, (metrics,) = train(model, opt, batch=(BATCH[0], np.inf * BATCH[1]), loss_scale="dynamic")
    assert metrics["skipped"]
    assert_identical((run.params, run.state), (init(model), model.init_state()))
    assert not any(moment.any() for moment in jax.tree.leaves(fp8.dequantize(run.opt_state)))


def test_a_scanned_model_learns_with_clipping_and_a_frozen_layer():
    model = fn.freeze(fn.Scan(fn.Remat(LEAN), 2), "*.fc1")
    run, history = train(model, optax.chain(optax.clip_by_global_norm(1.0), fp8.adamw(0.02)), steps=60)
    assert history[-1]["loss"] < 0.1 * history[0]["loss"]
    assert_identical(run.params["fc1"], init(model)["fc1"])
    assert run.params["fc2"]["weight"].scale.shape == (2,)
    assert run.opt_state[1].moments["exp_avg"]["fc1"] == {"weight": None, "bias": None}


def test_a_scan_keeps_the_saving_of_low_memory():
    model = fn.Scan(convert(MLP(128, 512), weight_dtype=jnp.float16), 16)
    opt = optax.chain(optax.clip_by_global_norm(1.0), fp8.adamw())
    run = jax.eval_shape(lambda: fn.TrainState.create(model.init(KEY), opt))
    memory = fn.train_step(model, mse, opt).lower(run, (normal(4, 128),) * 2).compile().memory_analysis()
    # Float32 holds 16 bytes a parameter.
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 11 * 16 * 2 * 128 * 512


@pytest.mark.parametrize("accumulate", [1, 2])
def test_updating_a_stack_by_layers_changes_no_value(accumulate):
    model, opt = fn.Scan(LEAN, 3), optax.chain(optax.clip_by_global_norm(0.1), fp8.adamw(0.01))

    @jax.jit
    def whole(params, opt_state, step):
        def gradient(rows):
            return fp8.value_and_grad(lambda p: model.apply(p, rows, method=mse) / accumulate)(params)[1]

        parts = [gradient([np.split(x, accumulate)[i] for x in BATCH]) for i in range(accumulate)]
        grads = jax.tree.map(lambda *each: sum(each), *fp8.dequantize(parts))
        updates, opt_state = opt.update(grads, opt_state, fp8.dequantize(params))
        return fp8.apply_updates(params, updates, step), opt_state

    want = whole(init(model), opt.init(init(model)), 0)
    run, _ = train(model, opt, accumulate=accumulate)
    # Another order of the norm's sum tips a rare rounding, and so do the microbatches' sums in float16.
    tolerance = 1e-4 if accumulate == 1 else 1e-2
    assert (
        worst_error(*fp8.dequantize(((run.params, run.opt_state[1].moments), (want[0], want[1][1].moments))))
        < tolerance
    )


def test_scan_equals_the_unrolled_stack_and_keeps_a_history_for_each_layer():
    def block():
        return fp8.FP8Linear(16, 16, recipe="delayed", history_length=2)

    models = fn.Scan(block(), 2), fn.Sequential(block(), block())
    scanned, unrolled = (
        train(model, fn.optim.sgd(0.1), steps=3, params=model.init(KEY, reuse=init(models[1])))[0]
        for model in models
    )
    stacked = jax.tree.map(
        lambda *parts: np.stack(parts), *((unrolled.params[i], unrolled.state[i]) for i in "01")
    )
    assert worst_error((scanned.params, scanned.state), stacked) < 1e-5


@pytest.mark.parametrize("wrap", [lambda layer: layer, fn.Remat], ids=["plain", "remat"])
def test_uses_and_microbatches_merge_by_maximum_and_advance_once_a_step(wrap):
    def used_twice(model, x):
        return jnp.sum(model(2 * x) + model(x))

    model = wrap(fp8.FP8Linear(1, 1, recipe="delayed", history_length=4))
    batch = np.array([[1], [-5], [3]], np.float32)
    run, _ = train(model, fn.optim.sgd(), steps=2, batch=batch, loss=used_twice, accumulate=3)
    assert run.state["amax_history"].tolist() == [10, 10, 0, 0]


def plan_of(**sizes):
    mesh = fn.sharding.mesh(**sizes, devices=jax.devices()[: np.prod(list(sizes.values()))])
    return fn.sharding.Plan(mesh, fsdp="data" if "model" in sizes else None)


@pytest.mark.parametrize("recipe", RECIPES)
def test_plans_give_one_devices_results(recipe):
    model = convert(MLP(16, 256), recipe=recipe)
    params, state = init(model), jax.tree.map(lambda history: history + 3, model.init_state())
    expected = passes(model)(params, state, *BATCH)
    # The second plan splits the batch too, and adds tensor parallelism and FSDP.
    plans = [plan_of(data=2), plan_of(data=2, model=2)]
    for plan in plans if recipe == "tensorwise" else plans[1:]:
        if "model" in plan.mesh.shape:
            model = fn.sharding.parallelize(model, plan.mesh, {"fc1": "column", "fc2": "row"})
        actual = passes(model)(plan.shard(params, model), state, *plan.shard_batch(BATCH))
        assert worst_error(actual, expected) < 1e-5


@pytest.mark.parametrize("parts", [(128, 128), (256, 256), (256, 512)], ids=str)
def test_a_fused_layer_has_one_devices_blocks(parts):
    model = fp8.FP8Linear(16, sum(parts), bias=False, recipe="blockwise")
    mesh = fn.sharding.mesh(model=2, devices=jax.devices()[:2])
    split = fn.sharding.parallelize(model, mesh, {"": ("column", parts)})
    params = {"weight": normal(sum(parts), 16)}
    # An outlier erases the rest of its block, which shows the rows that the block holds.
    params["weight"][parts[0], 0] = 1e9
    actual = jax.jit(split.apply)(split.init(KEY, reuse=params), BATCH[0])
    np.testing.assert_allclose(actual, jax.jit(model.apply)(params, BATCH[0]), rtol=1e-5, atol=1e-5)


def compile_fsdp(model, opt, run, batch, folder):
    """The compiled step, and the dtype and shape of each array that it gathers."""
    # A CPU has no float8 collectives and widens them later, so look at the program as it is partitioned.
    dump = {"xla_dump_to": str(folder), "xla_dump_hlo_pass_re": "spmd-partitioning"}
    # A cached program would dump nothing, and the cache's key ignores those options. No pass has this name.
    dump["xla_disable_hlo_passes"] = uuid.uuid4().hex
    step = fn.train_step(model, mse, opt).lower(run, batch).compile(dump)
    (program,) = folder.glob("*after_spmd-partitioning*.txt")
    found = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather\(", program.read_text())
    return step, {(dtype, tuple(map(int, shape.split(",")))) for dtype, shape in found}


@pytest.mark.parametrize("recipe", RECIPES)
def test_fsdp_gathers_nothing_large_but_fp8(recipe, tmp_path):
    plan, opt = plan_of(data=2, model=1), fn.optim.sgd()
    model = convert(MLP(256, 512), recipe=recipe)
    params = plan.shard(jax.eval_shape(model.init, KEY), model)
    run = fn.TrainState.create(params, opt, state=model.init_state())
    _, gathered = compile_fsdp(model, opt, run, plan.shard_batch((normal(1024, 256),) * 2), tmp_path)
    assert {dtype for dtype, shape in gathered if np.prod(shape) >= 256 * 512} == {"f8e4m3fn"}, gathered


def test_fsdp_splits_low_memory_state_and_gathers_weights_as_fp8(tmp_path):
    plan, opt = plan_of(data=4, model=1), fp8.adamw(0.01)
    batch = normal(512, 16), normal(512, 16, seed=1)
    run = fn.TrainState.create(LEAN.init(KEY, sharding=plan, reuse=init(LEAN)), opt)
    step, gathered = compile_fsdp(LEAN, opt, run, plan.shard_batch(batch), tmp_path)
    assert {found for found in gathered if len(found[1]) > 1} == {
        ("f8e4m3fn", (32, 16)),
        ("f8e4m3fn", (16, 32)),
    }

    run, metrics = step(run, plan.shard_batch(batch))
    alone, (expected,) = train(LEAN, opt, batch=batch)
    for tensor in (tree["fc1"]["weight"] for tree in (run.params, *run.opt_state.moments.values())):
        assert tensor.value.addressable_shards[0].data.size == tensor.size // 4
    assert worst_error(metrics, expected) < 1e-5
    assert worst_error(run.params, alone.params) < 1e-4


def test_the_manager_resumes_a_low_memory_run_exactly(tmp_path):
    model, opt = fp8.FP8Linear(16, 16, recipe="delayed", weight_dtype=jnp.bfloat16), fp8.adamw(1e-3)
    step = fn.train_step(model, mse, opt)

    def fresh():
        return fn.TrainState.create(init(model), opt, state=model.init_state())

    def advance(run):
        for _ in range(3):
            run, _ = step(run, BATCH)
        return run

    with fn.checkpoint.Manager(tmp_path) as manager:
        manager.save(3, run := advance(fresh()))
        manager.wait()
        assert_identical(advance(manager.restore(like=fresh())), advance(run))
