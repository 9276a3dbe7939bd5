"""The losses where PyTorch has no answer: under `jit`, in half precision, sharded, and in memory."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn as fn
import funcnn.functional as F
from tests.data import ids, normal
from tests.forms import TRANSFORMS, abstract, assert_same, collectives, gradient, scratch_bytes

X = normal(3, 4)


def projected_gradient(x, weight, target, **options):
    return gradient(partial(F.linear_cross_entropy, target=target, **options))(x, weight)


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        F.nll_loss,
        lambda x, target, **options: F.linear_cross_entropy(x, jnp.eye(4), target, **options),
    ],
)
def test_a_traced_id_out_of_range_gives_nan(loss):
    losses = jax.jit(partial(loss, reduction="none"))(X, np.array([4, 1, -1]))
    assert np.isnan(losses).tolist() == [True, False, True]
    assert np.isnan(jax.jit(jax.grad(loss))(X, np.array([4, 1, 1]))).any()


def test_a_traced_probability_out_of_range_gives_nan():
    assert np.isnan(jax.jit(F.binary_cross_entropy)(np.float32([0.5, 0.5]), np.float32([1, 2])))


def test_half_precision_sums_in_float32():
    total = F.cross_entropy(np.zeros((100_000, 3), np.float16), ids(3, 100_000), reduction="sum")
    np.testing.assert_allclose(total, 100_000 * np.log(3), rtol=1e-4)


def test_broadcasting_a_target_warns():
    with pytest.warns(UserWarning, match=r"broadcast to \(3, 3\)"):
        F.mse_loss(X[:, :1], X[:, 0])


def test_a_weighted_loss_module_is_callable_outside_a_model():
    weight, target = [1.0, 2.0, 3.0, 4.0], ids(4, 3)
    loss = jax.jit(lambda x: fn.CrossEntropyLoss(weight)(x, target))(X)
    np.testing.assert_allclose(loss, F.cross_entropy(X, target, weight), rtol=1e-6)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_cross_entropy_keeps_every_transform(transform):
    target = np.array([0, 3, -100, 1, 1])

    def tuned(x, weight, bias):
        return F.linear_cross_entropy(x, weight, target, linear_bias=bias)

    def plain(x, weight, bias):
        return -jax.nn.log_softmax(x @ weight.T + bias)[[0, 1, 3, 4], [0, 3, 1, 1]].mean()

    assert_same(transform, tuned, plain, normal(5, 3), normal(4, 3), normal(4))


@given(st.integers(1, 40), st.integers(1, 300), st.sampled_from([0.0, 0.1]))
def test_cross_entropy_of_any_shape_equals_the_plain_form(rows, classes, smoothing):
    target = ids(classes, rows)

    def plain(x):
        shares = (1 - smoothing) * jax.nn.one_hot(target, classes) + smoothing / classes
        return -(shares * jax.nn.log_softmax(x)).sum(1).mean()

    tuned = partial(F.cross_entropy, target=target, label_smoothing=smoothing)
    assert_same("grad", tuned, plain, normal(rows, classes))


def test_cross_entropy_and_its_gradient_overwrite_the_logits():
    rows, classes = 1024, 4096
    arrays = abstract(rows, 16), abstract(classes, 16), abstract(rows, dtype="int32")
    both = jax.value_and_grad(lambda x, weight, ids: F.cross_entropy(F.linear(x, weight), ids), (0, 1))
    assert scratch_bytes(both, *arrays) < 1.5 * rows * classes * 4


def test_cross_entropy_mapped_over_targets_takes_one_softmax():
    losses = jax.vmap(partial(F.cross_entropy, label_smoothing=0.1), (None, 0))
    assert scratch_bytes(losses, abstract(64, 1024), abstract(32, 64, dtype="int32")) < 4 * 64 * 1024 * 4


@pytest.mark.parametrize("axes", [(0, 0), (2, 0), (1, 1), (None, 1), (2, None)])
def test_cross_entropy_maps_over_logits_and_targets(axes):
    def plain(x, targets):
        return -jnp.take_along_axis(jax.nn.log_softmax(x), targets[:, None], 1).mean()

    x = normal(4, 4) if axes[0] is None else normal(4, 4, 4)
    targets = np.random.default_rng(0).integers(4, size=4 if axes[1] is None else (4, 4))
    ours, wanted = (
        jax.jit(jax.vmap(jax.value_and_grad(f), axes))(x, targets) for f in (F.cross_entropy, plain)
    )
    for actual, expected in zip(ours, wanted, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy_never_holds_all_the_logits(reduction):
    rows, classes = 8192, 32768
    arrays = abstract(rows, 64), abstract(classes, 64), abstract(rows, dtype="int32")
    assert scratch_bytes(partial(projected_gradient, reduction=reduction), *arrays) < rows * classes * 4 / 6


def test_linear_cross_entropy_leaves_a_sharded_batch_where_it_is():
    arrays = (
        abstract(512, 8, spec=["data"]),
        abstract(16, 8, spec=[]),
        abstract(512, dtype="int32", spec=["data"]),
    )
    assert collectives(projected_gradient, *arrays) == {"all-reduce"}


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_linear_cross_entropy_moves_its_weight_once_and_keeps_a_vocabulary_split(axis_type):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (axis_type,) * 2)
    arrays = normal(2048, 32), normal(1024, 32), np.where(np.arange(2048) % 3, ids(1024, 2048), -100)
    specs = jax.P("data"), jax.P("model", "data"), jax.P("data")
    placed = jax.device_put(arrays, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    step = jax.jit(jax.value_and_grad(F.linear_cross_entropy, (0, 1))).lower(*placed).compile()
    plain = jax.jit(jax.value_and_grad(lambda x, w, target: F.cross_entropy(x @ w.T, target), (0, 1)))
    for got, want in zip(*map(jax.tree.leaves, (step(*placed), plain(*arrays))), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())

    # A device has half of the vocabulary and a quarter of the rows. It sums the gradients of both.
    moved, head, rows = fn.sharding.collectives(step), arrays[1].nbytes / 2, arrays[0].nbytes / 4
    assert moved.pop("all-gather") == (1, head)
    assert sum(kind.bytes for kind in moved.values()) < 1.1 * (head + rows)


def test_a_loss_module_refuses_traced_weights():
    with pytest.raises(TypeError, match=r"Build it outside jax\.jit"):
        jax.eval_shape(fn.CrossEntropyLoss, np.ones(3, np.float32))
