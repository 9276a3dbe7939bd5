"""Dense 2-D convolutions by Winograd's method, with up to four times fewer multiplications.

Tiles of the input, tiles of the output and the kernel each become the values of a polynomial at a few points. At
each point the convolution is one matrix product over the channels. Any of the three arrays comes back through the
transpose of its own transform, so both gradients share that of the incoming one, which XLA computes once.
A stride splits the input and the kernel into phases, which count as further channels.

Activations are `(N, H, W, C)`, and weights have PyTorch's layout.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn.functional._convolution.dense import summed_over_rows
from funcnn.functional._convolution.geometry import Geometry, Role
from funcnn.functional._fusion import stored
from funcnn.ops.windows import Sliding, sum_of_takes

# The points besides infinity, by their number with it. More than six would lose too many digits.
_POINTS = {4: (0, 1, -1), 5: (0, 0.75, -0.75, 2), 6: (0, 0.625, -0.625, 1.5, -1.5)}


class _Tiling(NamedTuple):
    """Along one axis: `tiles` of `length` outputs, each known by its values at `points` points."""

    points: int
    length: int
    tiles: int


def applies(geometry: Geometry) -> bool:
    """Whether these forms can compute the convolution."""
    axes = geometry.axes
    short = all(axis.dilation == 1 and 1 < _taps(axis) < max(_POINTS) for axis in axes)
    return short and len(axes) == 2 and geometry.groups == 1


def tiles(geometry: Geometry) -> int:
    """How many tiles cover one image."""
    return math.prod(_tiling(axis).tiles for axis in geometry.axes)


def saving(geometry: Geometry) -> float:
    """How many times fewer multiplications these forms need than the plain ones."""
    products = tiles(geometry) * math.prod(_tiling(axis).points * axis.stride for axis in geometry.axes)
    return math.prod(geometry.outputs) * geometry.taps / products


def output(x: Array, w: Array, geometry: Geometry) -> Array:
    """The convolution."""
    values = jnp.einsum("pti,pio->pto", _to_points(x, "input", geometry), _kernel_points(w, geometry))
    return _from_points(values, "output", geometry)


def input(w: Array, y: Array, geometry: Geometry) -> Array:
    """The transposed convolution."""
    values = jnp.einsum("pto,pio->pti", _to_points(y, "output", geometry), _kernel_points(w, geometry))
    return _from_points(values, "input", geometry)


def weight(x: Array, y: Array, geometry: Geometry) -> Array:
    """The weight's gradient."""
    inputs, outputs = x.shape[-1], y.shape[-1]
    values = summed_over_rows(_to_points(x, "input", geometry), _to_points(y, "output", geometry))
    taps = _kernel_matrix(geometry).T.astype(x.dtype) @ values.reshape(-1, inputs * outputs)
    return taps.reshape(-1, inputs, outputs).T.reshape(outputs, inputs, *geometry.kernel)


def _taps(axis: Sliding) -> int:
    """The length of one phase of the kernel."""
    return -(-axis.kernel // axis.stride)


def _tiling(axis: Sliding) -> _Tiling:
    """The tiles that need the fewest products."""
    lengths = {points: points + 1 - _taps(axis) for points in _POINTS if points > _taps(axis)}
    options = (_Tiling(points, length, -(-axis.outputs // length)) for points, length in lengths.items())
    return min(options, key=lambda option: option.tiles * option.points)


def _evaluation(points: int, terms: int) -> np.ndarray:
    """From a polynomial's `terms` coefficients to its values."""
    return np.vstack([np.vander(_POINTS[points], terms, increasing=True), np.eye(terms)[-1]])


def _transform(role: Role, axis: Sliding) -> "_Sparse":
    """From the positions along a whole axis to `(points, tiles, phases)`. It leaves the padding out."""
    points, length, count = _tiling(axis)
    if role == "output":
        matrix, windows = _evaluation(points, length), Sliding(axis.outputs, count, length, length)
    else:
        matrix = np.linalg.inv(_evaluation(points, points)).T.round(14)
        windows = Sliding(axis.size, count, points * axis.stride, length * axis.stride, axis.padding)
    positions, inside = (x.reshape(count, matrix.shape[1], -1).swapaxes(1, 2) for x in windows.taps())
    factors = matrix[:, None, None] * inside
    *rows, term = np.nonzero(factors)
    shape = factors.shape[:3]
    return _Sparse(
        shape,
        (windows.size,),
        np.ravel_multi_index(rows, shape),
        positions[*rows[1:], term],
        factors[*rows, term],
    )


def _kernel_matrix(geometry: Geometry) -> np.ndarray:
    """`(points * phases, taps)`."""

    def along(axis: Sliding) -> np.ndarray:
        values = _evaluation(_tiling(axis).points, _taps(axis))
        return np.kron(values, np.eye(axis.stride))[:, : axis.kernel].reshape(-1, axis.stride, axis.kernel)

    return np.einsum("afi,bgj->abfgij", *map(along, geometry.axes)).reshape(-1, geometry.taps)


def _kernel_points(w: Array, geometry: Geometry) -> Array:
    """`(points, phases * in, out)`."""
    outputs, inputs = w.shape[:2]
    taps = stored(w.reshape(outputs, inputs, -1).T).reshape(-1, inputs * outputs)
    phases = math.prod(axis.stride for axis in geometry.axes)
    return (_kernel_matrix(geometry).astype(w.dtype) @ taps).reshape(-1, phases * inputs, outputs)


def _to_points(x: Array, role: Role, geometry: Geometry) -> Array:
    """From `(N, H, W, C)` to `(points, N * tiles, phases * C)`."""
    down, across = (_transform(role, axis) for axis in geometry.axes)
    x = across.apply(stored(down.apply(stored(x), 1)), 4)
    x = stored(x.transpose(1, 4, 0, 2, 5, 3, 6, 7))
    return lax.collapse(lax.collapse(lax.collapse(x, 5), 2, 5), 0, 2)


def _from_points(values: Array, role: Role, geometry: Geometry) -> Array:
    """The transpose of `_to_points`."""
    down, across = (_transform(role, axis) for axis in geometry.axes)
    points, counts, phases = zip(down.results, across.results, strict=True)
    x = values.reshape(*points, -1, *counts, *phases, values.shape[-1] // math.prod(phases))
    x = lax.collapse(lax.collapse(x.transpose(2, 0, 3, 5, 1, 4, 6, 7), 4, 7), 1, 4)
    return stored(down.transposed().apply(stored(across.transposed().apply(x, 2)), 1))


class _Sparse(NamedTuple):
    """A linear map from an axis of `sources` to axes of `results`, as the entries of its matrix that are not 0."""

    results: tuple[int, ...]
    sources: tuple[int, ...]
    rows: np.ndarray
    columns: np.ndarray
    factors: np.ndarray

    def transposed(self) -> "_Sparse":
        return _Sparse(self.sources, self.results, self.columns, self.rows, self.factors)

    def apply(self, x: Array, index: int) -> Array:
        """Maps axis `index`, as a sum of gathered rows."""
        order = np.argsort(self.rows, kind="stable")
        rows = self.rows[order]
        turn = np.arange(rows.size) - np.searchsorted(rows, rows)
        shape = (turn.max(initial=0) + 1, math.prod(self.results))
        positions, factors = np.zeros(shape, np.int32), np.zeros(shape, x.dtype)
        # A row with fewer entries repeats one, with the factor 0, so that it fetches no distant NaN.
        positions[:, rows] = self.columns[order]
        positions[turn, rows], factors[turn, rows] = self.columns[order], self.factors[order]
        # Layers that shared these constants would each fuse them in another order, and compile a kernel each.
        x, own = lax.optimization_barrier((x, list(factors)))
        return sum_of_takes(x, index, positions.reshape(-1, *self.results), own)
