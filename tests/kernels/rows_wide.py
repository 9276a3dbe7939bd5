import dataclasses
from unittest import mock

from funcnn.ops.wide import wide_linear
from tests.kernels.row import Row

SHAPES = [(2, 3, 4), (5, 4), (5,)]


def narrowed(x, weight, bias):
    return wide_linear(x.astype("bfloat16"), weight, bias)


def on_cpu():
    forms = [dataclasses.replace(form, platform="cpu") for form in wide_linear.forms]
    return mock.patch.object(wide_linear, "forms", forms)


ROWS = [
    Row("wide linear", narrowed, SHAPES, "cuda"),
    Row("wide linear, run on a CPU", narrowed, SHAPES, context=on_cpu, every_transform=False),
]
