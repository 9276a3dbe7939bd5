"""A batch that the devices or `accumulate` do not divide gives what PyTorch gives for it."""

import jax
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from funcnn.sharding import Plan, mesh
from tests.core.toys import assert_same
from tests.data import ids, normal
from tests.sharding.nets import drawn

OPT = fn.optim.sgd(0.5)


def convolutional(nn):
    return nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))


def dense(nn):
    return nn.Sequential(nn.Flatten(), nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 3))


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def start(model, plan):
    params, state = drawn(model, plan)
    return fn.TrainState.create(params, OPT, state=state)


@pytest.mark.parametrize(
    ("build", "devices", "accumulate", "sizes"),
    [
        (convolutional, 4, 1, [1]),
        (dense, 4, 1, [3]),
        (convolutional, 4, 1, [7]),
        (dense, 2, 3, [3, 2, 2]),
        (convolutional, 0, 4, [1, 1, 1]),
        (convolutional, 0, 4, [1]),
        (dense, 0, 4, [3, 2]),  # This batch norm refuses a single row.
    ],
)
def test_the_loss_the_update_and_the_statistics_are_pytorchs(build, devices, accumulate, sizes):
    torch = pytest.importorskip("torch")
    model, twin, rows = build(fn), build(torch.nn), sum(sizes)
    plan = Plan(mesh(data=devices), fsdp="data") if devices else None
    run, batch = start(model, plan), (torch.tensor(normal(rows, 2, 2, 2)), torch.tensor(ids(3, rows)).long())
    saved = lambda run: dict(fn.checkpoint.state_dict(model, run.params, run.state))  # noqa: E731
    twin.load_state_dict({key: torch.tensor(np.array(value)) for key, value in saved(run).items()})

    value = torch.nn.functional.cross_entropy(torch.cat(list(map(twin, batch[0].split(sizes)))), batch[1])
    value.backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    run, metrics = fn.train_step(model, loss, OPT, accumulate)(
        run, plan.shard_batch(batch) if plan else batch
    )
    assert_same((metrics["loss"], saved(run)), (value.item(), dict(twin.state_dict())), 1e-5)


def test_a_bad_label_in_a_short_batch_raises():
    model = dense(fn)
    run, step = start(model, None), fn.train_step(model, loss, OPT, accumulate=4)
    with pytest.raises(IndexError, match="got 3"):
        for _ in range(5):
            run, _ = step(run, (normal(5, 8), np.array([0, 1, 2, 0, 3])))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_activations_of_a_short_batch_stay_split_through_a_reshape(accumulate):
    def flattened(model, tokens):
        return F.cross_entropy(model(tokens).reshape(-1, 256), tokens.reshape(-1))

    model = fn.Sequential(fn.Embedding(256, 4), fn.Linear(4, 256))
    plan = Plan(mesh(dp=2, more=4), batch_axis=("dp", "more"))
    run, step = start(model, plan), fn.train_step(model, flattened, OPT, accumulate)

    short = step.lower(run, plan.shard_batch(ids(256, 30, 64))).compile()
    all_logits = 30 // accumulate * 64 * 256 * 4
    assert short.memory_analysis().temp_size_in_bytes < all_logits
    assert_same(
        short(run, plan.shard_batch(ids(256, 30, 64))), step(start(model, None), ids(256, 30, 64)), 1e-5
    )


def test_one_process_loads_all_rows_of_a_short_batch():
    plan = Plan(mesh(data=8))
    assert plan.local_rows(3).tolist() == [0, 1, 2]
    assert plan.shard_batch(jax.ShapeDtypeStruct((3, 2), np.float32)).sharding.is_fully_replicated
