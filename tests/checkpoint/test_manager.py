"""The Manager in one process."""

import collections
import concurrent.futures
import contextlib
import errno
import json
import os
import stat
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
from funcnn.checkpoint import CheckpointError, Manager, save, snapshot
from funcnn.checkpoint.manifest import checksum
from funcnn.checkpoint.tensor import FileTensor
from tests.checkpoint.helpers import abstract, assert_identical, flip, split
from tests.data import normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Pair = collections.namedtuple("Pair", "first second")


def tree(seed):
    return {"w": jax.device_put(normal(4, 4, seed=seed), split("x")), "seed": seed}


def filled(folder, *steps, **options):
    with Manager(folder, **options) as manager:
        for step in steps:
            manager.save(step, tree(step), extra={"position": 10 * step})
    return manager


def shard_of(folder):
    return next(folder.glob("shards-*"))


def edit_manifest(folder, sign, **changes):
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    (folder / "manifest.json").write_text(
        json.dumps(manifest | ({"crc32": checksum(manifest)} if sign else {}))
    )


TREES = {
    "optax": lambda: optax.inject_hyperparams(optax.adamw)(0.1).init({"w": jnp.ones(2)}),
    "keys": lambda: [
        jax.random.key(1),
        jax.random.split(jax.random.key(2, impl="rbg")),
        jax.random.PRNGKey(3),
    ],
    "dict keys": lambda: {
        "a.b": 1,
        "a": {"b": 2},
        "a/b": 3,
        "": 4,
        "é": {2: normal(1), 10: normal(2)},
        "t": {(1, 2): 5},
    },
    "python": lambda: [None, True, 10**30, -0.0, 0.1, float("nan"), float("-inf"), 1 - 2j, "é\n", b"\0\xff"],
    "containers": lambda: Pair((), {"empty": {}, "ordered": collections.OrderedDict(b=1, a=[])}),
    "empty arrays": lambda: [
        jnp.zeros((0, 3)),
        np.zeros((2, 0), np.int8),
        jax.device_put(normal(4, 0), split("x")),
    ],
    "narrow": lambda: [
        jax.device_put(normal(3, 2).astype(jnp.dtype(name)))
        for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e3m4", "int4", "bool", "complex64")
    ],
    "numpy": lambda: [
        *(np.arange(3) * 2**40, np.float64(0.1), np.bool_(True), np.array(2.5), normal(3, 4).T),
        *(np.array([1j]), np.arange(3, dtype=">i4"), np.array(["ab", "é"]), np.datetime64("2020-01-02")),
    ],
    "weak types": lambda: [jnp.asarray(1.5), jnp.asarray(2), jnp.full(3, 0.1)],
    "scaled": lambda: fn.fp8.quantize(normal(2, 2)),
    "a bare array": lambda: jnp.float32(3),
    "nothing": lambda: {},
}


@pytest.mark.parametrize("build", TREES.values(), ids=TREES)
def test_any_pytree_round_trips_exactly(build, tmp_path):
    saved = build()
    with Manager(tmp_path) as manager:
        manager.save(0, saved)
    assert_identical(Manager(tmp_path).restore(saved), saved)
    assert Manager(tmp_path).latest_step() == 0


def test_an_abstract_like_gives_the_saved_kinds_of_leaf(tmp_path):
    saved = {"w": jnp.ones(2), "key": jax.random.key(4), "n": 3, "none": None, "host": np.arange(2)}
    with Manager(tmp_path) as manager:
        manager.save(1, saved)
        restored = manager.restore(like=jax.eval_shape(lambda: saved))
    assert_identical(restored, saved)
    assert not restored["w"].committed


def test_sharded_keys_restore_onto_other_devices(tmp_path):
    keys = jax.device_put(jax.random.split(jax.random.key(0), 4), split("x"))
    with Manager(tmp_path) as manager:
        manager.save(1, keys)
        restored = manager.restore(abstract((4,), split("x", devices=[5, 6]), keys.dtype))
    assert_identical(restored, keys)
    assert restored.sharding.is_equivalent_to(split("x", devices=[5, 6]), 1)


GRID = Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("a", "b", "c"))
shardings = st.lists(st.integers(0, 3), min_size=3, max_size=3).map(
    lambda dims: NamedSharding(
        GRID, P(*(tuple(a for a, d in zip("abc", dims, strict=True) if d == n) for n in range(3)))
    )
)


@given(shardings, shardings, st.sampled_from([12, 100, 700, 3000, 1 << 20]))
def test_any_sharding_restores_as_any_other(tmp_path_factory, source, target, block_bytes):
    values = normal(8, 24, 8)
    with pytest.MonkeyPatch.context() as patch, Manager(tmp_path_factory.mktemp("grid")) as manager:
        patch.setattr(snapshot, "BLOCK_BYTES", block_bytes)
        manager.save(0, jax.device_put(values, source))
        restored = manager.restore(abstract(values.shape, target))
    assert restored.sharding == target
    for shard in restored.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])
    pieces = safetensors.numpy.load_file(shard_of(manager.folder / "step-00000000"))
    assert sum(piece.size for piece in pieces.values()) == values.size, "replicas are written once"


def test_large_rows_restore_as_columns_reading_each_byte_once(tmp_path, monkeypatch):
    values, sizes, read_into = normal(2048, 1024), [], FileTensor.read_into
    monkeypatch.setattr(
        FileTensor, "read_into", lambda *args: (sizes.append(args[1].nbytes), read_into(*args))
    )
    with Manager(tmp_path) as manager:
        manager.save(0, jax.device_put(values, split("x", devices=[0, 1])))
        np.testing.assert_array_equal(manager.restore(abstract(values.shape, split(None, "x"))), values)
    assert sum(sizes) == values.nbytes


def test_save_returns_before_writing_and_is_safe_from_the_next_step(tmp_path, monkeypatch):
    go, write = threading.Event(), snapshot.Snapshot.write
    monkeypatch.setattr(snapshot.Snapshot, "write", lambda *args: go.wait(60) and write(*args))
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    arrays = step([jax.device_put(np.zeros((64, 64), np.float32), place) for place in (split("x"), split())])
    host, extra = np.ones(3), {"seen": [1]}
    with Manager(tmp_path) as manager:
        manager.save(1, [*arrays, host], extra)
        assert not list(tmp_path.glob("step-*"))
        arrays = jax.block_until_ready(step(step(arrays)))
        host[...], extra["seen"][0] = 5, 5
        go.set()
        assert all((np.asarray(leaf) == 1).all() for leaf in manager.restore([*arrays, host]))
        assert manager.extra() == {"seen": [1]}


def test_an_empty_folder_has_no_step_and_reading_creates_nothing(tmp_path):
    manager = Manager(tmp_path / "new")
    assert (manager.latest_step(), manager.extra(), manager.best_step(), manager.steps()) == (
        None,
        None,
        None,
        [],
    )
    for step in (None, 3):
        with pytest.raises(FileNotFoundError, match="has no"):
            manager.restore(tree(0), step)
    assert not os.listdir(tmp_path)


def test_steps_are_restored_by_number_with_their_extra(tmp_path):
    manager = filled(tmp_path, 0, 9, 100_000_000)
    assert_identical(manager.restore(tree(0), step=np.int32(9)), tree(9))
    assert_identical(manager.restore(tree(0)), tree(100_000_000))
    assert (manager.extra(0), manager.extra()) == ({"position": 0}, {"position": 10**9})


def test_every_difference_from_like_is_reported_and_nothing_falls_back(tmp_path):
    with Manager(tmp_path) as manager:
        manager.save(1, {"gone": 1, "shape": jnp.ones(2), "dtype": jnp.ones(2), "none": None})
    like = {"new": 1, "shape": abstract((3,)), "dtype": abstract((2,), dtype=jnp.float16), "none": 1}
    with pytest.raises(ValueError) as raised:
        manager.restore(like)
    assert str(raised.value).splitlines()[1:] == [
        *("Not in the step:", "  new", "Not in `like`:", "  gone", "Different:"),
        "  dtype: saved float32[2], `like` has float16[2]",
        "  none: saved None, `like` has int",
        "  shape: saved float32[2], `like` has float32[3]",
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, {"a": [len]}), TypeError, "cannot save a/0"),
        ((1, np.array([None])), TypeError, "its dtype is object"),
        ((-1, {}), ValueError, "step must be at least 0"),
        ((1.5, {}), TypeError, "step must be an integer"),
        ((1, {}, {"a": {1, 2}}), TypeError, "holds a set"),
        ((1, {}, {1: 2}), TypeError, "keys are strings"),
    ],
)
def test_a_bad_save_raises_at_once_and_writes_nothing(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Manager(tmp_path).save(*arguments)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep_best": -1}, {"mode": "best"}, {"timeout": 0}])
def test_bad_options_are_refused(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        Manager(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "kept", "best"),
    [
        ({"keep": 2}, [1, 4, 5], 1),
        ({"keep": 2, "keep_best": 0}, [4, 5], 4),
        ({}, [0, 1, 2, 3, 4, 5], 1),
        ({"keep": 1, "keep_best": 2}, [1, 4, 5], 1),
        ({"keep": 1, "keep_best": 1, "mode": "max"}, [0, 5], 0),
    ],
)
def test_the_newest_and_the_best_steps_are_kept_across_restarts(options, kept, best, tmp_path):
    for step, metric in enumerate([9.0, jnp.float32(1), float("nan"), None, 2, 3.0]):
        with Manager(tmp_path, **options) as manager:
            manager.save(step, step, metric=metric)
    assert (manager.steps(), manager.best_step()) == (kept, best)
    assert len(os.listdir(tmp_path)) == len(kept)


@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 0)])
def test_a_later_manager_deletes_only_when_asked_and_knows_the_best_step(mode, best, tmp_path):
    with Manager(tmp_path, mode=mode) as manager:
        for step, metric in enumerate([9, 1, 5, 5]):
            manager.save(step, step, metric=metric)
    assert filled(tmp_path, 4).steps() == [0, 1, 2, 3, 4]
    assert filled(tmp_path, 5, keep=1).steps() == [best, 5]
    with Manager(tmp_path, keep=1) as manager:
        for step, metric in {6: 100 * (-1) ** best, 7: 5, 8: 5}.items():
            manager.save(step, step, metric=metric)
    assert (manager.steps(), manager.best_step()) == ([6, 8], 6)


def test_both_ends_of_the_metric_stay_when_the_steps_name_no_mode(tmp_path):
    with Manager(tmp_path) as manager:
        for step, metric in enumerate([9, 1, 5]):
            manager.save(step, step, metric=metric)
    for path in tmp_path.glob("*/manifest.json"):
        path.write_text(path.read_text().replace('"mode":null,', ""))
        edit_manifest(path.parent, True)
    assert filled(tmp_path, 3, keep=1).steps() == [0, 1, 3]


def test_a_manager_that_is_dropped_loses_no_save(tmp_path):
    for step in range(5):
        Manager(tmp_path).save(step, tree(step))
    assert Manager(tmp_path).steps() == [0, 1, 2, 3, 4]


def test_managers_on_one_folder_take_turns(tmp_path, recwarn):
    def run(seed):
        with Manager(tmp_path) as manager:
            for step in range(4):
                with contextlib.suppress(FileExistsError):  # Another Manager is ahead.
                    manager.save(step, tree(seed), extra=seed)
                save(tmp_path / "latest.safetensors", fn.Identity(), {})

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    manager = Manager(tmp_path)
    for step in range(4):
        assert_identical(manager.restore(tree(0), step), tree(manager.extra(step)))
    assert len(os.listdir(tmp_path)) == 5


@pytest.mark.parametrize("newest", [Manager.latest_step, lambda manager: manager.restore(tree(0))["seed"]])
def test_a_step_that_another_manager_deletes_while_it_is_read_gives_way_to_the_next(
    newest, tmp_path, monkeypatch
):
    def save_first(*args):
        monkeypatch.undo()
        filled(tmp_path, 2, keep=1)
        FileTensor.read_into(*args)

    filled(tmp_path, 1)
    monkeypatch.setattr(FileTensor, "read_into", save_first)
    assert newest(Manager(tmp_path)) == 2


def test_files_that_are_not_its_own_are_never_touched(tmp_path):
    filled(tmp_path, 2)
    foreign = [
        "notes",
        "step-00000002/plot.png",
        "step-00000001/manifest.json",
        "step-3/x",
        ".other.partial/x",
    ]
    for name in foreign:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    manager = filled(tmp_path, 4, 5, keep=1)
    assert manager.steps() == [5]
    with pytest.raises(FileExistsError, match="not written by a Manager"):
        manager.save(1, {})
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert {name for name in left if "00000005" not in name} == set(foreign)


def test_a_step_linked_from_another_run_is_read_but_never_overwritten_or_deleted(tmp_path):
    other = filled(tmp_path / "other", 1)
    (tmp_path / "step-00000001").symlink_to(other.folder / "step-00000001")
    assert_identical(Manager(tmp_path).restore(tree(0)), tree(1))
    with pytest.raises(FileExistsError, match="is a link"):
        Manager(tmp_path).save(1, tree(5))
    filled(tmp_path, 2, keep=1)
    assert_identical(other.restore(tree(0)), tree(1))


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_a_mount_that_cannot_sync_folders_works_but_a_failed_sync_raises(code, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EINVAL:
        assert_identical(filled(tmp_path, 1).restore(tree(0)), tree(1))
    else:
        with pytest.raises(OSError, match=os.strerror(code)):
            filled(tmp_path, 1)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs Linux")
@pytest.mark.parametrize("refused", [False, True], ids=["direct", "refused"])
def test_a_step_outside_the_page_cache_is_restored_and_checked(refused, tmp_path, monkeypatch):
    values, preadv = normal(1200, 1001), os.preadv
    like = [abstract(values.shape, split("x", devices=[0, 1, 2])), values]

    def uncached(descriptor, buffers, offset, flags=0):
        if flags or refused:
            raise OSError(errno.EAGAIN if flags else errno.EINVAL, "")
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", uncached)
    with Manager(tmp_path) as manager:
        manager.save(1, [values, values])
        np.testing.assert_array_equal(manager.restore(like), [values, values])
    flip(shard_of(tmp_path / "step-00000001"), -1)
    with pytest.raises(CheckpointError, match="the checksum of 1 does not match"):
        manager.restore(like, step=1)


def version_1_tree():
    """What tests/checkpoint/version_1 holds. Never write that folder again: it stands for users' files."""
    return {
        "split": jax.device_put(np.arange(8, dtype=np.float32).reshape(4, 2), split("x", devices=[0, 1])),
        "narrow": Pair(jnp.array([1.5, -2], jnp.float8_e4m3fn), jnp.array([3, -4], jnp.int4)),
        "key": jax.random.wrap_key_data(np.array([1, 2], np.uint32), impl="threefry2x32"),
        "host": {1: np.array([2**40]), 2: np.float64(0.1), 3: np.zeros((0, 2), np.float32)},
        "python": [None, True, 255, 0.1, 1j, "é", b"\0"],
        "weak": jnp.asarray(2.0),
    }


def test_a_checkpoint_of_format_version_1_still_opens():
    manager = Manager(Path(__file__).with_name("version_1"))
    assert_identical(manager.restore(version_1_tree()), version_1_tree())
    assert (manager.latest_step(), manager.best_step(), manager.extra()) == (7, 7, {"position": 70})
