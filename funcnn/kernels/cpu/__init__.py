"""Forms for XLA:CPU."""

from funcnn.kernels.cpu import linear  # noqa: F401
