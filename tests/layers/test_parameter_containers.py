from collections import OrderedDict
from dataclasses import FrozenInstanceError

import pytest

import funcnn as fn
from tests.core.toys import KEY, Bag
from tests.data import normal
from tests.oracle import compare_layer, torch


def param():
    return fn.Param((2,), fn.init.ones)


def tables(nn, new):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = nn.ParameterList(new() for _ in range(10)).append(new())
            self.steps += [new()]
            self.named = nn.ParameterDict({"z": new(), "b": new()})
            self.named["a"] = self.steps[1]
            self.named.update(OrderedDict(y=new(), x=new()))

        def forward(self, x):
            for value in [
                *self.steps[1::5],
                *self.named.values(),
                self.steps[-1],
                self.named.get("none", 2.0),
            ]:
                x = 0.5 * x + value
            return x * len(self.steps) + ("b" in self.named) * self.named["b"]

    return Tables()


def test_parameter_containers_have_pytorchs_keys_order_and_gradients():
    model, twin = tables(fn, param), tables(torch.nn, lambda: torch.nn.Parameter(torch.randn(2)))
    compare_layer((model, twin), normal(3, 2))
    assert list(fn.checkpoint.state_dict(model, model.init(KEY))) == list(twin.state_dict())
    assert model.steps[:2] == fn.ParameterList([param(), param()])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: fn.ParameterList([fn.ReLU()]), TypeError, "holds fn.Params"),
        (lambda: fn.ParameterList([normal(2)]), TypeError, "fn.Param"),
        (lambda: fn.ModuleList([param()]), TypeError, "ParameterList"),
        (lambda: Bag(values=[param()]), TypeError, "fn.ParameterList"),
        (lambda: fn.ParameterDict({"a.b": param()}), ValueError, "without dots"),
        (lambda: fn.ParameterDict({"scale": param()})["scales"], KeyError, "Did you mean 'scale'"),
        (lambda: tables(fn, param).steps.append(param()), FrozenInstanceError, "in use"),
    ],
)
def test_misuse_raises(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
