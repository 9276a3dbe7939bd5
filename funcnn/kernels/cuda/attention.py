"""cuDNN's fused attention, for half-precision `(N, heads, L, E)` arrays without a mask or dropout.

JAX's partitioner for it raises unless queries, keys and values happen to be split alike, and only by batch and head.
A trace cannot see how they will be split, so each pass has a partitioner of its own, which moves them if need be.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from funcnn.kernels import attention_tiles
from funcnn.ops.attention import attention
from funcnn.ops.attention_masks import Masks, Settings


@cache
def available() -> bool:
    """Whether there is a recent enough GPU. JAX looks for cuDNN while it traces, so the platform is not enough."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return False
    return all(float(device.compute_capability) >= 8 for device in devices)


def _applies(q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, *, settings: Settings) -> bool:
    if (
        q.dtype not in (jnp.float16, jnp.bfloat16)
        or jax.tree.leaves((masks, rng))
        or settings.window
        or settings.softcap
    ):
        return False
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape:
        return False
    if not all(isinstance(x.size, int) and x.size for x in (q, k)):
        return False
    # The results of JAX's primitive do not say that they vary over the axes of a `shard_map`.
    if any(jax.typeof(x).sharding.mesh.manual_axes for x in (q, k, v)):
        return False
    (batch, heads, length, size), keys = q.shape, k.shape[2]
    fits = batch == k.shape[0] and heads % k.shape[1] == 0 and size % 8 == 0 and size <= 128
    fits = fits and min(length, keys) > 1 and (length == keys or not settings.causal) and settings.scale > 0
    return fits and available() and _traces(_value, settings, q, k, v)


def _trains(q: Array, k: Array, v: Array, *others: Any, settings: Settings) -> bool:
    return _applies(q, k, v, *others, settings=settings) and _traces(_value_and_totals, settings, q, k, v)


def _traces(function: Callable[..., Any], settings: Settings, *arrays: Array) -> bool:
    """Whether JAX's own checks pass. They refuse an old or missing cuDNN, and a gradient at an odd length."""
    try:
        jax.eval_shape(partial(function, settings), *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))
    except RuntimeError:
        return False
    return True


def _cudnn(settings: Settings) -> Callable[..., Array]:
    """A function of `(N, L, heads, E)` arrays."""
    return partial(
        jax.nn.dot_product_attention, scale=settings.scale, is_causal=settings.causal, implementation="cudnn"
    )


def _swapped(*arrays: Array) -> list[Array]:
    return [x.swapaxes(1, 2) for x in arrays]


def _value(settings: Settings, q: Array, k: Array, v: Array) -> Array:
    return _cudnn(settings)(*_swapped(q, k, v)).swapaxes(1, 2)


def _value_and_totals(settings: Settings, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """Also the logarithm of each softmax's divisor, which is all that the kernel saves in float32."""
    y, pullback = jax.vjp(_cudnn(settings), *_swapped(q, k, v))
    (totals,) = (x for x in jax.tree.leaves(pullback) if x.dtype == jnp.float32)
    return y.swapaxes(1, 2), totals


def _gradients(settings: Settings, q: Array, k: Array, v: Array, y: Array, totals: Array, g: Array) -> Any:
    # JAX offers the backward kernel only in a pullback. With the saved arrays put in, its forward pass goes unread.
    unread, pullback = jax.vjp(_cudnn(settings), *_swapped(q, k, v))
    y, g = _swapped(y, g)
    pullback = jax.tree.map(lambda x: y if x is unread else totals if x.dtype == jnp.float32 else x, pullback)
    return tuple(_swapped(*pullback(g)))


def _placement(mesh: Mesh, q: Any, k: Any) -> NamedSharding:
    """The split of the query's batch and heads, over those mesh axes that divide the key's too."""
    parts = q.sharding.devices_indices_map(q.shape)
    axes: tuple[list[str], list[str]] = [], []
    for index, name in enumerate(mesh.axis_names):
        line = np.moveaxis(mesh.devices, index, -1).reshape(-1, mesh.shape[name])[0]
        for dim, names in enumerate(axes):
            ways = len(line) * math.prod(mesh.shape[other] for other in names)
            if parts[line[0]][dim] != parts[line[-1]][dim] and k.shape[dim] % ways == 0:
                names.append(name)
                break
    return NamedSharding(mesh, PartitionSpec(*map(tuple, axes)))


def _by_batch_and_head(function: Callable[..., Any], rule: str) -> Callable[..., Any]:
    """`function(settings, q, k, ...)` on each device's part. All its arrays start with `(N, heads)`."""

    def result_placement(settings: Settings, mesh: Mesh, operands: Any, results: Any) -> Any:
        return jax.tree.map(lambda _: _placement(mesh, *operands[:2]), results)

    def partition(settings: Settings, mesh: Mesh, operands: Any, results: Any) -> Any:
        placements = result_placement(settings, mesh, operands, (results, operands))
        return mesh, partial(function, settings), *placements

    partitioned = custom_partitioning(function, static_argnums=(0,))
    # Decoding fails for heads that are split over only a part of a mesh axis.
    partitioned.def_partition(partition, result_placement, decode_shardings=False, sharding_rule=rule)
    return partitioned


_QUERY, _KEY, _TOTALS = "n h l e", "n g s e", "n h l"
_INPUTS = f"{_QUERY}, {_KEY}, {_KEY}"
_split_value = _by_batch_and_head(_value, f"{_INPUTS} -> {_QUERY}")
_split_keep = _by_batch_and_head(_value_and_totals, f"{_INPUTS} -> {_QUERY}, {_TOTALS}")
_split_gradients = _by_batch_and_head(_gradients, f"{_INPUTS}, {_QUERY}, {_TOTALS}, {_QUERY} -> {_INPUTS}")


def _forward(*arrays: Any, settings: Settings) -> Array:
    return _split_value(settings, *arrays[:3])


def _keep(*arrays: Any, settings: Settings) -> Any:
    saved = _split_keep(settings, *arrays[:3])
    return saved[0], saved


def _backward(saved: Any, g: Array, *arrays: Any, settings: Settings) -> Any:
    return *_split_gradients(settings, *arrays[:3], *saved, g), None, None


attention.register("cuda", forward=_forward, keep=_keep, backward=_backward, when=_trains, exportable=False)
attention.register("cuda", forward=_forward, when=_applies, exportable=False)
attention_tiles.register("cuda", attention_tiles.Products((1024, 1024)))
