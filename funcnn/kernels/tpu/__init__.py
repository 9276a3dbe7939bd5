"""Forms for TPUs."""

from funcnn.kernels.tpu import attention  # noqa: F401
