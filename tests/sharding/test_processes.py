"""Real processes, joined by jax.distributed on this machine."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import jax
import numpy as np

import funcnn as fn
from tests.sharding import worker
from tests.sharding.nets import train

ROOT = Path(__file__).parents[2]
# CPU processes wait only 30 seconds for each other at their first collective, so they must compile equally
# fast. A compilation cache would serve the first alone, which is the one that writes it.
IN_STEP = os.environ | {
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "XLA_FLAGS": "--xla_backend_optimization_level=0"
    + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11)),
}


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_together(commands, env=None):
    """The standard output of each command. One that fails ends the others, and none outlives the test."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT, "env": env}
    processes = [subprocess.Popen([sys.executable, *command], **options) for command in commands]
    # All are read at once: one that blocked on a full pipe would stall its peers in a collective.
    with ThreadPoolExecutor(len(processes)) as pool:
        readers = {pool.submit(process.communicate): process for process in processes}
        try:
            for reader in as_completed(readers, timeout=600):
                assert not readers[reader].returncode, reader.result()[1]
        finally:
            for process in processes:
                process.kill()
    return [reader.result()[0] for reader in readers]


def test_two_processes_that_each_feed_their_rows_train_and_sample_as_one_does():
    address = free_address()
    outputs = run_together(
        [["-m", "tests.sharding.worker", address, str(index)] for index in range(2)], IN_STEP
    )
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    expected = train(worker.model(), None, worker.batches())[0]
    for name in worker.CASES:
        assert first[name]["losses"] == second[name]["losses"]
        np.testing.assert_allclose(first[name]["losses"], expected, atol=1e-4, rtol=0, err_msg=name)
    assert (first["fsdp and tensor"]["rows"], second["fsdp and tensor"]["rows"]) == (
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    )
    assert first["tensor across processes"]["rows"] == list(range(8))
    assert first["evaluated"] == second["evaluated"]
    np.testing.assert_allclose(first["evaluated"], worker.evaluated(None), rtol=1e-5)
    assert first["rates"] == second["rates"] == [0.5, 0.5, 0.25]
    assert first["samples"] == second["samples"] == worker.samples(None)


def test_the_example_runs_on_two_processes_and_resumes_on_one(tmp_path):
    example = ["examples/sharded_training.py", "--out", str(tmp_path), "--batch", "8", "--cpu-devices", "2"]
    cluster = ["--coordinator", free_address(), "--processes", "2", "--steps", "2"]
    first, _ = run_together([[*example, *cluster, "--process-id", str(index)] for index in range(2)], IN_STEP)
    assert "mesh {'data': 2, 'model': 2} over 2 process(es)" in first
    (alone,) = run_together([[*example, "--steps", "40", "--model", "1"]], IN_STEP)
    assert "resuming after step 2" in alone
    before, after = (float(re.findall(r"loss (\S+)", output)[-1]) for output in (first, alone))
    assert after < before
    assert fn.checkpoint.read(tmp_path / "model.safetensors")["blocks.1.qkv.weight"].shape == (192, 64)
