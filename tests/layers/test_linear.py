import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data import normal
from tests.oracle import Layer, assert_function_refused, compare_function, compare_layer

sizes = st.integers(0, 5)


@given(sizes, sizes, st.booleans(), st.lists(sizes, max_size=3), st.sampled_from([0, 100]))
def test_drawn_layer_matches_pytorch_on_any_leading_dimensions(inputs, outputs, bias, leading, offset):
    x = np.float32(offset + normal(*leading, inputs))
    compare_layer(Layer("Linear", inputs, outputs, bias), x, tol=5e-4)


@pytest.mark.parametrize("shape", [(), (1,), (2, 4)])
def test_a_bias_may_broadcast_to_the_output(shape):
    compare_function("linear", normal(2, 3), normal(4, 3), np.asarray(normal(*shape)))


@pytest.mark.parametrize(
    ("weight", "bias", "message"),
    [
        (normal(4, 2), None, "2 features"),
        (np.ones((4, 3), int), None, "floating-point weight"),
        (normal(4, 3), normal(3), r"bias of shape \(4,\)"),
        (normal(4, 3), normal(4, 1, 1), r"bias of shape \(4,\)"),
    ],
)
def test_what_pytorch_refuses_is_refused(weight, bias, message):
    assert_function_refused("linear", normal(2, 3), weight, bias, match=message)


def test_bilinear_matches_pytorch_with_the_wider_input_first():
    compare_layer(Layer("Bilinear", 3, 2, 4), normal(2, 5, 3), normal(2, 5, 2))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 3), (1, 4), (5, 3, 4)], "same leading dimensions"),
        ([(2, 4), (2, 3), (5, 3, 4)], r"\(\.\.\., 3\) and \(\.\.\., 4\)"),
        ([(2, 3), (2, 4), (3, 4)], r"\(out, in1, in2\)"),
        ([(2, 3), (2, 4), (5, 3, 4), (1,)], r"bias of shape \(5,\)"),
    ],
)
def test_bilinear_refuses_what_pytorch_refuses(shapes, message):
    assert_function_refused("bilinear", *(normal(*shape) for shape in shapes), match=message)
