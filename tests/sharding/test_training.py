"""Training under every plan follows one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import funcnn as fn
from benchmarks.sharding import SEVEN_BILLION, Decoder, compile_step
from funcnn.sharding import Plan, collectives, mesh
from tests.data import normal
from tests.sharding.nets import KEY, PLANS, Block, assert_trees_close, drawn, planned, run_counting, train

# The block learns to return its input.
BATCHES = [dict.fromkeys("xy", normal(16, 4, 32, seed=step % 2)) for step in range(10)]


@functools.cache
def block_run(name):
    model = Block(dropout=0.1)
    return train(*(planned(model, name) if name else (model, None)), BATCHES)


@pytest.mark.parametrize("name", PLANS)
def test_ten_steps_of_a_transformer_block_with_dropout_equal_one_devices(name):
    losses, expected = block_run(name)[0], block_run(None)[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < 0.4 * losses[1] < 0.4  # on the same batch


@pytest.mark.parametrize("name", PLANS)
def test_moments_and_new_parameters_keep_their_placement(name):
    model, plan = planned(Block(dropout=0.1), name)
    run, born = block_run(name)[1], drawn(model, plan)[0]
    for tree in (run.params, *run.opt_state.moments.values()):
        assert jax.tree.map(lambda leaf: leaf.sharding, tree) == jax.tree.map(
            lambda leaf: leaf.sharding, born
        )
    assert all(leaf.sharding.mesh == plan.mesh for leaf in jax.tree.leaves(run))


@pytest.mark.parametrize(("name", "share"), [("data", 1), ("fsdp", 1 / 8), ("mixed", 1 / 8)])
def test_each_device_holds_its_share_of_parameters_and_moments(name, share):
    run = block_run(name)[1]
    leaves = jax.tree.leaves((run.params, run.opt_state))
    for device in range(8):
        held = sum(leaf.addressable_shards[device].data.nbytes for leaf in leaves)
        assert held / sum(leaf.nbytes for leaf in leaves) == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize("name", ["fsdp", "mixed"])
def test_fsdp_gathers_weights_and_leaves_activations_where_they_are(name):
    _, run, step = block_run(name)
    batch = planned(Block(), name)[1].shard_batch(BATCHES[0])
    traffic = collectives(step.lower(run, batch).compile())
    assert "all-gather" in traffic and not {"all-to-all", "collective-permute"} & traffic.keys()


def test_a_step_of_seven_billion_parameters_compiles_from_abstract_shapes():
    model = Decoder(**SEVEN_BILLION)
    count = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(model.init, KEY)))
    memory = compile_step(model, {"data": 2, "model": 4}, rows=8, length=64).memory_analysis()
    assert count > 7e9
    assert memory.argument_size_in_bytes == pytest.approx(3 * 4 * count / 8, rel=0.01)
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes


def test_plain_jax_grad_places_each_gradient_as_its_parameter():
    model, plan = planned(fn.Sequential(fn.Linear(8, 16), fn.Linear(16, 8)), "mixed", {"0": "column"})
    params = drawn(model, plan)[0]
    grads = jax.jit(jax.grad(lambda params, x: model.apply(params, x).sum()))(
        params, plan.shard_batch(normal(4, 8))
    )
    assert jax.tree.map(lambda leaf: leaf.sharding, grads) == jax.tree.map(lambda leaf: leaf.sharding, params)


def test_a_step_compiles_once(caplog):
    model, plan = planned(fn.Sequential(fn.Linear(8, 8), fn.BatchNorm1d(8)), "mixed", {"0": "column"})
    batch = {"x": normal(8, 8), "y": normal(8, 8)}
    _, run, step = train(model, plan, [batch])
    with jax.log_compiles():
        step(run, plan.shard_batch(batch))
    assert not [record for record in caplog.messages if "Compiling" in record]


def test_accumulation_on_a_mesh_equals_one_device():
    model, batches = fn.Linear(32, 32), [{"x": normal(64, 4, 32), "y": normal(64, 4, 32, seed=1)}] * 3
    plan = Plan(mesh(data=8))
    losses = train(model, plan, batches, accumulate=2)[0]
    assert_trees_close(losses, train(model, None, batches)[0])


class Layer(fn.Module):
    def __init__(self):
        self.fc1, self.fc2 = fn.Linear(8, 16, bias=False), fn.Linear(16, 8)
        self.norm, self.drop = fn.BatchNorm1d(16), fn.Dropout(0.25)

    def forward(self, x):
        return x + self.fc2(self.drop(jnp.tanh(self.norm(self.fc1(x)))))


@functools.cache
def deep_run(name):
    """The losses and final state dict of three layers: unrolled on one device, or scanned under a plan."""
    if name is None:
        model, plan = fn.Sequential(Layer(), Layer(), Layer()), None
    else:
        model, plan = planned(fn.Scan(fn.Remat(Layer()), 3), name, {"*.fc1": "column", "*.fc2": "row"})
    batches = [{"x": normal(16, 8, seed=step), "y": normal(16, 8, seed=9)} for step in range(3)]
    losses, run, _ = train(model, plan, batches)
    return losses, dict(fn.checkpoint.state_dict(model, run.params, run.state))


@pytest.mark.parametrize("name", PLANS)
def test_a_scanned_and_rematerialised_stack_equals_the_unrolled_one_with_its_buffers(name):
    assert_trees_close(deep_run(name), deep_run(None), 1e-4)


class Masks(fn.Module):
    def __init__(self):
        self.drop = fn.Dropout(0.5)

    def forward(self, x):
        """Appends this layer's mask as the lowest binary digit."""
        return 2 * x + self.drop(jnp.ones_like(x)) / 2


def test_dropout_differs_between_layers_and_rows_and_not_between_meshes():
    f = jax.jit(lambda x: fn.Scan(Masks(), 3).apply({}, x, train=True, rng=KEY))
    x = np.zeros((8, 64), np.float32)
    digits = np.asarray(f(x), int)
    masks = [tuple(row) for layer in range(3) for row in digits >> layer & 1]
    assert len(set(masks)) == 24
    for ways in (2, 8):
        np.testing.assert_array_equal(f(Plan(mesh(data=ways)).shard_batch(x)), digits)


def test_batch_norm_uses_the_statistics_of_the_whole_batch():
    model, plan = fn.BatchNorm2d(3, momentum=1.0), Plan(mesh(data=8))
    x = normal(8, 3, 4, 4) + np.arange(8, dtype=np.float32)[:, None, None, None]
    f = functools.partial(model.apply_with_state, train=True)
    trees = model.init(KEY, sharding=plan), model.init_state(sharding=plan)
    (y, state), traffic = run_counting(f, *trees, plan.shard_batch(x))
    axes = (0, 2, 3)
    assert_trees_close(y, (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5))
    assert_trees_close((state["running_mean"], state["running_var"]), (x.mean(axes), x.var(axes, ddof=1)))
    assert list(traffic) == ["all-reduce"]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (fn.Conv2d(64, 64, 3, padding=1), (64, 12, 12)),
        (fn.Conv2d(3, 16, 7, stride=2, padding=3), (3, 16, 16)),
        (fn.Conv2d(16, 32, 1), (16, 8, 8)),
        (fn.Conv2d(16, 16, 3, stride=2, padding=1, groups=16), (16, 8, 8)),
        (fn.Conv2d(16, 16, 3, padding=1, groups=4), (16, 8, 8)),
        (fn.ConvTranspose2d(16, 8, 4, stride=2, padding=1), (16, 4, 4)),
        (fn.Conv1d(8, 8, 3, dilation=2), (8, 16)),
        (fn.Conv3d(4, 4, 2, groups=2), (4, 4, 4, 4)),
        (fn.Sequential(fn.Conv2d(4, 8, 1), fn.MaxPool2d(3, 2, 1), fn.GroupNorm(2, 8)), (4, 8, 8)),
    ],
    ids=["dense", "stem", "1x1", "depthwise", "grouped", "transposed", "1d", "3d", "pooled"],
)
def test_convolutions_on_a_split_batch_equal_one_device_and_exchange_only_weight_gradients(layer, shape):
    plan, x, params = Plan(mesh(data=4)), normal(16, *shape), drawn(layer)[0]
    gradients = jax.grad(lambda params, x: jnp.sin(layer.apply(params, x)).mean(), (0, 1))
    actual, traffic = run_counting(gradients, plan.shard(params), plan.shard_batch(x))
    for ours, expected in zip(*map(jax.tree.leaves, (actual, jax.jit(gradients)(params, x))), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    assert actual[1].sharding.spec == P("data")
    assert list(traffic) == ["all-reduce"]
    assert traffic["all-reduce"].bytes <= 4 * sum(leaf.nbytes for leaf in jax.tree.leaves(params))


def test_fsdp_leaves_the_activations_of_a_scan_where_they_are():
    class Gated(fn.Module):
        def __init__(self):
            self.gate_up, self.down = fn.Linear(64, 256), fn.Linear(128, 64)

        def forward(self, x):
            gate, up = jnp.split(self.gate_up(x), 2, -1)
            return self.down(gate * up)

    model, plan, opt = fn.Scan(Gated(), 2), Plan(mesh(data=8), fsdp="data"), fn.optim.sgd(0.1)
    run = fn.TrainState.create(plan.shard(jax.eval_shape(model.init, KEY), model), opt)
    step = fn.train_step(model, lambda model, x: model(x).sum(), opt)
    moved = fn.sharding.estimate(step, run, plan.shard_batch(jax.ShapeDtypeStruct((8, 64), jnp.float32)))
    assert set(moved.collectives) == {"all-gather", "all-reduce"}
