"""Activations stay split as the batch is, whoever calls the model."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import funcnn as fn
import funcnn.functional as F
from funcnn.sharding import Plan, collectives, mesh
from tests.data import normal
from tests.sharding.nets import KEY, LanguageModel, assert_trees_close, drawn, train

OPT = fn.optim.sgd(0.1)
IDS = np.random.default_rng(0).integers(32, size=(8, 256), dtype=np.int32)
MODEL = LanguageModel(
    32, 16, fn.Sequential(fn.RMSNorm(16), fn.Linear(16, 64), fn.GELU(), fn.Linear(64, 16), fn.RMSNorm(16))
)
# name: (mesh sizes, the plan's options)
PLANS = {
    "fsdp": ({"data": 8}, {"fsdp": "data"}),
    "context": ({"data": 2, "context": 4}, {"fsdp": ("data", "context"), "context_axis": "context"}),
    "renamed": ({"dp": 2, "seq": 4}, {"fsdp": ("dp", "seq"), "batch_axis": "dp", "context_axis": "seq"}),
}


def planned(name):
    sizes, options = PLANS[name]
    return Plan(mesh(**sizes), **options)


def loss(model, ids):
    return F.cross_entropy(model(ids).swapaxes(1, 2), ids)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("caller", ["train_step", "eval_step", "jit"])
def test_weights_move_and_activations_do_not(name, caller):
    plan = planned(name)
    run = fn.TrainState.create(plan.shard(jax.eval_shape(MODEL.init, KEY), MODEL), OPT)
    ids = plan.shard_batch(IDS)
    if caller == "jit":
        lowered = jax.jit(plan.attach(MODEL).apply).lower(run.params, ids)
    else:
        step = fn.train_step(MODEL, loss, OPT) if caller == "train_step" else fn.eval_step(MODEL, loss)
        lowered = step.lower(run, ids)
    traffic = collectives(lowered.compile())
    weights = 4 * sum(leaf.size for leaf in jax.tree.leaves(run.params))
    assert sum(kind.bytes for kind in traffic.values()) < (4 if caller == "train_step" else 1.5) * weights


@pytest.mark.parametrize("accumulate", [1, 2])
def test_steps_on_split_sequences_equal_one_devices(accumulate):
    batches = [IDS[:, :16]] * 2
    losses = train(MODEL, planned("context"), batches, loss, accumulate=accumulate)[0]
    assert_trees_close(losses, train(MODEL, None, batches, loss)[0])


def test_a_plain_call_on_split_sequences_equals_one_devices_and_stays_split():
    plan = planned("context")
    expected = MODEL.apply(drawn(MODEL)[0], IDS[:, :16])
    logits = jax.jit(MODEL.apply)(drawn(MODEL, plan)[0], plan.shard_batch(IDS[:, :16]))
    assert logits.sharding.spec == P("data", "context")
    assert_trees_close(logits, expected)


@pytest.mark.parametrize(("sizes", "rows"), [({"data": 2, "context": 4}, "data"), ({"context": 4}, None)])
def test_shard_batch_splits_the_sequences_too(sizes, rows):
    batch = {"x": normal(2, 8, 3), "y": normal(2), "soft": normal(2, 3)}
    placed = Plan(mesh(**sizes), context_axis="context").shard_batch(batch)
    whole = P(rows) if rows else P()
    assert {k: v.sharding.spec for k, v in placed.items()} == {
        "x": P(rows, "context"),
        "y": whole,
        "soft": whole,
    }
    assert_trees_close(placed, batch, 0)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: planned("context").shard_batch(IDS[:, :9]), "sequences of 9.*multiple of 4"),
        (lambda: Plan(mesh(data=8), context_axis="context"), "context_axis: unknown mesh axis"),
        (lambda: Plan(mesh(data=8), model_axis="tp"), "model_axis: unknown mesh axis"),
        (lambda: Plan(mesh(data=8), context_axis="data"), "an axis of its own"),
    ],
)
def test_axes_that_do_not_fit_raise(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_the_rows_of_a_split_sequence_reach_the_loss_without_a_data_axis():
    plan = Plan(mesh(context=4), context_axis="context")
    sizes = {"vocab_size": 16, "n_embd": 8, "n_head": 4, "n_layer": 1}
    model = fn.models.from_config({"model_type": "gpt2", **sizes})
    params = plan.shard(jax.eval_shape(model.init, KEY), model)
    ids = plan.shard_batch(jax.ShapeDtypeStruct((2, 256), np.int32))
    loss = jax.jit(lambda params, ids: model.apply(params, ids, method="loss"))
    assert "all-gather" not in collectives(loss.lower(params, ids).compile())
