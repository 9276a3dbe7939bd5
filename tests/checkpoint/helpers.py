"""What the checkpoint tests share."""

import json
import os
import shutil

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
from funcnn.checkpoint.files import identity
from tests.data import normal

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


class Net(fn.Module):
    """Has a tied weight, buffers, and a buffer that is not saved."""

    def __init__(self):
        self.embed = fn.Linear(4, 6, bias=False)
        self.norm = fn.BatchNorm1d(6)
        self.head = fn.Linear(4, 6).with_(weight=self.embed.weight)
        self.cache = fn.Buffer((2,), fn.init.ones, persistent=False)


def net_tensors(seed=0):
    """A state dict of `Net`, in PyTorch's order, with values that every float dtype holds exactly."""

    def draw(*shape, offset):
        return np.round(normal(*shape, seed=10 * seed + offset).clip(-1.5, 1.5) * 2) / 2 + 0  # No -0.0.

    tensors = {"embed.weight": draw(6, 4, offset=0)}
    for offset, name in enumerate(("weight", "bias", "running_mean", "running_var")):
        tensors[f"norm.{name}"] = draw(6, offset=offset)
    tensors["norm.num_batches_tracked"] = np.array(7 + seed)
    return tensors | {"head.weight": tensors["embed.weight"].copy(), "head.bias": draw(6, offset=5)}


def net_trees(seed=0):
    return fn.checkpoint.load_state_dict(Net(), net_tensors(seed))


def split(*spec, devices=range(4)):
    return NamedSharding(Mesh(np.array(jax.devices())[list(devices)], ("x",)), P(*spec))


def abstract(shape, sharding=None, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _exactly(leaf):
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return type(leaf), repr(leaf)
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    data = np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()
    kind = "jax" if isinstance(leaf, jax.Array) else type(leaf)
    return kind, leaf.dtype, leaf.shape, getattr(leaf, "weak_type", False), data


def assert_identical(actual, expected):
    """The same structure, types, dtypes and bits."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, mine), theirs in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert _exactly(mine) == _exactly(theirs), jax.tree_util.keystr(path)


def flip(path, position, mask=0x01):
    data = bytearray(path.read_bytes())
    data[position] ^= mask
    path.write_bytes(bytes(data))


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def crash_states(monkeypatch, folder, action):
    """Copies of `folder` as a crash would leave it, before each change that `action` makes to it."""
    copies, seen = [], []

    def copying(function):
        def wrapper(*args, **kwargs):
            state = sorted((path, identity(path.stat())) for path in folder.rglob("*") if path.is_file())
            if state not in seen:
                seen.append(state)
                copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-crash-{len(copies)}")))
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        action()
    return copies
