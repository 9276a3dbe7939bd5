"""Microbatches give the loss, metrics and update of the whole batch, however the loss reduces over its rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.core.toys import KEY, assert_same

MODEL = fn.Sequential(fn.Linear(4, 6), fn.Tanh(), fn.Linear(6, 4))
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
# The second microbatch of four has no label at all.
Y = np.array([0, 1, -100, -100, 2, -100, 3, 1])
BATCH = {"x": X, "y": Y, "mask": (Y >= 0).astype(np.float32), "epoch": 3}
CLASSES = np.array([1, 2, 3, 0.5], np.float32)


def entropy(model, batch, **options):
    return F.cross_entropy(model(batch["x"]), batch["y"], **options)


def rows(model, batch):
    return entropy(model, batch, reduction="none")


LOSSES = {
    "ignored labels": entropy,
    "class weights": lambda m, b: entropy(m, b, weight=CLASSES, label_smoothing=0.1),
    "sum": lambda m, b: entropy(m, b, reduction="sum"),
    "weighted squares": lambda m, b: F.mse_loss(m(b["x"])[:, 0], b["x"][:, 1], weight=b["mask"]),
    "chunked": lambda m, b: F.linear_cross_entropy(m[:2](b["x"]), m[2].weight, b["y"], linear_bias=m[2].bias),
    "own mask": lambda m, b: (rows(m, b) * b["mask"]).sum() / b["mask"].sum(),
    "own product": lambda m, b: rows(m, b) @ b["mask"] / jnp.count_nonzero(b["mask"]),
    "by the length": lambda m, b: (m(b["x"]) ** 2).sum(0).sum() / len(b["x"]),
    "two terms and a penalty": lambda m, b: (
        entropy(m, b) * m[0].bias[0] + b["epoch"] * m(b["x"]).mean() + 0.1 * (m[0].weight ** 2).sum()
    ),
    "not linear": lambda m, b: jnp.sqrt(entropy(m, b)) + (m(b["x"]).mean(0) ** 2).sum() + rows(m, b).max(),
    "jitted": lambda m, b: jax.jit(F.cross_entropy)(m(b["x"]), b["y"]),
    "terms that are divided first": lambda m, b: (rows(m, b) / len(b["x"])).sum(),
    "weights that add up to one": lambda m, b: (
        rows(m, b) @ (b["mask"] / b["mask"].sum()) + (jax.nn.softmax(b["x"][:, 0]) * rows(m, b)).sum()
    ),
    "standardised targets": lambda m, b: F.mse_loss(m(b["x"]), (b["x"] - b["x"].mean(0)) / b["x"].std(0)),
    "weights of one": lambda m, b: (rows(m, b) / jnp.ones(len(b["x"])).sum()).sum(),
    "weights from NumPy": lambda m, b: rows(m, b) @ np.full(len(b["x"]), 1 / len(b["x"]), np.float32),
    "a scale around the model": lambda m, b: F.mse_loss(m(b["x"] / b["x"].std()) * b["x"].std(), b["x"]),
    "means by class": lambda m, b: (
        jax.ops.segment_sum(rows(m, b), b["y"], 4) / (1 + jax.ops.segment_sum(b["mask"], b["y"], 4))
    ).sum(),
    "a long sum": lambda m, b: sum([m(b["x"]).mean() / 400] * 400),
    "a hidden sum": lambda m, b: with_rule(lambda z: 2 * z.sum())(rows(m, b)) / b["mask"].sum(),
    "a statistic that a call is given": lambda m, b: with_slope(jnp.divide)(
        rows(m, b), b["mask"].sum()
    ).sum(),
    "a hidden statistic": lambda m, b: (rows(m, b) / with_rule(lambda x: x.std())(b["x"])).sum(),
    "separate rows in a loop": lambda m, b: jax.lax.map(jax.nn.softmax, m(b["x"]))[:, 0] @ b["mask"],
    "beside a hidden mean": lambda m, b: (entropy(m, b) + with_rule(lambda x: x.mean())(m(b["x"]) ** 2)) / 2,
    "in checkpoints": lambda m, b: jax.checkpoint(
        lambda: jax.checkpoint(F.cross_entropy)(m(b["x"] / b["x"].std()), b["y"]) ** 2
    )(),
    # An imported block in a `Remat` returns whether its checks held in this way.
    "a flag from a checkpoint": lambda m, b: (
        entropy(m, b) * jnp.where(jax.checkpoint(jnp.all)(m(b["x"]) < 99), 1, jnp.nan)
    ),
}


def stepped(loss, model=MODEL, **options):
    opt = fn.optim.sgd(1.0)
    run, metrics = fn.train_step(model, loss, opt, **options)(
        fn.TrainState.create(MODEL.init(KEY), opt), BATCH
    )
    return run.params, metrics


@pytest.mark.parametrize("name", LOSSES)
def test_the_update_is_the_whole_batchs(name):
    assert_same(stepped(LOSSES[name], accumulate=4), stepped(LOSSES[name]), 1e-5)


@pytest.mark.parametrize("name", ["ignored labels", "chunked", "weights that add up to one"])
def test_a_microbatch_can_be_one_row(name):
    assert_same(stepped(LOSSES[name], accumulate=8), stepped(LOSSES[name]), 1e-5)


@pytest.mark.parametrize(
    "name", ["two terms and a penalty", "weights that add up to one", "chunked", "beside a hidden mean"]
)
def test_microbatches_may_differ_in_size(name):
    assert_same(stepped(LOSSES[name], accumulate=5), stepped(LOSSES[name]), 1e-5)


def contrastive(z):
    return F.cross_entropy(z @ z.T, jnp.arange(len(z)), reduction="none")


def with_rule(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda z: jax.vjp(function, z), lambda pullback, g: pullback(g))
    return wrapped


def with_slope(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


MEETING = {
    "contrastive": contrastive,
    "in a checkpoint": jax.checkpoint(contrastive),
    "custom_vjp": with_rule(contrastive),
    "its mean": with_rule(lambda z: contrastive(z).mean()),
    "custom_jvp": with_slope(lambda z: jnp.exp(z) / jnp.exp(z).sum(0)),
    "nested": with_rule(jax.checkpoint(jax.jit(lambda z: (z - z.mean(0)) ** 2))),
    "by the length": with_rule(lambda z: z / len(z)),
    "in order": lambda z: jax.lax.cumsum(z, 0),
    "in order in a call": with_rule(lambda z: jax.lax.cumsum(z, 0)),
    "a branch": lambda z: jax.lax.cond(z.sum() > 0, jnp.square, lambda z: z / z.std(), z),
    "each row against all": lambda z: jax.lax.map(lambda row: jax.nn.logsumexp(z @ row), z),
    "carried along the rows": lambda z: jax.lax.scan(lambda h, row: (h + row, h), jnp.zeros(4), z)[1],
    "Sinkhorn": lambda z: jax.lax.fori_loop(0, 3, lambda _, q: q / q.sum(0), jnp.exp(z)),
}


def test_a_sum_over_rows_that_meet_is_averaged_wherever_they_meet():
    def loss(model, batch):
        z = model(batch["x"])
        sums = {name: function(z).sum() for name, function in MEETING.items()}
        return sums["in a checkpoint"] + sums["custom_vjp"], sums

    def by_hand(params):
        halves = jax.vmap(lambda x: MODEL.apply(params, {"x": x}, method=loss))(X.reshape(2, 4, 4))
        return jax.tree.map(jnp.mean, halves)

    (_, expected), grads = jax.jit(jax.value_and_grad(by_hand, has_aux=True))(MODEL.init(KEY))
    params, metrics = stepped(loss, accumulate=2)
    assert_same({name: metrics[name] for name in MEETING}, expected, 1e-5)
    assert_same(params, jax.tree.map(jnp.subtract, MODEL.init(KEY), grads), 1e-5)


@pytest.mark.parametrize(("policy", "count"), [(None, 2), (jax.checkpoint_policies.everything_saveable, 1)])
def test_remat_still_recomputes(policy, count):
    model, opt = fn.Remat(MODEL, policy=policy), fn.optim.sgd(1.0)
    step = fn.train_step(model, entropy, opt, accumulate=4)
    text = step.lower(fn.TrainState.create(MODEL.init(KEY), opt), BATCH).as_text()
    assert text.count("stablehlo.tanh") == count


def test_rows_may_meet_inside_the_model_and_in_a_metric():
    centred = with_rule(lambda z: z - z.mean(0))

    def loss(centre, model, batch):
        hidden = model[:2](batch["x"])
        value = F.cross_entropy(model[2](centre(hidden)), batch["y"])
        return value, {"spread": (centre(hidden) ** 2).sum()}

    plain = stepped(lambda m, b: loss(centred.__wrapped__, m, b), accumulate=2)
    assert_same(stepped(lambda m, b: loss(centred, m, b), accumulate=2), plain, 1e-5)


def mixed_up(model, x, key):
    share = jax.random.uniform(key)
    logits = model(share * x + (1 - share) * x[::-1])
    return share * F.mse_loss(logits, x) + (1 - share) * F.mse_loss(logits, x[::-1])


@pytest.mark.parametrize(
    "loss",
    [
        mixed_up,
        lambda model, x, key: F.cross_entropy(model(x) @ x.T, jnp.arange(len(x))),
        lambda model, x, key: (model(x) @ x.T).mean(1).mean(),
        lambda model, x, key: (jax.nn.softmax(model(x)[:, 0]) * x[:, 1]).sum(),
        lambda model, x, key: jax.nn.logsumexp(model(x)),
    ],
    ids=["one draw", "contrastive", "pairs", "learned weights", "logsumexp"],
)
def test_a_loss_whose_rows_meet_is_the_mean_of_the_microbatches_losses(loss):
    def drawing(model, x):
        key = model.next_rng()
        return loss(model, x, key), {"keys": jnp.tile(jax.random.key_data(key), (len(x), 1))}

    def by_hand(params, keys):
        one = lambda x, key: MODEL.apply(params, x, jax.random.wrap_key_data(key), method=loss)  # noqa: E731
        return jax.vmap(one)(X.reshape(2, 4, 4), keys).mean()

    opt, params = fn.optim.sgd(1.0), MODEL.init(KEY)
    run, metrics = fn.train_step(MODEL, drawing, opt, accumulate=2)(
        fn.TrainState.create(params, opt, rng=KEY), X
    )
    value, grads = jax.jit(jax.value_and_grad(by_hand))(params, metrics["keys"][::4])
    assert_same((metrics["loss"], run.params), (value, jax.tree.map(jnp.subtract, params, grads)), 1e-5)


def test_a_loss_scale_keeps_small_float16_gradients():
    loss = lambda model, batch: 1e-8 * (model(batch["x"]) ** 2).mean().astype(jnp.float32)  # noqa: E731
    half = fn.autocast(MODEL, jnp.float16)
    parts, whole = (stepped(loss, half, accumulate=n, loss_scale=2.0**26)[1]["grad_norm"] for n in (2, 1))
    np.testing.assert_allclose(1e8 * parts, 1e8 * whole, rtol=1e-2)
    assert whole > 0


def test_a_callback_runs_once_for_each_microbatch():
    seen = []
    stepped(lambda m, b: jax.debug.callback(seen.append, b["y"]) or entropy(m, b), accumulate=4)
    jax.effects_barrier()
    assert len(seen) == 4


@pytest.mark.parametrize(("count", "weight"), [(4, None), (3, None), (5, lambda micro: micro["mask"].sum())])
def test_metrics_are_the_whole_batchs(count, weight):
    def loss(model, batch):
        logits, value = model(batch["x"]), entropy(model, batch)
        right = logits.argmax(-1) == batch["y"]
        return value, {
            "rows": len(logits),
            "labelled": (batch["y"] >= 0).sum(),
            "tokens": batch["mask"].sum(),
            "accuracy": right.sum() / batch["mask"].sum(),
            "predictions": logits.argmax(-1),
            "by class and row": logits.T,
            "histogram": jnp.bincount(logits.argmax(-1), length=4),
            "confusion": jnp.zeros((4, 4)).at[logits.argmax(-1), batch["y"] % 4].add(1),
            "by column": jnp.nansum(logits, 0),
            "largest": logits.max(),
            "any": right.any(),
            "perplexity": jnp.exp(value),
            "nested": {"epoch": batch["epoch"], "norm": jnp.linalg.norm(model[0].weight)},
        }

    params, metrics = stepped(loss, accumulate=count, weight=weight)
    assert (metrics["rows"], metrics["labelled"], metrics["predictions"].dtype) == (8, 5, jnp.int32)
    assert_same((params, metrics), stepped(loss), 1e-5)


def test_weight_counts_for_a_mean_that_cannot_be_seen():
    def hidden(model, batch):
        return jax.lax.map(lambda z: F.cross_entropy(z, batch["y"]), model(batch["x"])[None])[0]

    weighted = stepped(hidden, accumulate=4, weight=lambda micro: micro["mask"].sum())
    assert_same(weighted, stepped(entropy), 1e-5)


def test_a_mean_over_labels_runs_the_model_once_for_each_microbatch():
    def work(loss):
        opt = fn.optim.sgd(1.0)
        step = fn.train_step(MODEL, loss, opt, accumulate=4)
        return step.lower(fn.TrainState.create(MODEL.init(KEY), opt), BATCH).as_text().count("stablehlo.tanh")

    assert (work(entropy), work(LOSSES["chunked"]), work(lambda m, b: jnp.sqrt(entropy(m, b)))) == (1, 1, 2)
