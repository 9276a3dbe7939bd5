"""Linear, the mixture of experts, and the containers."""

import funcnn as fn
from tests.catalogue.row import Row
from tests.data import normal


class Branches(fn.Module):
    def __init__(self):
        self.listed = fn.ModuleList([fn.Linear(3, 3), fn.Tanh()])
        self.named = fn.ModuleDict({"left": fn.Linear(3, 2), "right": fn.Linear(3, 2, bias=False)})

    def forward(self, x):
        for layer in self.listed:
            x = layer(x)
        return self.named["left"](x) * self.named["right"](x)


ROWS = [
    Row(fn.Linear(4, 3), normal(2, 5, 4)),
    Row(fn.Bilinear(4, 2, 3), normal(2, 5, 4), normal(2, 5, 2)),
    Row(fn.Sequential(fn.Linear(3, 4), fn.Tanh(), fn.Linear(4, 2)), normal(2, 3)),
    Row(fn.MixtureOfExperts(3, 2, 4, 2), normal(2, 3)),
    Row(Branches(), normal(2, 3)),
]
