import dataclasses

import numpy as np
import optax
import pytest

import funcnn as fn
from tests.core.toys import X

torch = pytest.importorskip("torch")
MODEL = fn.Sequential(fn.Linear(4, 4), fn.Scan(fn.Sequential(fn.GELU(), fn.Linear(4, 4)), 2))
OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("Adam", {"weight_decay": 0.1}),
    ("AdamW", {"amsgrad": True}),
    ("NAdam", {}),
    ("RAdam", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]


def torch_side(name, options):
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(
        nn.Linear(4, 4), nn.Sequential(*(nn.Sequential(nn.GELU(), nn.Linear(4, 4)) for _ in "ab"))
    )
    return module, getattr(torch.optim, name)(reversed(list(module.parameters())), lr=0.05, **options)


def torch_steps(module, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        (module(torch.tensor(X)) - 1).square().mean().backward()
        optimizer.step()
    return module.state_dict()


def start(module, opt):
    return fn.TrainState.create(fn.checkpoint.load_state_dict(MODEL, module.state_dict())[0], opt)


@pytest.mark.parametrize("before", [0, 5])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_steps_in_one_library_and_then_the_other_equal_ten_in_either(name, options, before):
    opt = optax.chain(optax.identity(), getattr(fn.optim, name.lower())(0.05, **options))
    step = fn.train_step(MODEL, lambda model, x: ((model(x) - 1) ** 2).mean(), opt)

    def funcnn_steps(run, count):
        for _ in range(count):
            run, _ = step(run, X)
        return run

    def assert_is_ten_steps(weights):
        for key, expected in torch_steps(*torch_side(name, options), 10).items():
            np.testing.assert_allclose(weights[key], expected, atol=1e-5, err_msg=key)

    module, optimizer = torch_side(name, options)
    torch_steps(module, optimizer, before)
    run = start(module, opt)
    run = dataclasses.replace(
        run, opt_state=fn.interop.optimizer_from_torch(MODEL, run.opt_state, module, optimizer)
    )
    assert_is_ten_steps(fn.checkpoint.state_dict(MODEL, funcnn_steps(run, 10 - before).params))

    module, optimizer = torch_side(name, options)
    run = funcnn_steps(start(module, opt), before)
    module.load_state_dict(
        {k: torch.tensor(np.array(v)) for k, v in fn.checkpoint.state_dict(MODEL, run.params).items()}
    )
    fn.interop.optimizer_to_torch(MODEL, run.opt_state, module, optimizer)
    assert_is_ten_steps(torch_steps(module, optimizer, 10 - before))


@pytest.mark.parametrize(
    ("name", "options", "opt", "message"),
    [
        ("Adam", {"amsgrad": True}, fn.optim.adam(), r"0\.weight: PyTorch's Adam keeps .*max_exp_avg_sq"),
        ("SGD", {}, fn.optim.adam(), "same options"),
        ("Adamax", {}, fn.optim.adam(), "one of torch.optim's SGD, AdamW"),
        ("Adam", {}, optax.adam(0.1), "from fn.optim"),
    ],
)
def test_optimizers_that_do_not_pair_raise(name, options, opt, message):
    module, optimizer = torch_side(name, options)
    for move in fn.interop.optimizer_from_torch, fn.interop.optimizer_to_torch:
        with pytest.raises((TypeError, ValueError), match=message):
            move(MODEL, start(module, opt).opt_state, module, optimizer)


@pytest.mark.parametrize("injected", [False, True])
def test_a_schedule_and_each_parameters_count_go_on(injected):
    def rate(step):
        return 0.05 / (1 + step)

    module, optimizer = torch_side("AdamW", {})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate(step) / 0.05)
    for index in range(4):
        module[0].requires_grad_(index >= 3)
        torch_steps(module, optimizer, 1)
        scheduler.step()
    opt = optax.inject_hyperparams(fn.optim.adamw)(rate) if injected else fn.optim.adamw(rate)
    run = start(module, opt)
    moved = fn.interop.optimizer_from_torch(MODEL, run.opt_state, module, optimizer)
    step = fn.train_step(MODEL, lambda model, x: ((model(x) - 1) ** 2).mean(), opt)
    run, _ = step(dataclasses.replace(run, opt_state=moved), X)
    weights = fn.checkpoint.state_dict(MODEL, run.params)
    for key, expected in torch_steps(module, optimizer, 1).items():
        np.testing.assert_allclose(weights[key], expected, atol=1e-5, err_msg=key)
    fn.interop.optimizer_to_torch(MODEL, run.opt_state, module, optimizer)
    assert [int(optimizer.state[p]["step"]) for p in module.parameters()] == [2, 2, 5, 5, 5, 5]


def test_a_scheduled_sgd_needs_its_step():
    module, optimizer = torch_side("SGD", {})
    torch.optim.lr_scheduler.StepLR(optimizer, 2)
    like = start(module, fn.optim.sgd()).opt_state
    with pytest.raises(ValueError, match="last_epoch"):
        fn.interop.optimizer_from_torch(MODEL, like, module, optimizer)
    assert fn.interop.optimizer_from_torch(MODEL, like, module, optimizer, step=7).step == 7


def test_several_optimizers_move_one_at_a_time_between_stored_forms():
    nn, mesh = torch.nn, fn.sharding.mesh(model=2)

    def net(nn, repeat):
        return nn.Sequential(
            nn.Linear(4, 6), nn.Linear(6, 4), repeat(lambda: nn.Linear(4, 4)), nn.Linear(4, 3)
        )

    def torch_pair():
        torch.manual_seed(0)
        module = net(nn, lambda make: nn.Sequential(make(), make()))
        factored = torch.optim.Adafactor(module[2:].parameters(), 0.05)
        first, second = module[0], module[1]
        muon = torch.optim.Muon([first.weight, second.weight], 0.05)
        return module, [factored, muon, torch.optim.RMSprop([first.bias, second.bias], 0.05, centered=True)]

    def advance(module, optimizers):
        module.zero_grad()
        (module(torch.tensor(X)) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        return module.state_dict()

    styles = {"0": ("column", (4, 2)), "2.*": ("column", 2), "3": "vocab"}
    model = fn.sharding.parallelize(net(fn, lambda make: fn.Scan(make(), 2)), mesh, styles)
    opt = {
        "[23].*": fn.optim.adafactor(0.05),
        "*": fn.optim.muon(0.05, rest=fn.optim.rmsprop(0.05, centered=True)),
    }
    module, optimizers = torch_pair()
    run = fn.TrainState.create(
        fn.checkpoint.load_state_dict(model, advance(module, optimizers))[0], opt, model=model
    )
    moments = run.opt_state
    for optimizer in optimizers:
        moments = fn.interop.optimizer_from_torch(model, moments, module, optimizer)
    step = fn.train_step(model, lambda model, x: ((model(x) - 1) ** 2).mean(), opt)
    run, _ = step(dataclasses.replace(run, opt_state=moments), X)

    other, fresh = torch_pair()
    other.load_state_dict(
        {k: torch.tensor(np.array(v)) for k, v in fn.checkpoint.state_dict(model, run.params).items()}
    )
    for optimizer in fresh:
        fn.interop.optimizer_to_torch(model, run.opt_state, other, optimizer)
    advance(module, optimizers)
    torch.testing.assert_close(advance(other, fresh), advance(module, optimizers))
