"""A step and `shard_batch` take what PyTorch's loaders and transformers' tokenizers give."""

from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.core.toys import KEY, assert_same
from tests.data import ids, normal

MODEL, OPT = fn.Linear(4, 3), fn.optim.sgd(0.1)
X, Y = normal(6, 4), ids(3, 6)


def loss(model, batch):
    return F.cross_entropy(model(batch["x"].astype(jnp.float32)), batch["y"]), {"x": batch["x"]}


STEP, EVALUATE = fn.train_step(MODEL, loss, OPT), fn.eval_step(MODEL, loss)


def start():
    return fn.TrainState.create(MODEL.init(KEY), OPT)


def takers():
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2))
    return [lambda b: STEP(start(), b)[1], lambda b: EVALUATE(start(), b), plan.shard_batch]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_tensor_keeps_its_dtype_and_values(dtype):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X.T.copy()).to(getattr(torch, dtype)).requires_grad_().T
    assert not x.is_contiguous()
    for take in takers():
        seen = take({"x": x, "y": torch.tensor(Y, dtype=torch.int64)})["x"]
        assert seen.dtype == dtype
        np.testing.assert_array_equal(np.asarray(seen, np.float32), x.detach().float())


def test_a_tensor_may_be_refilled_at_once():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    for take in takers():
        seen = take({"x": x.copy_(torch.tensor(X)), "y": Y})["x"]
        x.zero_()
        np.testing.assert_array_equal(seen, X)


@pytest.mark.parametrize(
    "batch",
    [
        UserDict(x=X, y=Y),
        UserDict(y=Y.tolist(), x=X.tolist()),
        UserDict(x=list(X), y=list(Y)),
        {"x": X.tolist(), "y": Y.tolist()},
    ],
    ids=["arrays", "nested lists", "a list of arrays", "lists in a dict"],
)
def test_mappings_and_lists_give_what_arrays_give(batch):
    for take in takers():
        assert_same(dict(take(batch)), take({"x": X, "y": Y}))
    assert STEP.lower(start(), batch).args_info[0][1]["x"].shape == X.shape


@pytest.mark.parametrize("kind", ["pt", "np", None])
@pytest.mark.parametrize("name", ["BatchEncoding", "BatchFeature"])
def test_the_outputs_of_transformers_keep_their_attributes(name, kind):
    pytest.importorskip("torch")
    batch = getattr(pytest.importorskip("transformers"), name)(
        {"x": X.tolist(), "y": Y.tolist()}, tensor_type=kind
    )
    assert_same(STEP(start(), batch)[1], STEP(start(), {"x": X, "y": Y})[1])
    np.testing.assert_array_equal(jax.jit(lambda batch: batch.y)(takers()[-1](batch)), Y)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": Y.astype(np.int64) + 2**32}, ValueError, r"batch\['y'\] holds 429496729\d, .* int32"),
        ({"y": [0, 1, 2, 0, 1, -(2**40)]}, ValueError, "does not fit"),
        ({"text": ("a", "b")}, TypeError, r"batch\['text'\]\[0\]: expected numbers, got strings"),
        ({"text": np.array(["a"])}, TypeError, "got strings"),
        ({"more": UserDict(ids=[[1, 2], [3]])}, ValueError, r"batch\['more'\]\['ids'\] .* padding=True"),
        ({"file": object()}, TypeError, "got object"),
    ],
)
def test_a_value_that_no_array_can_hold_is_named(change, error, message):
    for take in takers():
        with pytest.raises(error, match=message):
            take({"x": X, "y": Y} | change)


def test_an_id_beyond_32_bits_raises_and_spares_the_run():
    torch, run = pytest.importorskip("torch"), start()
    with pytest.raises(ValueError, match="4294967296, which does not fit"):
        STEP(run, {"x": X, "y": torch.full((6,), 2**32)})
    assert STEP(run, {"x": X, "y": Y})[0].step == 1
