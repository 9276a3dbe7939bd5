import pickle

import jax
import numpy as np
import pytest

import funcnn as fn

torch = pytest.importorskip("torch")
SHAPE = (48, 32, 3, 5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform", {"a": -1.0, "b": 3.0}),
        ("normal", {"mean": 2.0, "std": 0.5}),
        ("trunc_normal", {"mean": 0.5, "std": 2.0, "a": -1.0}),
        ("kaiming_uniform", {"a": 5**0.5}),
        ("kaiming_normal", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("xavier_uniform", {"gain": 2.0}),
        ("xavier_normal", {}),
        ("orthogonal", {"gain": 3.0}),
    ],
)
def test_the_distribution_is_pytorchs(name, options):
    draw = getattr(fn.init, name)(**options)
    assert pickle.loads(pickle.dumps(draw)) == draw == getattr(fn.init, name)(**options)
    torch.manual_seed(0)
    expected = getattr(torch.nn.init, f"{name}_")(torch.empty(SHAPE), **options).numpy()
    levels = np.linspace(0.02, 0.98, 9)
    actual = np.quantile(draw(jax.random.key(0), SHAPE, np.float32), levels)
    np.testing.assert_allclose(actual, np.quantile(expected, levels), atol=0.08 * expected.std())


def test_orthogonal_rows_are_orthonormal():
    rows = np.asarray(fn.init.orthogonal()(jax.random.key(0), SHAPE, np.float32)).reshape(48, -1)
    np.testing.assert_allclose(rows @ rows.T, np.eye(48), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fn.init.uniform(1, 0), "a <= b"),
        (lambda: fn.init.normal(std=-1), "std >= 0"),
        (lambda: fn.init.kaiming_normal(mode="fan"), "fan_in"),
        (lambda: fn.init.kaiming_normal(nonlinearity="gelu"), "gelu"),
        (lambda: fn.init.xavier_normal()(jax.random.key(0), (3,), np.float32), r"\(out, in"),
        (lambda: fn.init.normal()(jax.random.key(0), (3,), np.int32), "floating-point"),
    ],
)
def test_bad_arguments_raise(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_narrow_truncated_normal_has_no_outlier_at_its_bound():
    key, shape = jax.random.key(46), (2**15,)
    assert jax.random.uniform(key, shape).min() == 0  # the draw that lands on the bound
    assert np.abs(fn.init.trunc_normal(std=0.02)(key, shape)).max() < 7 * 0.02


@pytest.mark.parametrize("name", [name for name in fn.init.__all__ if name != "calculate_gain"])
def test_an_initialiser_called_on_a_weight_raises(name):
    with pytest.raises(TypeError, match=r"takes no weight|shape"):
        getattr(fn.init, name)(fn.Linear(4, 4).weight)


@pytest.mark.parametrize(
    "arguments", [("relu",), ("tanh",), ("conv2d",), ("leaky_relu",), ("leaky_relu", 0.2)]
)
def test_calculate_gain_is_pytorchs(arguments):
    expected = pytest.importorskip("torch").nn.init.calculate_gain(*arguments)
    assert fn.init.calculate_gain(*arguments) == pytest.approx(expected)
