import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn as fn
import funcnn.functional as F
from tests.data import normal
from tests.oracle import Layer, assert_layer_refused, compare_layer, torch

NAMES = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]


def trained(layer, x, seed=0):
    return np.asarray(
        jax.jit(lambda x, key: layer.apply({}, x, train=True, rng=key))(x, jax.random.key(seed))
    )


def shared_dimensions(y):
    return [axis for axis in range(y.ndim) if not np.ptp(y, axis).any()]


@pytest.mark.filterwarnings("ignore:dropout")
@pytest.mark.parametrize(
    ("name", "rank"),
    [*zip(NAMES, [3, 3, 4, 5, 3, 3], strict=True), ("Dropout1d", 2), ("Dropout2d", 3), ("Dropout3d", 4)],
)
def test_masks_have_pytorchs_shape_values_and_rate(name, rank):
    x = np.ones((60, 50, 2, 2, 2)[:rank], np.float32)
    torch.manual_seed(0)
    ours, theirs = trained(getattr(fn, name)(0.3), x), getattr(torch.nn, name)(0.3)(torch.tensor(x)).numpy()
    assert shared_dimensions(ours) == shared_dimensions(theirs)
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), rtol=1e-6)
    draws = x.size / np.prod([x.shape[axis] for axis in shared_dimensions(ours)])
    assert np.mean(ours == ours.min()) == pytest.approx(0.3, abs=4 * np.sqrt(0.21 / draws))


@given(
    st.sampled_from(NAMES),
    st.sampled_from([(0, True), (1, True), (0.4, False), (2, False)]),
    st.integers(2, 5),
)
def test_drawn_cases_without_chance_match_pytorch(name, setting, rank):
    p, train = setting
    compare_layer(Layer(name, p), normal(*[2] * rank), train=train, tol=0, may_refuse=True)


def test_the_gradient_has_the_mask_of_the_output():
    x = np.ones(64, np.float32)
    y, gradient = jax.jit(lambda x: jax.jvp(lambda x: F.dropout(x, rng=jax.random.key(1)), (x,), (x,)))(x)
    np.testing.assert_array_equal(y, gradient)


def test_the_key_decides_the_mask():
    first, again, other = (trained(fn.Dropout(), np.ones(64, np.float32), seed) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_key_is_needed_only_when_a_mask_is_drawn():
    x = normal(4)
    np.testing.assert_array_equal(fn.Dropout(0.0).apply({}, x, train=True), x)
    np.testing.assert_array_equal(fn.Dropout(0.5).apply({}, x), x)
    with pytest.raises(ValueError, match="rng="):
        F.dropout(x)


def test_an_unbatched_image_warns():
    with pytest.warns(UserWarning, match="Add the batch dimension"):
        F.dropout2d(normal(2, 3, 4), training=False)


def test_bad_arguments_are_refused():
    assert_layer_refused(Layer("Dropout", 1.5), normal(2), match="between 0 and 1")
    assert_layer_refused(Layer("Dropout1d"), normal(2, 2, 2, 2), match=r"\(N, C, L\)")


@pytest.mark.parametrize(("mode", "shared"), [("row", [2]), ("batch", [1, 2])])
def test_stochastic_depth_drops_whole_rows_or_batches_and_scales_the_rest(mode, shared):
    layer, x = fn.StochasticDepth(0.25, mode), np.ones((5, 3), np.float32)
    draws = jax.vmap(lambda key: layer.apply({}, x, train=True, rng=key))
    y = np.asarray(jax.jit(lambda: draws(jax.random.split(jax.random.key(0), 2000)))())
    assert shared_dimensions(y) == shared
    np.testing.assert_allclose(np.unique(y), [0, 1 / 0.75], rtol=1e-6)
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.04)
    np.testing.assert_array_equal(layer.apply({}, x), x)
    assert not F.stochastic_depth(x, 1.0, mode).any()
    with pytest.raises(ValueError, match="'row' or 'batch'"):
        fn.StochasticDepth(0.25, "column")
