"""FP8Linear's numbers, recipes and lowering."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

import funcnn as fn
from funcnn.fp8 import FP8Linear, convert_to_float8_training
from tests.data import normal
from tests.fp8.helpers import MLP, RECIPES, assert_identical, error, init, passes

apply_with_state = jax.jit(FP8Linear.apply_with_state, static_argnums=0, static_argnames="train")


def compiled(recipe, in_features=128, out_features=128):
    """`(params, x, cotangent) -> (output, parameter gradients, input gradient)`; None is plain Linear."""
    layer = (
        FP8Linear(in_features, out_features, recipe=recipe)
        if recipe
        else fn.Linear(in_features, out_features)
    )
    run, state = passes(layer), layer.init_state()
    return lambda params, x, cotangent: run(params, state, x, cotangent)


def parameters(in_features=128, out_features=128, size=1.0):
    return {"weight": size * normal(out_features, in_features), "bias": np.zeros(out_features, np.float32)}


def errors(recipe, params, x, cotangent):
    """The errors of the output and both gradients. The bias gradient must have none."""
    (y, grads, dx), (y32, grads32, dx32) = (compiled(r)(params, x, cotangent) for r in (recipe, None))
    np.testing.assert_array_equal(grads["bias"], grads32["bias"])
    return np.array([error(y, y32), error(grads["weight"], grads32["weight"]), error(dx, dx32)])


@pytest.mark.parametrize("shape", [(16, 128), (16, 4, 128)], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_results_are_rounded_but_close_at_every_magnitude(recipe, shape):
    for size in (1e-6, 1e-3, 1.0, 1e4):
        for x_size, weight_size, cotangent_size in [(size, 1, 1), (1, size, 1), (1, 1, size), (size,) * 3]:
            x, cotangent = x_size * normal(*shape), cotangent_size * normal(*shape, seed=1)
            found = errors(recipe, parameters(size=weight_size), x, cotangent)
            assert ((found > 1e-3) & (found < 0.1)).all()


@given(
    st.sampled_from(RECIPES),
    st.integers(1, 400),
    st.integers(1, 300),
    st.lists(st.integers(1, 19), max_size=2),
)
@settings(max_examples=settings.default.max_examples // 2)  # each example compiles
@example("blockwise", 300, 130, [19, 27])
def test_any_shape_is_exact_on_values_that_fp8_holds(recipe, in_features, out_features, batch):
    def powers(*shape):
        return np.sign(normal(*shape)) * 2.0 ** np.round(normal(*shape, seed=1).clip(-2, 2))

    params = parameters(in_features, out_features) | {"weight": powers(out_features, in_features)}
    x, cotangent = powers(*batch, in_features), powers(*batch, out_features)
    y, grads, dx = compiled(recipe, in_features, out_features)(params, x, cotangent)
    np.testing.assert_array_equal(y, x @ params["weight"].T)
    np.testing.assert_array_equal(dx, cotangent @ params["weight"])
    np.testing.assert_array_equal(grads["weight"], np.tensordot(cotangent, x, [range(len(batch))] * 2))


def test_forward_operands_are_e4m3_and_the_output_gradient_is_e5m2():
    x, cotangent, params = normal(16, 128), normal(16, 128, seed=1), parameters()
    x8, weight8 = (np.asarray(fn.fp8.quantize(array).dequantize()) for array in (x, params["weight"]))
    cotangent8 = np.asarray(fn.fp8.quantize(cotangent, jnp.float8_e5m2).dequantize())
    y, grads, dx = compiled("tensorwise")(params, x, cotangent)
    assert error(y, x8 @ weight8.T) < 1e-6
    assert error(dx, cotangent8 @ weight8) < 1e-6
    assert error(grads["weight"], cotangent8.T @ x8) < 1e-6


@pytest.mark.parametrize(
    ("recipe", "outlier_in", "survives"),
    [
        ("tensorwise", "another row", False),
        ("rowwise", "another row", True),
        ("blockwise", "another row", True),
        ("rowwise", "another block", False),
        ("blockwise", "another block", True),
        ("rowwise", "the weight's block", True),
        ("blockwise", "the weight's block", False),
        ("blockwise", "another weight block", True),
    ],
)
def test_an_outlier_erases_only_what_shares_its_scale(recipe, outlier_in, survives):
    x, params = np.ones((2, 256), np.float32), parameters(256, 256)
    params["weight"] = np.ones((256, 256), np.float32)
    params["weight"][:, 128:] = 0
    array, index = {
        "another row": (x, (1, 0)),
        "another block": (x, (0, 200)),
        "the weight's block": (params["weight"], (127, 0)),
        "another weight block": (params["weight"], (128, 0)),
    }[outlier_in]
    array[index] = 1e9
    assert compiled(recipe, 256, 256)(params, x, x)[0][0, 0] == (128 if survives else 0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_zero_and_tiny_tensors_give_finite_results(recipe):
    for size in (0.0, 1e-20, 1e-37, 1e-43):
        for weight_size in (size, 1.0):
            results = compiled(recipe)(parameters(size=weight_size), *[size * normal(16, 128)] * 2)
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_is_not_finite_never_becomes_finite(recipe):
    layer = FP8Linear(128, 128, recipe=recipe)
    run, state = passes(layer), jax.tree.map(np.ones_like, layer.init_state())
    for bad in (np.inf, -np.inf, np.nan):
        good, spoiled = normal(16, 128), normal(16, 128)
        spoiled[3, 5] = bad
        y, grads, _ = run(parameters(), state, spoiled, good)
        _, back, dx = run(parameters(), state, good, spoiled)
        y_of_weight = run(parameters() | {"weight": np.tile(spoiled, (8, 1))}, state, good, good)[0]
        for part in (y[3], grads["weight"][:, 5], dx[3], back["weight"][5], y_of_weight[:, 3]):
            assert not np.isfinite(part).any()


@pytest.mark.parametrize(
    ("given_dtype", "autocast", "expected"),
    [("bfloat16", None, "float32"), ("float16", None, "float32"), ("float32", "bfloat16", "bfloat16")],
)
def test_the_output_has_the_wider_or_autocasts_dtype(given_dtype, autocast, expected):
    layer = FP8Linear(128, 128)
    x, params = jnp.asarray(100 * normal(16, 128), given_dtype), parameters()
    y, grads, dx = passes(fn.autocast(layer, autocast) if autocast else layer)(params, {}, x, normal(16, 128))
    assert (y.dtype, dx.dtype, grads["weight"].dtype) == (expected, given_dtype, "float32")
    assert error(y, np.asarray(x, np.float32) @ params["weight"].T) < 0.1


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_bfloat16_output_is_the_float32_one_rounded_at_every_magnitude(recipe):
    layer = FP8Linear(32, 8, bias=False, recipe=recipe)
    apply = jax.jit(lambda weight, x: layer.apply({"weight": weight}, x))
    for size in 1e-12, 1.0, 1e12:
        arrays = [(size * normal(rows, 32, seed=rows)).astype(jnp.bfloat16) for rows in (8, 4)]
        wide = apply(*(array.astype(np.float32) for array in arrays))
        np.testing.assert_array_equal(apply(*arrays), wide.astype(jnp.bfloat16))


def test_scales_stay_float32_when_parameters_are_half():
    layer = FP8Linear(8, 8, recipe="delayed", weight_dtype=jnp.float16)
    params = init(layer, dtype=jnp.float16)
    y, state = apply_with_state(layer, params, layer.init_state(), np.ones((2, 8), np.float16), train=True)
    assert (params["bias"].dtype, y.dtype) == ("float16", "float16")
    assert (params["weight"].scale.dtype, state["amax_history"].dtype) == ("float32", "float32")
    assert_identical(init(layer, dtype=jnp.bfloat16)["weight"], init(layer)["weight"])


DELAYED = FP8Linear(1, 1, bias=False, recipe="delayed", history_length=3)
UNIT = {"weight": np.ones((1, 1), np.float32)}


def delayed(history, x, layer=DELAYED, train=True):
    state = {"amax_history": np.array(history, np.float32)}
    y, new = apply_with_state(layer, UNIT, state, np.full(1, x, np.float32), train=train)
    np.testing.assert_array_equal(state["amax_history"], history)
    return y.item(), new["amax_history"].tolist()


@pytest.mark.parametrize(
    ("history", "x", "options", "expected"),
    [
        pytest.param([0, 0, 0], 64, {}, (64, [64, 0, 0]), id="empty: current scaling"),
        pytest.param([1, 7, 2], -4, {}, (-4, [4, 1, 7]), id="advances"),
        pytest.param([1, 7, 2], 64, {}, (7, [64, 1, 7]), id="saturates at the history"),
        pytest.param([1, 7, 2], 64, {"layer": DELAYED.with_(margin=2)}, (28, [64, 1, 7]), id="margin"),
        pytest.param([1, 7, 2], 4, {"train": False}, (4, [1, 7, 2]), id="evaluation records nothing"),
        pytest.param([1, 7, 2], np.inf, {}, (np.nan, [0, 1, 7]), id="forgets an overflow"),
    ],
)
def test_delayed_scaling_follows_its_history(history, x, options, expected):
    np.testing.assert_equal(delayed(history, x, **options), expected)


def test_the_history_is_state_outside_state_dicts():
    assert jax.tree.map(jnp.shape, DELAYED.init_state()) == {"amax_history": (3,)}
    assert list(fn.checkpoint.state_dict(DELAYED, UNIT, DELAYED.init_state())) == ["weight"]
    assert FP8Linear(1, 1).init_state() == {}
    with pytest.raises(ValueError, match=r"would lose the update of 'amax_history'"):
        DELAYED.apply(UNIT, UNIT["weight"], state=DELAYED.init_state(), train=True)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (np.zeros(4, np.float32), r"0\.amax_history: expected shape \(3,\)"),
        (np.zeros(3, np.float16), "0: expected a float32 amax_history, got float16"),
        (np.zeros(3, np.int32), "0: expected a float32 amax_history, got int32"),
    ],
)
def test_a_wrong_history_raises_with_its_path(history, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fn.Sequential(DELAYED).apply({"0": UNIT}, UNIT["weight"], state={"0": {"amax_history": history}})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FP8Linear(2, 2, recipe="columnwise"), "one of the recipes"),
        (lambda: FP8Linear(2, 2, weight_dtype=jnp.int8), "weight_dtype to be one of float16"),
        (lambda: FP8Linear(2, 2, margin=1), 'only to recipe="delayed"'),
        (lambda: FP8Linear(2, 2, recipe="delayed", history_length=0), "history_length >= 1"),
        (lambda: FP8Linear(1, 1, bias=False).apply(UNIT, np.ones(2)), "expected 1 features"),
        (lambda: FP8Linear(1, 1, bias=False).apply(UNIT, np.ones(1, int)), "floating-point input"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def derivatives(layer):
    """Ways to differentiate and batch `layer`, each a function of its weight and an input."""

    def apply(weight, x):
        return layer.apply({"weight": weight}, x)

    def energy(weight, x):
        return jnp.sum(apply(weight, x) ** 2)

    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    rows = PartitionSpec("data")
    split = jax.shard_map(apply, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
    return {
        "jvp": lambda w, x: jax.jvp(apply, (w, x), (w[::-1], x[::-1]))[1],
        "forward over reverse": lambda w, x: jax.hessian(energy)(w, x),
        "reverse over reverse": jax.grad(lambda w, x: jnp.sum(jax.grad(energy, 1)(w, x) ** 2)),
        "per-example gradients": jax.vmap(jax.grad(energy), (None, 0)),
        "gradient of vmap": jax.grad(lambda w, x: jax.vmap(energy, (None, 0))(w, x).sum()),
        "gradient of shard_map": jax.grad(lambda w, x: jnp.sum(split(w, x) ** 2)),
    }


@pytest.mark.parametrize("name", derivatives(None))
def test_transforms_follow_linear(name):
    layers = FP8Linear(12, 6, bias=False), fn.Linear(12, 6, bias=False)
    assert (
        error(*(jax.jit(derivatives(layer)[name])(normal(6, 12), normal(8, 12)) for layer in layers)) < 0.12
    )


def traced_passes(model, width):
    params, x = jax.eval_shape(model.init, jax.random.key(0)), normal(128, width)
    return passes(model).trace(params, model.init_state(), x, x)


@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_gets_three_fp8_products_a_layer(recipe):
    model = convert_to_float8_training(MLP(32, 64), recipe=recipe)
    text = traced_passes(model, 32).lower(lowering_platforms=("cuda",)).as_text()
    pattern = r"dot_general.*precision = \[(\w+).*: \(tensor<[\dx]+(\w+)>, tensor<[\dx]+(\w+)>\) -> tensor<[\dx]+(\w+)>"
    products = [
        (precision, *sorted(operands), result) for precision, *operands, result in re.findall(pattern, text)
    ]
    assert len(products) == text.count("dot_general")
    forward, backward = ("DEFAULT", "f8E4M3FN", "f8E4M3FN", "f32"), ("HIGHEST", "f8E4M3FN", "f8E5M2", "f32")
    assert sorted(products) == [forward] * 2 + [backward] * 4


@pytest.mark.gpu
def test_a_gpu_runs_the_products_in_cublaslt():
    capability = getattr(jax.devices("gpu")[0], "compute_capability", "")
    if not re.fullmatch(r"\d+\.\d+", capability) or float(capability) < 8.9:
        pytest.skip("needs an NVIDIA GPU with FP8 tensor cores")
    lowered = traced_passes(FP8Linear(256, 256), 256).lower()
    # Otherwise the autotuner may prefer a Triton kernel, which is FP8 too but has no name to look for.
    text = lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == 3


def test_remat_changes_nothing():
    model = FP8Linear(16, 16)
    args = init(model), model.init_state(), normal(8, 16), normal(8, 16, seed=1)
    assert_identical(passes(fn.Remat(model))(*args), passes(model)(*args))
