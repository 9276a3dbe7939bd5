"""These tests compile with XLA's GPU compiler, and run nothing. `make gpu-compile` installs it and runs them."""

import pytest

from funcnn.sharding import offline_devices


@pytest.fixture(autouse=True)
def needs_the_compiler():
    try:
        offline_devices("h100")
    except ImportError:
        pytest.skip("needs the gpu-compiler extra")
