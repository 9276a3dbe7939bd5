"""Convolutions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.registry import aten, rule


def _convolve(function: Callable[..., Array], x: Array, weight: Array, bias: Any, *options: Any) -> Array:
    # One number in a list stands for every axis.
    sizes = [option[0] if isinstance(option, list) and len(option) == 1 else option for option in options]
    return function(x, weight, bias, *sizes)


for _name in ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"):
    rule(getattr(aten, _name))(partial(_convolve, getattr(F, _name)))


@rule(aten.convolution)
def convolution(x: Array, weight: Array, bias: Any, *options: Any) -> Array:
    stride, padding, dilation, transposed, output_padding, groups = options
    if transposed:
        function = getattr(F, f"conv_transpose{weight.ndim - 2}d")
        return _convolve(function, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(
        getattr(F, f"conv{weight.ndim - 2}d"), x, weight, bias, stride, padding, dilation, groups
    )
