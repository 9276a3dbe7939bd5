"""In half precision, the devices' gradients are summed in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import funcnn as fn
from funcnn.sharding import Plan, mesh
from tests.data import normal
from tests.sharding.nets import assert_trees_close, drawn

LAYERS = {
    "linear": (fn.Linear(4, 4, bias=False), (4,)),
    "transposed": (fn.Linear(4, 4, transposed=True), (1, 4)),
    "conv": (fn.Conv2d(4, 4, 1, groups=2), (4, 1, 1)),
    "conv_transpose": (fn.ConvTranspose1d(4, 4, 1), (4, 1)),
}


def rows_that_need_float32(shape):
    """Each is exact in half precision, and their sum, 4099, is not."""
    return np.float32([4096, 1, 1, 1]).reshape(4, *[1] * len(shape)) * np.ones(shape, np.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_sum_over_devices_keeps_bits_that_half_precision_lacks(name, dtype):
    layer, shape = LAYERS[name]
    model, plan = fn.autocast(layer, dtype), Plan(mesh(data=4, model=2), fsdp="data")
    gradient = jax.grad(lambda params, x: model.apply(params, x).astype(jnp.float32).sum())
    grads = jax.jit(gradient)(drawn(model, plan)[0], plan.shard_batch(rows_that_need_float32(shape)))
    np.testing.assert_array_equal(grads["weight"], 4099)


def test_a_half_precision_weights_gradient_is_rounded_only_after_the_sum():
    model, plan = LAYERS["linear"][0], Plan(mesh(data=2))
    params = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), drawn(model, plan)[0])
    # The first device's part, 257, is not a bfloat16.
    x = np.outer([256, 1, -256, 0], np.ones(4))
    gradient = jax.grad(lambda params, x: model.apply(params, x).sum())
    grads = jax.jit(gradient)(params, plan.shard_batch(x.astype(jnp.bfloat16)))
    np.testing.assert_array_equal(grads["weight"].astype(np.float32), 1)


def test_so_is_a_half_precision_tables():
    model, plan = fn.Embedding(2, 4, dtype=jnp.bfloat16), Plan(mesh(data=2), fsdp="data")
    weights = jnp.bfloat16([[256], [1], [-256], [0]])
    gradient = jax.grad(lambda params, ids: (model.apply(params, ids) * weights).sum())
    grads = jax.jit(gradient)(drawn(model, plan)[0], plan.shard_batch(np.zeros(4, np.int32)))
    np.testing.assert_array_equal(grads["weight"].astype(np.float32), [[1] * 4, [0] * 4])


def test_so_are_those_of_an_imported_product():
    torch = pytest.importorskip("torch")

    class Products(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.bias = (torch.nn.Parameter(torch.ones(s)) for s in [(4, 4), (4, 4), (4,)])

        def forward(self, x):
            return torch.addmm(self.bias, x, self.a) + x @ self.b

    (model, params, _), plan = fn.interop.from_torch(Products()), Plan(mesh(data=2))
    model, weights = fn.autocast(model, jnp.bfloat16), jnp.bfloat16([[256], [1], [-256], [0]])
    gradient = jax.grad(lambda params, x: (model.apply(params, x) * weights).sum())
    grads = jax.jit(gradient)(plan.shard(params), plan.shard_batch(np.ones((4, 4), np.float32)))
    jax.tree.map(lambda grad: np.testing.assert_array_equal(grad, 1), grads)


def test_a_sum_inside_shard_map_does_too():
    model, grid = fn.autocast(LAYERS["linear"][0], jnp.bfloat16), mesh(data=4)
    each = jax.shard_map(model.apply, mesh=grid, in_specs=(P(), P("data")), out_specs=P("data"))
    gradient = jax.grad(lambda params, x: each(params, x).astype(jnp.float32).sum())
    grads = jax.jit(gradient)(drawn(model)[0], rows_that_need_float32((4,)))
    np.testing.assert_array_equal(grads["weight"], 4099)


def test_derivatives_of_every_kind_equal_one_devices():
    layers = fn.Conv1d(4, 4, 3, groups=2), fn.Tanh(), fn.Remat(fn.Linear(6, 4)), fn.Tanh(), fn.Linear(4, 4)
    model, plan = (
        fn.autocast(fn.freeze(fn.Sequential(*layers), "4"), jnp.bfloat16),
        Plan(mesh(data=2, model=2)),
    )

    @jax.jit
    def derivatives(params, x):
        def loss(params, x):
            return (model.apply(params, x).astype(jnp.float32) ** 2).mean()

        first, second = jax.jvp(jax.grad(loss, (0, 1)), (params, x), (params, x))
        return first, second, jax.vmap(jax.grad(loss), (None, 0))(params, x[:, None])

    params, x = drawn(model)[0], normal(4, 4, 8)
    assert_trees_close(derivatives(plan.shard(params), plan.shard_batch(x)), derivatives(params, x), 3e-3)


def test_a_gpu_multiplies_in_half_precision_for_a_wide_gradient():
    model, plan = fn.autocast(fn.Linear(4, 4), jnp.float16), Plan(mesh(data=4, model=2), fsdp="data")
    gradient = jax.grad(lambda params, x: model.apply(params, x).astype(jnp.float32).sum())
    traced = jax.jit(gradient).trace(drawn(model, plan)[0], plan.shard_batch(normal(8, 4)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "(tensor<8x4xf16>, tensor<8x4xf16>) -> tensor<4x4xf32>" in text
