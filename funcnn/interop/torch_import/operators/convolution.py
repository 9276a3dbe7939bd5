"""Convolutions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.operators.bridge import sizes
from funcnn.interop.torch_import.registry import aten, rule


def _convolve(function: Callable[..., Array], x: Array, weight: Array, bias: Any, *options: Any) -> Array:
    return function(x, weight, bias, *sizes(options))


for _name in ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"):
    rule(getattr(aten, _name))(partial(_convolve, getattr(F, _name)))


@rule(aten.convolution, aten._convolution)
def convolution(x: Array, weight: Array, bias: Any, *options: Any) -> Array:
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    if transposed:
        function = getattr(F, f"conv_transpose{weight.ndim - 2}d")
        return _convolve(function, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(
        getattr(F, f"conv{weight.ndim - 2}d"), x, weight, bias, stride, padding, dilation, groups
    )
