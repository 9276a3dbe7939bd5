"""Splash attention, JAX's Pallas kernel, for causal masks, windows, padding, packed documents and soft caps."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.kernels import attention_fused as fused
from funcnn.kernels import attention_tiles as tiles
from funcnn.ops.attention_masks import Masks, Settings, filled

# A block of queries or keys is a multiple of the lanes, and at most this large.
_LANES, _BLOCK = 128, 512
# Larger heads may not fit a core's memory in blocks of that size.
_LARGEST_HEAD = 256
# The kernel gives a hidden key a score below this.
_HIDDEN = -1e38


@cache
def available() -> bool:
    """Whether there is a TPU. Forms are traced on every platform, and this one works through its whole mask then."""
    return jax.default_backend() == "tpu"


def _applies(settings: Settings, q: Any, k: Any, _: Any, masks: Masks) -> bool:
    fits = q.dtype == jnp.bfloat16 and min(q.shape[2], k.shape[2]) >= _LANES and q.shape[3] <= _LARGEST_HEAD
    # Queries past the last key could leave the kernel a block without any key.
    fits = fits and (settings.window is None or q.shape[2] <= k.shape[2])
    # The kernel's results do not say that they vary over the axes of a `shard_map`.
    fits = fits and not jax.typeof(q).manual_axis_type.varying
    # Its ids are the same for all heads.
    fits = fits and all(ids is None or ids.shape[1] == 1 for ids in (masks.query_ids, masks.key_ids))
    return fits and masks.offset is None and fused.is_padding(masks.mask) and available()


def _block(length: int) -> int:
    return -(-length // (_LANES * -(-length // _BLOCK))) * _LANES


def _ids(masks: Masks, rows: int, length: int, keys: int) -> tuple[Array, Array]:
    """Ids of `(rows, length)` and `(rows, keys)` that are equal where a query sees a key, and never 0 for a query."""
    of_queries, of_keys = jnp.ones((rows, length), jnp.int32), jnp.ones((rows, keys), jnp.int32)
    if masks.query_ids is not None and masks.key_ids is not None:
        # Any value may be in use, so each id gives way to its rank among those of the queries.
        known = jnp.sort(masks.query_ids.ravel())
        rank = jnp.searchsorted(known, masks.key_ids, method="sort")
        of_keys *= jnp.where(known[rank] == masks.key_ids, rank + 1, 0)[:, 0, 0]
        of_queries *= jnp.searchsorted(known, masks.query_ids, method="sort")[:, 0, :, 0] + 1
    return of_queries, of_keys if masks.mask is None else jnp.where(masks.mask[:, 0, 0], of_keys, 0)


def _prepared(settings: Settings, q: Array, k: Array, v: Array, masks: Masks) -> tuple[Any, ...]:
    """The kernel, and its scaled queries, keys and values in whole blocks."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import.

    rows, columns = _block(q.shape[2]), _block(k.shape[2])
    ids = None
    if jax.tree.leaves(masks) or k.shape[2] % columns:
        of_queries, of_keys = _ids(masks, len(q), q.shape[2], k.shape[2])
        ids = splash.SegmentIds(filled(of_queries, rows, 1), filled(of_keys, columns, 1))
    q, k, v = filled(_scaled(q, settings), rows), filled(k, columns), filled(v, columns)
    shape = q.shape[2], k.shape[2]
    mask: Any = splash.CausalMask(shape) if settings.causal else splash.FullMask(shape)
    if settings.window is not None:
        mask = splash.LocalMask(
            shape, (settings.window - 1, 0 if settings.causal else settings.window - 1), 0
        )
    kernel: Callable[..., Any] = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * q.shape[1]),
        block_sizes=splash.BlockSizes(
            rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
        ),
        attn_logits_soft_cap=settings.softcap,
    )
    return lambda *arrays: jax.vmap(kernel)(*arrays, ids), q, k, v


def _scaled(x: Array, settings: Settings) -> Array:
    return (x.astype(jnp.float32) * settings.scale).astype(x.dtype)


def _value(settings: Settings, q: Array, k: Array, v: Array, masks: Masks) -> tuple[Array, Array]:
    y, totals = (x[:, :, : q.shape[2]] for x in fused.with_totals(*_prepared(settings, q, k, v, masks)))
    # A query that sees no key would get the mean of some values. With a total of 0, its weights are 0 backward.
    blind = totals < _HIDDEN
    return jnp.where(blind, 0, y), jnp.where(blind, 0, totals)


def _gradients(
    settings: Settings, q: Array, k: Array, v: Array, masks: Masks, *given: Array
) -> tuple[Array, ...]:
    padded = (filled(x, _block(q.shape[2])) for x in given)
    g_q, g_k, g_v = fused.pulled_back(*_prepared(settings, q, k, v, masks), *padded)
    return _scaled(g_q, settings)[:, :, : q.shape[2]], g_k[:, :, : k.shape[2]], g_v[:, :, : k.shape[2]]


fused.register("tpu", _value, _gradients, _applies, multiple=64)
tiles.register("tpu", tiles.Products((1024, 1024)))
