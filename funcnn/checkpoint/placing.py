"""From a state dict's tensors to one stored leaf on its devices."""

import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from funcnn.checkpoint.block_scaled import Dequantized
from funcnn.checkpoint.boxes import Box, block_shape, blocks, box_of, box_shape, union, whole, within
from funcnn.checkpoint.tensor import FileTensor, aligned_copy
from funcnn.checkpoint.torch_file import torch_to_numpy
from funcnn.core.batch import is_tensor
from funcnn.core.explicit import on_auto_axes
from funcnn.core.forms import Region, Shape
from funcnn.core.leaves import Leaf
from funcnn.core.paths import Path
from funcnn.core.placement import put
from funcnn.core.slots import Slot
from funcnn.fp8.blocks import BlockScaled, BlockScaledTensor, grid_of
from funcnn.fp8.rounding import E4M3

_COMPARED_ELEMENTS = 1 << 20

Copies = Mapping[str, Any]
"""One layer's tensor under each key that the state dict has for it."""


def requested_sharding(like: Any) -> Sharding | None:
    """Where an array, or a `ShapeDtypeStruct`, asks a result to be.

    An uncommitted array asks nothing: a committed result could no longer join sharded arrays.
    """
    if isinstance(like, jax.Array) and not like.committed:
        return None
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax.sharding.get_mesh()
        if mesh.empty:
            raise ValueError("`like` is sharded over an abstract mesh. Give its leaves a mesh with devices.")
        return NamedSharding(mesh, sharding.spec)
    return sharding


def is_plain(slot: Slot) -> bool:
    """Whether the array to encode is a state dict's tensor as it is."""
    return slot.leaf.layout is None and not slot.stack


def prepare(key: str, tensor: Any, slot: Slot) -> Any:
    """`tensor` as something that numpy or JAX can slice, once its dtype is known to suit the slot."""
    if is_tensor(tensor):
        tensor = torch_to_numpy(tensor, key)
    if isinstance(tensor, jax.ShapeDtypeStruct):
        raise TypeError(f"{key}: expected an array in the state dict, got a ShapeDtypeStruct.")
    if tuple(tensor.shape) != slot.leaf.shape:
        tensor = np.asarray(tensor).reshape(slot.leaf.shape)
    found, wanted = jnp.dtype(tensor.dtype), slot.leaf.dtype
    inexact = jnp.issubdtype(found, jnp.inexact)
    numeric = inexact or jnp.issubdtype(found, jnp.integer) or found == np.bool_
    quantised = slot.is_param and jnp.issubdtype(wanted, jnp.inexact) and not inexact and found.itemsize == 1
    if not numeric or quantised or (found.kind == "c" and wanted.kind != "c"):
        hint = " Dequantise the checkpoint first." if quantised else ""
        raise ValueError(
            f"{key}: expected {wanted.name} values, but the state dict holds {found.name}.{hint}"
        )
    return tensor


def _conflict(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} are one tied weight in the model, but the state dict has different values "
        f"for them. Untie them, or choose one with ignore={second!r}."
    )


@on_auto_axes
def _fetch(copies: Copies, box: Box, dtype: np.dtype) -> np.ndarray:
    """A part of one layer's tensor, which every copy must agree on."""
    (key, tensor), *others = copies.items()
    everything = whole(tensor.shape)
    values = np.asarray(tensor[within(box, everything)])
    if dtype.kind in "iu" and values.dtype != dtype and not np.array_equal(values, values.astype(dtype)):
        raise ValueError(f"{key}: the state dict's {values.dtype.name} values do not fit in {dtype.name}.")
    for other_key, other in others:
        if other is tensor or (isinstance(tensor, FileTensor) and tensor == other):
            continue
        for part in blocks(box, block_shape(box_shape(box), _COMPARED_ELEMENTS)):
            mine, theirs = values[within(part, box)], np.asarray(other[within(part, everything)])
            if not ((mine == theirs) | ((mine != mine) & (theirs != theirs))).all():
                raise _conflict(key, other_key)
    return values


def read_part(slot: Slot, layers: Mapping[Shape, Copies], dtype: Any, box: Box) -> np.ndarray:
    """A part of the array to encode, in memory of its own."""

    def fetch(layer: Shape, region: Region) -> np.ndarray:
        return _fetch(layers[layer], box_of(region, slot.leaf.shape), dtype)

    if not is_plain(slot):
        return slot.read(tuple(slice(*span) for span in box), fetch, dtype)
    values = _fetch(layers[()], box, dtype)
    fresh = isinstance(next(iter(layers[()].values())), FileTensor)
    return values if fresh and values.dtype == dtype else aligned_copy(values, dtype)


def _check_divides(slot: Slot, sharding: Sharding) -> None:
    try:
        sharding.shard_shape(slot.shape)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{slot.name}: {error}") from error


def remote_part(slot: Slot, layers: Mapping[Shape, Copies], sharding: Sharding | None) -> Box | None:
    """All that this process holds of a leaf in a bucket, if that is one box.

    Each device's columns lie among those of the others, so reading by device would download them repeatedly.
    """
    if not all(getattr(one, "is_remote", False) for copies in layers.values() for one in copies.values()):
        return None
    if sharding is None:
        return whole(slot.shape)
    _check_divides(slot, sharding)
    indices = sharding.addressable_devices_indices_map(slot.shape).values()
    return union({box_of(index or (), slot.shape) for index in indices})


def _from_host(
    slot: Slot,
    layers: Mapping[Shape, Copies],
    sharding: Sharding | None,
    dtype: Any,
    download: Future[np.ndarray] | None = None,
) -> jax.Array:
    read = functools.cache(functools.partial(read_part, slot, layers, dtype))
    held = remote_part(slot, layers, sharding)

    @functools.cache  # Replicas share one read.
    def part(box: Box) -> np.ndarray:
        if held is None:
            return read(box)
        values = (download.result() if download else read(held))[within(box, held)]
        return values if values.flags.c_contiguous else aligned_copy(values)  # JAX's own copy is slower.

    if sharding is None:
        return jax.device_put(part(whole(slot.shape)))
    return jax.make_array_from_callback(
        slot.shape, sharding, lambda index: part(box_of(index or (), slot.shape)), dtype
    )


def _agreed(copies: Copies) -> Any:
    (key, tensor), *others = copies.items()
    for other_key, other in others:
        if other is not tensor:
            near = jax.device_put(other, tensor.sharding) if isinstance(tensor, jax.Array) else other
            if not jnp.array_equal(tensor[...], near[...], equal_nan=True):
                raise _conflict(key, other_key)
    return tensor if isinstance(tensor, jax.Array) else np.array(tensor[...])


def _from_devices(
    slot: Slot, layers: Mapping[Shape, Copies], sharding: Sharding | None, dtype: Any
) -> jax.Array:
    """For arrays that no one process can read whole, or that need not leave their devices."""

    @on_auto_axes
    def assembled(layers: list[Copies]) -> jax.Array:
        arrays = [jnp.asarray(_agreed(copies), dtype) for copies in layers]
        if slot.leaf.layout is not None:
            arrays = [slot.leaf.layout.pack(array) for array in arrays]
        return jnp.stack(arrays).reshape(slot.shape) if slot.stack else arrays[0]

    array = assembled([layers[layer] for layer in np.ndindex(slot.stack)])
    return array if sharding is None else jax.device_put(array, sharding)


@functools.lru_cache(maxsize=256)
def _encoder(leaf: Leaf, stack: Path, sharding: Sharding) -> Any:
    """Equal declarations, as in the blocks of a deep model, share one compilation."""
    slot = Slot(leaf, (stack,))
    return jax.jit(slot.encode, out_shardings=slot.spread(sharding))


@functools.partial(jax.jit, donate_argnums=0)
def _insert(stored: Any, layer: Shape, part: Any) -> Any:
    def update(stack: jax.Array, one: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(stack, one[(None,) * len(layer)], (*layer, *[0] * one.ndim))

    return jax.tree.map(update, stored, part)


def _layer_by_layer(slot: Slot, layers: Mapping[Shape, Copies], sharding: Any, dtype: Any) -> Any:
    """Encodes a stack one layer at a time, since the unencoded stack is larger than the result."""
    single = Slot(slot.leaf, ((slot.name,),))
    inner = sharding and NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[len(slot.stack) :]))
    shapes = jax.eval_shape(slot.encode, jax.ShapeDtypeStruct(slot.shape, dtype))
    places = jax.tree.map(lambda _: None, shapes) if sharding is None else slot.spread(sharding)
    stored = jax.tree.map(lambda part, where: jnp.zeros(part.shape, part.dtype, device=where), shapes, places)
    for layer, copies in layers.items():
        stored = _insert(stored, layer, place(single, {(): copies}, inner, dtype))
    return stored if sharding is None else jax.device_put(stored, places)


def _as_published(slot: Slot, layers: Mapping[Shape, Copies], sharding: Any, encoding: BlockScaled) -> Any:
    """The checkpoint's own FP8 values and scales. Blocks that hold only padding get a scale of 1."""
    values = {layer: {key: one.value for key, one in copies.items()} for layer, copies in layers.items()}
    scale, grid = (
        np.ones(grid_of(slot.shape, encoding.block), np.float32),
        grid_of(slot.leaf.shape, encoding.block),
    )
    for layer, copies in layers.items():
        scales = {key: one.scale for key, one in copies.items()}
        scale[layer][: grid[0], : grid[1]] = _fetch(scales, whole(grid), scale.dtype)
    where: Any = slot.spread(sharding)
    where = where.scale if isinstance(where, BlockScaledTensor) else where
    return BlockScaledTensor(_from_host(slot, values, sharding, E4M3), put(scale, where), encoding)


def place(
    slot: Slot,
    layers: Mapping[Shape, Copies],
    sharding: Sharding | None,
    dtype: Any,
    download: Future[np.ndarray] | None = None,
) -> Any:
    """The stored leaf. Of a tensor on the host or in a file, only this process's parts are read."""
    if sharding is not None:
        _check_divides(slot, sharding)
    if isinstance(encoding := slot.leaf.encoding, BlockScaled):
        tensors = [tensor for copies in layers.values() for tensor in copies.values()]
        if all(isinstance(one, Dequantized) and one.block == encoding.block for one in tensors):
            return _as_published(slot, layers, sharding, encoding)
    if slot.stack and slot.leaf.encoding is not None:
        depth = len(slot.stack)
        if sharding is None or (isinstance(sharding, NamedSharding) and not any(sharding.spec[:depth])):
            return _layer_by_layer(slot, layers, sharding, dtype)
    on_devices = [t for copies in layers.values() for t in copies.values() if isinstance(t, jax.Array)]
    stay = any(is_plain(slot) or sharding is None or not array.is_fully_addressable for array in on_devices)
    read = _from_devices if stay else functools.partial(_from_host, download=download)
    array = read(slot, layers, sharding, dtype)
    if slot.leaf.encoding is None:
        return array
    stack = tuple(part._replace(owner=0) for part in slot.paths[0] if not isinstance(part, str))
    encode = slot.encode if sharding is None else _encoder(slot.leaf, stack, sharding)
    # Waiting frees the unencoded array before the next leaf is read.
    return jax.block_until_ready(encode(array))
