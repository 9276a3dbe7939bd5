"""`gumbel_softmax` draws from the softmax, and has the gradient of its soft result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn.functional as F
from tests.data import normal

CHANCES = np.float32([0.2, 0.7, 0, 0.1])


def test_draws_and_gradients():
    logits = np.repeat(np.float32([np.log(p) if p else -np.inf for p in CHANCES])[:, None], 8000, 1)
    cotangent = normal(*logits.shape)

    @jax.jit
    def draw(tau):
        def one(hard):
            y, back = jax.vjp(lambda x: F.gumbel_softmax(x, tau, hard, dim=0, rng=jax.random.key(0)), logits)
            return y, *back(cotangent)

        return one(False), one(True)

    (soft, gradient), (hard, same) = jax.device_get(draw(0.5))
    np.testing.assert_array_equal(hard, np.eye(4)[soft.argmax(0)].T)
    np.testing.assert_allclose(hard.mean(1), CHANCES, atol=0.02)
    np.testing.assert_allclose(gradient, soft * (cotangent - (soft * cotangent).sum(0)) / 0.5, atol=1e-5)
    np.testing.assert_allclose(same, gradient, atol=1e-6)
    # The difference of two Gumbel variables is logistic.
    noise = 0.5 * np.log(soft[0] / soft[1]) - np.log(CHANCES[0] / CHANCES[1])
    np.testing.assert_allclose([noise.mean(), noise.std()], [0, np.pi / 3**0.5], atol=0.06)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_keeps_the_shape_and_the_dtype(shape):
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    assert jax.eval_shape(lambda x: F.gumbel_softmax(x, hard=True, rng=jax.random.key(0)), x) == x


def test_a_missing_key_says_how_to_pass_one():
    with pytest.raises(ValueError, match=r"rng=self\.next_rng"):
        F.gumbel_softmax(CHANCES)
