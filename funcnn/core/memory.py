"""Host memory that a device can take without a copy."""

import math
from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike


def aligned_zeros(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Zeros on a 64-byte boundary. JAX's CPU devices adopt such an array, and copy any other."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
