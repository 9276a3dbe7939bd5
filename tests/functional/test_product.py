"""The tuned weight gradient of `F.linear` against the plain product."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import funcnn.functional as F
from funcnn.functional import _product
from tests.data import normal
from tests.forms import TRANSFORMS, abstract, assert_exports, assert_same, collectives, gradient


@pytest.fixture(autouse=True, scope="module")
def tuned_at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_product, "LEAST_WORK", 1)
        yield


def plain(x, weight):
    return x @ weight.T


@pytest.mark.parametrize("outputs", [2, 12], ids=["turns the gradient", "turns the input"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_keeps_every_transform(transform, outputs):
    assert_same(transform, F.linear, plain, normal(4, 3, 2), normal(outputs, 2))


@given(st.lists(st.integers(0, 6), max_size=3), st.integers(1, 9), st.integers(1, 300), st.booleans())
def test_any_shape_equals_the_plain_product(rows, inputs, outputs, half):
    arrays = [x.astype("bfloat16") if half else x for x in (normal(*rows, inputs), normal(outputs, inputs))]
    assert_same("grad", F.linear, plain, *arrays, tol=0.02 if half else 1e-5)


@pytest.mark.parametrize("moving", [(0,), (1,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_any_of_input_weight_and_bias_may_be_the_ones_that_train(moving):
    def gradients(f):
        return jax.grad(lambda *args: jax.numpy.sin(f(*args)).sum(), moving)(
            normal(4, 3), normal(2, 3), normal(2)
        )

    for actual, expected in zip(gradients(F.linear), gradients(lambda x, w, b: plain(x, w) + b), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_small_network_updates_its_weights_without_copying_them():
    def loss(weights, x):
        for weight in weights:
            x = jax.nn.relu(F.linear(x, weight))
        return x.sum()

    def step(weights, x):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, x))

    compiled = jax.jit(step, donate_argnums=0).lower([abstract(32, 32)] * 4, abstract(16, 32)).compile()
    assert " copy(" not in compiled.as_text().split("ENTRY")[1]


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "small"),
    [(128, 128, 128, True), (512, 64, 2, False), (2, 256, 256, False), (512, 2, 64, False)],
)
def test_only_a_small_layer_orders_its_gradients(rows, inputs, outputs, small):
    traced = jax.jit(gradient(F.linear)).trace(abstract(rows, inputs), abstract(outputs, inputs))
    assert ("funcnn_ordered" in str(traced.jaxpr)) == (small and jax.__version_info__ < (0, 12))


@pytest.mark.parametrize("outputs", [2, 12])
def test_exports_with_a_symbolic_batch(outputs, monkeypatch):
    monkeypatch.setattr(_product, "LEAST_WORK", 2**12)
    assert_exports(TRANSFORMS["grad"](F.linear), "b, 3", normal(4, 3), normal(outputs, 3))


@pytest.mark.parametrize("shape", ["b, 3", "4, d"])
def test_exports_with_a_symbolic_weight(shape):
    assert_exports(gradient(lambda x: F.linear(x, x)), shape, normal(4, 3))


def test_runs_without_jit():
    x, weight = normal(4, 3, 2), normal(12, 2)
    y, tangent = jax.jvp(lambda weight: F.linear(x, weight), (weight,), (weight,))
    np.testing.assert_allclose(tangent, y)


@pytest.mark.parametrize("outputs", [2, 32])
@pytest.mark.parametrize("spec", [("data",), (None, "data")], ids=["batch first", "batch second"])
def test_sharded_rows_stay_on_their_devices(spec, outputs):
    arrays = abstract(4, 4, 2, spec=spec), abstract(outputs, 2, spec=())
    assert collectives(gradient(F.linear), *arrays) == {"all-reduce"}


def test_works_inside_shard_map():
    mesh = abstract(spec=()).sharding.mesh
    mapped = jax.shard_map(F.linear, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    assert_same("grad", mapped, plain, normal(8, 2), normal(12, 2))


@pytest.mark.parametrize("outputs", [2, 12])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_three_bare_products(platform, outputs):
    traced = jax.jit(gradient(F.linear)).trace(abstract(4, 3, 2), abstract(outputs, 2))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.dot_general") == 3
    assert "barrier" not in text and "divide" not in text
