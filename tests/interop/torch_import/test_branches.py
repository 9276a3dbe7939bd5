"""A branch on a tensor's value is taken when the program runs, or refused. Nothing is frozen."""

import random

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.interop.torch_import.helpers import Net, check, data, nn, run, torch


def two_branches(self, x):
    y = self.fc(x)
    if x.sum() > 0:
        self.total.add_(1)
        y = self.norm(y)
    elif not torch.equal(x, x.abs()):
        y[0] = y[0] / -x.sum()
    return y.sin()


@pytest.mark.parametrize("x", [data().abs(), -data().abs(), torch.zeros(3, 4)], ids=["if", "elif", "neither"])
def test_each_side_gives_pytorchs_outputs_gradients_and_buffers(x):
    check(Net(lambda self, x: self.inner(x) * 2, inner=Net(two_branches, norm=nn.BatchNorm1d(4))), x)


@pytest.mark.parametrize("sign", [1, -1])
def test_effects_before_and_inside_a_branch_happen_once(sign):
    def child(self, x, seen):
        seen.append(self.fc(x))
        return x * 2 if x.sum() > 0 else seen[0]

    def parent(self, x):
        seen = []
        return self.outer(self.inner(x, seen)), seen

    outer = Net(lambda self, x: setattr(self, "last", x + 1) or (x if x.mean() > 0 else self.last))
    check(Net(parent, inner=Net(child), outer=outer), sign * data().abs())


def test_each_of_many_blocks_may_be_skipped_at_random():
    blocks = [Net(lambda self, x: x if torch.rand(()) < 0.5 else x + 1) for _ in range(12)]
    model, params, state = fn.interop.from_torch(Net(lambda self, x: self.all(x), all=nn.Sequential(*blocks)))
    call = jax.jit(lambda key: model.apply(params, np.zeros(1, np.float32), state=state, rng=key))
    taken = np.array([call(jax.random.key(seed))[0] for seed in range(50)])
    assert 5 < taken.mean() < 7 and 1 < taken.std() < 2.5


def test_a_check_that_raises_in_pytorch_gives_nan_under_jit():
    def forward(self, x):
        if (x > 10).any():
            raise ValueError("too large")
        return self.fc(x)

    check(Net(forward), data())
    assert np.isnan(run(Net(forward), data() + 20)).all()
    with pytest.raises(ValueError, match="too large"):
        run(Net(forward), data() + 20, jit=lambda f: f)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_item_takes_part_in_arithmetic_and_branches(sign):
    def forward(self, x):
        y = self.fc(x)
        top = kept = y.max().item()
        top += 1
        place = y[0].argmax().item()
        assert isinstance(top, float) and isinstance(place, int) and not torch.is_tensor(top)
        self.last = top
        y = y.clamp(max=kept / 2) * top if x.sum().item() > 0 else max(top, 0.5) - y
        y = y * torch.full((4,), top)
        return y[:, place] * 2**-place, torch.tensor([place // 2, -place % 3]), torch.tensor(abs(kept))

    check(Net(forward), sign * data().abs())


def test_torch_cond_is_a_branch():
    module = Net(lambda self, x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    x = data().abs()
    np.testing.assert_allclose([run(module, x), run(module, -x)], [x.sin(), x.cos()], atol=1e-6)


def test_a_check_may_quote_values_and_a_refusal_cannot_be_caught():
    def checking(self, x):
        if x.max() > 10:
            raise ValueError(f"too large: {x.max().item():.2f} in {x.tolist()}")
        return self.fc(x)

    def catching(self, x):
        try:
            return x * int(x.argmax())
        except Exception:
            return x

    check(Net(checking), data())
    with pytest.raises(fn.interop.TracingError, match="needs the values"):
        run(Net(catching), data())


def endless(self, x):
    while x.sum() > 0:
        x = x - 1
    return x


@pytest.mark.parametrize(
    ("forward", "line"),
    [
        (lambda self, x: x[:1] if x.sum() > 0 else x, r"x\[:1\] if"),
        (lambda self, x: x * float(x.max()), r"float\(x.max"),
        (lambda self, x: x.new_ones(x.argmax().item()), "new_ones"),
        (lambda self, x: x * (x.argmax().item() in {1, 2}), "in {1, 2}"),
        (lambda self, x: x[: x.argmax()], "x.argmax"),
        (endless, "while x.sum"),
    ],
)
def test_other_uses_of_a_value_name_the_path_the_line_and_the_way_out(forward, line):
    module = Net(lambda self, x: self.inner(x), inner=Net(forward))
    with pytest.raises(
        fn.interop.TracingError, match=rf"(?s)^inner: .*torch.where.*test_branches.py.*{line}"
    ):
        run(module, data())
    check(module, data().abs(), jit=lambda f: f)


def assigning(**values):
    """A forward that reads the attribute `kept`, and then gives attributes the values of these functions."""

    def forward(self, x):
        y = self.fc(x) * (1 if self.kept is None else self.kept)
        vars(self).update({name: value(self, x) for name, value in values.items()})
        return y

    return forward


def cached(self, x):
    if self.kept is None:
        self.kept = self.total.cos()
    return x * self.kept


@pytest.mark.parametrize(
    "forward", [assigning(last=lambda self, x: x), assigning(calls=lambda self, x: self.calls + 1), cached]
)
def test_records_and_caches_in_attributes_work_and_leave_the_module_alone(forward):
    module = Net(forward, kept=None, calls=0)
    check(module, data())
    assert module.kept is None and module.calls == 0 and not hasattr(module, "last")


@pytest.mark.parametrize(
    ("forward", "start"),
    [
        (assigning(kept=lambda self, x: x.mean()), None),
        (assigning(kept=lambda self, x: self.kept + 1), 1),
        (assigning(kept=lambda self, x: 2), None),
        (lambda self, x: x * self.kept.add_(1), torch.ones(4)),
        (assigning(kept=lambda self, x: x.mean().item()), None),
        (lambda self, x: self.kept.append(0) or (x if len(self.kept) < 100 else -x), []),
        (lambda self, x: setattr(self, "kept", self.kept + 1) or (x if self.kept < 100 else -x), 0),
    ],
)
def test_state_that_a_later_call_would_read_is_refused(forward, start):
    with pytest.raises(fn.interop.TracingError, match=r"attribute 'kept'.*register_buffer"):
        run(Net(forward, kept=start), data())


def seeded(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(7)
        return x * torch.randn(4)


@pytest.mark.parametrize(
    "forward",
    [
        seeded,
        lambda self, x: torch.manual_seed(0) and x * torch.randn(4),
        lambda self, x: x * random.random(),
        lambda self, x: x * np.random.rand(),
        lambda self, x: x * self.generator.random(),
    ],
)
def test_randomness_that_is_not_pytorchs_is_refused(forward):
    with pytest.raises(fn.interop.TracingError, match=r"random generator.*torch.rand"):
        run(Net(forward, generator=np.random.default_rng(0)), data())
