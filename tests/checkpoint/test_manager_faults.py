"""What a Manager does about crashes, failed saves, damaged steps and another run's steps."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from funcnn.checkpoint import CheckpointError, Manager
from tests.checkpoint.helpers import LFS_POINTER, assert_identical, crash_states, flip
from tests.checkpoint.test_manager import edit_manifest, filled, shard_of, tree
from tests.data import normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_saving_behind_the_newest_step_warns_and_loses_neither(tmp_path):
    filled(tmp_path, 10)
    with pytest.warns(UserWarning, match="already has step 10"):
        assert filled(tmp_path, 1, 2, keep=1).steps() == [2, 10]


def test_only_a_run_that_restored_replaces_steps_behind_the_newest(tmp_path):
    filled(tmp_path, 1, 2, 3)
    with Manager(tmp_path) as manager:
        with pytest.raises(FileExistsError, match="step 2 of a run that has reached step 3"):
            manager.save(2, tree(7))
        assert_identical(manager.restore(tree(0), 2), tree(2))
        with pytest.warns(UserWarning, match="already has step 3"):
            manager.save(2, tree(7))
        assert_identical(manager.restore(tree(0), 2), tree(7))


@pytest.mark.parametrize("step", [1, 2], ids=["overwriting", "a new step"])
def test_a_crash_at_any_moment_leaves_the_old_or_the_new_state(step, tmp_path, monkeypatch):
    manager, seen = filled(tmp_path / "run", 1, keep=1), []
    for state in crash_states(
        monkeypatch, manager.folder, lambda: (manager.save(step, tree(2)), manager.wait())
    ):
        restored = Manager(state).restore(tree(0))
        seen.append(restored["seed"])
        assert_identical(restored, tree(seen[-1]))
        filled(state, 3, keep=1)
        assert os.listdir(state) == ["step-00000003"]
    assert seen == sorted(seen) and set(seen) == {1, 2}


def test_a_step_is_synced_before_it_appears_and_before_an_old_one_goes(tmp_path, monkeypatch):
    manager, events = filled(tmp_path, 1, keep=1), []
    fsync, rename = os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append(paths[0]), rename(*paths)))
    manager.save(2, tree(2))
    manager.wait()
    folder, commit = (
        tmp_path / "step-00000002",
        next(n for n, event in enumerate(events) if isinstance(event, Path)),
    )
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= set(events[:commit])
    assert events[commit + 1 :] == [tmp_path.stat().st_ino, tmp_path / "step-00000001"]


@pytest.mark.parametrize(
    "call", [Manager.wait, Manager.latest_step, Manager.__exit__, lambda m: m.save(3, {})]
)
def test_a_background_failure_surfaces_once_at_the_next_call(call, tmp_path, monkeypatch):
    def fill_the_disk(file, array):
        file.write(array.tobytes()[:5])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    manager = filled(tmp_path, 1, keep=1)
    monkeypatch.setattr("funcnn.checkpoint.safetensors_file._write_array", fill_the_disk)
    manager.save(2, tree(2))
    with pytest.raises(OSError, match=r"No space left on device.*shards-"):
        call(manager)
    assert os.listdir(tmp_path) == ["step-00000001"]
    assert_identical(manager.restore(tree(0)), tree(1))


DROPPED = """
import atexit, sys, unittest.mock
from funcnn.checkpoint import Manager

log = open(sys.argv[1] + "/log", "w")
atexit.register(log.write, " and closed")
unittest.mock.patch("funcnn.checkpoint.safetensors_file.create", side_effect=OSError("full")).start()
Manager(sys.argv[1]).save(1, {})
try:
    Manager(sys.argv[1]).save(2, {})
except OSError as error:
    log.write(str(error))
Manager(sys.argv[1]).save(3, {})
"""


def test_the_failure_of_a_dropped_manager_stops_the_next_save_or_fails_the_program(tmp_path):
    ended = subprocess.run([sys.executable, "-c", DROPPED, tmp_path], capture_output=True, text=True)
    assert (ended.returncode, (tmp_path / "log").read_text()) == (1, "full and closed")
    assert "step-00000003 failed: full" in ended.stderr and "Traceback" not in ended.stderr


DAMAGE = {
    "flipped value": (lambda f: flip(shard_of(f), -3), r"shards-.*: the checksum of w does not match"),
    "flipped header": (lambda f: flip(shard_of(f), 30), r"shards-.*: the header's checksum"),
    "truncated": (
        lambda f: os.truncate(shard_of(f), shard_of(f).stat().st_size - 1),
        "shards-.*: .* truncated",
    ),
    "emptied": (lambda f: os.truncate(shard_of(f), 0), "shards-.*: .* truncated"),
    "missing shard": (lambda f: shard_of(f).unlink(), "shards-.*: the file is missing"),
    "LFS pointer": (lambda f: shard_of(f).write_bytes(LFS_POINTER), "shards-.*: this is a Git LFS pointer"),
    "missing manifest": (lambda f: (f / "manifest.json").unlink(), "manifest.json: the file is missing"),
    "truncated manifest": (
        lambda f: os.truncate(f / "manifest.json", 99),
        "manifest.json: .* not valid JSON",
    ),
    "edited extra": (lambda f: edit_manifest(f, False, extra=1), "manifest.json: the manifest's checksum"),
    "edited version": (
        lambda f: edit_manifest(f, False, version=3),
        "manifest.json: .* newer format version 3",
    ),
    "escaping shard": (
        lambda f: edit_manifest(f, True, files={"../x": {}}),
        "manifest.json: .* inside the folder",
    ),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_step_falls_back_with_a_warning_and_raises_by_number(damage, cause, tmp_path):
    filled(tmp_path, 1, 2)
    damage(tmp_path / "step-00000002")
    with pytest.warns(UserWarning, match=f"step 2 is damaged: .*{cause}.* Falling back to step 1"):
        assert_identical(Manager(tmp_path).restore(tree(0)), tree(1))
    with pytest.warns(UserWarning, match=cause):
        assert (Manager(tmp_path).latest_step(), Manager(tmp_path).extra()) == (1, {"position": 10})
    with pytest.raises(CheckpointError, match=cause):
        Manager(tmp_path).restore(tree(0), step=2)
    assert_identical(filled(tmp_path, 2).restore(tree(0)), tree(2))


def test_every_flipped_byte_of_a_step_is_noticed(tmp_path):
    like = {"w": normal(2), "n": 5}
    with Manager(tmp_path) as manager:
        manager.save(1, like, extra=[1.5])
    for path in (tmp_path / "step-00000001").iterdir():
        for position in range(path.stat().st_size):
            flip(path, position)
            with pytest.raises(CheckpointError, match=path.name):
                manager.restore(like, step=1)
            flip(path, position)


def test_when_every_step_is_damaged_the_folder_does_not_look_empty(tmp_path):
    filled(tmp_path, 1)
    flip(shard_of(tmp_path / "step-00000001"), -1)
    with pytest.raises(CheckpointError, match="has no whole step"):
        Manager(tmp_path).latest_step()


def test_a_damaged_step_does_not_count_towards_keep(tmp_path):
    filled(tmp_path, 1, 2)
    shard_of(tmp_path / "step-00000002").unlink()
    assert filled(tmp_path, 3, keep=2).steps() == [1, 2, 3]
    assert filled(tmp_path, 4, keep=2).steps() == [3, 4]


def test_a_step_in_a_newer_format_raises_and_is_never_deleted(tmp_path):
    filled(tmp_path, 1, 2)
    edit_manifest(tmp_path / "step-00000002", True, version=2)
    with pytest.raises(CheckpointError, match=r"manifest\.json: .*newer format version 2.*Upgrade funcnn"):
        Manager(tmp_path).restore(tree(0))
    assert_identical(Manager(tmp_path).restore(tree(0), step=1), tree(1))
    with pytest.raises(FileExistsError, match="written by a newer funcnn"):
        filled(tmp_path, 2)
    assert filled(tmp_path, 3, keep=1).steps() == [2, 3]
