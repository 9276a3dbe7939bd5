"""Forms for NVIDIA GPUs."""

from funcnn.kernels.cuda import attention, wide  # noqa: F401
