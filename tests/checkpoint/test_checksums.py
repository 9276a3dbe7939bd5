"""The checksums in the files that `save` writes."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import funcnn as fn
from funcnn.checkpoint import CheckpointError, load, read, save
from tests.checkpoint.helpers import flip, split, with_header
from tests.data import normal

SMALL = fn.Linear(2, 1)
PARAMS = {"weight": normal(1, 2), "bias": normal(1)}


def test_every_flipped_bit_is_noticed(tmp_path):
    path = tmp_path / "net.safetensors"
    save(path, SMALL, PARAMS)
    content = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for position, bit in np.ndindex(len(content), 8):
            file.seek(0)
            file.write(content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :])
            with pytest.raises(CheckpointError, match=path.name):
                jax.tree.map(np.asarray, read(path))


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """A tensor of four blocks, with a flipped bit in row 300 of the second."""
    path, values = tmp_path_factory.mktemp("damaged") / "net.safetensors", normal(800, 1024)
    save(path, fn.Linear(1024, 800, bias=False), {"weight": values})
    flip(path, -500 * 4096)
    return path, values


@pytest.mark.parametrize(
    "part",
    [
        *(
            lambda t: t[300],
            lambda t: t[299:301, :1],
            lambda t: t[250:520],
            lambda t: t[::-1],
            lambda t: t[300, 0],
        ),
        *(lambda t: t[[0, 300]], lambda t: t.T[0], lambda t: t.T[...], np.asarray),
    ],
)
def test_a_slice_that_holds_the_damage_raises_each_time(part, damaged):
    tensor = read(damaged[0])["weight"]
    for _ in range(2):
        with pytest.raises(CheckpointError, match="the checksum of 'weight' does not match"):
            part(tensor)


@pytest.mark.parametrize("index", [np.s_[:256], np.s_[512:], np.s_[10:20, 5:9], np.s_[:0], np.s_[:511:-2]])
def test_a_slice_reads_only_its_own_blocks(index, damaged):
    np.testing.assert_array_equal(read(damaged[0])["weight"][index], damaged[1][index])


def test_checking_a_slice_holds_no_more_than_the_slice(damaged):
    tensor = read(damaged[0])["weight"]
    tracemalloc.start()
    tensor[:256, :8]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize("sharding", [None, split("x"), split(None, "x")])
def test_loading_onto_any_devices_raises(sharding, damaged):
    with pytest.raises(CheckpointError, match="damaged"):
        load(damaged[0], fn.Linear(1024, 800, bias=False), sharding=sharding)


def by_the_library(path, tensors):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(tensors, path, metadata)


def by_hand(path, tensors):
    content = path.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(with_header(text, tensors["weight"].tobytes() + tensors["bias"].tobytes()))


@pytest.mark.parametrize("rewrite", [by_the_library, by_hand])
def test_a_file_that_another_tool_changed_under_the_same_metadata_loads(rewrite, tmp_path):
    save(tmp_path, SMALL, PARAMS)
    changed = jax.tree.map(lambda leaf: leaf + 1, PARAMS)
    rewrite(tmp_path / "model.safetensors", changed)
    np.testing.assert_equal(jax.device_get(load(tmp_path, SMALL)[0]), changed)


@pytest.mark.parametrize("params", [{}, {"weight": normal(0, 2), "bias": normal(0)}])
def test_a_file_without_values_loads(params, tmp_path):
    save(tmp_path, fn.Linear(2, 0) if params else fn.Identity(), params)
    assert (
        read(tmp_path).keys()
        == safetensors.numpy.load_file(tmp_path / "model.safetensors").keys()
        == params.keys()
    )
