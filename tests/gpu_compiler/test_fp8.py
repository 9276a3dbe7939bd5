"""Each recipe's three products reach an H100's FP8 kernels. An A100 has none, and widens them."""

import re

import jax
import jax.numpy as jnp
import pytest

import funcnn as fn
from tests.gpu_compiler.cards import QUICKLY, plan_on

RECIPES = {name: {"recipe": name} for name in ("tensorwise", "rowwise", "blockwise", "delayed")}
RECIPES["low memory"] = {"weight_dtype": jnp.float16}


def compiled_passes(card, recipes, **options):
    layers = [fn.fp8.FP8Linear(256, 256, bias=False, **settings) for settings in recipes]
    model = fn.autocast(fn.Sequential(*layers), jnp.bfloat16)

    def loss(arrays, state):
        return jnp.square(model.apply(*arrays, state=state).astype(jnp.float32)).sum()

    params, x = jax.eval_shape(model.init, jax.random.key(0)), jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    arrays = plan_on(card).shard(((params, x), jax.eval_shape(model.init_state)))
    passes = jax.jit(fn.fp8.value_and_grad(loss))
    return fn.sharding.estimate(passes, *arrays, compiler_options=QUICKLY | options).compiled.as_text()


@pytest.mark.parametrize("name", RECIPES)
def test_an_h100_multiplies_in_fp8(name):
    # On a card, the autotuner chooses between Triton's kernel and the library's. Only the latter's name tells.
    text = compiled_passes("h100", [RECIPES[name]], xla_gpu_enable_triton_gemm=False)
    assert re.findall(r'custom_call_target="(__cublas[^"]*)"', text) == ["__cublas$lt$matmul$f8"] * 3
    assert " dot(" not in text


def test_a_step_has_the_library_write_bfloat16_activations_and_float32_weight_gradients():
    layers = fn.Sequential(*(fn.fp8.FP8Linear(256, 256, bias=False) for _ in range(2)))
    model, opt, plan = fn.autocast(layers, jnp.bfloat16), fn.optim.sgd(0.1), plan_on("h100")
    step = fn.train_step(model, lambda model, x: jnp.square(model(x)).sum(), opt)
    run = fn.TrainState.create(plan.shard(jax.eval_shape(model.init, jax.random.key(0))), opt)
    batch = plan.shard_batch(jax.ShapeDtypeStruct((256, 256), jnp.bfloat16))
    text = fn.sharding.estimate(step, run, batch, compiler_options=QUICKLY).compiled.as_text()
    assert sorted(re.findall(r"= \((\w+).*matmul\$f8", text)) == ["bf16"] * 3 + ["f32"] * 2


def test_an_a100_compiles_every_recipe():
    text = compiled_passes("a100", RECIPES.values())
    assert "f8e4m3fn[" in text and "$f8" not in text
