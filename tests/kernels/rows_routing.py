import dataclasses
from unittest import mock

import jax.numpy as jnp
import numpy as np

from funcnn.ops.routing import Routes, routed
from tests.kernels.row import Row


def expert(learned, fixed, rows, seeds):
    return jnp.tanh(rows @ learned)


def choosing(chosen, among):
    def function(x, shares, weights):
        return routed(x, Routes(np.int32(chosen), shares), weights, None, expert=expert, among=among)

    return function


def as_on_a_gpu():
    form = next(form for form in routed.forms if form.platform == "cuda")
    return mock.patch.object(routed, "forms", [dataclasses.replace(form, platform="cpu")])


def row(name, chosen, experts, among=None, **options):
    shapes = [(len(chosen), 3), np.shape(chosen), (experts, 3, 3)]
    return Row(f"routed, {name}", choosing(chosen, among or experts), shapes, **options)


FEW = [[0, 2], [2, 0], [3, 2], [2, 3]]
# Loads of no tile, of parts of one, of exactly one, and of several with a rest.
UNEVEN = np.random.default_rng(0).permutation(np.repeat(np.arange(6), [0, 1, 128, 100, 470, 69]))[:, None]

ROWS = [
    *(row(platform, FEW, 4, platform=platform) for platform in ("cpu", "cuda", "tpu")),
    row("uneven", UNEVEN, 6, every_transform=False),
    row("uneven, side by side", UNEVEN, 6, context=as_on_a_gpu, every_transform=False),
    row("a part of the experts", np.subtract(FEW, 1), 2, among=4, every_transform=False),
]
