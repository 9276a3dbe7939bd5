"""Adagrad, RAdam, NAdam, Adafactor and Muon against torch.optim, on given gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from funcnn import optim
from tests.data import normal

TORCH = {"adagrad": "Adagrad", "radam": "RAdam", "nadam": "NAdam", "adafactor": "Adafactor", "muon": "Muon"}
ANY = {"matrix": (5, 3), "vector": (4,), "number": (), "kernel": (2, 3, 2, 4)}
MATRICES = {"matrix": (5, 3), "same": (5, 3), "vector": (1, 4), "wide": (3, 7)}


def falling(step):
    return 0.5 + 0.4 / (1 + step)


def gradient(name, shape, step):
    """None in the steps that leave "vector" unused. Sizes vary, which makes Adafactor clip."""
    unused = name == "vector" and step in (0, 1, 5)
    return None if unused else np.asarray(normal(*shape, seed=step + len(name)) * 3.0 ** (step % 3 - 1), "f")


def ours(opt, start, steps):
    def step(carry, grads):
        updates, state = opt.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    def series(name, param):
        grads = [gradient(name, param.shape, step) for step in range(steps)]
        return np.stack([-np.zeros_like(param) if grad is None else grad for grad in grads])

    grads = {name: series(name, param) for name, param in start.items()}
    return jax.jit(lambda params, grads: jax.lax.scan(step, (params, opt.init(params)), grads)[0])(
        start, grads
    )


def theirs(torch, name, options, start, steps):
    def at(step, settings):
        return jax.tree.map(lambda value: value(step) if callable(value) else value, settings)

    options = dict(options)
    overrides = options.pop("groups", {})
    tensors = {key: torch.tensor(value) for key, value in start.items()}
    optimizer = getattr(torch.optim, TORCH[name])(
        [{"params": [p]} for p in tensors.values()], **at(0, options)
    )
    for step in range(steps):
        for (key, tensor), group in zip(tensors.items(), optimizer.param_groups, strict=True):
            group |= at(step, options | overrides.get(key, {}))
            group["lr"] *= group.pop("lr_scale", 1)
            grad = gradient(key, start[key].shape, step)
            tensor.grad = None if grad is None else torch.tensor(grad)
        optimizer.step()
    return tensors, optimizer.state


SCALED = {"lr": lambda step: 0.1 / (1 + step), "weight_decay": 0.1, "groups": {"matrix": {"lr_scale": 3}}}
CASES = [
    *[(name, {}) for name in TORCH],
    ("adagrad", {**SCALED, "lr_decay": 0.3, "initial_accumulator_value": 2, "eps": 0.1, "maximize": True}),
    ("radam", {**SCALED, "betas": (falling, falling), "eps": 0.1, "maximize": True}),
    ("radam", {"lr": 0.1, "betas": (0.5, 0.9999), "weight_decay": falling, "decoupled_weight_decay": True}),
    ("radam", {"lr": 0.1, "betas": (0.0, 0.0), "groups": {"matrix": {"betas": (0.9, 0.9)}}}),
    ("nadam", {**SCALED, "betas": (falling, 0.9), "eps": 0.1, "momentum_decay": 2, "maximize": True}),
    ("nadam", {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("adafactor", {**SCALED, "beta2_decay": -0.3, "eps": (0.7, 1.0), "d": 1.2, "maximize": True}),
    ("adafactor", {"lr": 0.5, "eps": (0.0, 0.0)}),
    ("muon", {**SCALED, "momentum": falling, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    ("muon", {"lr": 0.1, "ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 3, "eps": 4.0, "weight_decay": 0}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_parameters_and_state_follow_torch(name, options):
    torch = pytest.importorskip("torch")
    shapes = MATRICES if name == "muon" else ANY
    start = {key: np.asarray(normal(*shape, seed=99), "f") for key, shape in shapes.items()}
    params, state = ours(optim.for_model(getattr(optim, name)(**options), None), start, 12)
    tensors, expected = theirs(torch, name, options, start, 12)
    for index, key in enumerate(sorted(start)):
        moved = tensors[key].numpy() - start[key]
        np.testing.assert_allclose(
            params[key], tensors[key], atol=5e-7 + 2e-5 * abs(moved).max(), err_msg=key
        )
        kept = {buffer: tree[key] for buffer, tree in state.moments.items() if tree[key] is not None}
        kept |= {} if name == "muon" else {"step": state.step - state.missed[index]}
        assert kept.keys() == expected[tensors[key]].keys()
        for buffer, value in expected[tensors[key]].items():
            np.testing.assert_allclose(
                kept[buffer], value.numpy(), rtol=1e-5, atol=1e-6, strict=buffer != "step"
            )


@pytest.mark.parametrize("name", ["radam", "nadam", "muon"])
def test_one_cycle_drives_the_momentum(name):
    torch = pytest.importorskip("torch")
    start = {"matrix": normal(5, 3)}
    params, _ = ours(getattr(optim, name)(optim.one_cycle_lr(0.1, total_steps=12)), start, 12)
    tensor = torch.tensor(start["matrix"])
    optimizer = getattr(torch.optim, TORCH[name])([tensor])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    for step in range(12):
        tensor.grad = torch.tensor(gradient("matrix", (5, 3), step))
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(params["matrix"], tensor, atol=1e-5)


def first_update(opt, params, grads):
    return jax.jit(lambda params, grads: opt.update(grads, opt.init(params), params))(params, grads)


@pytest.mark.parametrize("name", TORCH)
def test_half_precision_computes_in_float32(name):
    opt, grads = getattr(optim, name)(0.1), np.array([[0, 1e-4, 300], [0, 1e-5, 1]], jnp.float16)
    update, state = first_update(opt, np.ones_like(grads), grads)
    expected, _ = first_update(opt, np.ones(grads.shape, "f"), grads.astype("f"))
    np.testing.assert_array_equal(update, expected.astype(jnp.float16), strict=True)
    assert {moment.dtype for moment in jax.tree.leaves(state.moments)} == {np.dtype("float32")}


@pytest.mark.parametrize("name", TORCH)
def test_injected_hyperparameters_give_the_same_step(name):
    make, weight = getattr(optim, name), normal(3, 2)
    injected, _ = first_update(optax.inject_hyperparams(make)(0.1), weight, weight)
    np.testing.assert_allclose(injected, first_update(make(0.1), weight, weight)[0], rtol=1e-4)


def test_muon_leaves_vectors_and_excluded_matrices_to_the_rest():
    tree = {"head": normal(3, 2), "hidden": normal(2, 2), "bias": normal(2), "frozen": None}
    updates, state = first_update(optim.muon(0.1, rest=optax.sgd(1.0), exclude="head"), tree, tree)
    alone, _ = first_update(optim.muon(0.1), tree["hidden"], tree["hidden"])
    expected = {"head": -tree["head"], "hidden": alone, "bias": -tree["bias"], "frozen": None}
    jax.tree.map(np.testing.assert_array_equal, updates, expected)
    assert len(jax.tree.leaves(state["muon"].moments)) == 1


def test_a_matrix_without_a_gradient_stays_muons():
    tree = {"hidden": normal(2, 2), "bias": normal(2)}
    updates, state = first_update(optim.muon(rest=optim.adamw()), tree, tree | {"hidden": None})
    assert updates["hidden"] is None
    assert (state["muon"].missed.tolist(), state["rest"].missed.tolist()) == ([1, 1], [0])


ONE = {"w": np.ones(2, "f")}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.adagrad(lr_decay=-1), ValueError, "lr_decay"),
        (lambda: optim.radam(betas=(1, 0.5)), ValueError, r"betas\[0\] < 1"),
        (lambda: optim.nadam(momentum_decay=-1), ValueError, "momentum_decay"),
        (lambda: optim.adafactor(eps=1e-3), TypeError, "eps as a pair"),
        (lambda: optim.adafactor(beta2_decay=0.8), ValueError, "beta2_decay <= 0"),
        (lambda: optim.adafactor(d=0.5), ValueError, "d >= 1"),
        (
            lambda: optim.adafactor().update(ONE, optim.adafactor().init(ONE)),
            ValueError,
            "needs the parameters",
        ),
        (lambda: optim.muon(ns_steps=100), ValueError, "ns_steps < 100"),
        (lambda: optim.muon(ns_steps=2.5), TypeError, "whole number"),
        (lambda: optim.muon(ns_coefficients=(1, 2)), TypeError, "three numbers"),
        (lambda: optim.muon(adjust_lr_fn="rms"), ValueError, "match_rms_adamw"),
        (lambda: optim.muon(exclude="head.*"), TypeError, "rest=fn.optim.adamw"),
        (
            lambda: optim.muon(rest=optim.adamw(), exclude="v").init(ONE),
            ValueError,
            "'v' matches no parameter",
        ),
        (
            lambda: first_update(optim.muon(groups={"w": {"lr_scale": 2}}, rest=optim.sgd()), ONE, ONE),
            ValueError,
            "'w' matches only parameters that go to rest=",
        ),
        (
            lambda: optim.muon(rest=optim.sgd(groups={"m": {"lr": 1}})).init(ONE | {"m": np.eye(2)}),
            ValueError,
            "group 'm' matches no parameter",
        ),
        (lambda: first_update(optim.muon(), ONE, ONE), ValueError, r"w: Muon takes matrices.*rest="),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
