"""What the fused attention kernels of accelerators share. They take `(N, heads, L, E)` arrays.

XLA cannot split a library's kernel, and a trace cannot see how its arrays will be split. So each pass has a partitioner
of its own, which gives every device whole sequences of some rows and heads, and moves the arrays if need be.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from funcnn.core.placement import mesh_of
from funcnn.ops.attention import attention
from funcnn.ops.attention_masks import Masks, Settings, filled

Function = Callable[..., Any]


def register(platform: str, value: Function, gradients: Function, when: Function, multiple: int) -> None:
    """Gives a platform a fused form, for attention without dropout whose mask is boolean.

    Args:
        platform: `"cuda"` or `"tpu"`.
        value: From `(settings, q, k, v, masks)` to the output and the logarithms of the softmaxes' divisors,
            `(N, heads, L, 1)`. The masks have four dimensions too.
        gradients: From those arguments, those results and a cotangent to the gradients of `q`, `k` and `v`.
        when: Whether the kernel takes the arguments of `value`.
        multiple: Heads are padded with zeros to one size, which is a multiple of this.
    """
    split_value, split_gradients = _by_batch_and_head(value), _by_batch_and_head(gradients)

    def operands(q: Array, k: Array, v: Array, masks: Masks) -> tuple[Any, ...]:
        size = -(-max(q.shape[3], v.shape[3]) // multiple) * multiple
        return *(filled(x, size, 3) for x in (q, k, v)), jax.tree.map(
            partial(lax.broadcast_to_rank, rank=4), masks
        )

    def keep(q: Array, k: Array, v: Array, masks: Masks, _: None, *, settings: Settings) -> Any:
        saved = split_value(settings, *operands(q, k, v, masks))
        return saved[0][..., : v.shape[3]], saved

    def backward(saved: Any, g: Array, *arrays: Any, settings: Settings) -> Any:
        padded = split_gradients(settings, *operands(*arrays[:4]), *saved, filled(g, saved[0].shape[3], 3))
        return *(g[..., : x.shape[3]] for g, x in zip(padded, arrays, strict=False)), None, None

    def takes(q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, *, settings: Settings) -> bool:
        if q.dtype not in (jnp.float16, jnp.bfloat16) or rng is not None or masks.bias is not None:
            return False
        if not all(x.ndim == 4 and isinstance(x.size, int) and x.size for x in (q, k, v)):
            return False
        # The partitioner cannot run inside a `shard_map` that leaves some axes to XLA.
        if mesh_of(q).manual_axes and not mesh_of(q).are_all_axes_manual:
            return False
        fits = k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0
        return fits and when(settings, *jax.eval_shape(operands, q, k, v, masks))

    def forward(*arrays: Any, settings: Settings) -> Array:
        return keep(*arrays, settings=settings)[0]

    attention.register(platform, forward=forward, keep=keep, backward=backward, when=takes, exportable=False)


def with_totals(kernel: Function, *arrays: Array) -> tuple[Array, Array]:
    """The output, and the logarithms of the softmaxes' divisors: all that a kernel saves in float32."""
    y, pullback = jax.vjp(kernel, *arrays)
    (totals,) = (x for x in jax.tree.leaves(pullback) if x.dtype == jnp.float32)
    return y, totals[..., None]


def pulled_back(kernel: Function, q: Array, k: Array, v: Array, y: Array, totals: Array, g: Array) -> Any:
    """The gradients, given what `with_totals` returned."""
    # JAX offers a backward kernel only in a pullback. With the saved arrays put in, its forward pass goes unread.
    unread, pullback = jax.vjp(kernel, q, k, v)
    if not any(x is unread for x in jax.tree.leaves(pullback)):
        # A tile's gradient would be taken with its own output in place of the whole row's.
        raise NotImplementedError(
            "this JAX keeps a fused attention's output out of reach. Use fn.reference_kernels()."
        )
    return jax.tree.map(
        lambda x: y if x is unread else totals[..., 0] if x.dtype == jnp.float32 else x, pullback
    )(g)


def is_padding(mask: Array | None) -> bool:
    """Whether a mask of four dimensions hides the same keys from all of a row's queries and heads."""
    return mask is None or mask.shape[1:3] == (1, 1)


def _axes(mesh: Mesh, q: Any, k: Any) -> tuple[list[str], list[str]]:
    """The mesh axes that split the query's batch and its heads, and that divide the key's too."""
    parts = q.sharding.devices_indices_map(q.shape)
    axes: tuple[list[str], list[str]] = [], []
    starts = {}
    for index, name in enumerate(mesh.axis_names):
        line = np.moveaxis(mesh.devices, index, -1).reshape(-1, mesh.shape[name])[0]
        for dim, names in enumerate(axes):
            ways = len(line) * math.prod(mesh.shape[other] for other in names)
            if parts[line[0]][dim] != parts[line[-1]][dim] and k.shape[dim] % ways == 0:
                names.append(name)
                starts[name] = parts[line[1]][dim].start
                break
    # The axis whose next device is furthest along the dimension is the major one.
    for names in axes:
        names.sort(key=starts.__getitem__, reverse=True)
    return axes


def _placements(mesh: Mesh, operands: Any, arrays: Any) -> Any:
    axes = _axes(mesh, *operands[:2])

    def place(x: Any) -> NamedSharding:
        dims = zip(axes, x.shape, strict=False)
        return NamedSharding(
            mesh, PartitionSpec(*(tuple(names) if size > 1 else None for names, size in dims))
        )

    return jax.tree.map(place, arrays)


def _rule(_: Settings, __: Mesh, operands: Any, results: Any) -> str:
    """Tells XLA that all arrays have the same rows, and that those with equally many heads have the same heads."""
    others = (f"x{index}" for index in itertools.count())

    def factors(x: Any) -> str:
        shared = (
            f"{name}{size}" if size > 1 else next(others) for name, size in zip("nh", x.shape, strict=False)
        )
        return " ".join([*shared, next(others), next(others)])

    return " -> ".join(", ".join(map(factors, side)) for side in (operands, results))


def _by_batch_and_head(function: Function) -> Function:
    """`function(settings, q, k, ...)` on each device's part."""
    # The `jit` holds the kernel's constants, which `custom_partitioning` refuses.
    jitted = jax.jit(function, static_argnums=0)

    def result_placement(settings: Settings, mesh: Mesh, operands: Any, results: Any) -> Any:
        return _placements(mesh, operands, results)

    def partition(settings: Settings, mesh: Mesh, operands: Any, results: Any) -> Any:
        return mesh, partial(jitted, settings), *_placements(mesh, operands, (results, operands))

    partitioned = custom_partitioning(
        lambda settings, *arrays: jitted(settings, *arrays), static_argnums=(0,)
    )
    # Decoding fails for heads that are split over only a part of a mesh axis.
    partitioned.def_partition(partition, result_placement, decode_shardings=False, sharding_rule=_rule)
    return partitioned
