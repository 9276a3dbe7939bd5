import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnn as fn
from funcnn.checkpoint import load_state_dict, state_dict
from tests.catalogue.row import quick_jit
from tests.data import normal
from tests.oracle import Layer, assert_close, compare_layer, dotted, torch

KEY = jax.random.key(0)
X = normal(8, 4)
NEW = torch.nn.utils.parametrizations
NORMS = ["weight_norm", "spectral_norm"]


def pair(norm, layer, **options):
    torch.manual_seed(0)
    twin = getattr(NEW, norm)(layer.build(torch.nn), **options)
    with (
        torch.no_grad()
    ):  # Away from the start, where the norm changes nothing and the vectors have converged.
        for parameter in twin.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return getattr(fn, norm)(layer.build(fn), **options), twin


def trees(model):
    return model.init(KEY), model.init_state()


def trained(model, params, state, x=X):
    """The output, the new buffers and the gradients of a call in training, by state-dict key."""

    def loss(params):
        y, new = model.apply_with_state(params, state, x, train=True)
        return jnp.sum(jnp.sin(y)), (y, new)

    grads, (y, new) = quick_jit(jax.grad(loss, has_aux=True))(params)
    return {"output": y, **state_dict(model, grads, new)}


@pytest.mark.parametrize(
    ("norm", "layer", "options", "x", "train"),
    [
        ("weight_norm", Layer("Linear", 4, 3), {}, X, False),
        ("weight_norm", Layer("Linear", 4, 3), {"dim": None}, X, False),
        ("weight_norm", Layer("Linear", 4, 3), {"dim": -1}, X, False),
        ("weight_norm", Layer("Linear", 4, 3), {"name": "bias"}, X, False),
        ("weight_norm", Layer("Conv1d", 2, 3, 2), {"dim": 2}, normal(2, 2, 4), False),
        ("weight_norm", Layer("ConvTranspose1d", 2, 3, 2), {"dim": -2}, normal(2, 2, 4), False),
        ("weight_norm", Layer("GRU", 4, 2), {"name": "weight_hh_l0"}, X, False),
        ("weight_norm", Layer("Embedding", 5, 3), {}, np.array([0, 4, 4]), False),
        ("spectral_norm", Layer("Linear", 4, 3), {}, X, False),
        ("spectral_norm", Layer("Linear", 4, 1), {}, X, True),
        ("spectral_norm", Layer("Linear", 4, 3), {"n_power_iterations": 3, "dim": -1}, X, True),
        ("spectral_norm", Layer("Conv2d", 2, 3, 2), {}, normal(2, 2, 3, 3), True),
        ("spectral_norm", Layer("ConvTranspose1d", 2, 3, 2), {}, normal(2, 2, 4), True),
        ("spectral_norm", Layer("LayerNorm", 4), {"eps": 9.0}, X, True),
        ("spectral_norm", Layer("GRUCell", 4, 2), {"name": "weight_ih"}, X, True),
        ("spectral_norm", Layer("Embedding", 5, 3), {}, np.array([0, 4, 4]), True),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else str(value),
)
def test_a_normalised_layer_is_pytorchs(norm, layer, options, x, train):
    model, twin = pair(norm, layer, **options)
    compare_layer((model, twin), x, train=train, grad_tol=1e-4, jit=quick_jit)
    assert list(state_dict(model, *trees(model))) == list(twin.state_dict())


def test_norms_stack_and_each_read_by_a_layer_or_its_parent_iterates():
    def parent(base, layer):
        class Parent(base):
            def __init__(self):
                super().__init__()
                self.layer = layer

            def forward(self, x):
                return self.layer(self.layer(x)) @ self.layer.weight

        return Parent()

    ours, theirs = pair("weight_norm", Layer("Linear", 4, 4))
    ours = fn.weight_norm(fn.spectral_norm(ours), "bias")
    theirs = NEW.weight_norm(NEW.spectral_norm(theirs), "bias")
    theirs.parametrizations.weight[1]._v.normal_()
    compare_layer((parent(fn.Module, ours), parent(torch.nn.Module, theirs)), X, train=True, jit=quick_jit)
    assert pickle.loads(pickle.dumps(ours)) == ours


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_starts_as_the_plain_layer_with_new_or_reused_values(dim):
    plain = fn.Scan(fn.Linear(4, 4), 2)
    model = fn.Scan(fn.weight_norm(plain.block, dim=dim), 2)
    params = model.init(KEY)
    v = params["parametrizations"]["weight"]["original1"]
    for tree in (params, model.init(jax.random.key(1), reuse={"weight": v, "bias": params["bias"]})):
        assert_close(fn.remove_parametrizations(model, tree)[1], {"weight": v, "bias": params["bias"]}, 1e-6)


def test_spectral_norm_has_its_estimate_before_any_training_here_and_in_pytorch():
    model, twin = pair("spectral_norm", Layer("Linear", 4, 3, bias=False))
    weight = np.diag([0.5, 3.0, 1.0, 0.0]).astype(np.float32)[:3]
    params, state = model.init(KEY, reuse={"weight": weight}), model.init_state()
    twin.load_state_dict({k: torch.tensor(np.array(v)) for k, v in state_dict(model, params, state).items()})
    outputs = [
        model.apply(params, X, state=state),
        model.apply_with_state(params, state, X, train=True)[0],
        twin.eval()(torch.tensor(X)).detach().numpy(),
    ]
    assert_close(outputs, [X @ weight.T / 3] * 3, 1e-5)


def old_style(norm):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        twin = torch.nn.Sequential(getattr(torch.nn.utils, norm)(torch.nn.Linear(4, 3)))
    twin(torch.tensor(X))
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return twin


@pytest.mark.parametrize("norm", NORMS)
def test_a_checkpoint_with_the_older_keys_gives_the_same_outputs(norm, tmp_path):
    twin, model = old_style(norm).eval(), fn.Sequential(getattr(fn, norm)(fn.Linear(4, 3)))
    torch.save({f"module.{key}": value for key, value in twin.state_dict().items()}, tmp_path / "old.pt")
    for params, state in (
        load_state_dict(model, twin.state_dict()),
        fn.checkpoint.load(tmp_path / "old.pt", model),
    ):
        assert_close(model.apply(params, X, state=state), twin(torch.tensor(X)), 1e-5)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_an_imported_normalised_layer_trains_as_in_pytorch(norm, old):
    twin = old_style(norm) if old else pair(norm, Layer("Linear", 4, 3))[1]
    ours = trained(*fn.interop.from_torch(twin))
    twin.zero_grad()
    (y := twin(torch.tensor(X))).sin().sum().backward()
    grads = {key: parameter.grad for key, parameter in twin.named_parameters()}
    assert_close(ours, {"output": y, **grads, **dict(twin.named_buffers())}, 1e-5)


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x) + x @ self.fc.weight.T


def test_pytorchs_code_reads_the_normalised_weight_of_an_imported_layer():
    twin = Reader()
    imported, params, _ = fn.interop.from_torch(twin)
    model = fn.replace(imported, fn.spectral_norm, "fc")
    params, state = model.init(KEY, reuse=params), model.init_state()
    NEW.spectral_norm(twin.fc)
    twin.load_state_dict({k: torch.tensor(np.array(v)) for k, v in state_dict(model, params, state).items()})
    assert_close(quick_jit(model.apply)(params, X, state=state), twin.eval()(torch.tensor(X)), 1e-5)
    with pytest.raises(TypeError, match="before the import"):
        fn.weight_norm(imported)


def block():
    return fn.Sequential(fn.spectral_norm(fn.Linear(4, 8)), fn.Tanh(), fn.weight_norm(fn.Linear(8, 4)))


@pytest.fixture(scope="module")
def reference():
    model = fn.Sequential(block(), block())
    params, state = trees(model)
    return model, state_dict(model, params, state), trained(model, params, state)


def split(model):
    mesh = fn.sharding.mesh(data=2, model=2, devices=jax.devices()[:4])
    return fn.sharding.parallelize(model, mesh, {"?.0": ("column", 2), "?.2": "row"}), fn.sharding.Plan(mesh)


REWRITES = {
    "scan of remat": lambda model: (fn.Scan(fn.Remat(block()), 2), None),
    "fsdp": lambda model: (model, fn.sharding.Plan(fn.sharding.mesh(data=8), fsdp="data")),
    "parallelize": split,
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_changes_no_value(name, reference):
    plain, weights, expected = reference
    model, plan = REWRITES[name](plain)
    params, state = model.init(KEY, sharding=plan), model.init_state(sharding=plan)
    assert_close(state_dict(model, params, state), weights, 1e-5)
    assert_close(trained(model, params, state), expected, 1e-4)
    folded, params, state = fn.remove_parametrizations(model, params, state)
    assert list(state_dict(folded, params, state))[:2] == ["0.0.weight", "0.0.bias"]
    original = load_state_dict(plain, weights)
    assert_close(quick_jit(folded.apply)(params, X), plain.apply(original[0], X, state=original[1]), 1e-5)


@pytest.mark.parametrize(
    ("rewrite", "tol"),
    [
        (lambda model: fn.lora(model, "*"), 1e-6),
        (lambda model: fn.autocast(model, jnp.bfloat16), 1e-2),
        (fn.fp8.convert_to_float8_training, 1e-6),
    ],
)
def test_lora_autocast_and_fp8_compute_with_the_normalised_weight(rewrite, tol):
    params, state = trees(block())
    plain, folded, _ = fn.remove_parametrizations(block(), params, state)
    model, plain = rewrite(block()), rewrite(plain)
    y = quick_jit(model.apply)(model.init(KEY, reuse=params), X, state=state)
    assert_close(y, np.asarray(quick_jit(plain.apply)(plain.init(KEY, reuse=folded), X), float), tol)


def test_a_step_updates_the_vectors_of_a_frozen_layer_and_not_its_weights():
    model, opt = fn.freeze(block(), "0"), optax.sgd(0.1)
    params, state = trees(model)
    step = fn.train_step(model, lambda model, x: model(x).sum(), opt)
    run, _ = step(fn.TrainState.create(params, opt, state=state), X)
    before, after = dotted(params | {"state": state}), dotted(run.params | {"state": run.state})
    assert {key for key in before if np.array_equal(before[key], after[key])} == {
        "0.bias",
        "0.parametrizations.weight.original",
    }


LAYER = fn.weight_norm(fn.Linear(4, 3))
ADAPTED = fn.lora(fn.Sequential(LAYER), "0")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: fn.weight_norm(fn.GRU(2, 2)), "no parameter 'weight'.*'weight_ih_l0'"),
        (lambda: fn.spectral_norm(ADAPTED[0]), "before fn.lora"),
        (lambda: fn.spectral_norm(torch.nn.Linear(2, 2)), "takes a funcnn layer"),
        (lambda: fn.spectral_norm(LAYER, dim=2), "dim=2 is out of range"),
        (lambda: fn.spectral_norm(LAYER, n_power_iterations=0), "1 or more"),
        (lambda: fn.weight_norm(LAYER), "already normalised"),
        (lambda: LAYER.with_(weight=fn.Linear(4, 3).weight), "cannot replace weight"),
        (lambda: LAYER.weight.with_(init=fn.init.zeros), "cannot change the init of weight.*before"),
        (lambda: fn.Linear(4, 3).with_(weight=LAYER.weight), "cannot tie Linear.weight"),
        (lambda: fn.merge_lora(ADAPTED, ADAPTED.init(KEY)), "cannot merge the adapter of 0"),
        (
            lambda: fn.fp8.convert_to_float8_training(LAYER, weight_dtype=jnp.float16),
            "encoding of weight",
        ),
        (lambda: fn.remove_parametrizations(fn.ReLU(), {}), "no fn.weight_norm"),
        (lambda: fn.remove_parametrizations(block(), block().init(KEY)), "Pass the state"),
    ],
)
def test_misuse_raises(misuse, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        misuse()


def test_spectral_norm_takes_a_weight_for_each_device_under_shard_map():
    layer, mesh = (
        fn.spectral_norm(fn.Linear(4, 3, bias=False)),
        fn.sharding.mesh(data=2, devices=jax.devices()[:2]),
    )

    def weight(original):
        params = {"parametrizations": {"weight": {"original": original}}}
        return layer.apply(params, state=layer.init_state(), method=lambda layer: layer.weight)

    each = jax.shard_map(weight, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    weights = np.asarray(jax.jit(each)(np.arange(24.0).reshape(6, 4))).reshape(2, 3, 4)
    np.testing.assert_allclose(np.linalg.norm(weights, 2, (1, 2)), 1, rtol=1e-5)
