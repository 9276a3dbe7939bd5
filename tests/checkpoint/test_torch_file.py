"""Files that PyTorch wrote, and files that PyTorch reads."""

import argparse
import concurrent.futures
import datetime
import pathlib
import tarfile
import warnings
import zipfile

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.checkpoint import CheckpointError, load, load_state_dict, read, save
from tests.checkpoint.helpers import Net, assert_identical, net_tensors, net_trees, split

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")


def torch_net():
    net = torch.nn.ModuleDict(
        {
            "embed": torch.nn.Linear(4, 6, bias=False),
            "norm": torch.nn.BatchNorm1d(6),
            "head": torch.nn.Linear(4, 6),
        }
    )
    net.head.weight = net.embed.weight
    return net


def weights(change=lambda tensor: tensor, seed=0):
    tensors = {key: torch.from_numpy(value) for key, value in net_tensors(seed).items()}
    return {key: change(tensor) if tensor.ndim else tensor for key, tensor in tensors.items()}


def optimizer():
    parameter = torch.nn.Parameter(torch.ones(3))
    parameter.grad = torch.ones(3)
    adam = torch.optim.Adam([parameter])
    adam.step()
    return adam.state_dict()


def in_shared_storage():
    tensors = weights()
    floats = [key for key, tensor in tensors.items() if tensor.ndim]
    parts = torch.cat([tensors[key].flatten() for key in floats]).split(
        [tensors[key].numel() for key in floats]
    )
    return tensors | {key: part.view_as(tensors[key]) for key, part in zip(floats, parts, strict=True)}


def module_state():
    net = torch_net()
    net.load_state_dict(weights())
    return net.state_dict(keep_vars=True)


CONTENTS = {
    "flat": weights,
    "a module's, with tied Parameters": module_state,
    "flat beside an epoch": lambda: weights() | {"epoch": 3},
    "training state": lambda: {
        "model": weights(),
        "optimizer": optimizer(),
        "epoch": 3,
        "version": torch.__version__,
        "when": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date(2020, 1, 2)],
        "class_weights": torch.ones(3),
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
        "best": np.float64(0.9),
        "seen": np.int64(5),
        "history": np.arange(3.0),
        "loss": torch.tensor(0.5),
        "rng": {"torch": torch.get_rng_state(), "numpy": np.random.RandomState(0).get_state()},
    },
    "Lightning": lambda: {
        "state_dict": {f"module.{key}": value for key, value in weights().items()},
        "optimizer_states": [optimizer()],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.1)}},
    },
    "twice nested": lambda: {"state": {"net": weights(), "optimizer": optimizer()}},
    "pair": lambda: (weights(), optimizer()),
    "transposed": lambda: weights(lambda tensor: tensor.t().contiguous().t()),
    "strided": lambda: weights(lambda tensor: tensor.repeat_interleave(2, -1)[..., 1::2]),
    "shared storage": in_shared_storage,
    "sparse": lambda: weights(torch.Tensor.to_sparse),
    "float64": lambda: weights(torch.Tensor.double),
    "float16": lambda: weights(torch.Tensor.half),
    "bfloat16": lambda: weights(torch.Tensor.bfloat16),
}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_these_give_the_same_model_as_a_clean_file(content, zipped, tmp_path):
    torch.save(content(), tmp_path / "file.ckpt", _use_new_zipfile_serialization=zipped)
    assert_identical(load(tmp_path, Net()), net_trees())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_narrow_floats_load_from_a_file_with_any_suffix_and_from_memory(dtype, tmp_path):
    tensors = weights(lambda tensor: tensor.to(dtype))
    torch.save(tensors, tmp_path / "model.safetensors")
    assert_identical(load(tmp_path, Net()), net_trees())
    assert_identical(load_state_dict(Net(), tensors), net_trees())


def test_a_channels_last_weight_is_read_lazily_by_slices(tmp_path):
    conv = torch.nn.Conv2d(4, 8, 3, bias=False).to(memory_format=torch.channels_last)
    torch.save(conv.state_dict(), tmp_path / "conv.pth")
    assert not isinstance(read(tmp_path)["weight"], np.ndarray)
    params, _ = load(tmp_path, fn.Conv2d(4, 8, 3, bias=False), sharding=split(None, "x"))
    np.testing.assert_array_equal(params["weight"], conv.weight.detach())


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again_loads(compression, tmp_path):
    torch.save(weights(), tmp_path / "first.pt")
    with zipfile.ZipFile(tmp_path / "first.pt") as old, zipfile.ZipFile(tmp_path / "again.pt", "w") as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name), compression)
    assert_identical(load(tmp_path / "again.pt", Net()), net_trees())


def test_of_several_state_dicts_the_user_chooses(tmp_path):
    torch.save({"model": weights(), "ema": weights(seed=1), "optimizer": optimizer()}, tmp_path / "run.pt")
    with pytest.raises(ValueError, match=r"several state dicts: 'model', 'ema'\. Choose one, as in select="):
        load(tmp_path, Net())
    with pytest.raises(ValueError, match="no state dict under 'emma'; it has 'model', 'ema'"):
        load(tmp_path, Net(), select="emma")
    assert_identical(load(tmp_path, Net(), select="ema"), net_trees(seed=1))


def test_weights_beside_an_epoch_are_not_passed_over_for_their_average(tmp_path):
    torch.save(weights() | {"epoch": 3, "ema": weights(seed=1)}, tmp_path / "run.pt")
    with pytest.raises(ValueError, match="several state dicts: '', 'ema'"):
        load(tmp_path, Net())
    assert_identical(load(tmp_path, Net(), select=""), net_trees())


def test_a_trainers_other_files_are_not_taken_for_weights(tmp_path):
    for name in ("adapter_model.bin", "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"):
        torch.save(weights() if name == "adapter_model.bin" else {}, tmp_path / name)
    assert_identical(load(tmp_path, Net()), net_trees())


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_whole_file_that_pytorch_cannot_open_safely_is_not_called_damaged(tmp_path):
    torch.save(weights(), tmp_path / "new.pt", pickle_protocol=4)
    with pytest.raises(CheckpointError, match=r"new\.pt: the file uses pickle protocol 4"):
        read(tmp_path / "new.pt")
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.add(tmp_path / "new.pt", "storages")
    with pytest.raises(CheckpointError, match=r"old\.pth: this is a tar archive"):
        read(tmp_path / "old.pth")


class Touch:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_no_arbitrary_object_is_unpickled(zipped, tmp_path):
    allowed = torch.serialization.get_safe_globals()
    for content in ({"model": weights(), "hook": Touch(tmp_path / "ran")}, torch_net()):
        torch.save(content, tmp_path / "file.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(CheckpointError, match=r"file\.pt: the file needs \S+ to be unpickled"):
            read(tmp_path / "file.pt")
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("kept", [0.1, 0.99])
def test_a_truncated_file_is_named(kept, zipped, tmp_path):
    path = tmp_path / "file.pt"
    torch.save(weights(), path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(CheckpointError, match=r"file\.pt: the file is truncated"):
        read(path)


def test_pytorch_loads_a_saved_file_strictly(tmp_path):
    save(tmp_path / "net.safetensors", Net(), *net_trees())
    net = torch_net()
    tensors = safetensors_torch.load_file(tmp_path / "net.safetensors")
    net.load_state_dict(tensors, strict=True)
    assert list(net.state_dict()) == list(fn.checkpoint.state_dict(Net(), *net_trees()))
    assert_identical(jax.tree.map(torch.Tensor.numpy, tensors), net_tensors())


def test_reading_in_several_threads_leaves_warnings_and_pytorch_as_they_were(tmp_path):
    torch.save({"model": {"w": torch.ones(2)}, "args": argparse.Namespace(lr=1)}, tmp_path / "net.pt")
    read(tmp_path / "net.pt")  # PyTorch's own imports add filters.
    before = list(warnings.filters), set(torch.serialization.get_safe_globals())
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all("w" in tensors for tensors in pool.map(read, [tmp_path / "net.pt"] * 100))
    assert (warnings.filters, set(torch.serialization.get_safe_globals())) == before
