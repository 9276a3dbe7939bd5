import math

import pytest

import funcnn as fn
import funcnn.functional as F
from tests.core.toys import X

torch = pytest.importorskip("torch")


def network(nn, functional, eps=1e-5, between="relu", last=1.0, flatten=False):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)
            self.norm = nn.LayerNorm(4, eps=eps)
            self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 2), nn.Flatten(0 if flatten else 1))

        def forward(self, x, repeat=1):
            for _ in range(repeat):
                x = getattr(functional, between)(self.fc(x))
            return self.head(self.norm(x)) * last

    return Net()


@pytest.fixture
def original():
    torch.manual_seed(0)
    return network(torch.nn, torch.nn.functional, between="relu_")


def test_a_faithful_port_matches_everywhere_and_leaves_the_original_alone(original, capsys):
    result = fn.interop.compare(network(fn, F), original, torch.tensor(X), repeat=2)
    assert list(result.errors) == ["fc", "fc#2", "norm", "head.0", "head.1", "head.2", "head", "(output)"]
    assert result.first_divergence is None
    assert "Every layer matches." in capsys.readouterr().out
    assert all(module.training and not module._forward_hooks for module in original.modules())


@pytest.mark.parametrize(
    ("mistake", "path", "advice"),
    [
        ({"eps": 1e-2}, "norm", "even on PyTorch's input"),
        ({"between": "gelu"}, "norm", "but matches on PyTorch's input"),
        ({"last": 2.0}, "(output)", "the model's own forward"),
        ({"last": math.nan}, "(output)", "the model's own forward"),
        ({"flatten": True}, "head.2", "PyTorch has (6, 2)"),
    ],
)
def test_a_planted_mistake_is_found(original, mistake, path, advice, capsys):
    assert fn.interop.compare(network(fn, F, **mistake), original, X).first_divergence == path
    printed = capsys.readouterr().out
    assert advice in printed
    assert [line.split()[0] for line in printed.splitlines() if "<- first" in line] == [path]


def test_scanned_and_tied_layers_are_compared_under_pytorchs_names():
    def build(nn, stack):
        shared = nn.Linear(4, 4)
        return nn.Sequential(shared, stack, shared)

    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    result = fn.interop.compare(build(fn, fn.Scan(fn.Linear(4, 4), 2)), build(torch.nn, layers), X)
    assert (list(result.errors), result.first_divergence) == (
        ["0", "1.0", "1.1", "1", "0#2", "(output)"],
        None,
    )


@pytest.mark.parametrize(
    ("ours", "divergence"),
    [
        (lambda x: x, None),
        (lambda x: {"hidden": 2 * x, "logits": x}, None),
        (lambda x: {"logits": x}, None),
        (lambda x: {"logits": x, "hidden": x}, "(output)"),
        (lambda x: {"other": x + 1}, "(output)"),
    ],
)
def test_named_outputs_pair_by_name_or_else_in_order(ours, divergence):
    def build(nn, function):
        return type("Net", (nn.Module,), {"forward": lambda self, state: function(state)})()

    original = build(torch.nn, lambda x: {"logits": x, "hidden": 2 * x})
    assert fn.interop.compare(build(fn, ours), original, X).first_divergence == divergence


@pytest.mark.parametrize(("architecture", "rows"), [("GPT2LMHeadModel", 1), ("BertForMaskedLM", 4)])
def test_the_pretrained_families_match_their_originals(architecture, rows, tmp_path):
    from tests.models import tiny

    reference, model, _ = tiny.pair(architecture, tmp_path, num_hidden_layers=1)
    inputs = {name: value[:rows] for name, value in tiny.batch(reference).items() if name != "token_type_ids"}
    assert fn.interop.compare(model, reference, **inputs).first_divergence is None
