"""Each parameter is optimised as PyTorch would, whether it is frozen, unused, stacked or laid out."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnn as fn
from tests.core.toys import KEY, X, assert_same


def heads(nn):
    return nn.ModuleDict({"body": nn.Linear(4, 4), "a": nn.Linear(4, 1), "b": nn.Linear(4, 1)})


def loss_of(head):
    def loss(model, x):
        hidden = model["body"](x)
        return {name: ((model[name](hidden) - 1) ** 2).mean() for name in "ab"}[head]

    return loss


def by_step(model, loss, opt, run, **options):
    return fn.train_step(model, loss, opt, **options)(run, X)[0]


def by_hand(model, loss, opt, run, wrap=jax.jit):
    def update(params, opt_state):
        grads = jax.grad(lambda p: model.apply(p, X, method=loss))(params)
        updates, opt_state = opt.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params, opt_state = wrap(update)(run.params, run.opt_state)
    return dataclasses.replace(run, params=params, opt_state=opt_state)


@pytest.mark.parametrize(
    ("name", "options", "advance"),
    [
        ("AdamW", {"weight_decay": 0.5}, by_step),
        ("AdamW", {"weight_decay": 0.5}, lambda *args: by_step(*args, accumulate=2)),
        ("AdamW", {"weight_decay": 0.5}, by_hand),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}, by_step),
        ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1}, lambda *args: by_hand(*args, wrap=lambda f: f)),
    ],
)
def test_frozen_and_unused_parameters_rest_and_count_their_own_steps(name, options, advance):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, twin = heads(fn), heads(torch.nn)
    opt = optax.chain(optax.clip_by_global_norm(0.5), getattr(fn.optim, name.lower())(0.05, **options))
    optimizer = getattr(torch.optim, name)(twin.parameters(), 0.05, **options)
    run = fn.TrainState.create(fn.checkpoint.load_state_dict(model, twin.state_dict())[0], opt)
    for head, frozen in ("a", True), ("a", True), ("b", False), ("a", False):
        run = advance(fn.freeze(model, "body") if frozen else model, loss_of(head), opt, run)
        twin["body"].requires_grad_(not frozen)
        optimizer.zero_grad()
        loss_of(head)(twin, torch.tensor(X)).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
    for key, value in fn.checkpoint.state_dict(model, run.params).items():
        np.testing.assert_allclose(value, twin.state_dict()[key], atol=1e-5, err_msg=key)


@pytest.mark.parametrize("advance", [by_step, by_hand])
def test_a_gradient_that_happens_to_be_zero_still_counts(advance):
    model, opt = heads(fn), fn.optim.adamw(0.1, weight_decay=1.0)
    params = model.init(KEY)
    params["a"]["weight"] *= 0
    run = advance(model, loss_of("a"), opt, fn.TrainState.create(params, opt))
    assert_same(run.params["body"], optax.tree.scale(0.9, params["body"]), 1e-6)
    assert_same(run.params["b"], params["b"])


def test_a_single_number_whose_gradient_is_a_negative_zero_is_still_used():
    model, opt = fn.PReLU(), fn.optim.adamw(0.1, weight_decay=1.0)
    loss = lambda model, x: (model.weight * -0.0).sum()  # noqa: E731
    run = by_hand(model, loss, opt, fn.TrainState.create(model.init(KEY), opt))
    np.testing.assert_allclose(run.params["weight"], 0.25 * 0.9, rtol=1e-6)


def test_an_unused_parameter_of_an_ensemble_rests():
    model, opt = heads(fn), fn.optim.adamw(0.1)
    params = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), model.init(KEY))
    losses = jax.vmap(lambda params: model.apply(params, X, method=loss_of("a")))
    update = jax.jit(lambda p: opt.update(jax.grad(lambda p: losses(p).sum())(p), opt.init(p), p)[0])
    assert [bool(leaf["weight"].any()) for leaf in update(params).values()] == [True, False, True]


@pytest.mark.parametrize("inner", [fn.optim.adamw(0.1), optax.adamw(0.1)])
def test_heads_that_take_turns_under_multi_steps_all_train_and_a_spare_one_rests(inner):
    model, opt = fn.ModuleDict({**heads(fn), "spare": fn.Linear(4, 1)}), optax.MultiSteps(inner, 2)
    both = lambda model, x: (loss_of("a")(model, x) + loss_of("b")(model, x)) / 2  # noqa: E731
    run = fn.TrainState.create(model.init(KEY), opt)
    for head in "ab":
        run = by_step(model, loss_of(head), opt, run)
    assert_same(
        run.params, by_step(model, both, inner, fn.TrainState.create(model.init(KEY), inner)).params, 1e-6
    )


class Spare(fn.Module):
    def __init__(self):
        self.used, self.spare = fn.Linear(4, 4), fn.Linear(4, 4)

    def forward(self, x):
        self.spare(x)
        return self.used(x)


@pytest.mark.parametrize(
    ("wrap", "opt", "advance"),
    [
        (lambda block: fn.Scan(fn.Remat(block), 2), fn.optim.adamw(0.1), by_step),
        (lambda block: fn.Scan(block, 2), fn.optim.adamw(0.1), by_hand),
        (fn.Remat, optax.adamw(0.1, weight_decay=0.1), by_step),
        (
            lambda m: fn.fp8.convert_to_float8_training(m, weight_dtype=jnp.float16),
            fn.fp8.adamw(0.1),
            by_step,
        ),
    ],
)
def test_an_unused_layer_rests_in_any_form_and_under_any_optimizer(wrap, opt, advance):
    model = wrap(Spare())
    params = model.init(KEY)
    run = advance(model, lambda model, x: model(x).sum(), opt, fn.TrainState.create(params, opt))
    assert_same(run.params["spare"], params["spare"])
    assert not np.allclose(run.params["used"]["bias"], params["used"]["bias"])


def block():
    return fn.Sequential(fn.Linear(4, 8), fn.Tanh(), fn.Linear(8, 4))


def fused():
    mesh = fn.sharding.mesh(model=2, devices=jax.devices()[:2])
    return fn.sharding.parallelize(fn.Sequential(block(), block()), mesh, {"*.0.0": ("column", 2)})


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


def trained(form, opt, **options):
    run = fn.TrainState.create(form.init(KEY), opt, **options)
    step = fn.train_step(form, lambda model, x: (model(x) ** 2).sum(), opt)
    for _ in range(2):
        run, _ = step(run, X)
    return dict(fn.checkpoint.state_dict(form, run.params)), run.opt_state


SCANNED, PLAIN = fn.Scan(block(), 2), fn.Sequential(block(), block())


@pytest.mark.parametrize(
    ("form", "opt"),
    [
        pytest.param(SCANNED, optax.contrib.muon(0.1), id="muon"),
        pytest.param(fused(), optax.contrib.muon(0.1), id="fused muon"),
        pytest.param(SCANNED, optax.MultiSteps(optax.lamb(0.1), 2), id="lamb"),
        pytest.param(SCANNED, optax.adamw(0.1, weight_decay=1, mask=matrices), id="mask"),
        pytest.param(SCANNED, optax.chain(optax.adaptive_grad_clip(0.01), fn.optim.sgd(1, 0.9)), id="clip"),
    ],
)
def test_an_optimizer_that_reads_shapes_steps_as_on_the_plain_model_or_says_why_not(form, opt):
    assert_same(trained(form, opt, model=form)[0], trained(PLAIN, opt)[0], 2e-5)
    with pytest.raises(ValueError, match=r"depends on the shape or the norm .* model=model"):
        trained(form, opt)


def test_a_mask_for_the_stacked_weights_is_refused_if_the_optimizer_needs_their_layers():
    with pytest.raises(ValueError, match=r"such as '0\.0\.weight'.* as functions"):
        trained(SCANNED, optax.lamb(0.1, mask={"0": True, "2": False}), model=SCANNED)


@pytest.mark.parametrize(
    "opt",
    [
        optax.chain(optax.clip_by_global_norm(1.0), fn.optim.adamw(0.1, groups={"2.bias": {"lr_scale": 2}})),
        optax.apply_if_finite(optax.inject_hyperparams(optax.adamw)(0.1), 3),
        optax.MultiSteps(optax.chain(optax.clip(1.0), optax.lion(0.1), optax.ema(0.9)), 2),
        optax.chain(optax.clip_by_global_norm(1.0), fn.fp8.adamw()),
    ],
)
def test_an_elementwise_optimizer_keeps_its_moments_stacked(opt):
    shapes = jax.eval_shape(SCANNED.init, KEY)
    with_model, without = (fn.TrainState.create(shapes, opt, model=model) for model in (SCANNED, None))
    assert jax.tree.structure(with_model) == jax.tree.structure(without)
