"""Layers that work channels last after a convolution, and channels first elsewhere."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn.functional as F
from funcnn.functional._layout import is_image
from tests.data import normal
from tests.forms import COMPILE_QUICKLY, TRANSFORMS, abstract, assert_same, collectives, gradient

ACTIVATIONS = (
    "relu relu6 leaky_relu elu celu selu gelu sigmoid logsigmoid tanh silu softplus mish hardsigmoid"
)
ACTIVATIONS += " hardswish softsign tanhshrink hardshrink softshrink"
LAYERS = {
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    "threshold": lambda x: F.threshold(input=x, threshold=0.5, value=-2),
    "prelu": lambda x: F.prelu(x, x.mean((0, 2, 3))),
    "prelu with one slope": lambda x: F.prelu(x, x.mean()),
    "a slope for each row": lambda x: F.leaky_relu(x, np.float32([1, 2, 3, 4]).reshape(1, 1, 4, 1)),
    "nearest": partial(F.interpolate, scale_factor=2),
    "bilinear": partial(F.interpolate, size=(7, 3), mode="bilinear"),
    "pixel_shuffle": partial(F.pixel_shuffle, upscale_factor=2),
    **{mode: partial(F.pad, pad=(1, 2, -1, 3), mode=mode) for mode in ("reflect", "replicate", "circular")},
}


def as_image(x):
    """`x`, as the result of a convolution."""
    conv = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[x.ndim]
    y = conv(x, np.ones((x.shape[1], *[1] * (x.ndim - 1)), np.float32), groups=x.shape[1])
    assert is_image(y)
    return y


def assert_same_on_an_image(transform, layer, x):
    # Under its own `jit`, the layer sees no convolution.
    assert_same(transform, lambda x: layer(as_image(x)), jax.jit(lambda x: layer(x)), x, tol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_same_after_a_convolution(name):
    assert_same_on_an_image("grad", LAYERS[name], normal(2, 4, 4, 4))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_see_the_same_after_a_convolution(transform):
    def layers(x):
        for name in ("reflect", "silu", "nearest", "pixel_shuffle", "prelu", "bilinear"):
            x = LAYERS[name](x)
        return x

    assert_same_on_an_image(transform, layers, normal(2, 8, 4, 5))


@given(st.lists(st.tuples(st.integers(2, 4), st.integers(1, 7)), min_size=1, max_size=3), st.data())
def test_drawn_resizing_gives_the_same_after_a_convolution(axes, data):
    old, new = zip(*axes, strict=True)
    modes = ["nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[len(axes) - 1]]
    layer = partial(F.interpolate, size=new, mode=data.draw(st.sampled_from(modes)))
    assert_same_on_an_image("grad", layer, normal(2, 3, *old))


def test_tokens_after_a_convolution_are_no_image():
    def probe(x):
        y = as_image(x)
        return jnp.array([is_image(z) for z in (y, F.max_pool1d(y, 2), y.mT, jnp.zeros(3) + y[0, 0, :3])])

    assert jax.jit(probe)(normal(2, 3, 8)).tolist() == [True, True, False, False]


def network(x, first, bias, second):
    x = F.silu(F.conv2d(x, first, bias, padding=1))
    x = F.pixel_shuffle(F.interpolate(F.leaky_relu(x), scale_factor=2), 2)
    return F.conv2d(F.pad(F.prelu(x, bias[:6]), (1, 1, 1, 1), "reflect"), second).mean((2, 3))


WEIGHTS = (24, 3, 3, 3), (24,), (5, 6, 3, 3)


def test_no_kernel_between_two_convolutions_writes_channels_first():
    arrays = normal(4, 3, 10, 10), *(normal(*shape) for shape in WEIGHTS)
    text = jax.jit(gradient(network)).lower(*arrays).compile(COMPILE_QUICKLY).as_text()
    written = set(re.findall(r"= f32\[4,(\d+,\d+,\d+)\]\S* fusion", text))
    assert "10,10,24" in written
    assert not [shape for shape in written if shape.startswith(("24,", "6,"))]


def test_a_sharded_batch_stays_in_place():
    arrays = abstract(4, 3, 10, 10, spec=["data"]), *(abstract(*shape, spec=[]) for shape in WEIGHTS)
    assert collectives(gradient(network), *arrays) == {"all-reduce"}
