"""Opt-in settings for running on a CPU."""

import ctypes
import platform

import jax

# From glibc's <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def configure_cpu(devices: int | None = None, keep_memory: bool = True) -> None:
    """Sets this process up for JAX on a CPU. Call it first, before any array is made.

    Args:
        devices: How many CPU devices to simulate, for trying out sharding. `None` changes nothing.
        keep_memory: Tells glibc's allocator to keep freed memory. XLA frees its scratch buffer after every
            call, and faulting the pages back in can cost a third of a training step. The process can then
            grow by several such buffers. Without glibc this does nothing.

    Raises:
        RuntimeError: JAX has already started with another number of devices.
    """
    if devices is not None:
        _simulate_devices(devices)
    if keep_memory and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # XLA allocates on worker threads, whose own arenas would map large blocks all the same.
        mallopt(_M_ARENA_MAX, 1)


def _simulate_devices(devices: int) -> None:
    if isinstance(devices, bool) or not isinstance(devices, int) or devices < 1:
        raise ValueError(f"expected devices to be a positive integer or None, got {devices!r}.")
    try:
        jax.config.update("jax_num_cpu_devices", devices)
    except RuntimeError:
        running = len(jax.local_devices(backend="cpu"))
        if running != devices:
            raise RuntimeError(
                f"cannot simulate {devices} CPU devices: JAX has already started with {running}. "
                "Call configure_cpu before making any array."
            ) from None
