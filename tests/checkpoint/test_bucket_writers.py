"""Writers in a bucket: killed, paused, side by side, and in several processes.

`s3://runs` and `gs://runs` are one bucket here, so two writers in this process know nothing of each other.
"""

import concurrent.futures
import contextlib
import itertools
import os
import re
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import funcnn as fn
from funcnn.checkpoint import Manager, lease, resolve
from funcnn.checkpoint.files import locate
from funcnn.checkpoint.folder import locked
from tests.checkpoint import worker
from tests.checkpoint.helpers import Net, assert_identical, net_trees
from tests.checkpoint.test_folder import FILES, files_in, has_entry, version_in, write
from tests.checkpoint.test_processes import commands
from tests.sharding.test_processes import IN_STEP, ROOT, run_together

pytest.importorskip("moto")
from tests.checkpoint.server import refusal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OURS, THEIRS = locate("s3://runs/run"), locate("gs://runs/run")


def save_step(folder, step, version):
    with Manager(folder, keep=1) as manager:
        manager.save(step, np.full(3, version))


def newest(folder):
    return int(Manager(folder).restore(np.zeros(3))[0])


def names(server):
    return [re.sub("-[0-9a-f]{16}", "", key.removeprefix("run/")) for key in server.objects()]


@pytest.mark.parametrize("step", [1, 2], ids=["replacing", "pruning"])
def test_a_kill_at_any_moment_leaves_the_old_step_or_the_new(step, server):
    save_step(OURS, 1, 0)
    seen = []
    for state in server.states(lambda: save_step(OURS, step, 1)):
        server.reset(state)
        seen.append(newest(OURS))
        save_step(OURS, 3, 2)
        assert names(server) == ["step-00000003/manifest.json", "step-00000003/shards-00000.safetensors"]
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_run_that_was_killed_in_its_first_save_starts_afresh(server):
    states = server.states(lambda: save_step(OURS, 1, 0))
    server.reset([state for state in states if "run/step-00000001/manifest.json" not in state][-1])
    assert "step-00000001/shards-00000.safetensors" in names(server)
    assert Manager(OURS).steps() == [] and Manager(OURS).latest_step() is None


@pytest.mark.parametrize(("old", "new"), [(None, None), (200, 200)], ids=["one file", "shards"])
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(old, new, server):
    write(OURS, 0, old)
    seen = []
    for number, state in enumerate(server.states(lambda: write(OURS, 1, new))):
        server.reset(state)
        # Another library opens what it finds, and finishes nothing.
        as_left = files_in(OURS.listed()) if has_entry(OURS) else None
        seen.append(version_in(OURS))
        assert as_left in (None, FILES[seen[-1]])
        if number % 4 == 1:
            write(OURS, 0)
            assert names(server) == ["config.json", "model.safetensors", "old/only.txt"]
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_file_still_opens_beside_the_shards_of_a_killed_save(server):
    fn.checkpoint.save(OURS / "net.safetensors", Net(), *net_trees())
    server.put({f"run/net-00001-of-00002-{0:016x}.safetensors": b""})
    assert_identical(fn.checkpoint.load(OURS, Net()), net_trees())


def overtaken(server, ours, theirs):
    """Runs `ours` again and again, and each time holds a later one of its writes back while `theirs` runs."""
    start = server.objects()
    for count in itertools.count(1):  # The first write takes the lock.
        server.reset(start)
        writes, done = itertools.count(), []

        def pause(request, count=count, writes=writes, done=done):
            if request.is_change and not request.is_deletion and next(writes) == count:
                server.before = None
                theirs()
                done.append(True)

        server.before = pause
        try:
            ours()
        except OSError as error:
            assert done and "another writer has taken the folder over" in str(error)
            yield
        else:
            assert not done and count > 3, "a writer that has lost its lock must say so"
            return


def test_a_paused_writer_fails_and_never_harms_its_successors_step(server):
    save_step(OURS, 1, 0)
    for _ in overtaken(server, lambda: save_step(OURS, 1, 1), lambda: save_step(THEIRS, 1, 2)):
        assert newest(OURS) == 2


def test_a_paused_writer_fails_and_never_harms_its_successors_model(server):
    write(OURS, 0)
    for _ in overtaken(server, lambda: write(OURS, 1), lambda: write(THEIRS, 0)):
        assert files_in(OURS.listed()) == FILES[0] and version_in(OURS) == 0


def test_a_slow_writer_keeps_its_lock_and_its_work(server, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 1.0)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    uploaded, go = threading.Event(), threading.Event()
    server.after = lambda one: one.key.endswith(".safetensors") and (uploaded.set() or go.wait(60)) and None
    with concurrent.futures.ThreadPoolExecutor(1) as pool, Manager(OURS) as slow:
        slow.save(1, np.full(3, 1))
        assert uploaded.wait(60)
        server.after, waiting = None, pool.submit(save_step, THEIRS, 2, 2)
        time.sleep(1.6)
        assert not waiting.done() and "step-00000001/shards-00000.safetensors" in names(server)
        go.set()
    waiting.result()
    assert newest(OURS) == 2


def test_a_writer_that_missed_its_renewals_renews_before_it_deletes(server, monkeypatch):
    """Otherwise a successor could take over while the deletion is on its way."""
    with locked(OURS) as folder:
        watched = server.objects()["run/.funcnn.lock"]
        folder.delete(["model.safetensors"])
        assert server.objects()["run/.funcnn.lock"] == watched
        monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0)
        server.log.clear()
        folder.delete(["model.safetensors"])
        monkeypatch.setattr(lease, "RENEWAL_SECONDS", 5)
        assert next(one.key for one in server.log if one.is_change) == "run/.funcnn.lock"
        assert server.objects()["run/.funcnn.lock"] != watched


def test_writers_that_start_together_take_turns(server, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 60)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(write, [OURS, THEIRS, OURS], [0, 1, 1]))
    assert version_in(OURS) in (0, 1) and len(server.objects()) == 3


def test_a_write_whose_answer_is_lost_is_harmless_when_repeated(server, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 60)
    losing = {"run/.funcnn.lock", "run/step-00000001/manifest.json"}

    def lose(request):
        if request.method == "PUT" and request.key in losing:
            losing.remove(request.key)
            return refusal(500, "InternalError")

    server.after = lose
    save_step(OURS, 1, 1)
    assert not losing and newest(OURS) == 1 and len(server.objects()) == 2


def test_a_reader_that_may_not_write_is_told_of_an_interrupted_save(server):
    write(OURS, 0)
    states = server.states(lambda: write(OURS, 1))
    server.reset(next(state for state in states if "run/model.safetensors" not in state))
    server.before = lambda request: refusal(403, "AccessDenied") if request.is_change else None
    with pytest.raises(fn.checkpoint.CheckpointError, match=r"a save was interrupted.*AccessDenied"):
        resolve(OURS)
    server.before = None
    with locked(OURS):
        assert version_in(OURS) == 1


def test_two_processes_share_the_work_and_their_faults(server):
    with Manager(OURS / "from one") as manager:
        manager.save(1, worker.versioned(1))
    run_together(commands("bucket", OURS, 2), os.environ | {"XLA_FLAGS": IN_STEP["XLA_FLAGS"]})
    assert worker.version_of(Manager(OURS / "from two").restore(worker.like("x"), step=1)) == 1
    assert worker.version_of(fn.checkpoint.load(OURS / "gathered", worker.LAYERS)[0]) == 2
    sizes = [len(data) for key, data in server.objects().items() if "two/step-00000001/shards" in key]
    assert [round(size / worker.weight(0).nbytes, 1) for size in sizes] == [2.5, 1.5]


def test_a_program_that_ends_without_waiting_still_saves(server):
    run_together(commands("exit", OURS))
    assert Manager(OURS).steps() == [*range(6)] and len(server.objects()) == 12


def test_the_example_is_killed_resumes_on_another_mesh_and_exports(server):
    start = "import runpy, funcnn.checkpoint.lease as lease; lease.SECONDS = 0.1; "
    start += "runpy.run_path('examples/sharded_training.py', run_name='__main__')"
    example = ["-u", "-c", start, "--out", str(OURS), "--batch", "8", "--steps", "6", "--save-every", "2"]
    env = os.environ | {"XLA_FLAGS": IN_STEP["XLA_FLAGS"]}
    uploaded, killed = threading.Event(), threading.Event()
    server.after = lambda one: (
        "step-00000004/shards" in one.key and (uploaded.set() or killed.wait(600)) and None
    )
    with contextlib.ExitStack() as stack:
        stack.callback(killed.set)
        first = subprocess.Popen([sys.executable, *example], cwd=ROOT, env=env, stdout=-1, text=True)
        stack.enter_context(first)
        stack.callback(first.kill)
        before = "".join(itertools.islice(first.stdout, 4))
        assert "{'data': 2, 'model': 2}" in before and "step 6" in before and uploaded.wait(60)
    server.after = None

    (after,) = run_together([[*example, "--cpu-devices", "2", "--model", "1"]], env)
    assert "{'data': 2, 'model': 1}" in after and "resuming after step 2" in after
    expected, resumed = (
        [float(loss) for loss in re.findall(r"loss (\S+)", text)] for text in (before, after)
    )
    np.testing.assert_allclose(resumed, expected[1:], atol=1.5e-4, rtol=0)  # The last printed digit.
    assert fn.checkpoint.read(OURS)["blocks.1.qkv.weight"].shape == (192, 64)
    assert Manager(OURS / "steps").steps() == [4, 6] and len(server.objects()) == 5
