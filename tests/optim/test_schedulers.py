"""The schedulers against torch.optim.lr_scheduler and transformers."""

import inspect
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from funcnn import optim

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

LR, STEPS = 0.3, 40
OURS = {
    "StepLR": optim.step_lr,
    "MultiStepLR": optim.multi_step_lr,
    "ExponentialLR": optim.exponential_lr,
    "ConstantLR": optim.constant_lr,
    "LinearLR": optim.linear_lr,
    "PolynomialLR": optim.polynomial_lr,
    "CosineAnnealingLR": optim.cosine_annealing_lr,
    "CosineAnnealingWarmRestarts": optim.cosine_annealing_warm_restarts,
    "LambdaLR": optim.lambda_lr,
    "MultiplicativeLR": optim.multiplicative_lr,
    "CyclicLR": optim.cyclic_lr,
    "OneCycleLR": optim.one_cycle_lr,
    "SequentialLR": optim.sequential_lr,
    "ChainedScheduler": optim.chained_scheduler,
    "ReduceLROnPlateau": optim.reduce_lr_on_plateau,
    "SWALR": optim.swa_lr,
}


def torch_class(name):
    return torch.optim.swa_utils.SWALR if name == "SWALR" else getattr(torch.optim.lr_scheduler, name)


def S(name, **options):
    """A scheduler that either library can make. `table` is our `total_steps`, where PyTorch has none."""
    return name, options


def ours(spec):
    name, options = spec[0], dict(spec[1])
    if "schedulers" in options:
        options["schedulers"] = list(map(ours, options["schedulers"]))
    if "lr" in inspect.signature(OURS[name]).parameters:
        options["lr"] = LR
    if "table" in options:
        options["total_steps"] = options.pop("table")
    return OURS[name](**options)


def theirs(spec, opt):
    options = {key: value for key, value in spec[1].items() if key != "table"}
    if "schedulers" in options:
        options["schedulers"] = [theirs(part, opt) for part in options["schedulers"]]
    return torch_class(spec[0])(optimizer=opt, **options)


def recorded(build, steps):
    """PyTorch's rates and momenta."""
    opt = torch.optim.SGD([torch.zeros(1)], lr=LR, momentum=0.5)
    scheduler, rows = build(opt), []
    for step in range(steps):
        if step:
            scheduler.step()
        rows.append((opt.param_groups[0]["lr"], opt.param_groups[0]["momentum"]))
    return np.array(rows).T


def assert_follows(schedule, build, steps=STEPS, compiled=False):
    def both(step):
        return schedule(step), schedule.momentum(step) if schedule.momentum else 0.5 + 0 * step

    expected = recorded(build, steps)
    np.testing.assert_allclose(both(np.arange(steps)), expected, rtol=1e-8, atol=1e-15)
    assert float(schedule(steps - 1)) == pytest.approx(expected[0, -1], rel=1e-8, abs=1e-15)
    if compiled:
        np.testing.assert_allclose(jax.jit(jax.vmap(both))(np.arange(steps)), expected, rtol=5e-6, atol=1e-15)


def warm_then_cosine(step):
    return step / 5 if step < 5 else max(0.1, math.cos(step / 20))


WARM, HALVE = S("LinearLR", start_factor=0.1, total_iters=6), S("StepLR", step_size=7, gamma=0.5)
COSINE, DECAY = S("CosineAnnealingLR", T_max=9, eta_min=0.02), S("ExponentialLR", gamma=0.9)
TRIANGLES = S("CyclicLR", base_lr=LR, max_lr=1.0, step_size_up=3)
SHRINK = S("MultiplicativeLR", lr_lambda=lambda step: 0.8 if step % 3 else 1.1, table=STEPS)
CASES = [
    HALVE,
    S("MultiStepLR", milestones=[20, 0, 5, 5]),
    S("MultiStepLR", milestones=[]),
    DECAY,
    S("ExponentialLR", gamma=0),
    S("ConstantLR"),
    S("ConstantLR", total_iters=0),
    S("LinearLR"),
    S("LinearLR", start_factor=1.0, end_factor=0.0, total_iters=7.5),
    S("LinearLR", total_iters=0),
    S("PolynomialLR", total_iters=30, power=0.9),
    COSINE,
    S("CosineAnnealingLR", T_max=7.3),
    S("CosineAnnealingWarmRestarts", T_0=7, eta_min=0.01),
    S("CosineAnnealingWarmRestarts", T_0=2, T_mult=3),
    S("LambdaLR", lr_lambda=lambda step: 0.9**step),
    S("LambdaLR", lr_lambda=lambda step: 2),
    S("LambdaLR", lr_lambda=warm_then_cosine, table=STEPS),
    S("LambdaLR", lr_lambda=lambda step: [1, 0.5][step // 20], table=STEPS),
    S("MultiplicativeLR", lr_lambda=lambda step: 0.95),
    SHRINK,
    S("SWALR", swa_lr=0.05),
    TRIANGLES,
    S("CyclicLR", base_lr=0.01, max_lr=1.0, step_size_up=2.5, step_size_down=4, mode="triangular2"),
    S("CyclicLR", base_lr=0.01, max_lr=1.0, step_size_up=4, step_size_down=0, mode="exp_range", gamma=0.9),
    S("CyclicLR", base_lr=0.01, max_lr=1.0, step_size_up=4, scale_fn=lambda x: 1 / x, cycle_momentum=False),
    S("CyclicLR", **TRIANGLES[1], scale_fn=math.sin, scale_mode="iterations", table=STEPS),
    S("OneCycleLR", max_lr=1.0, total_steps=STEPS),
    S("OneCycleLR", max_lr=1.0, epochs=5, steps_per_epoch=8, anneal_strategy="linear", three_phase=True),
    S("OneCycleLR", max_lr=1.0, total_steps=STEPS, pct_start=0.0, div_factor=1e4),
    S("OneCycleLR", max_lr=1.0, total_steps=STEPS, pct_start=1.0, cycle_momentum=False),
    S("SequentialLR", schedulers=[WARM, COSINE], milestones=[6]),
    S("SequentialLR", schedulers=[WARM, DECAY, HALVE, COSINE], milestones=[0, 9, 9]),
    S("SequentialLR", schedulers=[WARM, SHRINK, S("SWALR", swa_lr=0.05)], milestones=[3, 20]),
    S("SequentialLR", schedulers=[WARM, TRIANGLES, COSINE], milestones=[4, 12]),
    S("ChainedScheduler", schedulers=[WARM, HALVE, DECAY, S("ConstantLR"), SHRINK]),
    S("ChainedScheduler", schedulers=[WARM, COSINE], table=STEPS),
    S("ChainedScheduler", schedulers=[S("CosineAnnealingLR", T_max=9), DECAY], table=STEPS),
    S("ChainedScheduler", schedulers=[TRIANGLES, HALVE], table=STEPS),
]


@pytest.mark.parametrize("spec", CASES, ids=lambda spec: spec[0])
def test_a_scheduler_has_torchs_rates_and_momenta(spec):
    assert_follows(ours(spec), lambda opt: theirs(spec, opt), compiled=True)


def drawn(rng):
    whole, share = rng.randint(1, 12), rng.uniform(0.1, 1)
    return rng.choice(
        [
            S("StepLR", step_size=whole, gamma=share),
            S("MultiStepLR", milestones=rng.choices(range(15), k=3), gamma=share),
            S("ExponentialLR", gamma=0.5 + 0.6 * share),
            S("ConstantLR", factor=share, total_iters=whole),
            S("LinearLR", start_factor=share, end_factor=rng.random(), total_iters=whole),
            S("PolynomialLR", total_iters=whole, power=3 * share),
            S("CosineAnnealingLR", T_max=whole, eta_min=rng.choice([0, share / 10])),
            S("CosineAnnealingWarmRestarts", T_0=whole, T_mult=rng.randint(1, 3), eta_min=share / 10),
            S("LambdaLR", lr_lambda=warm_then_cosine, table=STEPS),
            S("SWALR", swa_lr=share, anneal_epochs=whole, anneal_strategy=rng.choice(["cos", "linear"])),
            S("CyclicLR", base_lr=LR, max_lr=1 + share, step_size_up=whole, mode="triangular2", table=STEPS),
            S("OneCycleLR", max_lr=25 * LR, total_steps=STEPS, pct_start=share, three_phase=whole < 6),
            SHRINK,
        ]
    )


@pytest.mark.parametrize("name", ["SequentialLR", "ChainedScheduler"])
def test_any_sequence_or_chain_has_torchs_numbers(name):
    rng = random.Random(0)
    for _ in range(200):
        parts = [drawn(rng) for _ in range(rng.randint(1, 4))]
        # These keep their arguments in PyTorch's optimizer, where a second would overwrite those of the first.
        shared = [part for part in parts if part[0] in ("SWALR", "CyclicLR", "OneCycleLR")]
        parts = [part for part in parts if part not in shared[1:]]
        milestones = sorted(rng.choices(range(30), k=len(parts) - 1))
        spec = S(name, schedulers=parts, **{"milestones": milestones} if "Seq" in name else {"table": STEPS})
        try:
            assert_follows(ours(spec), lambda opt, spec=spec: theirs(spec, opt))
        except AssertionError as error:
            raise AssertionError(spec) from error


def test_every_scheduler_is_here_with_torchs_arguments_and_defaults():
    assert {*torch.optim.lr_scheduler.__all__, "SWALR"} - {"LRScheduler"} == OURS.keys()

    def arguments(function):
        listed = inspect.signature(function).parameters.values()
        kept = [one for one in listed if one.name not in ("optimizer", "lr") and one.kind != one.KEYWORD_ONLY]
        return [(one.name, one.default) for one in kept]

    for name, function in OURS.items():
        assert arguments(function) == arguments(torch_class(name)), name


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("constant", (5,)),
        ("constant", (0,)),
        ("linear", (5, 30)),
        ("linear", (2.5, 30)),
        ("linear", (20, 10)),
        ("cosine", (5, 30)),
        ("cosine", (0, 30, 2.3)),
        ("cosine", (20, 10)),
    ],
)
def test_a_warm_up_has_transformers_rates(name, arguments):
    function = f"get_{name}_schedule_with_warmup"
    original = getattr(pytest.importorskip("transformers.optimization"), function)
    schedule = getattr(optim, function)(LR, *arguments)
    assert_follows(schedule, lambda opt: original(opt, *arguments), compiled=arguments[:2] == (5, 30))


def cycle(opt):
    return torch.optim.lr_scheduler.OneCycleLR(opt, [0.1, 1.0], total_steps=12)


def triangles(opt):
    return torch.optim.lr_scheduler.CyclicLR(opt, [0.01, 0.1], [0.1, 1.0], 2)


def rise(step):
    return jnp.clip(step - 2, 0, 5) / 6


def fall(step):
    return 0.5 / (1 + step)


CYCLE, SCALED = optim.one_cycle_lr(0.1, total_steps=12), {"b": {"lr_scale": 10}}


def assert_same_path(opt, build, before_step):
    """Twelve updates of two parameters, each in a group of its own in PyTorch."""
    grads = np.random.default_rng(0).normal(size=(12, 2, 3)).astype(np.float32)
    tensors = [torch.ones(3), torch.ones(3)]
    original = build([{"params": [tensor]} for tensor in tensors])
    advance = before_step(original)
    for step, pair in enumerate(grads):
        advance(step)
        tensors[0].grad, tensors[1].grad = torch.tensor(pair)
        original.step()

    def one(carry, pair):
        updates, state = opt.update({"a": pair[0], "b": pair[1]}, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = dict.fromkeys("ab", np.ones(3, np.float32))
    params = jax.jit(lambda: jax.lax.scan(one, (start, opt.init(start)), grads)[0][0])()
    np.testing.assert_allclose([params["a"], params["b"]], torch.stack(tensors), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("opt", "name", "scheduler", "every"),
    [
        (optim.adamw(CYCLE, groups=SCALED), "AdamW", cycle, 1),
        (optim.nadam(CYCLE, groups=SCALED), "NAdam", cycle, 1),
        (optim.radam(CYCLE, groups=SCALED), "RAdam", cycle, 1),
        (
            optim.sgd(CYCLE, groups={"b": {"lr": optim.one_cycle_lr(1.0, 12), "momentum": 0.1}}),
            "SGD",
            cycle,
            1,
        ),
        (
            optim.rmsprop(optim.per_epoch(optim.cyclic_lr(0.01, 0.1, 2), 3), groups=SCALED),
            "RMSprop",
            triangles,
            3,
        ),
    ],
)
def test_a_cycle_moves_the_momentum_too(opt, name, scheduler, every):
    def before_step(original):
        made = scheduler(original)
        return lambda step: step and step % every == 0 and made.step()

    assert_same_path(opt, getattr(torch.optim, name), before_step)


@pytest.mark.parametrize(
    ("name", "options", "group"),
    [
        ("SGD", {"momentum": rise, "weight_decay": fall}, {"momentum": lambda step: (step % 3) / 3}),
        ("SGD", {"momentum": rise, "dampening": 0.4}, {"momentum": fall}),
        ("RMSprop", {"momentum": rise, "alpha": fall}, {"weight_decay": rise}),
        ("Adam", {"betas": (rise, fall), "weight_decay": fall}, {"betas": (0.9, rise)}),
        ("AdamW", {"weight_decay": rise}, {"weight_decay": fall, "lr": fall}),
    ],
)
def test_momentum_betas_and_decay_follow_schedules(name, options, group):
    def at(step, value):
        if isinstance(value, tuple):
            return tuple(at(step, one) for one in value)
        return float(value(step)) if callable(value) else value

    def before_step(original):
        def advance(step):
            for own, given in zip(original.param_groups, (options, options | group), strict=True):
                own.update({key: at(step, value) for key, value in given.items()})

        return advance

    opt = getattr(optim, name.lower())(0.05, **options, groups={"b": group})
    # PyTorch's RMSprop makes its buffer only if the first step has a momentum.
    first = {"momentum": 0.5} if name == "RMSprop" else {}

    def build(groups):
        original = getattr(torch.optim, name)(groups, lr=0.05, **first)
        for own in original.param_groups if first else ():
            own["params"][0].grad = torch.zeros(3)
        original.step()
        return original

    assert_same_path(opt, build, before_step)


def test_any_plateau_has_torchs_rates():
    rng, one = random.Random(0), {"w": np.float32(1)}
    for _ in range(12):
        options = {
            "mode": rng.choice(["min", "max"]),
            "factor": rng.choice([0.1, 0.5]),
            "patience": rng.randint(0, 2),
            "threshold": rng.choice([0, 0.1]),
            "threshold_mode": rng.choice(["rel", "abs"]),
            "cooldown": rng.randint(0, 2),
            "min_lr": rng.choice([0, 0.01, 0.5]),
            "eps": rng.choice([1e-8, 0.01]),
        }
        plateau, original = (
            optim.reduce_lr_on_plateau(LR, **options),
            torch.optim.SGD([torch.zeros(1)], lr=LR),
        )
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(original, **options)
        opt = optim.sgd(plateau)
        state, offset = opt.init(one), rng.choice([0, -3])
        for epoch in range(25):
            # Tenths tie with each other and with the threshold, where float32 would decide otherwise.
            drift = epoch // 2 * (1 if options["mode"] == "max" else -1)
            metric = math.nan if rng.random() < 0.1 else offset + (15 + drift + rng.randint(-2, 2)) / 10
            scheduler.step(metric)
            state = plateau.step(state, torch.tensor(metric, dtype=float) if epoch % 2 else metric)
            assert -opt.update(one, state)[0]["w"].item() == np.float32(scheduler.get_last_lr()[0]), options
