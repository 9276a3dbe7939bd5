"""Training with float8 products, and with weights, gradients and moments in six bytes a parameter."""

from funcnn.fp8.arithmetic import accumulate, apply_updates, value_and_grad
from funcnn.fp8.blocks import BlockScaledTensor
from funcnn.fp8.linear import FP8Linear, convert_to_float8_training
from funcnn.fp8.optimizer import adamw
from funcnn.fp8.tensor import ScalingTensor, dequantize, quantize

__all__ = [
    "BlockScaledTensor",
    "FP8Linear",
    "ScalingTensor",
    "accumulate",
    "adamw",
    "apply_updates",
    "convert_to_float8_training",
    "dequantize",
    "quantize",
    "value_and_grad",
]
