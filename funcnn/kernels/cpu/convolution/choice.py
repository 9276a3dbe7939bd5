"""Which form a convolution and each of its gradients take on a CPU."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from funcnn.core.precision import accumulator
from funcnn.kernels import compat
from funcnn.kernels.cpu.convolution import dense, depthwise
from funcnn.kernels.cpu.convolution.patches import reversed_geometry
from funcnn.kernels.cpu.fusion import stored
from funcnn.ops.convolution import Geometry, Role, convolution, others
from funcnn.ops.dispatch import on_one_device

Form = Callable[[Array, Array, Geometry], Array]
"""Takes two of input, weight and output and gives the third. Activations have their channels last."""


def _choose(result: Role, geometry: Geometry, batch: int, weight: tuple[int, ...]) -> Form:
    """The fastest form known for a batch size and a weight's shape.

    Each sums the plain form's own terms. Winograd's method would not, and would leave rounding errors where a
    gradient is exactly 0, which Adam turns into whole steps.
    """
    outputs, inputs, alone = weight[0] // geometry.groups, weight[1], on_one_device()
    if inputs == 1 and (outputs == 1 or (geometry.groups > 1 and outputs < 8)):
        return {"output": depthwise.output, "input": depthwise.input, "weight": depthwise.weight}[result]

    # The library convolution wants the weight transposed, which deep in a network is the largest array.
    positions = batch * math.prod(geometry.outputs) if isinstance(batch, int) else math.inf
    direct = geometry.groups == 1 and geometry.taps > 1 and positions >= 4 * outputs
    if positions >= outputs and _both_sides_pay(result, geometry, inputs, outputs):
        return {
            "output": dense.output_from_both_sides,
            "input": dense.input_from_both_sides,
            "weight": dense.weight_from_both_sides,
        }[result]

    if result == "output":
        # The library has no fast kernel for a window of a few values.
        few_values = inputs * geometry.taps <= 32
        if not direct or few_values or (alone and _patches_pay(geometry, positions, inputs, outputs)):
            return dense.output_from_patches
        bands = alone and _bands_side_by_side(geometry, batch, inputs, outputs)
        return partial(dense.output_side_by_side, bands=bands) if bands else dense.output_direct
    if result == "input":
        # XLA:CPU multiplies the zeros of a dilated input, and a few result channels leave its vectors empty.
        if not direct or geometry.strided or inputs < 8:
            return dense.input_by_folding
        bands = alone and _bands_side_by_side(reversed_geometry(geometry), batch, outputs, inputs)
        return partial(dense.input_side_by_side, bands=bands) if bands else dense.input_direct
    return dense.weight_from_patches


def _both_sides_pay(result: Role, geometry: Geometry, inputs: int, outputs: int) -> bool:
    """Whether to take the first axis's taps from copies of the output, which must be the narrower to copy."""
    first, *rest = geometry.axes
    if first.stride > 1 or first.kernel == 1:
        return False
    if not rest:
        # The two gradients share those copies.
        return result != "output" and geometry.groups == 1 and outputs <= inputs
    # Narrow groups or a few channels would leave the other forms' vectors half empty.
    narrow = geometry.groups > 1 or (len(rest) == 1 and inputs * outputs <= 128)
    return (narrow or result == "weight") and outputs < inputs * geometry.taps // first.kernel


def _patches_pay(geometry: Geometry, positions: float, inputs: int, outputs: int) -> bool:
    """Whether a product with the patches should take the library's place. They must be few enough to store."""
    if (
        len(geometry.axes) != 2
        or not isinstance(positions, int)
        or positions * inputs * geometry.taps > 2**25
    ):
        return False
    # Windows that overlap by half are as fast either way, and the weight's gradient then shares the patches.
    if all(axis.stride > 1 and axis.kernel == 2 * axis.stride for axis in geometry.axes):
        return True
    # An old library has no fast kernel from a small odd number of channels, such as RGB, to 32 or fewer.
    return not compat.CONVOLUTION_USES_ALL_CORES and inputs in range(3, 16, 2) and outputs <= 32


def _bands_side_by_side(geometry: Geometry, batch: int, inputs: int, outputs: int) -> int:
    """How many bands of each image to lay side by side, or 0 to leave the images apart.

    An old library shares out only a long row or many channels between cores.
    """
    sized = all(isinstance(size, int) for size in (batch, *geometry.outputs))
    if compat.CONVOLUTION_USES_ALL_CORES or len(geometry.axes) != 2 or not sized:
        return 0
    height, row = geometry.outputs
    # XLA gives layers of 16 channels or fewer to another library, which shares out the images.
    if max(inputs, outputs) <= 16 or row < 4:
        return 0
    # A core takes as many positions or channels as read 2¹⁶ values, and the last share should be nearly full too.
    share_of_one = inputs * geometry.taps / 2**16
    enough_channels = outputs >= 128 and outputs * share_of_one > 1.6
    # A long row is shared out as it is, from about 2²² multiply-adds on.
    long_enough = row > 64 and row * inputs * geometry.taps * outputs >= 2**22
    if enough_channels or long_enough:
        return 0
    shares = batch * row * share_of_one
    # Bands save a twelfth of a diffusion model's step on two images.
    if shares <= 1.6:
        for bands in (2, 4):
            if bands * shares > 1.6 and height % bands == 0 and height >= 4 * bands:
                return bands
    return int(batch > 1 and shares > 1)


def _compute(a: Array, b: Array, *, result: Role, geometry: Geometry) -> Array:
    """`result` from the other two arrays, all channels first.

    XLA cancels the transposes between neighbouring layers, so a network runs channels last throughout.
    """
    operands = dict(zip(others(result), (a, b), strict=True))
    shapes = {role: x.shape for role, x in operands.items()}
    shapes[result] = geometry.shape(result, a.shape, b.shape)
    form = _choose(result, geometry, shapes["input"][0], shapes["weight"])
    wide = accumulator(a.dtype)
    first, second = (x if role == "weight" else jnp.moveaxis(x, 1, -1) for role, x in operands.items())
    value = form(first.astype(wide), second.astype(wide), geometry).astype(a.dtype)
    if result != "weight":
        return jnp.moveaxis(value, -1, 1)
    # An optimizer reads a gradient in several kernels, each of which would transpose it again.
    return stored(value) if geometry.taps > 1 else value


convolution.register("cpu", forward=_compute, when=lambda a, b, **_: 0 not in a.shape + b.shape)
