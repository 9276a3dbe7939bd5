"""Files written by `torch.save`, opened with PyTorch's restricted unpickler."""

import argparse
import collections
import contextlib
import datetime
import pathlib
import pickle
import re
import struct
import threading
import types
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcnn.checkpoint.bucket_client import BucketError
from funcnn.checkpoint.files import CheckpointError, Identity, Location, identity
from funcnn.checkpoint.tensor import FileTensor
from funcnn.core.batch import is_tensor
from funcnn.core.extras import require

_MAX_DEPTH = 6
# The classes that PyTorch may unpickle are one list for the whole process.
_SAFE_GLOBALS = threading.Lock()


def is_torch_file(start: bytes) -> bool:
    """Whether a file that begins with these bytes is a zip archive or a pickle."""
    # A header's length can look like either, but its high bytes are zero and a brace follows.
    if start[4:9] == b"\0\0\0\0{":
        return False
    return start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"))


def _numpy_dtype(tensor: Any, name: str) -> np.dtype:
    try:
        return jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise CheckpointError(f"{name} has the unsupported dtype {tensor.dtype}; cast it to float.") from None


def torch_to_numpy(tensor: Any, name: str) -> np.ndarray:
    """A view of a torch tensor, also for bfloat16 and float8, which `Tensor.numpy` refuses."""
    torch = require("torch")
    dtype = _numpy_dtype(tensor, name)
    if tensor.is_meta:
        raise CheckpointError(f"{name} is on PyTorch's meta device, so it has no values.")
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if tensor.is_floating_point():
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return tensor.numpy().view(dtype)


def _plain_data_types() -> list[Any]:
    """What training scripts save beside their weights, and whose construction runs no code of the file's."""
    allowed: list[Any] = [argparse.Namespace, types.SimpleNamespace, collections.defaultdict, dict, list, int]
    allowed += [float, range, slice, frozenset, np.dtype, np.ndarray]
    allowed += [datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone]
    allowed.append(require("torch").torch_version.TorchVersion)  # The type of `torch.__version__`.
    allowed += {type(np.dtype(code)) for code in "?bhilqBHILQefdFDUS"}
    for module in ("pathlib", "pathlib._local"):
        allowed.append((pathlib.PurePosixPath, f"{module}.PosixPath"))
        allowed.append((pathlib.PureWindowsPath, f"{module}.WindowsPath"))
    for rebuild in (np.float32(0).__reduce__()[0], np.empty(0).__reduce__()[0]):
        for package in ("numpy.core", "numpy._core"):  # Before and since numpy 2.
            allowed.append((rebuild, f"{package}.multiarray.{rebuild.__name__}"))  # type: ignore[union-attr]
    return allowed


@contextlib.contextmanager
def _allowing_plain_data() -> Iterator[None]:
    serialization = require("torch").serialization
    with _SAFE_GLOBALS:
        # Leaving `safe_globals` removes its entries, so it must not be given those that the user added.
        already = serialization.get_safe_globals()
        with serialization.safe_globals([entry for entry in _plain_data_types() if entry not in already]):
            yield


def _unpickle(path: Location, device: str) -> Any:
    torch = require("torch")
    # Given a path, torch.load would choose its reader by the suffix.
    with path.open("rb") as file, _allowing_plain_data():
        try:
            return torch.load(file, map_location=device, weights_only=True)
        except (MemoryError, Warning, BucketError):
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            needed = re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, pickle.UnpicklingError) and needed:
                raise CheckpointError(
                    f"{path}: the file needs {needed[1]} to be unpickled, which could run any code. "
                    "If you trust it, open it in PyTorch and save its state dict alone."
                ) from None
            if isinstance(error, pickle.UnpicklingError) and "Unsupported operand 149" in str(error):
                raise CheckpointError(  # Protocol 4 and later begin with this opcode.
                    f"{path}: the file uses pickle protocol 4 or later, which `weights_only=True` cannot "
                    "read. If you trust it, open it in PyTorch and save its state dict with the default."
                ) from None
            raise CheckpointError(
                f"{path}: the file is truncated, damaged or not a PyTorch state dict "
                f"({type(error).__name__}: {str(error).partition('. ')[0]})."
            ) from error


def _candidates(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every nested dict that holds tensors and is not an optimizer's, with its dotted name."""
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, Mapping):
        if "param_groups" in value:
            return
        if any(isinstance(key, str) and is_tensor(item) for key, item in value.items()):
            yield name, value
        children = list(value.items())
    else:
        children = list(enumerate(value)) if isinstance(value, list | tuple) else []
    for key, child in children:
        yield from _candidates(child, f"{name}.{key}" if name else str(key), depth + 1)


def _likeness(candidate: Mapping[Any, Any]) -> tuple[bool, bool]:
    """Ranks weights above a stray score or generator state, and a pure state dict above a mixture."""
    tensors = [value for value in candidate.values() if is_tensor(value)]
    pure = all(is_tensor(value) or str(key).endswith("_extra_state") for key, value in candidate.items())
    return any(tensor.is_floating_point() and tensor.ndim > 0 for tensor in tensors), pure


def _find_weights(content: Any, path: Location, select: str | None) -> dict[str, Any]:
    found = dict(_candidates(content))
    if not found:
        if isinstance(content, Mapping) and not content:
            return {}
        raise CheckpointError(f"{path}: the file holds no dict of tensors. Save `model.state_dict()`.")
    if select is None:
        best = max(map(_likeness, found.values()))
        top = [name for name, candidate in found.items() if _likeness(candidate) == best]
        # A mixture that has all the keys of a pure state dict is another version of the same weights.
        keys = {key for key, value in found[top[0]].items() if is_tensor(value)}
        likely = [
            name for name in found if name in top or all(is_tensor(found[name].get(key)) for key in keys)
        ]
        if len(likely) > 1:
            raise ValueError(
                f"{path} holds several state dicts: {', '.join(map(repr, likely))}. "
                f"Choose one, as in select={likely[0]!r}."
            )
        select = likely[0]
    if select not in found:
        raise ValueError(f"{path} has no state dict under {select!r}; it has {', '.join(map(repr, found))}.")
    return {str(key): value for key, value in found[select].items() if is_tensor(value)}


def _plain_records(path: Location) -> dict[int, int]:
    """The size of each uncompressed record by its offset; none for a legacy or big-endian file."""
    records = {}
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if record.filename.endswith("/byteorder") and archive.read(record) != b"little":
                    return {}
                if record.compress_type == zipfile.ZIP_STORED:
                    file.seek(record.header_offset + 26)
                    name_size, extra_size = struct.unpack("<HH", file.read(4))
                    records[record.header_offset + 30 + name_size + extra_size] = record.file_size
    except BucketError:
        raise
    except (zipfile.BadZipFile, struct.error, NotImplementedError, ValueError, OSError):
        return {}
    return records


def _in_place(
    tensor: Any, name: str, path: Location, version: Identity, records: Mapping[int, int]
) -> FileTensor | None:
    """Where in the archive a meta tensor's values lie, or None if they cannot be read as they are."""
    if tensor.layout != require("torch").strided or tensor.is_conj() or tensor.is_neg():
        return None
    storage, dtype = tensor.untyped_storage(), _numpy_dtype(tensor, f"{path}: {name}")
    offset = getattr(storage, "_checkpoint_offset", -1)
    if records.get(offset) != storage.nbytes():
        return None
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    start = offset + tensor.storage_offset() * dtype.itemsize
    return FileTensor(path, version, start, tuple(tensor.shape), dtype, strides)


def read_torch(path: Location, select: str | None) -> dict[str, Any]:
    """The state dict in a PyTorch file. The tensors of a zip file stay unread."""
    require("torch", f"{path} was written by torch.save, and reading it")
    version = identity(path.stat())
    if records := _plain_records(path):
        # `mmap=True` would be simpler, but every page read would stay in this process's memory.
        try:
            weights = _find_weights(_unpickle(path, "meta"), path, select)
        except CheckpointError:
            pass  # Some tensors cannot be built on the meta device. Real damage raises again below.
        else:
            lazy = {name: _in_place(tensor, name, path, version, records) for name, tensor in weights.items()}
            if all(tensor is not None for tensor in lazy.values()):
                return lazy
    weights = _find_weights(_unpickle(path, "cpu"), path, select)
    return {name: torch_to_numpy(tensor, f"{path}: {name}") for name, tensor in weights.items()}
