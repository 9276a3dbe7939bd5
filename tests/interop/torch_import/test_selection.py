"""What a mask selects takes part in a compiled program, or is refused. The padding never shows."""

import numpy as np
import pytest

import funcnn as fn
from tests.interop.torch_import.helpers import Net, check, data, nn, run, torch

F = nn.functional
LABELS = torch.tensor([[-1, 3, 0], [2, -1, -1]])


def reductions(self, x, labels):
    y, keep = self.fc(x), labels >= 0
    rows, positive = y[keep], y.masked_select(y > 0)
    total = rows.sum() + positive.log().sum() + rows.softmax(-1)[:, 1:].sum(0)
    if rows.size(0) == 0:
        return total, y[0, 0], y[0, 0, 0]
    return (
        total * positive.numel(),
        rows.mean(0),
        rows.view(-1).max() * (rows > -9).all() + rows.norm(dim=1).min(),
    )


def losses(self, x, labels):
    y = self.fc(x)
    found = (labels.flatten() >= 0).nonzero()
    logits = torch.gather(y.view(-1, 4), 0, found.expand(found.size(0), 4))
    return (
        F.cross_entropy(logits, labels[labels >= 0], self.total + 1, label_smoothing=0.1, reduction="sum"),
        nn.MSELoss(reduction="sum")(y[labels >= 0], x[labels >= 0].exp()),
    )


def means(self, x, labels):
    y, keep = self.fc(x), labels >= 0
    return nn.CrossEntropyLoss()(y[keep], labels[keep]), F.l1_loss(y[keep], x[keep]), y[y > 0].mean()


def writes(self, x, labels):
    y = self.fc(x)
    y[labels == 3] += 2 * self.fc(x[labels == 3]).relu()
    y[y < 0] *= 0.5
    y[(labels >= 0).flip(1)] = x[labels >= 0]
    y[x[..., 0] >= x[..., 0].amax(1, keepdim=True)] = self.fc.weight[:2]
    return y


def experts(self, x, labels):
    x = x.flatten(0, 1)
    weights, chosen = self.fc(x).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for expert in range(2):
        token, place = torch.where(chosen == expert)
        out.index_add_(0, token, self.expert(x[token]) * weights[token, place, None])
    return out


def ctc(self, x, labels):
    keep = labels > 0
    log_probs = self.fc(x).log_softmax(-1).transpose(0, 1)
    lengths = {"input_lengths": torch.tensor([3, 3]), "target_lengths": keep.sum(1)}
    return self.ctc(log_probs, targets=labels.masked_select(keep), **lengths)


@pytest.mark.parametrize("forward", [reductions, losses, means, writes, experts, ctc])
def test_equals_pytorch(forward):
    module = Net(forward, expert=nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4)), ctc=nn.CTCLoss())
    check(module, data(2, 3, 4), LABELS)


@pytest.mark.parametrize("forward", [reductions, losses])
def test_nothing_is_selected(forward):
    check(Net(forward), data(2, 3, 4), torch.full_like(LABELS, -1))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: -g)


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows,
        len,
        lambda rows: rows.equal(rows * 1),
        list,
        lambda rows: rows[-1],
        lambda rows: rows.std(),
        lambda rows: rows.softmax(0).sum(),
        lambda rows: rows.T.sum(),
        lambda rows: rows.view(2, -1).sum(),
        lambda rows: (rows + torch.ones(3, 4)).sum(),
        lambda rows: (rows + rows[:, 0, None, None]).sum(),
        lambda rows: F.batch_norm(rows, None, None, training=True).sum(),
        lambda rows: Reversed.apply(rows).sum(),
    ],
)
def test_any_use_that_needs_the_length_is_refused(use):
    with pytest.raises(fn.interop.TracingError, match=r"(?s)needs the values.*x\[x\[:, 0\] > 0\]"):
        run(Net(lambda self, x: use(x[x[:, 0] > 0])), data())


def test_lengths_that_differ_give_nan():
    module = Net(lambda self, x: (x[x > 0] + x[x > 1]).sum())
    assert np.isnan(run(module, data()))
