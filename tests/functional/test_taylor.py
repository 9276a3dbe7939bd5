"""Taylor series through smooth activations. A custom derivative rule in one would break them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet

import funcnn.functional as F
from tests.data import normal


@pytest.mark.parametrize("wrap", [partial, jax.jit, jax.vmap], ids=["direct", "jit", "vmap"])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (F.gelu, partial(jax.nn.gelu, approximate=False)),
        (partial(F.gelu, approximate="tanh"), jax.nn.gelu),
        (F.silu, jax.nn.silu),
    ],
    ids=["gelu", "tanh gelu", "silu"],
)
def test_the_second_term_is_the_second_derivative(ours, plain, wrap):
    x = jnp.asarray(normal(2, 4096))
    _, (_, second) = jet(wrap(ours), (x,), ((jnp.ones_like(x), jnp.zeros_like(x)),))
    np.testing.assert_allclose(second, jnp.vectorize(jax.grad(jax.grad(plain)))(x), atol=1e-5)
