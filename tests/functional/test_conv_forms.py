"""The CPU forms of convolution and pooling against plain `lax`, and what they must keep."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
import funcnn.functional as F
from funcnn.functional._convolution import cpu, dense, native, patches, primitive, winograd
from funcnn.functional._convolution.geometry import ROLES, Geometry, others
from funcnn.ops.windows import Sliding, span
from tests.catalogue.row import quick_jit
from tests.data import normal
from tests.forms import abstract, collectives, scratch_bytes


def assert_same(ours, plain, *args):
    actual, expected = quick_jit(lambda *args: (ours(*args), plain(*args)))(*args)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)


def with_gradients(f):
    def both(*args):
        y, pull = jax.vjp(f, *args)
        return y, pull(jnp.asarray(normal(*y.shape, seed=1)))

    return both


def axis(size, kernel, stride=1, padding=0, dilation=1):
    outputs = (size + 2 * padding - span(kernel, dilation)) // stride + 1
    return Sliding(size, outputs, kernel, stride, padding, dilation)


def arrays(geometry, inputs, outputs, batch=2):
    """One array for each role. `inputs` and `outputs` count the channels of one group."""
    groups = geometry.groups
    return {
        "input": normal(batch, groups * inputs, *geometry.size),
        "weight": normal(groups * outputs, inputs, *geometry.kernel),
        "output": normal(batch, groups * outputs, *geometry.outputs),
    }


def all_three(form, geometry, values):
    return [form.compute(role, geometry, *(values[other] for other in others(role))) for role in ROLES]


SQUARE = (axis(6, 3, padding=1),) * 2
STRIDED = (axis(7, 3, 2, 1), axis(6, 3, 2, 1))
FORMS = {
    "dense": (Geometry(SQUARE), 20, 8),
    "dense strided": (Geometry(STRIDED), 3, 5),
    "dense strided, all axes in one pass": (Geometry(STRIDED), 16, 40),
    "grouped 3-D, later axes in one pass": (
        Geometry((axis(3, 2), axis(3, 3, padding=1), axis(4, 2, 2)), 2),
        16,
        3,
    ),
    "dense 1-D": (Geometry((axis(12, 3, 1, 2, 2),)), 8, 20),
    "dense 1-D, narrowing": (Geometry((axis(12, 3, 1, 2, 2),)), 20, 8),
    "dense 3-D": (Geometry((axis(4, 2), axis(3, 3, padding=1), axis(4, 2))), 8, 4),
    "few positions": (Geometry((axis(2, 3, padding=1), axis(1, 3, padding=1))), 3, 40),
    "few positions, 2×2": (Geometry((axis(3, 2, 2, 1), axis(2, 2))), 3, 40),
    "few positions, grouped 3-D": (
        Geometry((axis(2, 3, 1, 1), axis(3, 2, 2), axis(3, 3, 3, 2, 2)), 2),
        3,
        40,
    ),
    "pointwise": (Geometry((axis(5, 1), axis(6, 1, 2))), 4, 6),
    "dense narrow": (Geometry((axis(7, 3, 1, 1, 2), axis(6, 2, 2, 1))), 4, 3),
    "grouped": (Geometry(SQUARE, 3), 2, 4),
    "grouped strided": (Geometry(STRIDED, 3), 2, 4),
    "grouped 3-D": (Geometry((axis(4, 2), axis(3, 3, padding=1), axis(4, 2, 2)), 2), 2, 3),
    "depthwise": (Geometry((axis(12, 3, padding=1), axis(5, 3)), 8), 1, 1),
    "depthwise strided, multiplied": (Geometry(STRIDED, 4), 1, 2),
    "depthwise narrow, in blocks": (Geometry((axis(9, 8, padding=3), axis(9, 7)), 3), 1, 1),
}


@pytest.mark.parametrize("name", FORMS)
def test_form_equals_the_plain_one_and_leaves_a_sharded_batch_in_place(name):
    geometry, *channels = FORMS[name]
    values, mesh = arrays(geometry, *channels, batch=8), fn.sharding.mesh(data=8)
    places = {role: NamedSharding(mesh, P() if role == "weight" else P("data")) for role in ROLES}
    sharded = quick_jit(partial(all_three, cpu, geometry), in_shardings=(places,)).lower(values).compile()
    assert set(fn.sharding.collectives(sharded)) == {"all-reduce"}
    expected = quick_jit(partial(all_three, native, geometry))(values)
    for actual, wanted in zip(sharded(values), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)


@st.composite
def axes(draw):
    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 2))
    padding = draw(st.integers(0, 3))
    size = max(1, span(kernel, dilation) - 2 * padding) + draw(st.integers(0, 5))
    return axis(size, kernel, stride, padding, dilation)


@given(st.lists(axes(), min_size=1, max_size=2), st.integers(1, 3), *[st.sampled_from([1, 2, 17])] * 2)
def test_drawn_form_equals_the_plain_one(spatial, groups, inputs, outputs):
    geometry = Geometry(tuple(spatial), groups)
    ours, plain = (partial(all_three, form, geometry) for form in (cpu, native))
    assert_same(ours, plain, arrays(geometry, inputs, outputs))


@given(st.lists(axes(), min_size=1, max_size=3))
def test_patches_by_channel_are_the_transposed_patches(spatial):
    geometry = Geometry(tuple(spatial))

    def plain(x):
        return (
            patches.unfold(x, 1, spatial)
            .reshape(2, -1, geometry.taps, 3)
            .mT.reshape(2, -1, 3 * geometry.taps)
        )

    assert_same(lambda x: patches.unfold_by_channel(x, 1, spatial), plain, normal(2, *geometry.size, 3))


def assert_forms(forms, geometry):
    """Checks the forms of the input, the weight and the output, whatever `choose` would take."""

    def ours(values):
        x, y = (jnp.moveaxis(values[role], 1, -1) for role in ("input", "output"))
        w = values["weight"]
        x, w, y = (form(*pair, geometry) for form, pair in zip(forms, ((w, y), (x, y), (x, w)), strict=True))
        return [jnp.moveaxis(x, -1, 1), w, jnp.moveaxis(y, -1, 1)]

    assert_same(ours, partial(all_three, native, geometry), arrays(geometry, 2, 3))


@st.composite
def short_axes(draw):
    stride = draw(st.integers(1, 3))
    kernel, padding = draw(st.integers(stride + 1, 5 * stride)), draw(st.integers(0, 4))
    return axis(max(1, kernel - 2 * padding) + draw(st.integers(0, 9)), kernel, stride, padding)


@given(short_axes(), short_axes())
def test_winograd_equals_the_plain_form(down, across):
    geometry = Geometry((down, across))
    assert winograd.applies(geometry)
    assert_forms((winograd.input, winograd.weight, winograd.output), geometry)


@given(st.lists(axes(), min_size=1, max_size=3), st.integers(1, 3))
def test_two_sided_forms_equal_the_plain_one(spatial, groups):
    first, *rest = spatial
    geometry = Geometry((axis(first.size, first.kernel, 1, first.padding, first.dilation), *rest), groups)
    forms = (dense.input_from_both_sides, dense.weight_from_both_sides, dense.output_from_both_sides)
    assert_forms(forms, geometry)


@given(axes(), axes(), st.sampled_from([4, 8, 12]))
def test_quarters_of_the_groups_equal_the_plain_form(down, across, groups):
    geometry = Geometry((axis(down.size, down.kernel, 1, down.padding, down.dilation), across), groups)
    forms = (dense.input_from_both_sides, dense.weight_from_both_sides, dense.output_from_both_sides)
    assert_forms([partial(cpu._in_quarters, *pair) for pair in zip(forms, ROLES, strict=True)], geometry)


@pytest.mark.parametrize(
    ("batch", "groups", "spec", "products"),
    [(4, 32, None, 12), (2, 32, None, 3), (4, 34, None, 3), (4, 32, ["data"], 3)],
    ids=["large", "small", "uneven", "on a mesh"],
)
def test_a_large_grouped_layer_runs_in_quarters_on_one_device(batch, groups, spec, products):
    x, w = abstract(batch, 8 * groups, 16, 16, spec=spec), abstract(8 * groups, 8, 3, 3)
    lowered = jax.jit(with_gradients(partial(F.conv2d, padding=1, groups=groups))).lower(x, w)
    assert lowered.as_text().count("stablehlo.dot_general") == products


def test_a_large_grouped_layer_leaves_channels_that_shard_map_does_not_map():
    x, w = abstract(8, 32, 32, 64, spec=["data", "model"]), abstract(32, 4, 3, 3, spec=["model"])
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data"), "axis_names": {"data"}}
    mapped = jax.shard_map(partial(F.conv2d, padding=1, groups=8), mesh=x.sharding.mesh, **specs)
    assert not collectives(mapped, x, w)


@given(axes(), axes())
def test_images_side_by_side_equal_the_plain_form(down, across):
    forms = (dense.input_by_folding, dense.weight_from_patches, dense.output_side_by_side)
    assert_forms(forms, Geometry((down, across)))


@given(axes(), axes())
def test_the_input_gradient_side_by_side_equals_the_plain_form(down, across):
    unstrided = (axis(a.size, a.kernel, 1, a.padding, a.dilation) for a in (down, across))
    forms = (dense.input_side_by_side, dense.weight_from_patches, dense.output_direct)
    assert_forms(forms, Geometry(tuple(unstrided)))


@given(axes(), axes(), st.sampled_from([2, 4]))
def test_bands_side_by_side_equal_the_plain_form(down, across, bands):
    more = -down.outputs % bands
    down = down._replace(size=down.size + more * down.stride, outputs=down.outputs + more)
    forms = (
        dense.input_by_folding,
        dense.weight_from_patches,
        partial(dense.output_side_by_side, bands=bands),
    )
    assert_forms(forms, Geometry((down, across)))


@pytest.mark.parametrize(("batch", "padding"), [(4, 1), (8, 0), (6, 3), (16, 1)])
def test_a_narrow_layer_on_one_device_equals_the_plain_one(batch, padding):
    ours = partial(F.conv2d, padding=padding)
    plain = partial(lax.conv_general_dilated, window_strides=(1, 1), padding=[(padding, padding)] * 2)
    assert_same(
        with_gradients(ours), with_gradients(plain), normal(batch, 32, 16, 32) / 30, normal(32, 32, 3, 3)
    )


@pytest.mark.parametrize(
    ("image", "weight"),
    [
        ((2, 32, 8, 150), (24, 32, 3, 3)),
        ((64, 48, 5, 7), (24, 48, 3, 3)),
        ((16, 24, 8, 24), (128, 24, 3, 3)),
        ((2, 3, 16, 16), (32, 3, 7, 7)),
    ],
    ids=["long rows", "short rows", "many outputs", "narrow stem"],
)
def test_layers_that_the_library_runs_slowly_equal_the_plain_ones(image, weight):
    plain = partial(lax.conv_general_dilated, window_strides=(1, 1), padding=[(1, 1)] * 2)
    assert_same(
        with_gradients(partial(F.conv2d, padding=1)),
        with_gradients(plain),
        normal(*image) / 30,
        normal(*weight),
    )


def stem(x):
    return F.conv2d(x, normal(32, 3, 7, 7), padding=3)


def test_a_narrow_stem_exports_with_symbolic_sizes():
    exported = jax.export.export(jax.jit(stem))(abstract(*jax.export.symbolic_shape("b, 3, h, w")))
    assert_same(exported.call, stem, normal(2, 3, 9, 8))


def test_a_narrow_stem_leaves_a_sharded_height_in_place():
    assert collectives(stem, abstract(2, 3, 64, 64, spec=[None, None, "data"])) == {"collective-permute"}


def test_a_narrow_stem_makes_no_patches_of_a_large_image():
    # They would be 147 values a pixel.
    assert scratch_bytes(stem, abstract(1, 3, 1024, 1024)) < 80 * 4 * 1024**2


def test_a_narrow_layer_transposes_its_input_and_its_output_gradient_once_each():
    def both(x, w, g):
        y, pull = jax.vjp(partial(F.conv2d, padding=1), x, w)
        return y, pull(g)

    x, w = abstract(4, 16, 12, 12), abstract(16, 16, 3, 3)
    text = quick_jit(both).lower(x, w, x).compile().as_text()
    assert len(re.findall(r"f32\[(?:1,)?4,12,12,16\]\S* fusion\(%[xg]\b", text)) == 2


def test_a_nan_stays_in_its_image():
    x = normal(16, 32, 16, 16)
    x[3] = np.nan
    y = quick_jit(partial(F.conv2d, padding=1))(x, normal(8, 32, 3, 3))
    np.testing.assert_array_equal(np.isnan(y).any((1, 2, 3)), np.arange(16) == 3)


# Each is large enough for Winograd's method: a function, and the shapes of its input and weight.
WIDE = {
    "3×3": (partial(F.conv2d, padding=1), (8, 32, 16, 15), (64, 32, 3, 3)),
    "transposed 4×4": (partial(F.conv_transpose2d, stride=2, padding=1), (8, 64, 16, 16), (64, 32, 4, 4)),
}


@pytest.mark.parametrize("name", WIDE)
def test_winograd_gradients_keep_five_digits_and_the_highest_precision_turns_them_off(name):
    f, *shapes = WIDE[name]
    x, w = (normal(*shape) for shape in shapes)
    y, gradients = quick_jit(with_gradients(f))(x, w)
    with jax.default_matmul_precision("highest"):
        exact, expected = quick_jit(with_gradients(f))(x, w)
    np.testing.assert_array_equal(y, exact)
    for actual, wanted in zip(gradients, expected, strict=True):
        assert 0 < np.abs(actual - wanted).max() < 1e-5 * np.abs(wanted).max()


@pytest.mark.parametrize("name", WIDE)
def test_a_wide_forward_pass_keeps_exact_zeros_and_ties(name):
    f, image, weight = WIDE[name]
    x = np.ones(image, np.float32)
    x[..., 9:] = 0
    y = np.asarray(quick_jit(with_gradients(f))(x, normal(*weight))[0])
    assert not y[..., 10 * y.shape[-1] // x.shape[-1] :].any()
    np.testing.assert_array_equal(y[..., 2:4, :], y[..., 4:6, :])


def test_a_wide_convolution_on_a_mesh_sends_only_its_weights_gradient():
    f, image, weight = WIDE["3×3"]
    x = jax.device_put(normal(*image), NamedSharding(fn.sharding.mesh(data=8), P("data")))
    w = normal(*weight)
    compiled = quick_jit(jax.grad(energy(f), (0, 1))).lower(x, w).compile()
    assert fn.sharding.collectives(compiled) == {"all-reduce": (1, w.nbytes)}


def test_gradients_export_with_a_symbolic_batch():
    def loss(x, w):
        return jnp.sin(F.batch_norm(F.conv2d(x, w), None, None, training=True)[0]).sum()

    x, w = normal(3, 16, 4, 4), normal(64, 16, 1, 1)
    like = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *x.shape[1:]), x.dtype)
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    for actual, wanted in zip(jax.export.export(gradient)(like, w).call(x, w), gradient(x, w), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


def ours(x, w):
    return F.conv1d(x, w, stride=2, padding=1, groups=2)


def plain(x, w):
    return lax.conv_general_dilated(x, w, (2,), [(1, 1)], feature_group_count=2)


def energy(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


X, W = normal(8, 4, 6), normal(6, 2, 3)


@pytest.mark.parametrize("in_axes", [(1, None), (None, 2), (0, 1)])
def test_vmap_of_both_gradients_equals_the_plain_one(in_axes):
    args = [
        a if at is None else np.stack([a, -2 * a, a + 1], at) for a, at in zip((X, W), in_axes, strict=True)
    ]
    assert_same(*(jax.vmap(jax.value_and_grad(energy(f), (0, 1)), in_axes) for f in (ours, plain)), *args)


def test_second_derivatives_equal_the_plain_ones():
    def second(f, x, w):
        gradient = jax.grad(energy(f), (0, 1))
        return jax.jvp(gradient, (x, w), (x, w))[1], jax.vjp(gradient, x, w)[1]((x, w))

    assert_same(partial(second, ours), partial(second, plain), X, W)


def test_gradients_through_shard_map_equal_the_plain_ones():
    def block(f, x, w):
        return F.avg_pool1d(F.max_pool1d(F.group_norm(f(x, w), 2), 2, 1), 2)

    specs = {"mesh": fn.sharding.mesh(data=8), "in_specs": (P("data"), P()), "out_specs": P("data")}
    mapped = jax.shard_map(partial(block, ours), **specs)
    assert_same(with_gradients(mapped), with_gradients(partial(block, plain)), X, W)


def test_arrays_with_explicit_sharding_work():
    mesh = jax.make_mesh((8,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        y = jax.jit(lambda x, w: F.max_pool1d(ours(x, w), 2))(jax.device_put(X, P("data")), W)
    np.testing.assert_allclose(y, np.asarray(plain(X, W))[..., :2].max(-1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    "after",
    [
        lambda x: F.batch_norm(x, None, None, training=True)[0],
        lambda x: F.batch_norm(x, normal(4), np.ones(4, np.float32))[0],
        lambda x: F.instance_norm(x)[0],
        lambda x: F.group_norm(x, 2, normal(4), normal(4, seed=1)),
        lambda x: F.max_pool2d(x, (3, 2), 2, 1),
        lambda x: F.adaptive_avg_pool2d(x, (2, 3)) + F.adaptive_avg_pool2d(x, 1),
    ],
    ids=["batch_norm", "batch_norm eval", "instance_norm", "group_norm", "max_pool", "adaptive_avg_pool"],
)
def test_channels_last_after_a_convolution_changes_no_number(after):
    x, identity = normal(2, 4, 5, 4), np.eye(4, dtype=np.float32)[..., None, None]
    alone = quick_jit(with_gradients(after))(x)
    behind = quick_jit(with_gradients(lambda x: after(F.conv2d(x, identity))))(x)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), behind, alone)


@pytest.mark.parametrize(
    ("pool", "start", "operation"), [(F.max_pool2d, -np.inf, lax.max), (F.avg_pool2d, 0.0, lax.add)]
)
def test_pooling_equals_reduce_window(pool, start, operation):
    def reduced(x):
        y = lax.reduce_window(
            x, start, operation, (1, 1, 3, 2), (1, 1, 2, 1), [(0, 0), (0, 0), (1, 1), (1, 1)]
        )
        return y / 6 if operation is lax.add else y

    assert_same(
        with_gradients(lambda x: pool(x, (3, 2), (2, 1), 1)), with_gradients(reduced), normal(2, 3, 8, 5)
    )


def lowered_operations(f, platform, *args):
    text = jax.jit(with_gradients(f)).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"stablehlo\.(\w+)", text)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("f", "weight"),
    [
        (F.conv2d, (8, 8, 1, 1)),
        (partial(F.conv2d, groups=8, stride=2), (8, 1, 3, 3)),
        (partial(F.conv2d, groups=2), (8, 4, 3, 3)),
        (partial(F.conv_transpose2d, stride=2, padding=1), (8, 4, 4, 4)),
    ],
    ids=["pointwise", "depthwise", "grouped", "transposed"],
)
def test_accelerators_get_the_native_convolution(platform, f, weight):
    operations = lowered_operations(f, platform, normal(2, 8, 6, 6), normal(*weight))
    assert operations.count("convolution") == 3
    assert not {"dot_general", "gather", "slice", "while"} & set(operations)


@pytest.mark.parametrize("groups", [2, 8])
def test_an_accelerators_grouped_weight_gradient_is_summed_once_on_a_mesh_of_two_axes(groups):
    geometry = Geometry(SQUARE, groups)
    values = arrays(geometry, 8 // groups, 8 // groups)
    pair = values["input"], values["output"]
    form = jax.jit(partial(primitive._on_accelerator, "weight", geometry))
    split = jax.device_put(pair, abstract(2, spec=["data"]).sharding)
    np.testing.assert_allclose(form(*split), native.compute("weight", geometry, *pair), atol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("shape", [(4, 1), (2, 2)], ids=str)
def test_only_a_mesh_of_two_axes_loses_the_native_grouped_weight_gradient(shape, platform):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], shape), ("data", "model"))
    x = abstract(4, 8, 6, 6).update(sharding=NamedSharding(mesh, P("data")))
    operations = lowered_operations(partial(F.conv2d, groups=2), platform, x, abstract(8, 4, 3, 3))
    replaced = shape == (2, 2) and jax.__version_info__ < (0, 12, 1)
    assert operations.count("convolution") == 3 - replaced


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_the_native_pooling(platform):
    def f(x):
        return F.avg_pool2d(F.max_pool2d(F.group_norm(x, 2), 3, 2, 1), 2)

    operations = set(lowered_operations(f, platform, normal(2, 4, 8, 8)))
    assert {"reduce_window", "select_and_scatter"} <= operations
    assert not {"gather", "while"} & operations


def test_the_matmul_precision_of_the_call_reaches_the_lowering():
    def precise(x, w):
        with jax.default_matmul_precision("highest"):
            return ours(x, w)

    assert "HIGHEST" in jax.jit(precise).trace(X, W).lower(lowering_platforms=("cuda",)).as_text()


def test_a_symbolic_batch_exports():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 6"), np.float32)
    exported = jax.export.export(jax.jit(ours))(x, W)
    np.testing.assert_allclose(exported.call(X, W), plain(X, W), atol=1e-5)


def test_a_symbolic_depth_exports_if_the_kernel_is_flat():
    function = jax.jit(partial(F.conv3d, weight=normal(4, 16, 1, 3, 3), stride=(1, 2, 2), groups=2))
    video = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32, d, 6, 6"), np.float32)
    x = normal(2, 32, 3, 6, 6)
    np.testing.assert_allclose(jax.export.export(function)(video).call(x), function(x), atol=1e-4)
