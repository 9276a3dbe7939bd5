import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn as fn
import funcnn.functional as F
from tests.data import normal
from tests.oracle import (
    Layer,
    assert_close,
    assert_function_refused,
    assert_layer_refused,
    compare_function,
    compare_layer,
    torch,
)

pytestmark = pytest.mark.optimized

TOL = 5e-6
IMAGE = (4, 6, 5, 7)


@pytest.mark.parametrize("train", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("track", [False, True], ids=["untracked", "tracked"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("BatchNorm1d", (8, 6)),
        ("BatchNorm2d", IMAGE),
        ("BatchNorm3d", (2, 6, 3, 2, 4)),
        ("InstanceNorm1d", (6, 9)),
        ("InstanceNorm2d", IMAGE),
        ("InstanceNorm3d", (6, 3, 2, 4)),
    ],
)
def test_running_norms_match_pytorch(name, shape, track, train):
    compare_layer(
        Layer(name, 6, affine=True, track_running_stats=track), normal(*shape), train=train, tol=TOL
    )


@pytest.mark.parametrize(
    "layer",
    [
        Layer("BatchNorm2d", 6, 1e-3, None, bias=False),
        Layer("BatchNorm2d", 6, affine=False),
        Layer("InstanceNorm2d", 6, momentum=None, track_running_stats=True),
        Layer("GroupNorm", 3, 6),
        Layer("GroupNorm", 6, 6, affine=False),
        Layer("LayerNorm", (6, 5, 7)),
        Layer("LayerNorm", 7, bias=False),
        Layer("RMSNorm", [5, 7]),
        Layer("RMSNorm", 7, 0.1, elementwise_affine=False),
        Layer("LocalResponseNorm", 4, 0.5),
    ],
    ids=repr,
)
def test_options_match_pytorch(layer):
    compare_layer(layer, normal(*IMAGE), train=True, tol=TOL)


@pytest.mark.parametrize("name", ["BatchNorm2d", "InstanceNorm2d", "GroupNorm", "LayerNorm"])
@pytest.mark.parametrize("spread", [0, 1], ids=["constant", "offset"])
def test_large_offsets_cost_no_accuracy(name, spread):
    arguments = {"GroupNorm": (2, 6), "LayerNorm": (7,)}.get(name, (6,))
    x = np.float32(12345.678) + spread * normal(*IMAGE)
    compare_layer(Layer(name, *arguments), x, train=True, tol=TOL, double=True)


def test_long_sums_keep_the_tolerance():
    compare_layer(Layer("BatchNorm2d", 2), 3 + normal(32, 2, 96, 96), train=True, tol=TOL, double=True)


flags, epsilons = st.booleans(), st.sampled_from([1e-5, 1e-2])


@st.composite
def norm_calls(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=2, max_size=5))
    channels = draw(st.sampled_from([shape[1], shape[1], shape[0]]))
    kind = draw(st.sampled_from(["BatchNorm", "InstanceNorm", "GroupNorm", "LayerNorm", "RMSNorm"]))
    if kind == "GroupNorm":
        arguments = (draw(st.integers(1, 3)), channels, draw(epsilons), draw(flags))
    elif kind in ("LayerNorm", "RMSNorm"):
        arguments = (shape[-draw(st.integers(1, 3)) :], draw(epsilons), draw(flags))
    else:
        kind += f"{np.clip(len(shape) - draw(st.integers(1, 2)), 1, 3)}d"
        arguments = (
            channels,
            draw(epsilons),
            draw(st.sampled_from([0.1, 1.0, None])),
            draw(flags),
            draw(flags),
        )
    offset, spread = draw(st.sampled_from([(0, 1), (1000, 1), (7.7, 0), (0, 100)]))
    return Layer(kind, *arguments), np.float32(offset) + spread * normal(*shape)


@given(norm_calls(), flags)
def test_drawn_norms_match_pytorch(call, train):
    compare_layer(*call, train=train, tol=TOL, double=True, may_refuse=True)


def rearranged(layer, before, after):
    """Stands in for a layer that PyTorch lacks: one that it has, with the input rearranged."""
    layer.register_forward_pre_hook(lambda _, args: before(*args))
    layer.register_forward_hook(lambda _, args, y: after(y))
    return layer


def test_layer_norm_2d_normalises_the_channels():
    twin = rearranged(torch.nn.LayerNorm(6), lambda x: x.movedim(1, -1), lambda y: y.movedim(-1, 1))
    compare_layer((fn.LayerNorm2d(6), twin), normal(*IMAGE), tol=TOL)


@pytest.mark.parametrize("name", ["BatchNorm", "InstanceNorm"])
def test_any_rank_equals_merging_the_positions(name):
    shape, options = (2, 3, 2, 3, 2, 2), {"affine": True, "track_running_stats": True}
    twin = rearranged(
        getattr(torch.nn, f"{name}1d")(3, **options), lambda x: x.flatten(2), lambda y: y.view(shape)
    )
    compare_layer((getattr(fn, name)(3, **options), twin), normal(*shape), train=True, tol=TOL)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("axis", [(0, 2), (2, 0)])
def test_several_channel_axes_equal_merging_them(axis, training):
    x = normal(2, 4, 3, 2, 2)
    shape = tuple(x.shape[dim] for dim in axis)
    mean, var = normal(*shape, seed=1), 1 + normal(*shape, seed=2) ** 2

    def merged(x, weight, bias):
        running = [torch.tensor(statistic).flatten() for statistic in (mean, var)]
        moved = x.movedim(axis, (1, 2))
        y = torch.nn.functional.batch_norm(
            moved.flatten(1, 2), *running, weight.ravel(), bias.ravel(), training
        )
        return y.view(moved.shape).movedim((1, 2), axis), *(statistic.view(shape) for statistic in running)

    def ours(x, weight, bias):
        return F.batch_norm(x, mean, var, weight, bias, training, axis=axis)

    compare_function((ours, merged), x, normal(*shape, seed=3), normal(*shape, seed=4), tol=TOL)


def train_on(layer, *batches):
    params, state = layer.init(jax.random.key(0)), layer.init_state()
    step = jax.jit(lambda state, x: layer.apply_with_state(params, state, x, train=True)[1])
    for batch in batches:
        state = step(state, np.array(batch, np.float32)[:, None])
    return state


def test_running_variance_is_unbiased():
    state = train_on(fn.BatchNorm1d(1), [0, 2])
    assert state["running_var"] == np.float32(1.1)
    assert state["running_mean"] == np.float32(0.1)
    assert state["num_batches_tracked"].dtype == jnp.int32


def test_no_momentum_averages_all_batches():
    state = train_on(fn.BatchNorm1d(1, momentum=None), [0, 2], [1, 5], [8, 8])
    expected = {"num_batches_tracked": 3, "running_mean": np.array([4]), "running_var": np.array([10 / 3])}
    assert_close(state, expected, 1e-6)


def test_half_precision_input_is_summed_in_float32():
    x = np.tile(np.array([300, -300], np.float16), 2048)
    y = jax.jit(lambda x: (F.layer_norm(x, x.shape), F.rms_norm(x, x.shape)))(x)
    np.testing.assert_array_equal(y, [np.sign(x)] * 2)


def test_channels_last_input_gets_a_hint():
    message = r"expected 6 channels in dimension 1.*channels-last; try x.transpose\(0, 3, 1, 2\)"
    for layer in (Layer("BatchNorm2d", 6), Layer("GroupNorm", 2, 6), Layer("InstanceNorm2d", 6, affine=True)):
        assert_layer_refused(layer, normal(2, 4, 4, 6), match=message)


def test_bad_arguments_are_refused():
    assert_layer_refused(Layer("BatchNorm1d", 3), normal(1, 3), train=True, match="more than one value")
    assert_layer_refused(Layer("BatchNorm2d", 3), normal(3, 3, 3), match=r"\(N, C, H, W\)")
    assert_layer_refused(Layer("BatchNorm1d", 3, eps=0), normal(2, 3), train=True, match="positive eps")
    assert_layer_refused(Layer("InstanceNorm1d", 3), normal(2, 3, 1), match="more than one position")
    assert_layer_refused(Layer("GroupNorm", 3, 4), normal(2, 4), match="divide")
    assert_layer_refused(Layer("LayerNorm", 4), normal(2, 3), match=r"ends in \(4,\)")
    assert_layer_refused(Layer("RMSNorm", 3), np.ones((2, 3), int), match="floating-point")
    assert_function_refused("batch_norm", normal(2, 3), None, None, match="outside training")
    assert_function_refused("layer_norm", normal(2, 3), (3,), normal(1, 3), match="weight of shape")
