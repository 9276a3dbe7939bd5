"""The losses with lengths, lists and margins give the whole batch's result in a step, and report bad values."""

import functools

import jax
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.core.toys import KEY, assert_same
from tests.data import ids, normal

MODEL, OPT = fn.EmbeddingBag(9, 12, padding_idx=0), fn.optim.sgd(1.0)
BATCH = {
    "words": ids(9, 8, 3),
    "x": normal(8, 12),
    "signs": 2 * ids(2, 8) - 1,
    "ids": ids(12, 8),
    "lists": ids(4, 8, 12) - 1,
    "targets": ids(2, 8, 2) + 1,
    "steps": ids(4, 8) + 1,
    "lengths": ids(3, 8),
}


def loss(model, batch):
    y, x, signs = model(batch["words"]), batch["x"], batch["signs"]
    log_probs = F.log_softmax(y.reshape(-1, 4, 3), -1).swapaxes(0, 1)
    terms = {
        "ctc": (F.ctc_loss, log_probs, batch["targets"], batch["steps"], batch["lengths"]),
        "cosine": (F.cosine_embedding_loss, y, x, signs),
        "gaussian": (F.gaussian_nll_loss, y, x, F.softplus(y[:, 0])),
        "hinge": (F.hinge_embedding_loss, y[:, 0], signs),
        "ranking": (F.margin_ranking_loss, y[:, 0], y[:, 1], signs),
        "classes": (F.multi_margin_loss, y, batch["ids"]),
        "lists": (F.multilabel_margin_loss, y, batch["lists"]),
        "soft labels": (F.multilabel_soft_margin_loss, y, x > 0),
        "poisson": (F.poisson_nll_loss, y, batch["lists"] + 1),
        "soft": (F.soft_margin_loss, y[:, 0], signs),
        "triplet": (F.triplet_margin_loss, y, x, -x),
    }
    # A step that could not follow a loss would average it over the microbatches, which only a sum shows.
    sums = {
        name: function(*args, reduction="sum", **{"zero_infinity": True} if name == "ctc" else {})
        for name, (function, *args) in terms.items()
    }
    return sum(sums.values()) / len(x), sums


@functools.cache
def step(accumulate):
    return fn.train_step(MODEL, loss, OPT, accumulate=accumulate)


def start(**options):
    return fn.TrainState.create(MODEL.init(KEY, **options), OPT)


def test_microbatches_on_a_mesh_give_the_whole_batchs_result():
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, devices=jax.devices()[:2]), fsdp="data")
    run, metrics = step(2)(start(sharding=plan), plan.shard_batch(BATCH))
    whole, expected = step(1)(start(), BATCH)
    assert np.isfinite(expected["grad_norm"])
    assert_same((run.params, metrics), (whole.params, expected), 1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("words", r"ids in \[0, 9\)"),
        ("targets", "targets from"),
        ("lists", "ids from -1"),
        ("ids", "class ids in"),
    ],
)
def test_a_step_reports_a_bad_value(name, message):
    run, _ = jax.block_until_ready(step(1)(start(), BATCH | {name: BATCH[name] + 20}))
    with pytest.raises(IndexError, match=message):
        step(1)(run, BATCH)
