import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn.functional as F
from tests.catalogue.row import quick_jit
from tests.data import ids, normal
from tests.forms import assert_same
from tests.oracle import Layer, assert_layer_refused, compare_function, compare_layer


def ties(*shape):
    return ids(3, *shape).astype(np.float32)


def non_finite(*shape):
    return np.float32([np.nan, -np.inf, -np.inf, -np.inf, -np.inf, 1, np.inf])[ids(7, *shape)]


CASES = [
    (Layer("MaxPool2d", 3, 2, 1), ties(2, 3, 9, 8)),
    (Layer("MaxPool2d", 3, 2, 1, return_indices=True), non_finite(2, 3, 7, 8)),
    (Layer("MaxPool2d", 3, 1, 1, return_indices=True), np.full((1, 4, 4), -np.inf, np.float32)),
    (Layer("MaxPool1d", 2, 3, 1, ceil_mode=True), normal(2, 2, 5)),
    (Layer("MaxPool1d", 20, 1, 7, return_indices=True), ties(2, 2, 40)),
    (Layer("MaxPool1d", 18, return_indices=True), non_finite(2, 2, 40)),
    (Layer("AvgPool2d", 3, 2, 1, True), normal(2, 3, 6, 7)),
    (Layer("AvgPool2d", 3, 2, 1, True, False), normal(3, 6, 7)),
    (Layer("AvgPool1d", 24, 1, 12), normal(2, 2, 30)),
    (Layer("AvgPool3d", 2, divisor_override=-3), normal(1, 2, 4, 5, 4)),
    (Layer("AdaptiveAvgPool2d", 1), normal(2, 3, 5, 4)),
    (Layer("AdaptiveAvgPool2d", (7, None)), normal(2, 3, 3, 4)),
    (Layer("AdaptiveMaxPool2d", (3, 2), True), non_finite(2, 3, 7, 4)),
]


@pytest.mark.parametrize(("layer", "x"), CASES, ids=[repr(layer) for layer, _ in CASES])
def test_layer_matches_pytorch(layer, x):
    compare_layer(layer, x, jit=quick_jit)


@st.composite
def poolings(draw, family):
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    options = {"return_indices": draw(st.booleans())} if "Max" in family else {}
    if family.startswith("Adaptive"):
        options["output_size"] = each(1, 6)
    else:
        kernel = each(1, 4)
        options |= {"kernel_size": kernel, "stride": each(1, 3), "ceil_mode": draw(st.booleans())}
        options["padding"] = tuple(draw(st.integers(0, k // 2)) for k in kernel)
    if family == "Max":
        options["dilation"] = each(1, 2)
    if family == "Avg":
        options["count_include_pad"] = draw(st.booleans())
    values = draw(st.sampled_from([normal, ties]))
    return Layer(f"{family}Pool{rank}d", **options), values(
        *draw(st.sampled_from([(2,), ()])), 2, *each(2, 8)
    )


@pytest.mark.parametrize("family", ["Max", "Avg", "AdaptiveMax", "AdaptiveAvg"])
@given(data=st.data())
def test_drawn_layer_matches_pytorch_or_both_refuse(family, data):
    compare_layer(*data.draw(poolings(family)), may_refuse=True, jit=quick_jit)


@pytest.mark.parametrize("kind", ["max", "avg"])
@given(st.integers(1, 4), st.integers(1, 3), st.booleans(), st.integers(4, 9), st.integers(4, 9))
def test_drawn_windows_equal_the_plain_form(kind, kernel, stride, padded, height, width):
    padding = kernel // 2 * padded
    window = (1, kernel, kernel), (1, stride, stride), [(0, 0), (padding, padding), (padding, padding)]

    def tuned(x):
        return getattr(F, f"{kind}_pool2d")(x, kernel, stride, padding)

    def plain(x):
        if kind == "max":
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *window)
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, *window) / kernel**2

    assert_same("grad", tuned, plain, normal(2, height, width))


def test_functions_take_pytorchs_positional_arguments():
    compare_function("max_pool2d", normal(2, 2, 8, 8), 3, 2, 1, 2, True)
    compare_function("avg_pool2d", normal(2, 2, 8, 8), 3, None, 1, True, False, 5)


def test_max_pooling_keeps_integers():
    y = F.max_pool1d(np.int32([[-5, -7, -2, -9]]), 3, 2, 1)
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y, [[-5, -2]])


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (Layer("MaxPool2d", 3, padding=2), (1, 2, 8, 8), "at most half"),
        (Layer("MaxPool2d", 3), (1, 2, 2, 8), "holds one window"),
        (Layer("MaxPool2d", 2), (8, 8), r"\(N, C, H, W\)"),
        (Layer("MaxPool1d", 2, 0), (1, 2, 8), "stride to be at least 1"),
        (Layer("AvgPool2d", 2, divisor_override=0), (1, 2, 4, 4), "divisor_override"),
        (Layer("AvgPool2d", 2), (1, 0, 4, 4), "at least one channel"),
        (Layer("AdaptiveAvgPool2d", (2, 2, 2)), (1, 2, 4, 4), "output_size"),
        (Layer("AdaptiveMaxPool1d", 2), (1, 2, 0), "not empty"),
    ],
    ids=repr,
)
def test_what_pytorch_refuses_is_refused(layer, shape, message):
    assert_layer_refused(layer, normal(*shape), match=message)
