"""Real processes: killed while they save, and joined by jax.distributed on this machine."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import safetensors.numpy

import funcnn as fn
from funcnn.checkpoint import Manager
from tests.checkpoint import worker
from tests.sharding.test_processes import ROOT, free_address, run_together

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def commands(job, folder, count=1):
    command, address = ["-m", "tests.checkpoint.worker", job, str(folder)], free_address()
    return [command] if count == 1 else [[*command, address, str(index)] for index in range(count)]


@contextlib.contextmanager
def running(commands):
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, *command], cwd=ROOT, stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def versions(process):
    """The versions that a worker reports as durable, until it ends."""
    return (int(line) for line in process.stdout if line.strip().isdigit())


@pytest.mark.parametrize(("count", "victims"), [(1, [0] * 2), (2, [1, 0])], ids=["alone", "one of two"])
def test_sigkill_while_saving_and_overwriting_never_loses_the_last_checkpoint(count, victims, tmp_path):
    moments = random.Random(0)
    for victim in victims:
        with running(commands("churn", tmp_path, count)) as processes:
            reports = versions(processes[victim])
            durable = [next(reports) for _ in range(moments.randint(2, 5))]
            time.sleep(moments.uniform(0, 0.1))
            processes[victim].kill()
            durable += reports
            time.sleep(0.3 * (count - 1))  # The survivor goes on as far as it can.
        manager = Manager(tmp_path / "steps")
        version = worker.version_of(manager.restore(worker.like(None, "x")))
        assert version == manager.extra() and version - durable[-1] in (0, 1)
        exported, _ = fn.checkpoint.load(tmp_path / "export", worker.LAYERS)
        assert worker.version_of(exported) - durable[-1] in (0, 1)
    with Manager(tmp_path / "steps", keep=1) as manager:
        manager.save(10**6, {})
    assert os.listdir(tmp_path / "steps") == ["step-01000000"]


def test_two_processes_share_the_work_and_their_faults(tmp_path):
    with Manager(tmp_path / "from one") as manager:
        manager.save(1, worker.versioned(1))
    run_together(commands("cluster", tmp_path, 2))
    assert worker.version_of(Manager(tmp_path / "from two").restore(worker.like("x"), step=1)) == 1
    assert worker.version_of(fn.checkpoint.load(tmp_path / "gathered", worker.LAYERS)[0]) == 2
    with pytest.warns(UserWarning, match="each of 2 processes"):
        assert Manager(tmp_path / "from two").extra(1) == 0
    files = sorted(tmp_path.glob("from two/step-00000001/shards-*"))
    sizes = [sum(piece.nbytes for piece in safetensors.numpy.load_file(file).values()) for file in files]
    assert [size / worker.weight(0).nbytes for size in sizes] == [2.5, 1.5], "the replica is written once"


def test_a_killed_run_resumes_with_bit_identical_losses(tmp_path):
    with running(commands("train", tmp_path / "killed")) as (process,):
        assert process.wait() == -signal.SIGKILL
    # In a process like the first: this one compiles with other settings, which round differently.
    (output,) = run_together(commands("resume", tmp_path))
    resumed, uninterrupted = map(dict, json.loads(output.splitlines()[-1]))
    assert min(resumed) in (5, 7)
    assert resumed == {step: loss for step, loss in uninterrupted.items() if step >= min(resumed)}


def test_a_program_that_ends_without_waiting_still_saves(tmp_path):
    run_together(commands("exit", tmp_path))
    for step in range(6):
        assert worker.version_of(Manager(tmp_path).restore(worker.like(), step)) == step
