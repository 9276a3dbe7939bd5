"""The bilinear layer."""

from jax import Array
from jax.typing import DTypeLike

import funcnn.functional as F
from funcnn import init
from funcnn.core import Module, Param

__all__ = ["Bilinear"]


class Bilinear(Module):
    """`y[o] = input1 @ weight[o] @ input2 + bias[o]`, from `(..., in1_features)` and `(..., in2_features)`."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        if in1_features < 1:
            raise ValueError(f"expected in1_features of at least 1, got {in1_features}.")
        self.in1_features = in1_features
        self.in2_features = in2_features
        self.out_features = out_features
        draw = init.fan_in_uniform(in1_features)
        self.weight = Param((out_features, in1_features, in2_features), draw, dtype)
        self.bias = Param((out_features,), draw, dtype) if bias else None

    def forward(self, input1: Array, input2: Array) -> Array:
        return F.bilinear(input1, input2, self.weight, self.bias)
