"""Modules that wrap others, around a block that draws keys and updates buffers."""

import funcnn as fn
from tests.catalogue.row import Row
from tests.data import normal

BLOCK = fn.Sequential(fn.Linear(3, 3), fn.BatchNorm1d(3), fn.Dropout(0.2))


class Tables(fn.Module):
    def __init__(self):
        self.scales = fn.ParameterList([fn.Param((2,), fn.init.ones)])
        self.shifts = fn.ParameterDict({"a": fn.Param((2,), fn.init.ones)})

    def forward(self, x):
        return x * self.scales[0] + self.shifts["a"]


ROWS = [
    Row(Tables(), normal(3, 2)),
    Row(fn.Remat(BLOCK), normal(8, 3), train=True),
    Row(fn.Scan(BLOCK, 2), normal(8, 3), train=True),
    # Finite differences would move a frozen weight too, so everything trains.
    Row(fn.lora(fn.Sequential(fn.Linear(4, 3)), "0", rank=2, trainable="*"), normal(2, 4), label="lora"),
    Row(fn.spectral_norm(fn.weight_norm(fn.Linear(4, 3))), normal(2, 4), smooth=False, label="normalised"),
]
