"""The writer that every folder goes through: turns, crashes, links and modes."""

import concurrent.futures
import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.checkpoint import CheckpointError, Manager, load, read, resolve, save
from funcnn.checkpoint.export import plan_tensors, write_weights
from funcnn.checkpoint.folder import locked
from funcnn.checkpoint.sources import steady
from tests.checkpoint.helpers import Net, assert_identical, crash_states, net_trees

FILES = [
    {"config.json": b"0", "old/only.txt": b"0", "new/only.txt": None},
    {"config.json": b"1", "old/only.txt": None, "new/only.txt": b"1"},
]


def write(folder, version, size=None):
    tensors = plan_tensors(Net(), *net_trees(version))
    write_weights(folder / "model.safetensors", tensors, size, companions=lambda _: FILES[version])


def version_in(folder):
    """The version that the weights and all the other files agree on."""
    trees = load(folder, Net())
    version = int(trees[1]["norm"]["num_batches_tracked"]) - 7
    assert_identical(trees, net_trees(version))
    assert files_in(folder) == FILES[version]
    return version


def files_in(folder):
    return {name: (folder / name).read_bytes() if (folder / name).exists() else None for name in FILES[0]}


def has_entry(folder):
    return any((folder / f"model.safetensors{suffix}").exists() for suffix in ("", ".index.json"))


@pytest.mark.parametrize(("old", "new"), [(None, None), (None, 150), (150, None), (150, 150)])
def test_a_crash_at_any_moment_leaves_the_old_model_or_the_new(old, new, tmp_path, monkeypatch):
    folder, seen = tmp_path / "model", []
    write(folder, 0, old)
    (folder / "notes.txt").write_text("mine")
    for state in [*crash_states(monkeypatch, folder, lambda: write(folder, 1, new)), folder]:
        # Another library opens what it finds, and finishes nothing.
        as_left = files_in(state) if has_entry(state) else None
        seen.append(version_in(state))
        assert as_left in (None, FILES[seen[-1]])
        write(state, 0)
        assert sorted(os.listdir(state)) == ["config.json", "model.safetensors", "notes.txt", "old"]
    assert seen == sorted(seen) and set(seen) == {0, 1}


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """A folder whose writer died just after it had deleted the old weights."""
    write(tmp_path / "model", 0)
    states = crash_states(monkeypatch, tmp_path / "model", lambda: write(tmp_path / "model", 1))
    return next(state for state in states if not has_entry(state))


def test_a_crash_while_finishing_another_writers_save_loses_nothing(interrupted, monkeypatch):
    states = crash_states(monkeypatch, interrupted, lambda: resolve(interrupted / "model.safetensors"))
    assert set(map(version_in, states)) == {1}


def test_a_dead_writers_save_never_replaces_what_another_tool_wrote_since(interrupted, tmp_path):
    save(tmp_path / "other", Net(), *net_trees(5))
    (tmp_path / "other" / "model.safetensors").rename(interrupted / "model.safetensors")
    save(interrupted / "more.safetensors", Net(), *net_trees())
    assert_identical(load(interrupted, Net()), net_trees(5))


def test_a_full_disk_at_any_moment_leaves_the_old_model_or_the_new(tmp_path, monkeypatch):
    def failing(function):
        def wrapper(*args, **kwargs):
            if next(calls, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*args, **kwargs)

        return wrapper

    seen = []
    for allowed in range(100):
        write(tmp_path, 0)
        calls = iter(range(allowed))
        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "mkdir"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                write(tmp_path, 1)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        seen.append(version_in(tmp_path))
    assert seen == sorted(seen) and set(seen) == {0, 1} and version_in(tmp_path) == 1


def test_threads_take_turns(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            list(pool.map(lambda n: write(tmp_path, n % 2, 150), range(4)))
            version_in(tmp_path)
            assert len(os.listdir(tmp_path)) == 6


def test_a_writer_waits_for_another_process_and_goes_on_when_that_is_killed(tmp_path):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    with locked(tmp_path):
        (lock,) = tmp_path.iterdir()
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        subprocess.Popen([sys.executable, "-c", hold, lock], stdin=-1, stdout=-1) as other,
    ):
        other.stdout.readline()
        saving = pool.submit(write, tmp_path, 0)
        assert not concurrent.futures.wait([saving], 0.3).done
        other.kill()
    assert version_in(tmp_path) == 0


def test_a_reader_notices_a_save_between_its_files(tmp_path):
    write(tmp_path, 0)
    with pytest.raises(CheckpointError, match="saved again"), steady(tmp_path):
        write(tmp_path, 1)


def test_the_working_directory_and_a_linked_folder_stay_what_they_are(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path / "yet to be made")
    write(tmp_path / "link", 0)
    monkeypatch.chdir(tmp_path / "link")
    write(Path(), 1)
    assert (tmp_path / "link").is_symlink() and version_in(Path()) == version_in(tmp_path / "link") == 1


def test_links_to_files_are_replaced_and_their_targets_stay(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    write(blobs, 0)
    for name in ("config.json", "model.safetensors", "old/only.txt"):
        (snapshot / name).parent.mkdir(exist_ok=True)
        (snapshot / name).symlink_to(blobs / name)
    write(snapshot, 1)
    assert (version_in(blobs), version_in(snapshot)) == (0, 1)


@pytest.mark.parametrize(
    "obstacle",
    [lambda new: new.symlink_to(".."), Path.touch, lambda new: (new / "only.txt").mkdir(parents=True)],
)
def test_something_in_the_way_is_found_before_the_old_model_goes(obstacle, tmp_path):
    write(tmp_path, 0)
    obstacle(tmp_path / "new")
    with pytest.raises(OSError, match="Move it"):
        write(tmp_path, 1)
    assert_identical(load(tmp_path, Net()), net_trees(0))


def save_step(folder, version, size):
    with Manager(folder) as manager:
        manager.save(1, net_trees(version))


@pytest.mark.parametrize(("writer", "size"), [(write, None), (write, 150), (save_step, None)])
def test_a_private_file_stays_private(writer, size, tmp_path):
    writer(tmp_path, 0, None)
    for path in tmp_path.rglob("*.*"):
        path.chmod(0o600)
    writer(tmp_path, 1, size)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.[sj]*")} == {0o600}


def tiny():
    model = fn.models.from_config(
        {"model_type": "gpt2", "vocab_size": 4, "n_embd": 2, "n_head": 1, "n_layer": 1}
    )
    return fn.lora(model, "*.c_fc", rank=1)


@pytest.mark.parametrize(
    "url", ["az://runs/model", Path("hdfs://runs/model"), "https://example.invalid/a?token=1"]
)
def test_a_url_of_another_kind_is_refused_at_every_entry_point(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny()
    params = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(model.init, jax.random.key(0))
    )
    calls = [
        *(read, resolve, Manager, fn.models.from_pretrained),
        lambda url: load(url, model),
        lambda url: fn.checkpoint.diff(model, url),
        lambda url: save(url, model, params),
        lambda url: fn.models.save_pretrained(url, model, params),
        lambda url: fn.models.save_adapter(url, model, params),
        lambda url: fn.models.load_adapter(url, model, params),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"s3:// or gs://, got one with \w+://\.$"):
            call(url)
    assert not os.listdir(tmp_path)
