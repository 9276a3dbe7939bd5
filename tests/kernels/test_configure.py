import platform
import subprocess
import sys

import jax
import pytest

import funcnn as fn

PROGRAM = """
import resource, jax, numpy as np, funcnn as fn

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(b"x") * 2**26
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

released = [faults(), faults()][1]
fn.configure_cpu(devices=3)
print(len(jax.devices("cpu")), released, [faults(), faults()][1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator setting is glibc's")
def test_it_simulates_devices_and_reuses_freed_pages():
    devices, released, kept = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert devices == 3
    assert kept < released / 4


def test_without_glibc_the_allocator_is_left_alone(monkeypatch):
    opened = []
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr("ctypes.CDLL", opened.append)
    fn.configure_cpu()
    assert opened == []


def test_another_device_count_after_the_start_is_refused():
    running = len(jax.devices("cpu"))
    fn.configure_cpu(running, keep_memory=False)
    with pytest.raises(RuntimeError, match=f"already started with {running}"):
        fn.configure_cpu(running + 1, keep_memory=False)


@pytest.mark.parametrize("devices", [0, -1, 2.0, True])
def test_a_device_count_is_a_positive_integer(devices):
    with pytest.raises(ValueError, match="positive integer"):
        fn.configure_cpu(devices)
