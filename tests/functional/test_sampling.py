"""`grid_sample`, `affine_grid`, `unfold` and `fold` against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn.functional as F
from tests.data import normal
from tests.oracle import assert_function_refused, compare_function, in_both

IMAGE, VOLUME, GRID = normal(2, 2, 4, 3), normal(2, 2, 2, 1, 4), normal(2, 3, 5, 2)
PADDINGS = ("zeros", "border", "reflection")


def points(*shape):
    """Half of them lie on the centres or edges of pixels, where a slope changes. Some are several images away."""
    grid = 2 * normal(*shape)
    grid[0] = np.round(2 * grid[0]) / 4
    return grid


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (IMAGE, ("bilinear", "zeros")),
        (IMAGE, ("bilinear", "border", True)),
        (IMAGE, ("bilinear", "reflection", False)),
        (IMAGE, ("nearest", "zeros", True)),
        (IMAGE, ("nearest", "reflection", False)),
        (IMAGE, ("bicubic", "zeros", False)),
        (IMAGE, ("bicubic", "reflection", True)),
        (VOLUME, ("bilinear", "reflection", True)),
        (VOLUME, ("nearest", "border", False)),
    ],
    ids=lambda value: str(getattr(value, "ndim", value)),
)
def test_grid_sample_matches_pytorch(x, options):
    compare_function("grid_sample", x, points(2, *(3, 5, 2)[: x.ndim - 2], x.ndim - 2), *options)


def test_points_that_are_not_finite_or_far_away_match_pytorch():
    def sample(F, x, grid):
        return [
            F.grid_sample(x, grid, mode, padding) for mode in ("bilinear", "nearest") for padding in PADDINGS
        ]

    grid = np.float32([[[[x, 0.25] for x in (np.nan, np.inf, -np.inf, 2**33, -(2**70))]]])
    compare_function(in_both(sample), normal(1, 1, 2, 2), grid, grad_tol=None)


def test_a_half_precision_image_is_read_at_float32_points():
    sample, x = jax.jit(F.grid_sample), normal(1, 1, 1, 1000).astype(jnp.bfloat16)
    y = sample(x, GRID[:1])
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(y), sample(np.float32(x), GRID[:1]), rtol=2**-8)


@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 3, 2, 1, 3)])
def test_affine_grid_matches_pytorch(size):
    theta = normal(2, len(size) - 2, len(size) - 1)
    compare_function(in_both(lambda F, x: [F.affine_grid(x, size, flag) for flag in (None, True)]), theta)


def pairs(low, high):
    return st.integers(low, high) | st.tuples(st.integers(low, high), st.integers(low, high))


def there_and_back(F, x, *window):
    columns = F.unfold(x, *window)
    return columns, F.fold(columns**2, x.shape[-2:], *window)


@given(
    st.sampled_from([(2, 2, 5, 7), (2, 6, 4)]), st.tuples(pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 4))
)
def test_unfold_and_fold_match_pytorch(shape, window):
    compare_function(in_both(there_and_back), normal(*shape), *window, may_refuse=True)


def test_tiles_that_leave_a_remainder_match_pytorch():
    compare_function(in_both(there_and_back), normal(2, 2, 5, 7), (2, 3), 1, (0, 2), (2, 3))


def test_unfold_moves_integers():
    np.testing.assert_array_equal(F.unfold(np.arange(3).reshape(1, 1, 3), (1, 2)), [[0, 1], [1, 2]])


@pytest.mark.filterwarnings("ignore:Default grid_sample")
@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("grid_sample", (IMAGE, GRID, "linear"), "a mode among"),
        ("grid_sample", (IMAGE, GRID, "nearest", "reflect"), "padding_mode"),
        ("grid_sample", (IMAGE[0], GRID[0]), r"\(N, C, H, W\)"),
        ("grid_sample", (IMAGE[..., :0], GRID), "with pixels"),
        ("grid_sample", (IMAGE, GRID[:1]), r"grid of shape \(2, H_out, W_out, 2\)"),
        ("grid_sample", (IMAGE, GRID.transpose(0, 3, 1, 2)), "grid of shape"),
        ("grid_sample", (IMAGE, GRID.astype(int)), "floating-point grid"),
        ("grid_sample", (VOLUME, normal(2, 1, 1, 1, 3), "bicubic"), "only images"),
        ("affine_grid", (normal(1, 2, 3), (2, 1, 3, 3)), r"theta of shape \(2, 2, 3\)"),
        ("affine_grid", (normal(1, 2, 3), (3, 3)), "positive size"),
        ("affine_grid", (normal(1, 2, 3), (1, 1, 0, 3)), "positive size"),
        ("unfold", (IMAGE, 4), "does not fit"),
        ("unfold", (IMAGE, 2, 1, -1), "padding"),
        ("unfold", (IMAGE[:, :0], 2), "channel"),
        ("unfold", (VOLUME, 1), r"\(N, C, H, W\)"),
        ("fold", (normal(2, 8, 5), (4, 3), 2), r"\(N, C \* 4, 6\)"),
        ("fold", (normal(2, 7, 6), (4, 3), 2), r"\(N, C \* 4, 6\)"),
    ],
)
def test_refuses_what_pytorch_refuses(name, args, message):
    assert_function_refused(name, *args, match=message)
