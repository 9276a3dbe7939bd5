"""What a loss can do with its bound model: gradients at an input, the parameters, the mode and the step number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from tests.core.toys import KEY, Block, X, assert_same, tied

SGD = fn.optim.sgd(0.1)


def gan(nn, spectral_norm):
    critic = [spectral_norm(nn.Linear(4, 8, bias=False)), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)]
    generator = [nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4)]
    return nn.ModuleDict({"D": nn.Sequential(*critic), "G": nn.Sequential(*generator)})


def critic_loss(model, batch, slopes, generate):
    fake = generate(model["G"], batch[1])
    penalty = (((slopes(model["D"], (batch[0] + fake) / 2) ** 2).sum(1) ** 0.5 - 1) ** 2).mean()
    return ((model["D"](fake) + 1) ** 2).mean() + ((model["D"](batch[0]) - 1) ** 2).mean() + penalty


def generator_loss(model, batch):
    return -model["D"](model["G"](batch[1])).mean() + 0.1 * sum((p**2).sum() for p in model["G"].parameters())


def slopes_of(critic, x):
    return jax.grad(lambda x: critic(x).sum())(x)


def test_a_gan_with_a_gradient_penalty_follows_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, twin = gan(fn, fn.spectral_norm), gan(torch.nn, torch.nn.utils.parametrizations.spectral_norm)

    def their_slopes(critic, x):
        return torch.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)[0]

    ours = functools.partial(critic_loss, slopes=slopes_of, generate=lambda G, z: fn.eval_mode(G)(z))
    theirs = functools.partial(critic_loss, slopes=their_slopes, generate=lambda G, z: G.eval()(z).detach())
    opts = {f"{name}.*": fn.optim.adam(0.01, (0.5, 0.9), 1e-3) for name in "DG"}
    optimizers = {name: torch.optim.Adam(twin[name].parameters(), 0.01, (0.5, 0.9), 1e-3) for name in "DG"}
    params, state = fn.checkpoint.load_state_dict(model, twin.state_dict())
    run = fn.TrainState.create(params, opts, state=state)
    steps = {
        "D": (fn.train_step(model, ours, opts, only="D.*"), theirs),
        "G": (fn.train_step(model, generator_loss, opts, only="G.*"), generator_loss),
    }
    for name in "DDG" * 3:
        batch = torch.randn(2, 16, 4)
        run, metrics = steps[name][0](run, batch.numpy())
        twin.train().zero_grad()
        expected = steps[name][1](twin, batch)
        expected.backward()
        optimizers[name].step()
        np.testing.assert_allclose(metrics["loss"], expected.item(), rtol=1e-4)
    for key, value in fn.checkpoint.state_dict(model, run.params, run.state).items():
        np.testing.assert_allclose(value, twin.state_dict()[key], atol=1e-4, err_msg=key)


DERIVATIVES = {
    "grad": slopes_of,
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,))[1],
    "grad of grad": lambda f, x: slopes_of(lambda x: slopes_of(f, x) ** 2, x),
}


@pytest.mark.parametrize(
    ("derivative", "model", "compiled"),
    [
        ("grad", fn.Scan(fn.Remat(Block()), 2), jax.jit),
        ("grad of grad", Block(), jax.jit),
        ("jvp", fn.Remat(Block()), jax.jit),
        ("grad", Block(), lambda f: f),
    ],
)
def test_a_derivative_inside_a_call_draws_and_writes_as_a_plain_call_does(derivative, model, compiled):
    params, state, derive = model.init(KEY), model.init_state(), DERIVATIVES[derivative]

    def call(params, x, method):
        return model.apply_with_state(params, state, x, train=True, rng=KEY, method=method)

    def inside(params):
        value, after = call(params, X, lambda model, x: derive(lambda x: jnp.sin(model(x)), x))
        return (value**2).sum(), after

    def outside(params):
        value = derive(lambda x: jnp.sin(call(params, x, "forward")[0]), X)
        return (value**2).sum(), call(params, X, "forward")[1]

    found = compiled(jax.grad(inside, has_aux=True))(params)
    assert_same(found, jax.jit(jax.grad(outside, has_aux=True))(params), 1e-4)


def test_per_row_gradients_pass_spectral_norm_and_batch_norm_names_the_fix():
    def per_row(model, x):
        return jax.vmap(jax.grad(lambda row: model(row).sum()))(x)

    def call(model, method, x):
        return model.apply_with_state(model.init(KEY), model.init_state(), x, train=True, method=method)

    model = fn.spectral_norm(fn.Linear(4, 3))
    assert_same(*jax.jit(lambda: [call(model, method, X) for method in (per_row, slopes_of)])(), 1e-6)
    with pytest.raises(RuntimeError, match=r"jax.grad of the sum"):
        jax.eval_shape(lambda: call(fn.BatchNorm1d(4), per_row, X.reshape(2, 3, 4)))


def test_a_bad_id_under_an_inner_gradient_spoils_the_step():
    def loss(model, ids):
        return slopes_of(lambda x: x * model.weight.sum() + model(ids), X).sum()

    model = fn.Embedding(3, 4)
    run = fn.TrainState.create(model.init(KEY), SGD)
    assert jnp.isnan(fn.train_step(model, loss, SGD)(run, np.arange(6))[1]["loss"])


@pytest.mark.parametrize(
    ("model", "aliases"),
    [
        (tied(), ["1.weight"]),
        (fn.Sequential(fn.Scan(Block(), 2)), ["0.0.tally.total", "0.1.tally.total"]),
        (fn.fp8.convert_to_float8_training(fn.Linear(16, 16), weight_dtype=jnp.float16), []),
    ],
)
def test_named_parameters_are_the_state_dicts_without_ties_and_buffers(model, aliases):
    params, names = model.init(KEY), []

    def read(model):
        names.extend(name for name, _ in model.named_parameters())
        return list(model.parameters())

    values = model.apply(params, method=read)
    expected = fn.checkpoint.state_dict(model, params, model.init_state())
    assert names == [key for key in expected if key not in aliases]
    assert_same(values, [expected[name] for name in names])


def test_a_penalty_spares_frozen_parameters_and_needs_a_bound_model():
    model = fn.freeze(fn.Linear(4, 2), "bias")
    params = model.init(KEY)
    grads = jax.grad(model.apply)(params, method=lambda m: sum((p**2).sum() for p in m.parameters()))
    assert_same(grads, {"weight": 2 * params["weight"], "bias": 0 * params["bias"]})
    with pytest.raises(RuntimeError, match=r"model.init\(key\)"):
        model.parameters()


def test_a_loss_that_requires_the_step_gets_it():
    def loss(model, x, step):
        return (0 * model(x) + step).mean()

    model = fn.Linear(4, 1)
    run, step = fn.TrainState.create(model.init(KEY), SGD), fn.train_step(model, loss, SGD, accumulate=2)
    for count in range(3):
        run, metrics = step(run, X)
        assert metrics["loss"] == pytest.approx(count)
    assert fn.eval_step(model, loss)(run, X)["loss"] == 3
    assert fn.eval_step(model, functools.partial(loss, step=7))(run, X)["loss"] == 7


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[:2]], ids=["whole", "slice"])
def test_a_bound_model_and_a_slice_of_it_change_mode_and_give_their_parameters(part):
    model = fn.Sequential(fn.Linear(4, 4), fn.BatchNorm1d(4, affine=False))
    params, state = model.init(KEY), model.init_state()

    def call(model):
        return fn.eval_mode(part(model))(X), fn.autocast(fn.eval_mode(part(model)), jnp.bfloat16)(X)

    @jax.jit
    def compare():
        expected = [each.apply(params, X, state=state) for each in (model, fn.autocast(model, jnp.bfloat16))]
        return model.apply(params, state=state, train=True, method=call), tuple(expected)

    found, expected = compare()
    assert found[1].dtype == jnp.bfloat16
    assert_same(found, expected)
    assert_same(
        model.apply(params, method=lambda m: dict(part(m).named_parameters()))["0.bias"], params["0"]["bias"]
    )


@pytest.mark.parametrize("name", ["parameters", "named_parameters"])
def test_an_attribute_may_be_called_parameters(name):
    class Scale(fn.Module):
        def __init__(self):
            setattr(self, name, fn.Param((), fn.init.constant(2.0)))

        def forward(self, x):
            return getattr(self, name) * x

    model = fn.ModuleDict({name: Scale()})
    assert_same(model.apply(model.init(KEY), X, method=lambda model, x: model[name](x)), 2 * X)


@pytest.mark.parametrize("layer", [fn.BatchNorm1d(4, affine=False), fn.Dropout()])
def test_a_jax_whose_traces_cannot_be_followed_raises(layer, monkeypatch):
    def call(method):
        return layer.apply_with_state({}, layer.init_state(), X, train=True, rng=KEY, method=method)

    monkeypatch.setattr("funcnn.core.tracing.hasattr", lambda *_: False, raising=False)
    jax.eval_shape(lambda: call("forward"))
    with pytest.raises(RuntimeError, match="Upgrade funcnn"):
        jax.eval_shape(lambda: call(slopes_of))
