"""GELU and SiLU on arrays large enough for their own slopes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.jet import jet

import funcnn.functional as F
from funcnn.functional._gates import LEAST_SIZE
from tests.data import normal
from tests.forms import TRANSFORMS, assert_same, gradient, scratch_bytes

# Each name's function in funcnn and in JAX.
GATES = {
    "gelu": (F.gelu, partial(jax.nn.gelu, approximate=False)),
    "tanh gelu": (partial(F.gelu, approximate="tanh"), jax.nn.gelu),
    "silu": (F.silu, jax.nn.silu),
}
each_gate = pytest.mark.parametrize("name", GATES)


def slopes(name, values, dtype):
    x = np.resize(np.array(values, dtype), LEAST_SIZE)
    torch = pytest.importorskip("torch")
    theirs = {"gelu": torch.nn.GELU(), "tanh gelu": torch.nn.GELU("tanh"), "silu": torch.nn.SiLU()}[name]
    tensor = torch.tensor(x, requires_grad=True)
    theirs(tensor).sum().backward()
    return jax.grad(lambda x: GATES[name][0](x).sum())(x), tensor.grad.numpy()


@each_gate
@given(st.lists(st.floats(-30, 30, width=32), min_size=1))
def test_slopes_match_pytorch(name, values):
    np.testing.assert_allclose(*slopes(name, values, np.float32), atol=1e-5)


@each_gate
@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_slopes_match_pytorch_at_the_extremes(name, dtype, tol):
    sizes = np.array([0, 1e-20, 1, 50, 99, 100, 101, 1e4, 1e15, np.nan])
    with jax.enable_x64(dtype is np.float64):
        np.testing.assert_allclose(*slopes(name, [*sizes, *-sizes], dtype), atol=tol)


@each_gate
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_see_the_plain_form(name, transform):
    assert_same(transform, *GATES[name], np.round(2 * normal(LEAST_SIZE), 1))


@each_gate
def test_the_backward_pass_keeps_no_gate(name):
    def network(x, *weights):
        for weight in weights:
            x = GATES[name][0](F.linear(x, weight))
        return x

    def scratch(depth):
        return scratch_bytes(gradient(network), x, *[normal(32, 32)] * depth)

    x = normal(4096, 32)
    # Each further layer keeps the activation's input and its output.
    assert scratch(8) - scratch(4) < 4 * 2.5 * x.nbytes


@each_gate
@pytest.mark.parametrize(("size", "wrap"), [(8, jax.jit), (LEAST_SIZE, partial)])
def test_taylor_series_work(name, size, wrap):
    ours, plain = GATES[name]
    x, ones = jnp.asarray(normal(size)), jnp.ones(size)
    _, (_, second) = jet(wrap(ours), (x,), ((ones, 0 * ones),))
    np.testing.assert_allclose(second, jax.vmap(jax.grad(jax.grad(plain)))(x), atol=1e-5)
