"""Forms for NVIDIA GPUs."""

from funcnn.kernels.cuda import attention  # noqa: F401
