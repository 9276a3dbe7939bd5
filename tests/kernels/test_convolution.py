"""What the forms of a convolution must keep, beyond the values that `test_forms.py` compares."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
import funcnn.functional as F
from tests.data import normal
from tests.forms import (
    TRANSFORMS,
    abstract,
    assert_exports,
    assert_same,
    assert_same_values,
    collectives,
    gradient,
    plain,
    scratch_bytes,
)
from tests.kernels.rows_convolution import BRANCHES, scaled

pytestmark = pytest.mark.optimized

both = TRANSFORMS["grad"]


@st.composite
def axes(draw):
    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 2))
    padding = draw(st.integers(0, 3))
    size = max(1, dilation * (kernel - 1) + 1 - 2 * padding) + draw(st.integers(0, 9))
    return size, kernel, stride, padding, dilation


@given(st.lists(axes(), min_size=1, max_size=3), st.integers(1, 3), *[st.sampled_from([1, 2, 17])] * 3)
def test_any_geometry_equals_the_plain_function(spatial, groups, batch, inputs, outputs):
    size, kernel, stride, padding, dilation = zip(*spatial, strict=True)
    function = (F.conv1d, F.conv2d, F.conv3d)[len(spatial) - 1]
    ours = scaled(partial(function, stride=stride, padding=padding, dilation=dilation, groups=groups))
    assert_same(
        "grad",
        ours,
        plain(ours),
        normal(batch, groups * inputs, *size),
        normal(groups * outputs, inputs, *kernel),
    )


@pytest.mark.parametrize("name", BRANCHES)
def test_a_sharded_batch_stays_in_place(name):
    function, x, w = BRANCHES[name]
    assert collectives(gradient(function), abstract(*x, spec=["data"]), abstract(*w, spec=[])) == {
        "all-reduce"
    }


def test_a_sharded_height_stays_in_place():
    x, w = abstract(2, 3, 64, 64, spec=[None, None, "data"]), abstract(32, 3, 7, 7)
    assert collectives(partial(F.conv2d, padding=3), x, w) == {"collective-permute"}


@pytest.mark.parametrize("spec", [["data"], [None, "data"], [None, None, "data"]], ids=str)
def test_a_norm_gathers_nothing_whichever_axis_is_sharded(spec):
    norm = gradient(lambda x: F.batch_norm(x, None, None, training=True)[0])
    assert collectives(norm, abstract(4, 16, 32, 32, spec=spec)) <= {"all-reduce"}


def test_a_stem_makes_no_patches_of_a_large_image():
    # They would be 147 values a pixel.
    x, w = abstract(1, 3, 1024, 1024), abstract(32, 3, 7, 7)
    assert scratch_bytes(partial(F.conv2d, padding=3), x, w) < 80 * 4 * 1024**2


def test_a_nan_stays_in_its_image():
    x = normal(16, 32, 16, 16)
    x[3] = np.nan
    y = F.conv2d(x, normal(8, 32, 3, 3), padding=1)
    np.testing.assert_array_equal(np.isnan(y).any((1, 2, 3)), np.arange(16) == 3)


@pytest.mark.parametrize(
    ("function", "kernel"),
    [(partial(F.conv2d, padding=1), 3), (partial(F.conv_transpose2d, stride=2, padding=1), 4)],
    ids=["convolution", "transposed"],
)
def test_values_and_gradients_that_are_exactly_zero_stay_so(function, kernel):
    def run(x, w):
        y, pull = jax.vjp(function, x, w)
        return y, *pull(normal(*y.shape, seed=1) * (np.arange(y.shape[-1]) < 5))

    x, w = normal(8, 64, 16, 16), normal(64, 64, kernel, kernel)
    x[:, :, 1:] = 0
    for ours, theirs in zip(jax.jit(run)(x, w), jax.jit(plain(run))(x, w), strict=True):
        assert (theirs == 0).any()
        np.testing.assert_array_equal(ours == 0, theirs == 0)


@pytest.mark.parametrize("in_axes", [(1, None), (None, 2), (0, 1)])
def test_any_axis_of_either_array_can_be_mapped(in_axes):
    pairs = zip((normal(8, 4, 6), normal(6, 2, 3)), in_axes, strict=True)
    args = [a if at is None else np.stack([a, -2 * a, a + 1], at) for a, at in pairs]
    mapped = jax.vmap(both(partial(F.conv1d, stride=2, padding=1, groups=2)), in_axes)
    assert_same_values(jax.jit(mapped)(*args), jax.jit(plain(mapped))(*args))


@pytest.mark.parametrize("wrap", [partial, plain], ids=["forms", "reference"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("function", "weight"),
    [
        (partial(F.conv2d, groups=2, stride=(2, 1), dilation=(1, 2), padding=1), (8, 4, 3, 3)),
        (partial(F.conv2d, groups=8), (8, 1, 3, 3)),
        (partial(F.conv_transpose2d, groups=2, stride=2), (8, 2, 2, 2)),
    ],
    ids=["grouped", "depthwise", "transposed"],
)
def test_a_grouped_weights_gradient_is_summed_once_on_a_mesh_of_two_axes(function, weight, kind, wrap):
    x, w = normal(4, 8, 6, 6), normal(*weight) / 4
    expected = jax.jit(both(function))(x, w)
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    placed = jax.device_put((x, w), (NamedSharding(mesh, P("data")), NamedSharding(mesh, P())))
    assert_same_values(jax.jit(wrap(both(function)))(*placed), expected)


def test_a_network_exports_with_a_symbolic_batch():
    def network(x, w):
        return F.layer_norm(F.group_norm(F.batch_norm(F.conv2d(x, w), None, None, training=True)[0], 2), 4)

    assert_exports(gradient(network), "b, 16, 4, 4", normal(3, 16, 4, 4), normal(64, 16, 1, 1))


def test_a_stem_exports_with_symbolic_sizes():
    assert_exports(partial(F.conv2d, padding=3), "b, 3, h, w", normal(2, 3, 9, 8), normal(32, 3, 7, 7))


def test_a_symbolic_depth_exports_if_the_kernel_is_flat():
    function = partial(F.conv3d, stride=(1, 2, 2), groups=2)
    assert_exports(function, "b, 32, d, 6, 6", normal(2, 32, 3, 6, 6), normal(4, 16, 1, 3, 3))


BLOCK = fn.Sequential(
    fn.Conv2d(8, 8, 3, padding=1),
    fn.GroupNorm(2, 8),
    fn.ReLU(),
    fn.Conv2d(8, 8, 1, groups=2),
    fn.Tanh(),
)


def block_gradient(model, platform, policy=None):
    def loss(params, x):
        return model.apply(params, x).sum()

    function = jax.value_and_grad(jax.checkpoint(loss, policy=policy) if policy else loss, (0, 1))
    params = jax.eval_shape(model.init, jax.random.key(0))
    return (
        jax.jit(function).trace(params, abstract(2, 8, 6, 6)).lower(lowering_platforms=(platform,)).as_text()
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("model", [BLOCK, fn.Scan(BLOCK, 2)], ids=["block", "scan"])
def test_an_accelerator_gets_a_blocks_plain_operations(model, platform):
    def operations(text):
        return sorted(
            re.findall(r"stablehlo\.(convolution|transpose|dot_general|reduce|while|gather|opt\w+)\b", text)
        )

    assert operations(block_gradient(model, platform)) == operations(plain(block_gradient)(model, platform))


@pytest.mark.parametrize(
    ("policy", "convolutions"),
    [
        ("dots_saveable", 6),
        ("everything_saveable", 6),
        ("dots_with_no_batch_dims_saveable", 8),
        ("nothing_saveable", 8),
    ],
)
def test_a_checkpoints_policy_recognises_a_convolution(policy, convolutions):
    text = block_gradient(BLOCK, "cuda", getattr(jax.checkpoint_policies, policy))
    assert text.count("stablehlo.convolution") == convolutions


def test_an_unused_convolution_changes_no_bit_of_a_norm():
    def norm(x, convolve):
        if convolve:
            F.conv2d(x, jnp.ones((16, 16, 1, 1)))
        return F.batch_norm(x, None, None, training=True)[0]

    run = partial(jax.jit(norm, static_argnums=1), normal(8, 16, 16, 16))
    np.testing.assert_array_equal(run(True), run(False))
