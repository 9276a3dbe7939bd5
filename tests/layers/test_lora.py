"""LoRA on its own, and with every other form that a Linear can take."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((4, 16), np.float32)


class Block(fn.Module):
    def __init__(self):
        self.qkv = fn.Linear(16, 48, transposed=True)
        self.norm = fn.LayerNorm(16)
        self.out = fn.Linear(16, 16, bias=False)

    def forward(self, x):
        q, k, v = jnp.split(self.qkv(self.norm(x)), 3, -1)
        return x + self.out(q * k + v)


def random_tensors(model):
    rng = np.random.default_rng(1)
    shapes = fn.checkpoint.state_dict(model, jax.jit(model.init)(KEY))
    return {key: 0.3 * rng.standard_normal(value.shape, np.float32) for key, value in shapes.items()}


def load(model, tensors):
    return fn.checkpoint.load_state_dict(model, tensors)[0]


def run(model, params):
    return np.asarray(jax.jit(model.apply)(params, X))


def test_an_adapter_starts_as_nothing_and_adds_the_scaled_product():
    base = fn.Linear(16, 5)
    params, model = base.init(KEY), fn.lora(base, "", rank=2, alpha=6)
    adapted = model.init(KEY, reuse=params)
    assert set(fn.checkpoint.state_dict(model, adapted)) == {
        "weight",
        "bias",
        "lora_A.weight",
        "lora_B.weight",
    }
    np.testing.assert_array_equal(run(model, adapted), run(base, params))
    adapted["lora_B"]["weight"] = b = np.ones((5, 2), np.float32)
    want = run(base, params) + 3 * X @ adapted["lora_A"]["weight"].T @ b.T
    np.testing.assert_allclose(run(model, adapted), want, atol=1e-5)
    assert pickle.loads(pickle.dumps(model)) == model


def test_only_adapters_and_trainable_layers_train():
    model = fn.lora(fn.lora(Block(), "qkv", rank=2), "out", dropout=0.5)
    with_norm = fn.lora(Block(), "*", trainable="norm")
    for one, others in [(model, set()), (with_norm, {"norm.weight", "norm.bias"})]:
        before, opt = random_tensors(one), fn.optim.adamw(0.1)
        run = fn.TrainState.create(load(one, before), opt, rng=KEY, model=one)
        run, _ = fn.train_step(one, lambda model, x: model(x).sum(), opt)(run, X)
        after = fn.checkpoint.state_dict(one, run.params)
        changed = {key for key in before if not np.array_equal(before[key], after[key])}
        assert (
            changed == {f"{layer}.lora_{side}.weight" for layer in ("qkv", "out") for side in "AB"} | others
        )


def test_merging_gives_back_the_model_with_only_its_own_layers_frozen():
    base = fn.freeze(Block(), "norm")
    model = fn.lora(base, "*", rank=3, alpha=5)
    params = load(model, random_tensors(model))
    plain, merged = fn.merge_lora(model, params)
    assert plain == base
    np.testing.assert_allclose(run(base, merged), run(model, params), atol=1e-4)


def test_adapters_on_a_scanned_stack_merge_layer_by_layer():
    model = fn.lora(fn.Scan(Block(), 2), "*.qkv", rank=2)
    tensors = random_tensors(model)
    assert "1.qkv.lora_A.weight" in tensors
    params = load(model, tensors)
    np.testing.assert_allclose(run(*fn.merge_lora(model, params)), run(model, params), rtol=1e-4, atol=1e-4)


def test_lora_fp8_and_parallelize_commute():
    mesh = fn.sharding.mesh(data=4, model=2)
    rewrites = [
        lambda model: fn.lora(model, ["qkv", "out"], rank=2),
        lambda model: fn.fp8.convert_to_float8_training(model, weight_dtype=jnp.float16),
        lambda model: fn.sharding.parallelize(model, mesh, {"qkv": ("column", 3), "out": "row"}),
    ]
    models = [a(b(c(Block()))) for a, b, c in itertools.permutations(rewrites)]
    assert all(model == models[0] for model in models)

    reference = rewrites[0](Block())
    tensors = random_tensors(reference)
    want, params = run(reference, load(reference, tensors)), load(models[0], tensors)
    plain, merged = fn.merge_lora(models[0], params)
    for got in (run(models[0], params), run(plain, merged)):
        assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)
    assert merged["qkv"]["weight"].value.sharding == params["qkv"]["weight"].value.sharding
    weight = fn.checkpoint.state_dict(plain, merged)["qkv.weight"]
    update = tensors["qkv.lora_B.weight"] @ tensors["qkv.lora_A.weight"]
    np.testing.assert_allclose(weight, tensors["qkv.weight"] + update.T, atol=2e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fn.lora(Block(), "qvk"), "matches nothing"),
        (lambda: fn.lora(Block(), ["qkv", "norm"]), "'norm' chooses no Linear layer.*'qkv', 'out'"),
        (lambda: fn.lora(Block(), lambda *_: False), "the predicate chooses no Linear"),
        (lambda: fn.lora(Block(), "qkv", rank=0), "rank of 1 or more"),
        (lambda: fn.lora(fn.lora(Block(), "qkv"), "*"), "already an adapter on 'qkv'"),
        (lambda: fn.merge_lora(fn.Identity(), {}), "has no adapters"),
    ],
)
def test_misuse_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_adapter_on_a_tied_weight_keeps_the_tie_and_merges_into_a_weight_of_its_own():
    table = fn.Embedding(5, 16)
    model = fn.lora(fn.Sequential(table, fn.Linear(16, 5, bias=False).with_(weight=table.weight)), "1")
    params, ids = model.init(KEY), np.arange(5)
    assert set(params["1"]) == {"lora_A", "lora_B"}
    params["1"]["lora_B"]["weight"] += 1
    plain, merged = fn.merge_lora(model, params)
    np.testing.assert_array_equal(merged["0"]["weight"], params["0"]["weight"])
    np.testing.assert_allclose(plain.apply(merged, ids), model.apply(params, ids), atol=1e-4)


def test_a_layer_with_a_forward_of_its_own_does_not_merge():
    class Halved(fn.Linear):
        def forward(self, x):
            return super().forward(x) / 2

    model = fn.lora(fn.Sequential(Halved(2, 2)), "0")
    with pytest.raises(ValueError, match="0: a Halved has a forward of its own"):
        fn.merge_lora(model, model.init(KEY))


def test_more_adapters_leave_what_trains_and_free_what_they_name():
    model = fn.lora(fn.lora(Block(), "qkv", trainable="norm.bias"), "out", trainable="norm.weight")
    assert model.norm.weight.trainable and model.norm.bias.trainable and not model.out.weight.trainable


def test_float32_adapters_keep_a_half_precision_output():
    base = fn.Linear(16, 5, dtype=jnp.bfloat16)
    model = fn.lora(base, "")
    assert model.apply(model.init(KEY), X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


class Multiplying(fn.Linear):
    def multiply(self, x):
        return x @ (self.weight if self.transposed else self.weight.T)


class Reader(fn.Module):
    def __init__(self, transposed=False):
        self.fc = Multiplying(16, 48, bias=False, transposed=transposed)

    def forward(self, x):
        return self.fc(x)

    def read(self, x):
        return x @ (self.fc.weight if self.fc.transposed else self.fc.weight.T)

    def delegate(self, x):
        return self.fc.multiply(x)


def in_fp8(**options):
    return lambda model: fn.fp8.convert_to_float8_training(model, **options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda model: model,
        lambda model: model.with_(fc=fn.Remat(model.fc)),
        lambda model: fn.sharding.parallelize(model, fn.sharding.mesh(model=2), {"fc": ("column", 3)}),
        lambda model: fn.sharding.parallelize(model, fn.sharding.mesh(model=2), {"fc": "vocab"}),
        in_fp8(),
        in_fp8(recipe="rowwise"),
        in_fp8(recipe="blockwise", weight_dtype=jnp.float16),
    ],
    ids=["plain", "remat", "fused", "padded", "tensorwise", "rowwise", "low memory"],
)
def test_a_parent_that_reads_the_weight_gets_the_one_that_the_layer_uses(rewrite, transposed):
    model = fn.lora(rewrite(Reader(transposed)), "fc", rank=2, alpha=5)
    params = load(model, random_tensors(model))
    x = np.eye(16, dtype=np.float32)  # FP8 holds it exactly

    @jax.jit
    def results(b):
        def through(method):
            def apply(b):
                return model.apply({"fc": params["fc"] | {"lora_B": b}}, x, method=method)

            y, pull = jax.vjp(apply, b)
            return y, pull(jnp.cos(y))[0]["weight"]

        return [through(method) for method in ("forward", "read", "delegate")]

    want, *others = results(params["fc"]["lora_B"])
    for got in others:
        np.testing.assert_allclose(np.concatenate(got, None), np.concatenate(want, None), atol=1e-4)


def test_the_weight_that_a_parent_reads_has_the_adapters_dropout():
    model = fn.lora(Reader(), "fc", dropout=0.5)
    params = load(model, random_tensors(model))
    params["fc"]["weight"] *= 0
    whole, dropped = (
        model.apply(params, np.eye(16), method="read", train=train, rng=KEY) for train in (False, True)
    )
    assert set(np.round(dropped / whole, 3).ravel().tolist()) == {0, 2}


def test_an_fp8_weight_that_a_parent_reads_trains():
    model = fn.fp8.convert_to_float8_training(Reader())
    grads = jax.grad(lambda params: model.apply(params, X, method="read").sum())(model.init(KEY))
    np.testing.assert_allclose(grads["fc"]["weight"], np.tile(X.sum(0), (48, 1)), atol=1e-5)
