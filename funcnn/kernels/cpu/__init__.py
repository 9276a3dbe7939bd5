"""Forms for XLA:CPU."""

from funcnn.kernels.cpu import (  # noqa: F401
    attention,
    channels_last,
    entries,
    guard,
    linear,
    loss,
    norm,
    pooling,
    recurrence,
    resize,
)
from funcnn.kernels.cpu.convolution import choice  # noqa: F401
