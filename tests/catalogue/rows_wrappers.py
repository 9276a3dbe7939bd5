"""Modules that wrap others, around a block that draws keys and updates buffers."""

import funcnn as fn
from tests.catalogue.row import Row
from tests.data import normal

BLOCK = fn.Sequential(fn.Linear(3, 3), fn.BatchNorm1d(3), fn.Dropout(0.2))

ROWS = [
    Row(fn.Remat(BLOCK), normal(8, 3), train=True),
    Row(fn.Scan(BLOCK, 2), normal(8, 3), train=True),
    # Finite differences would move a frozen weight too, so everything trains.
    Row(fn.lora(fn.Sequential(fn.Linear(4, 3)), "0", rank=2, trainable="*"), normal(2, 4), label="lora"),
    Row(fn.spectral_norm(fn.weight_norm(fn.Linear(4, 3))), normal(2, 4), smooth=False, label="normalised"),
]
