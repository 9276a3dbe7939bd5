"""`save`: files, shards, and what a failure leaves behind."""

import errno
import json
import os
import resource
import stat
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import funcnn as fn
from funcnn.checkpoint import load, read, save
from tests.checkpoint.helpers import Net, assert_identical, crash_states, net_tensors, net_trees, split
from tests.data import normal

SIZES = {"file": "1GB", "shards": 150}


def test_the_library_reads_a_saved_file(tmp_path):
    path = tmp_path / "new folder" / "né.safetensors"
    save(str(path), Net(), *net_trees())
    assert_identical(safetensors.numpy.load_file(path), net_tensors())
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format"] == "pt"


def test_past_the_size_limit_it_writes_shards_and_an_index(tmp_path):
    save(tmp_path, Net(), *net_trees(), max_shard_size="0.15KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = {path.name: safetensors.numpy.load_file(path) for path in tmp_path.glob("*.safetensors")}
    assert sorted(shards) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 150 for shard in shards.values())
    assert_identical({key: shards[name][key] for key, name in index["weight_map"].items()}, net_tensors())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in net_tensors().values())


def test_a_file_name_that_became_shards_still_loads(tmp_path):
    save(tmp_path / "net.safetensors", Net(), *net_trees(), max_shard_size=150)
    assert_identical(load(tmp_path / "net.safetensors", Net()), net_trees())


def test_rename_and_aliases_choose_the_keys(tmp_path):
    save(tmp_path, Net(), net_trees()[0], rename={r"^norm\.": None, "*": "net.*"}, aliases=False)
    assert set(read(tmp_path)) == {"net.embed.weight", "net.head.bias"}


@pytest.mark.parametrize(
    "weight",
    [
        normal(8, 4).T,
        normal(4, 16)[:, ::2],
        normal(4, 8).astype(jnp.float8_e4m3fn),
        normal(4, 8).astype(jnp.bfloat16),
    ],
)
def test_views_and_narrow_floats_keep_their_values(weight, tmp_path):
    save(tmp_path, fn.Linear(8, 4, bias=False), {"weight": weight})
    assert_identical(np.asarray(read(tmp_path)["weight"]), weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": None}, "needs its state too"),
        ({"rename": lambda key: "same"}, "two tensors the name 'same'"),
        ({"max_shard_size": "lots"}, "a size such as '2GB'"),
        ({"params": {}}, "params does not fit"),
    ],
)
def test_a_bad_call_writes_nothing(options, message, tmp_path):
    params, state = net_trees()
    with pytest.raises(ValueError, match=message):
        save(tmp_path, Net(), **{"params": params, "state": state} | options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.float64, np.int32, np.int8])
def test_a_buffer_is_exported_in_its_declared_dtype(dtype, tmp_path):
    class Positions(fn.Module):
        def __init__(self):
            self.ids = fn.Buffer((3,), fn.init.ones, dtype)

    model = fn.Scan(Positions(), 2)
    state = model.init_state()
    save(tmp_path, model, {}, state)
    for tensors in (read(tmp_path), fn.checkpoint.state_dict(model, {}, state)):
        assert_identical(np.asarray(tensors["1.ids"]), np.ones(3, dtype))
    assert_identical(load(tmp_path, model)[1], state)


def test_the_umask_is_honoured(tmp_path):
    before = os.umask(0o027)
    try:
        save(tmp_path, Net(), *net_trees(), max_shard_size=150)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}


def test_saving_holds_one_tensor_at_a_time(tmp_path):
    model = fn.Sequential(*[fn.Linear(256, 256, bias=False) for _ in range(16)])
    params = {str(n): {"weight": jax.device_put(normal(256, 256), split(None, "x"))} for n in range(16)}
    tracemalloc.start()
    save(tmp_path, model, params)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 256 * 256 * 4


@pytest.mark.parametrize("new", SIZES)
@pytest.mark.parametrize("old", SIZES)
def test_overwriting_is_atomic_at_every_moment_and_leaves_nothing_stale(old, new, tmp_path, monkeypatch):
    folder, versions = tmp_path / "net", [net_trees(0), net_trees(1)]
    save(folder, Net(), *versions[0], max_shard_size=SIZES[old])
    (folder / "model-notes.safetensors").write_text("the user's")

    def overwrite(folder=folder):
        save(folder, Net(), *versions[1], max_shard_size=SIZES[new])

    seen = []
    for state in [*crash_states(monkeypatch, folder, overwrite), folder]:
        loaded = load(state, Net())
        seen.append(int(loaded[1]["norm"]["num_batches_tracked"]) - 7)
        assert_identical(loaded, versions[seen[-1]])
        overwrite(state)
        assert len(os.listdir(state)) == {"file": 2, "shards": 5}[new]
        assert (state / "model.safetensors").exists() == (new == "file")
    assert seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_a_write_that_fails_part_way_keeps_the_old_files(size, tmp_path):
    save(tmp_path, Net(), *net_trees(), max_shard_size=size)
    before, new, limits = (
        sorted(os.listdir(tmp_path)),
        net_trees(1),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (420, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model.*\.safetensors") as raised:
            save(tmp_path, Net(), *new, max_shard_size=size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert sorted(os.listdir(tmp_path)) == before
    assert_identical(load(tmp_path, Net()), net_trees())


def test_an_error_that_only_fsync_reports_fails_the_save(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"Input/output error.*model\.safetensors"):
        save(tmp_path, Net(), *net_trees())
    assert not os.listdir(tmp_path)
