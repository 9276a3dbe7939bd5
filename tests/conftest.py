"""Settings for every test: eight simulated devices, seeded Hypothesis, quick compilation, and runs on a GPU."""

import gc
import os
import sys
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
# PyTorch's idle threads spin, and the cores are taken by other workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Tracing makes many objects beside those of JAX and PyTorch, and a location for each operation: a quarter of the time.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=10, derandomize=True, **_common)
settings.register_profile("search", max_examples=200, **_common)  # pytest --hypothesis-profile=search
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--optimize", action="store_true", help="generate machine code as users' programs do")
    parser.addoption(
        "--gpu", action="store_true", help="run on a GPU, and skip the tests that need several devices"
    )


def pytest_configure(config):
    if config.getoption("--gpu"):
        use_one_gpu()
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    optimize = config.getoption("--optimize") or config.getoption("--gpu")
    share_compilations(config.rootpath / ".jax_cache" / ("optimized" if optimize else "quick"))
    if not optimize:
        compile_quickly()


def use_one_gpu():
    """A test is skipped when it asks for the devices or for a mesh."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the card.
    devices = jax.devices

    def skip(*_, **__):
        pytest.skip("needs several devices", allow_module_level=True)

    def unless_for_a_mesh(*backend):
        caller = sys._getframe(1).f_globals["__name__"]
        is_for_mesh = caller.startswith(("tests.", "funcnn.sharding.meshes")) and not backend
        return skip() if is_for_mesh else devices(*backend)

    jax.devices, jax.make_mesh = unless_for_a_mesh, skip


def share_compilations(folder):
    """Workers, files and later runs compile each program once between them."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compile_quickly():
    """Generating machine code is most of the suite's time, so XLA's last stage runs in its quickest form.

    The passes before it, which fuse, simplify and partition, are unchanged, and so are child processes.
    """
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):
        flags += " --xla_cpu_use_fusion_emitters=false"
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{flags} {os.environ.get('XLA_FLAGS', '')}"):
        jax.jit(jax.numpy.negative)(0.0)  # XLA reads its flags once


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a GPU, and --gpu")
