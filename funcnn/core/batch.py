"""What a loader or a tokenizer gives, as a pytree of arrays that nothing else can change."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, KeyPath

_NUMBERS = (bool, int, float, complex)
_AS_THEY_ARE = (jax.Array, jax.ShapeDtypeStruct)


class Fields(dict[str, Any]):
    """A mapping that JAX does not know, such as a tokenizer's output. Its entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the batch has no {name!r}. It has {list(self)}.")
        return self[name]


jax.tree_util.register_pytree_with_keys(
    Fields,
    lambda fields: ([(DictKey(key), fields[key]) for key in sorted(fields)], tuple(sorted(fields))),
    lambda keys, values: Fields(zip(keys, values, strict=True)),
)


def as_arrays(batch: Any, path: KeyPath = ()) -> Any:
    """`batch`, with a new NumPy array for each NumPy array, PyTorch tensor and list of numbers.

    JAX reads an array after the call that took it has returned, and by then a loader may have refilled it.
    """
    leaves, structure = jax.tree.flatten(batch)
    # Naming each leaf, for an error, would cost a small model a good part of its step.
    copies = [leaf if isinstance(leaf, jax.Array) else _copy(leaf) for leaf in leaves]
    if not any(copy is None for copy in copies):
        return jax.tree.unflatten(structure, copies)
    return jax.tree.map_with_path(lambda own, leaf: _leaf((*path, *own), leaf), batch, is_leaf=_is_numbers)


def is_tensor(value: Any) -> bool:
    """Whether `value` is PyTorch's. Whoever made one has imported PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def name_of(path: KeyPath) -> str:
    """What an error calls a leaf of the batch."""
    return f"batch{jax.tree_util.keystr(path)}"


def _copy(array: Any) -> np.ndarray | None:
    """A copy in the dtype that JAX will give it. None unless it is a NumPy array of numbers that fit in that."""
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUTMm":
        return None
    copy = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    is_narrowed = copy.itemsize < array.itemsize and array.dtype.kind in "iu"
    return None if is_narrowed and np.count_nonzero(copy != array) else copy


def _leaf(path: KeyPath, leaf: Any) -> Any:
    if isinstance(leaf, _AS_THEY_ARE) or type(leaf) in _NUMBERS:
        return leaf
    if isinstance(leaf, Mapping):
        # Without `return_tensors`, an image processor gives a list with an array for each row.
        fields = {
            key: _rows((*path, DictKey(key)), value) if _is_arrays(value) else value
            for key, value in leaf.items()
        }
        return as_arrays(Fields(fields), path)
    array = _rows(path, leaf) if isinstance(leaf, list) else on_host(leaf)
    if (copy := _copy(array)) is not None:
        return copy
    if array.dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        raise ValueError(
            f"{name_of(path)} holds {array[array.astype(narrow) != array][0]}, which does not fit in JAX's {narrow}. "
            "Leave it out of the batch, renumber it, or turn on jax_enable_x64."
        )
    found = "strings" if array.dtype.kind in "SUT" else type(leaf).__name__
    raise TypeError(f"{name_of(path)}: expected numbers, got {found}. Leave it out of the batch.")


def on_host(value: Any) -> np.ndarray:
    """`np.asarray(value)`, for a PyTorch tensor of any dtype too."""
    if not is_tensor(value):
        return np.asarray(value)
    name = str(value.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat", "float8")):
        return value.numpy(force=True)
    # NumPy has no such dtype of its own.
    bits = getattr(sys.modules["torch"], f"int{8 * value.element_size()}")
    return value.detach().view(bits).numpy(force=True).view(getattr(jnp, name))


def _rows(path: KeyPath, rows: list[Any]) -> np.ndarray:
    try:
        return np.asarray([on_host(row) for row in rows] if is_tensor(rows[0]) else rows)
    except ValueError:
        raise ValueError(
            f"{name_of(path)} has rows of different lengths. Pad them, as a tokenizer does with padding=True."
        ) from None


def _is_numbers(node: Any) -> bool:
    """Whether `node` is a list of numbers, or of such lists. `[images, labels]` and `[0.5, images]` are not."""
    if not isinstance(node, list) or not node:
        return False
    return all(isinstance(item, (*_NUMBERS, np.number)) for item in node) or all(map(_is_numbers, node))


def _is_arrays(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and (isinstance(node[0], np.ndarray) or is_tensor(node[0]))
