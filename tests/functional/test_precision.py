"""The dtype and the precision that products compute in."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from tests.data import normal

KEY = jax.random.key(0)


class Bare(fn.Module):
    def __init__(self):
        self.weight = fn.Param((4, 4), fn.init.ones)

    def forward(self, x):
        return x @ self.weight


LAYERS = {
    "linear": (fn.Linear(64, 64), (4, 64)),
    "convolution": (fn.Conv2d(4, 4, 3), (2, 4, 5, 5)),
    "transposed convolution": (fn.ConvTranspose1d(4, 4, 3), (2, 4, 5)),
    "bare product": (Bare(), (2, 4)),
}
OTHERS = {
    "norm first": (fn.Sequential(fn.LayerNorm(4), fn.Linear(4, 4)), (2, 4)),
    "batch norm first": (
        fn.Sequential(fn.BatchNorm1d(4, track_running_stats=False), fn.Linear(4, 4)),
        (3, 4),
    ),
    "prelu first": (fn.Sequential(fn.PReLU(), fn.Linear(4, 4)), (2, 4)),
    "lora": (fn.lora(fn.Sequential(fn.Linear(4, 4)), "0", rank=2), (2, 4)),
    "fp8": (fn.fp8.FP8Linear(4, 4), (2, 4)),
    "recurrent": (fn.GRUCell(4, 4), (2, 4)),
    "transformer": (fn.TransformerEncoderLayer(4, 2, 8, 0.0, norm_first=True), (3, 2, 4)),
}


def precisions(model, shape, dtype=jnp.float32):
    """For each product of the gradient on a GPU, whether it is asked for the highest precision."""
    params = jax.eval_shape(lambda: model.init(KEY, dtype=dtype))
    gradient = jax.value_and_grad(lambda params, x: model.apply(params, x).sum(), (0, 1))
    traced = jax.jit(gradient).trace(params, jax.ShapeDtypeStruct(shape, dtype))
    lines = re.findall(
        r"stablehlo\.(?:dot_general|convolution).*", traced.lower(lowering_platforms=("cuda",)).as_text()
    )
    return ["HIGHEST" in line for line in lines]


@pytest.mark.parametrize("name", LAYERS)
def test_float32_products_keep_their_precision_unless_another_is_chosen(name):
    assert precisions(*LAYERS[name]) == [True] * 3
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(*LAYERS[name]) == [False] * 3


def test_weights_that_are_stored_as_float16_do_not_lower_the_precision_of_a_float32_model():
    model = fn.Sequential(fn.fp8.FP8Linear(4, 4, weight_dtype=jnp.float16), Bare())
    traced = jax.jit(model.apply).trace(jax.eval_shape(model.init, KEY), normal(2, 4))
    bare = re.findall(
        r"dot_general.*\(tensor<2x4xf32>.*", traced.lower(lowering_platforms=("cuda",)).as_text()
    )
    assert ["HIGHEST" in line for line in bare] == [True]


@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_products_run_at_full_speed(name):
    model, shape = LAYERS[name]
    assert precisions(model, shape, jnp.bfloat16) == [False] * 3
    assert precisions(fn.autocast(model, jnp.bfloat16), shape) == [False] * 3


@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_a_float16_batch_gives_a_float32_models_own_result(name):
    model, shape = (LAYERS | OTHERS)[name]
    params, x = model.init(KEY), jnp.asarray(normal(*shape), jnp.float16)
    run = jax.jit(jax.value_and_grad(lambda params, x: 1e-9 * jnp.sin(model.apply(params, x)).sum()))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, strict=True),
        run(params, x),
        run(params, x.astype("float32")),
    )


class First(fn.Module):
    def __init__(self, layer, copies=1, **options):
        self.layer, self.copies, self.options = layer, copies, tuple(options.items())

    def forward(self, x):
        return jax.tree.leaves(self.layer(*[x] * self.copies, **dict(self.options)))[0]


SEQUENCES = {
    "lstm": (First(fn.LSTM(4, 4, proj_size=2)), (3, 2, 4)),
    "cell": (First(fn.GRUCell(4, 4)), (2, 4)),
    "attention": (First(fn.MultiheadAttention(4, 2), 3, need_weights=False), (3, 2, 4)),
    "attention with weights": (First(fn.MultiheadAttention(4, 2), 3), (3, 2, 4)),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_every_product_of_a_sequence_layer_follows_the_same_rules(name):
    model, shape = SEQUENCES[name]
    assert set(precisions(model, shape)) == {True}
    assert set(precisions(fn.autocast(model, jnp.bfloat16), shape)) == {False}
    assert jax.eval_shape(model.apply, model.init(KEY), jnp.ones(shape, jnp.float16)).dtype == jnp.float32


def test_a_float16_model_with_float32_norms_stays_float16():
    model = fn.Sequential(fn.Linear(4, 4, dtype=jnp.float16), fn.LayerNorm(4))
    assert model.apply(model.init(KEY), jnp.ones((2, 4), jnp.float16)).dtype == jnp.float16
