"""Forms for NVIDIA GPUs."""

from funcnn.kernels.cuda import attention, loss, wide  # noqa: F401
