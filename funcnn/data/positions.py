"""What tells where a loader is, as data that JSON can hold."""

import base64
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from funcnn.core.batch import is_tensor

_PARTS = ("dataset", "sampler", "batch_sampler")


def accessors(source: Any) -> tuple[Any, Any] | None:
    """The methods that get and set the position of a Grain iterator or of a stateful loader."""
    for names in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
        if all(hasattr(source, name) for name in names):
            return getattr(source, names[0]), getattr(source, names[1])
    return None


def is_visible(loader: Any) -> bool:
    """Whether the user can ask the loader, its data set or its sampler for a position, which reading ahead moves."""
    return any(map(accessors, (loader, *(getattr(loader, name, None) for name in _PARTS))))


def generators(loader: Any) -> list[Any]:
    """The generators from which a PyTorch `DataLoader` draws its order and the seeds of its workers."""
    if not isinstance(loader, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        return []
    samplers = [loader, *(getattr(loader, name) for name in _PARTS)]
    samplers.append(getattr(samplers[-1], "sampler", None))
    torch = sys.modules["torch"]
    found = [torch.default_generator, *(getattr(each, "generator", None) for each in samplers)]
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def checksum(batch: Any) -> int:
    """A number that changes with the values of a batch's NumPy arrays."""
    total = 0
    for leaf in jax.tree.leaves(batch):
        if isinstance(leaf, np.ndarray):
            total = zlib.crc32(leaf.tobytes(), total)
    return total


def encoded(value: Any) -> Any:
    """`value` as JSON data from which `decoded` makes an equal one."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return list(map(encoded, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(encoded, value))}
    if isinstance(value, Mapping):
        return {"dict": [[encoded(key), encoded(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if is_tensor(value):
        return {"tensor": encoded(value.numpy(force=True))}
    if isinstance(value, np.generic):
        return encoded(value.item())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"array": [value.dtype.str, list(value.shape), encoded(value.tobytes())]}
    raise TypeError(
        f"the loader's state holds a {type(value).__name__}, which cannot be saved. Make it of numbers, strings, "
        "bytes, arrays, lists and dicts."
    )


def decoded(data: Any) -> Any:
    """The value that `encoded` was given."""
    if not isinstance(data, dict):
        return list(map(decoded, data)) if isinstance(data, list) else data
    ((kind, content),) = data.items()
    if kind == "bytes":
        return base64.b64decode(content)
    content = decoded(content)
    if kind == "array":
        return np.frombuffer(content[2], content[0]).reshape(content[1]).copy()
    return (
        sys.modules["torch"].from_numpy(content)
        if kind == "tensor"
        else {"tuple": tuple, "dict": dict}[kind](content)
    )
