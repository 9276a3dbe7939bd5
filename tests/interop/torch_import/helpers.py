"""Small PyTorch modules made from a function."""

import jax
import pytest

import funcnn as fn

torch = pytest.importorskip("torch")
nn = torch.nn

from benchmarks.scoreboard.check import arrays, check, expected  # noqa: E402

__all__ = ["Net", "arrays", "check", "data", "expected", "nn", "run", "torch"]


class Net(nn.Module):
    """`function(self, *args)`, with a `Linear(4, 4)` named `fc`, a buffer `total`, and any other members."""

    def __init__(self, function, **members):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.fc = nn.Linear(4, 4)
        self.register_buffer("total", torch.arange(4.0))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def data(*shape, seed=0):
    return torch.randn(shape or (3, 4), generator=torch.Generator().manual_seed(seed))


def run(module, *args, seed=0, jit=jax.jit):
    """The imported module's output."""
    model, params, state = fn.interop.from_torch(module)

    def call(params, state, args, rng):
        return model.apply_with_state(params, state, *args, train=module.training, rng=rng)[0]

    return jit(call)(params, state, arrays(args), jax.random.key(seed))
