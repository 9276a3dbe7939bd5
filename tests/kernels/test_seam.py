"""What holds for the seam as a whole, whichever form is behind it."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcnn as fn
import funcnn.functional as F
from funcnn.ops.dispatch import KERNELS, kernel
from tests.data import normal
from tests.forms import assert_same_values, gradient, plain


def test_a_jitted_function_follows_reference_kernels_both_ways():
    same = kernel(lambda x: x)
    KERNELS.remove(same)
    for platform in "cpu", "cuda":
        same.register(platform, forward=jnp.negative)
    inner = jax.jit(lambda x: same(x))
    for function in inner, jax.jit(lambda x: inner(x)), same:
        assert [f(jnp.ones(())) for f in (function, plain(function), function)] == [-1, 1, -1]


def test_64_bits_may_be_turned_on_for_a_part_of_a_program():
    def centred(x):
        with jax.enable_x64(True):
            wide = F.conv1d(x.astype(jnp.float64) + 1e9, jnp.ones((2, 1, 1), jnp.float64), groups=2)
            return F.layer_norm(wide, 4).astype(x.dtype)

    x = normal(1, 2, 4)
    np.testing.assert_allclose(jax.jit(centred)(x), F.layer_norm(x, 4), atol=1e-5)


def test_a_mapped_gradient_does_not_loop_over_the_rows():
    lowered = jax.jit(jax.vmap(gradient(lambda x: F.layer_norm(x, 4)))).lower(normal(3, 2, 4))
    assert "while" not in lowered.as_text()


def test_the_pullback_of_one_mapped_row_can_be_called_alone():
    def run(x):
        y, pullbacks = jax.vmap(lambda x: jax.vjp(lambda x: F.max_pool1d(F.layer_norm(x, 4), 2), x))(x)
        pullback, cotangent = jax.tree.map(lambda leaf: leaf[1], (pullbacks, y))
        return pullback(cotangent)

    assert_same_values(*jax.jit(lambda x: (run(x), plain(run)(x)))(normal(3, 2, 4)))


def test_an_optimizers_ordered_callback_runs_at_each_step():
    seen, model = [], fn.Linear(4, 2)
    log = optax.stateless(
        lambda grads, _: jax.debug.callback(seen.append, grads["bias"], ordered=True) or grads
    )
    run = fn.TrainState.create(model.init(jax.random.key(0)), log)
    step = fn.train_step(model, lambda model, x: model(x).sum(), log)
    for _ in range(2):
        run, _ = step(run, normal(3, 4))
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [[3, 3], [3, 3]])


def test_the_maths_names_no_platform_and_no_compiler_hint():
    tuning = re.compile(r"optimization_barrier|platform_dependent|default_backend|XLA:[CG]PU")
    files = [file for floor in ("ops", "functional") for file in Path(fn.__path__[0], floor).rglob("*.py")]
    assert files
    assert [file.name for file in files if tuning.search(file.read_text())] == []
