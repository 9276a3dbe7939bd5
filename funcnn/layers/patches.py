"""Layers between an image and columns of its patches."""

from jax import Array

from funcnn import functional as F
from funcnn.core import Module
from funcnn.functional._windows import Size, per_axis

__all__ = ["Fold", "Unfold"]


class _Patches(Module):
    def __init__(self, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1) -> None:
        self.kernel_size = per_axis(kernel_size, 2, "kernel_size")
        self.dilation = per_axis(dilation, 2, "dilation")
        self.padding = per_axis(padding, 2, "padding", minimum=0)
        self.stride = per_axis(stride, 2, "stride")


class Unfold(_Patches):
    """The `L` windows that a convolution would read, from `(N, C, H, W)` to `(N, C * prod(kernel_size), L)`."""

    def forward(self, input: Array) -> Array:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(_Patches):
    """Adds up the windows of `Unfold`, from `(N, C * prod(kernel_size), L)` to `(N, C, *output_size)`."""

    def __init__(
        self, output_size: Size, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
    ) -> None:
        self.output_size = per_axis(output_size, 2, "output_size")
        super().__init__(kernel_size, dilation, padding, stride)

    def forward(self, input: Array) -> Array:
        return F.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
