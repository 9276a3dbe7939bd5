import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from benchmarks.networks import SHAPES, Networks
from tests.data import normal
from tests.oracle import torch


@pytest.mark.parametrize("name", SHAPES)
def test_a_network_is_the_same_in_both_libraries(name):
    torch.manual_seed(0)
    twin = Networks(torch.nn, torch.cat, torch.permute).build(name).eval()
    model = Networks(fn, jnp.concatenate, jnp.transpose).build(name)
    params, state = fn.checkpoint.load_state_dict(model, twin.state_dict())
    x = normal(1, *SHAPES[name][1:])
    y = jax.jit(lambda params, x: model.apply(params, x, state=state))(params, x)
    np.testing.assert_allclose(y, twin(torch.tensor(x)).detach(), atol=1e-5)
