"""How much of PyTorch `fn.interop.from_torch` gets right: `python -m benchmarks.scoreboard`."""

import gc

QUICK_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_llvm_disable_expensive_passes=true"
)


def trace_quickly():
    """Settings that change no result, for a process that traces thousands of small programs."""
    import jax
    import torch

    torch.set_num_threads(1)
    gc.set_threshold(200_000, 20, 100)
    jax.config.update("jax_traceback_in_locations_limit", 0)
