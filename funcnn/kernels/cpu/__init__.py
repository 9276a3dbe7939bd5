"""Forms for XLA:CPU."""

from funcnn.kernels.cpu import (
    linear,  # noqa: F401
    norm,  # noqa: F401
)
from funcnn.kernels.cpu.convolution import choice  # noqa: F401
