"""FP8 in the experts of a `MixtureOfExperts`."""

import jax
import jax.numpy as jnp
import numpy as np

import funcnn as fn
from funcnn.fp8 import convert_to_float8_training
from tests.data import normal
from tests.forms import assert_same_values, gradient

KEY = jax.random.key(0)
MODEL = fn.MixtureOfExperts(8, 6, 3, 1)
PARAMS = jax.tree.map(lambda leaf: normal(*leaf.shape) / 2, jax.eval_shape(MODEL.init, KEY))
X = normal(12, 8)


def test_an_expert_computes_what_its_fp8_layers_do_on_its_tokens():
    model = convert_to_float8_training(MODEL, recipe="delayed")
    assert model.init_state() == {}
    chosen = (X @ PARAMS["gate"]["weight"].T).argmax(1)

    def ours(experts):
        return model.apply(PARAMS | {"experts": experts}, X, train=True)[chosen == 1]

    def alone(experts):
        return model.experts.block.apply(jax.tree.map(lambda stack: stack[1], experts), X[chosen == 1])

    results = jax.jit(lambda experts: [(f(experts), gradient(f)(experts)) for f in (ours, alone)])(
        PARAMS["experts"]
    )
    assert_same_values(*results, 1e-5)
    assert not np.allclose(results[0][0], jax.jit(MODEL.apply)(PARAMS, X)[chosen == 1], atol=1e-3)


def test_low_memory_experts_train_with_a_scale_each():
    model = convert_to_float8_training(MODEL, "*.up_proj", weight_dtype=jnp.float16)
    opt = fn.fp8.adamw(0.02)
    run = fn.TrainState.create(jax.jit(model.init)(KEY), opt)
    step, losses = fn.train_step(model, lambda model, x: ((model(x) - 1) ** 2).mean(), opt), []
    for _ in range(10):
        run, metrics = step(run, 3 * X)
        losses.append(metrics["loss"])
    assert run.params["experts"]["up_proj"]["weight"].scale.shape == (3,)
    assert losses[-1] < 0.8 * losses[0]
