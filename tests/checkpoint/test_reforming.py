"""A run resumes with or without tensor parallelism, whichever saved it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from funcnn.checkpoint import Manager
from funcnn.sharding import Plan, mesh, parallelize
from tests.sharding.nets import LanguageModel, assert_trees_close, drawn

OPT = fn.optim.adamw(1e-2)
IDS = np.random.default_rng(0).integers(21, size=(4, 5), dtype=np.int32)
STYLES = {"padded": {"wte": "vocab"}, "fused": {"wte": "vocab", "*.qkv": ("column", (8, 4, 4))}}


class Block(fn.Module):
    def __init__(self):
        self.qkv = fn.Linear(8, 16)

    def forward(self, x):
        q, k, v = jnp.split(self.qkv(x), (8, 12), -1)
        return x + q * jnp.concatenate([k, v], -1)


def loss(model, ids):
    return F.cross_entropy(model(ids).swapaxes(1, 2), ids)


@functools.cache
def variant(style, vocabulary=21):
    model, plan = LanguageModel(vocabulary, 8, fn.Scan(Block(), 2)), Plan(mesh(data=2), fsdp="data")
    if style:
        plan = Plan(mesh(data=1, model=4))
        model = parallelize(model, plan.mesh, STYLES[style])
    return model, plan, fn.train_step(model, loss, OPT)


def fresh(*which):
    return fn.TrainState.create(drawn(*variant(*which)[:2])[0], OPT)


def advance(style, run, count):
    _, plan, step = variant(style)
    losses = []
    for _ in range(count):
        run, metrics = step(run, plan.shard_batch(IDS))
        losses.append(float(metrics["loss"]))
    return run, losses


@pytest.mark.parametrize(
    ("before", "after", "with_model"),
    [("padded", None, False), (None, "padded", False), ("fused", None, True), (None, "fused", True)],
)
def test_a_run_goes_on_with_the_same_losses(before, after, with_model, tmp_path):
    run, _ = advance(before, fresh(before), 2)
    with Manager(tmp_path, model=variant(before)[0] if with_model else None) as manager:
        manager.save(2, run)
    restored = Manager(tmp_path, model=variant(after)[0] if with_model else None).restore(fresh(after))
    assert_trees_close(advance(after, restored, 3)[1], advance(before, run, 3)[1])


def test_recorded_forms_restore_into_abstract_plain_arrays(tmp_path):
    model, plan, _ = variant("fused")
    with Manager(tmp_path, model=model) as manager:
        manager.save(0, drawn(model, plan)[0])
    expected = drawn(variant(None)[0])[0]
    assert_trees_close(Manager(tmp_path).restore(jax.eval_shape(lambda: expected)), expected, 0)


@pytest.mark.parametrize(
    ("before", "after", "with_model", "message"),
    [
        (("fused",), (None,), False, r"Manager\(folder, model=model\)"),
        ((None, 128), (None, 21), False, "differs from `like`"),
        ((None, 21), (None, 128), False, "differs from `like`"),
        ((None, 21), ("padded", 128), False, "differs from `like`"),
        (("padded", 21), (None, 22), False, "nothing shows that just the rest is padding"),
        (("padded", 21), (None, 20), False, "the rest is not padding"),
        ((None, 22), ("padded", 21), False, "nothing shows that just the rest is padding"),
        ((None, 20), ("padded", 21), False, "the rest is not padding"),
        (("padded", 21), ("padded", 22), True, r"saved for shape \(21, 8\), not \(22, 8\)"),
    ],
)
def test_another_vocabulary_or_an_unknown_form_is_refused(before, after, with_model, message, tmp_path):
    with Manager(tmp_path, model=variant(*before)[0] if with_model else None) as manager:
        manager.save(0, drawn(*variant(*before)[:2])[0])
    manager = Manager(tmp_path, model=variant(*after)[0] if with_model else None)
    with pytest.raises(ValueError, match=message):
        manager.restore(drawn(*variant(*after)[:2])[0])


@pytest.mark.parametrize(("saved", "size"), [(np.ones(128), 64), (np.zeros(256), 3), (np.arange(128), 127)])
def test_an_array_that_merely_ends_in_equal_values_is_not_cut(saved, size, tmp_path):
    with Manager(tmp_path) as manager:
        manager.save(0, {"weight": jnp.float32(saved)})
    with pytest.raises(ValueError, match="differs from `like`"):
        Manager(tmp_path).restore({"weight": jnp.zeros(size)})


def test_abstract_padded_arrays_need_the_model(tmp_path):
    model, plan, _ = variant("padded")
    with Manager(tmp_path) as manager:
        manager.save(0, drawn(variant(None)[0])[0])
    like = plan.shard(jax.eval_shape(model.init, jax.random.key(0)), model)
    with pytest.raises(ValueError, match=r"Manager\(folder, model=model\)"):
        Manager(tmp_path).restore(like)
    assert_trees_close(Manager(tmp_path, model=model).restore(like), drawn(model, plan)[0], 0)
