"""`MixtureOfExperts` on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import funcnn as fn
import funcnn.functional as F
from funcnn.sharding import Plan, mesh, parallelize
from tests.data import normal
from tests.forms import assert_same_values, gradient

KEY = jax.random.key(0)
MODEL = fn.Scan(fn.Remat(fn.MixtureOfExperts(8, 6, 4, 2)), 2)
WEIGHTS = {
    key: normal(*value.shape, seed=index) / 2
    for index, (key, value) in enumerate(
        jax.eval_shape(lambda: fn.checkpoint.state_dict(MODEL, MODEL.init(KEY))).items()
    )
}
BATCH = {"x": normal(4, 6, 8), "mask": np.tri(4, 6, 2, dtype=np.int32)}
STYLES = {"*.gate_proj": "column", "*.up_proj": "column", "*.down_proj": "row"}


def loss(model, batch):
    y, logits = fn.with_router_logits(model, batch["x"])
    return jnp.sin(y.astype(jnp.float32)).mean() + F.load_balancing_loss(logits, 2, batch["mask"])


def stepped(model, plan=None, **options):
    """The loss and the weights after one step."""
    params, _ = fn.checkpoint.load_state_dict(model, WEIGHTS, sharding=plan)
    opt, batch = optax.sgd(1.0), BATCH if plan is None else plan.shard_batch(BATCH)
    run, metrics = fn.train_step(model, loss, opt, **options)(fn.TrainState.create(params, opt), batch)
    return jax.device_get((metrics["loss"], run.params))


@functools.cache
def on_one_device():
    return stepped(MODEL)


BOTH = ("data", "expert")
PLANS = {
    "fsdp alone": (Plan(mesh(data=2), fsdp="data"), P(None, None, "data")),
    "experts alone": (Plan(mesh(expert=4)), P(None, "expert")),
    "experts, fsdp and tensors": (
        Plan(mesh(data=2, expert=2, model=2), fsdp=BOTH, batch_axis=BOTH),
        P(None, "expert", "model", "data"),
    ),
    "experts along the sequence": (
        Plan(mesh(data=2, context=2), context_axis="context", expert_axis="context"),
        P(None, "context"),
    ),
    "experts in place of tensors": (Plan(mesh(data=2, model=2), expert_axis="model"), P(None, "model")),
}


def model_for(plan):
    return parallelize(MODEL, plan.mesh, STYLES) if plan.model_axis else MODEL


@pytest.mark.parametrize(("plan", "spec"), PLANS.values(), ids=PLANS)
def test_a_plan_deals_out_the_experts_and_splits_each_over_the_other_axes(plan, spec):
    placed = plan.shard(jax.eval_shape(model_for(plan).init, KEY), model_for(plan))
    assert placed["experts"]["up_proj"]["weight"].sharding.spec == spec


@pytest.mark.parametrize("name", ["experts, fsdp and tensors", "experts in place of tensors"])
def test_a_step_on_a_mesh_equals_that_on_one_device(name):
    plan, _ = PLANS[name]
    assert_same_values(stepped(model_for(plan), plan), on_one_device(), 1e-5)


def test_microbatches_share_one_balancing_loss():
    assert_same_values(stepped(MODEL, accumulate=2), on_one_device(), 1e-5)


def test_under_autocast_fsdp_gives_the_gradients_of_one_device():
    model, (plan, _) = fn.autocast(fn.MixtureOfExperts(8, 6, 2, 2), jnp.bfloat16), PLANS["fsdp alone"]
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 2, jax.eval_shape(model.init, KEY))
    run = jax.jit(gradient(model.apply))
    assert_same_values(
        run(plan.shard(params, model), plan.shard_batch(BATCH["x"])), run(params, BATCH["x"]), 0.02
    )


def test_tokens_travel_and_experts_stay():
    model = fn.autocast(fn.MixtureOfExperts(8, 512, 4, 2), jnp.bfloat16)
    plan, opt = Plan(mesh(data=4, model=2), fsdp="data", expert_axis="data"), optax.sgd(1.0)
    run = fn.TrainState.create(plan.shard(jax.eval_shape(model.init, KEY), model), opt)
    estimate = fn.sharding.estimate(fn.train_step(model, loss, opt), run, plan.shard_batch(BATCH))
    assert 0 < estimate.traffic < 8 * 512 * 2  # less than one matrix


def test_experts_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match=r"4 experts do not divide over the 8 devices .* 'expert'"):
        MODEL.init(KEY, sharding=Plan(mesh(expert=8)))
