"""`evaluate` gives what one batch of all the rows gives."""

import dataclasses
import functools
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.core.toys import KEY, assert_same
from tests.data import ids, normal

MODEL = fn.Sequential(fn.Embedding(7, 4), fn.Dropout(0.5), fn.Linear(4, 7))
TOKENS = ids(7, 9, 5)
# The second batch of four rows has no label at all.
LABELS = np.where((normal(9, 5) < 0.3) & (np.arange(9)[:, None] // 4 != 1), ids(7, 9, 5, seed=1), -100)
DATA = {"ids": TOKENS, "labels": LABELS}


def start(plan=None):
    return fn.TrainState.create(MODEL.init(KEY, sharding=plan), fn.optim.sgd(0.1), rng=KEY)


def cut(size, data=DATA):
    return [jax.tree.map(lambda x, at=at: x[at : at + size], data) for at in range(0, 9, size)]


def entropy(model, batch, **options):
    return F.cross_entropy(model(batch["ids"]).reshape(-1, 7), batch["labels"].reshape(-1), **options)


def everything(model, batch):
    logits, value, mask = model(batch["ids"]), entropy(model, batch), batch["labels"] != -100
    right, hidden = logits.argmax(-1) == batch["labels"], model[0](batch["ids"]).reshape(-1, 4)
    return value + 0.1 * (logits**2).mean() + (model[2].weight ** 2).sum(), {
        "chunked": F.linear_cross_entropy(hidden, model[2].weight, batch["labels"].reshape(-1)),
        "accuracy": right.sum() / mask.sum(),
        "perplexity": jnp.exp(value),
        "root": jnp.sqrt((logits**2).mean()),
        "by row": right.any(1).mean(),
        "total": entropy(model, batch, reduction="sum"),
        "in a checkpoint": jax.checkpoint(lambda: entropy(model, batch))(),
        "hidden mean": jax.lax.map(jnp.mean, logits[None])[0],
        "divided first": (logits[:, 0, 0] / len(logits)).sum(),
        "counts": {"rows": len(logits), "labels": mask.sum(), "constant": 3},
        "largest": logits.max(),
        "any": right.any(),
        "histogram": jnp.bincount(logits.argmax(-1).ravel(), length=7),
        "predictions": logits.argmax(-1),
        "by class and row": logits[:, 0].T,
    }


def test_the_metrics_are_those_of_one_batch_of_all_rows():
    metrics = fn.evaluate(MODEL, everything, start(), cut(4))
    assert_same(metrics, fn.eval_step(MODEL, everything)(start(), DATA), 1e-5)
    assert metrics["counts"] == {"rows": 9, "labels": (LABELS != -100).sum(), "constant": 3}
    assert [type(metrics[name]) for name in ("loss", "any", "predictions")] == [float, bool, np.ndarray]


@pytest.mark.parametrize("explicit", [False, True])
def test_a_short_last_batch_on_a_mesh_counts_for_its_rows(explicit):
    def loss(model, batch):
        return entropy(model, batch), {"predictions": model(batch["ids"]).argmax(-1)}

    expected = fn.eval_step(MODEL, loss)(start(), DATA)
    mesh = jax.make_mesh((2,), ("data",))
    with jax.set_mesh(mesh if explicit else None):
        plan = fn.sharding.Plan(mesh, fsdp="data")
        assert_same(fn.evaluate(MODEL, loss, start(plan), fn.data.batches(cut(6), plan)), expected, 1e-5)


def test_batches_of_different_lengths_give_pytorchs_mean_over_all_labels():
    torch = pytest.importorskip("torch")

    def loss(model, batch):
        losses = entropy(model, batch, reduction="none").reshape(batch["ids"].shape)
        return entropy(model, batch), {"total": losses.sum(0).sum(), "by token": losses.mean()}

    batches = [jax.tree.map(lambda x, at=at: torch.tensor(x[at]), DATA) for at in (np.s_[:4, :2], np.s_[8:])]
    tokens, labels = (torch.cat([batch[name].ravel() for batch in batches]).long() for name in DATA)
    logits = torch.tensor(np.array(MODEL.apply(start().params, tokens.numpy())))
    mean, total = (torch.nn.functional.cross_entropy(logits, labels, reduction=r) for r in ("mean", "sum"))
    expected = {"loss": mean, "total": total, "by token": total / len(labels)}
    assert_same(fn.evaluate(MODEL, loss, start(), batches), expected, 1e-5)


def test_what_is_no_sum_over_rows_is_averaged_by_rows():
    def loss(model, batch):
        z = model(batch["ids"][:, 0])
        pairs = lambda z: F.cross_entropy(z @ z.T, jnp.arange(len(z)), reduction="none")  # noqa: E731
        return pairs(z).mean(), {
            "median": jnp.median(z),
            "shares": jax.checkpoint(lambda z: z**2 / (z**2).sum())(z).sum(),
            "by a count of the batch": z.sum() / batch["count"],
            "reciprocal": z.sum() * (1 / len(z)),
        }

    batches = [batch | {"count": len(batch["ids"])} for batch in cut(6)]
    first, second = map(lambda batch: fn.eval_step(MODEL, loss)(start(), batch), batches)  # noqa: C417
    expected = jax.tree.map(lambda a, b: (6 * np.asarray(a) + 3 * np.asarray(b)) / 9, first, second)
    assert_same(fn.evaluate(MODEL, loss, start(), batches), expected, 1e-5)


def test_each_batch_draws_as_in_an_evaluation_step():
    @dataclasses.dataclass  # It has no hash.
    class Noisy:
        def __call__(self, model, batch):
            noise, share = (
                jax.random.normal(model.next_rng(), batch.shape),
                jax.random.uniform(model.next_rng()),
            )
            return share * noise.mean(), {"total": noise.sum()}

    first, second = map(
        functools.partial(fn.eval_step(MODEL, Noisy()), start()), batches := cut(3, TOKENS)[:2]
    )
    expected = {"loss": (first["loss"] + second["loss"]) / 2, "total": first["total"] + second["total"]}
    assert_same(fn.evaluate(MODEL, Noisy(), start(), batches), expected, 1e-5)


def test_later_calls_trace_nothing_and_leave_the_position():
    traced = []
    loss = lambda model, batch: traced.append(1) or entropy(model, batch)  # noqa: E731
    batches = fn.data.batches(cut(3))
    first, count = fn.evaluate(MODEL, loss, start(), batches), len(traced)
    assert (fn.evaluate(MODEL, loss, start(), batches), len(traced), batches.epoch) == (first, count, 0)


@pytest.mark.parametrize("number", [0, 8])
def test_a_bad_id_raises_and_names_its_batch(number):
    data = DATA | {"ids": np.where(np.arange(9)[:, None] == number, 7, TOKENS)}
    with pytest.raises(IndexError, match=rf"in \[0, 7\), got 7. This was in batch {number},"):
        fn.evaluate(MODEL, entropy, start(), cut(1, data))


@pytest.mark.parametrize(
    ("is_terminal", "progress", "is_drawn"), [(True, True, True), (False, True, False), (True, False, False)]
)
def test_only_a_terminal_gets_a_bar(is_terminal, progress, is_drawn, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setenv("TERM", "xterm")
    stream.isatty = lambda: is_terminal
    fn.evaluate(MODEL, entropy, start(), cut(1), progress=progress)
    assert ("Evaluating" in stream.getvalue(), bool(stream.getvalue())) == (is_drawn, is_drawn)


@pytest.mark.parametrize(
    ("loss", "batches", "message"),
    [
        (entropy, iter([]), "no batches"),
        (entropy, DATA, r"pass \[batch\]"),
        (entropy, [{"ids": TOKENS[:0]}], "one row or more"),
        (lambda m, b: (0.0, {"ids": b}), [TOKENS, TOKENS[:, :2]], r"join metrics\['ids'\].*Pad"),
        (lambda m, b: (0.0, {"pairs": b @ b.T}), [TOKENS], r"join metrics\['pairs'\]"),
        (lambda m, b: m(b).reshape(9, 35).mean(), [TOKENS], "18 rows in place of 9"),
        (lambda m, b: b.sum() / len(b), [np.array([2**30])] * 2, "2147483648, which does not fit in int32"),
    ],
)
def test_misuse_names_its_cause(loss, batches, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        fn.evaluate(MODEL, loss, start(), batches)
