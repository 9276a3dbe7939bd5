"""Forms for XLA:CPU."""

from funcnn.kernels.cpu import attention, entries, guard, linear, loss, norm, pooling, recurrence, resize  # noqa: F401
from funcnn.kernels.cpu.convolution import choice  # noqa: F401
