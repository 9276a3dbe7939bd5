"""The two compiled steps of `generate`, on the devices that hold the parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from funcnn.core import Module
from funcnn.core.node import roles_of
from funcnn.core.placement import sharding_of
from funcnn.core.split import Split, keep_batch_split, splitting

Steps = tuple[Callable[..., Any], Callable[..., Any]]


def compiled_steps(model: Module, params: Any, rows: int) -> Steps:
    """`prefill(params, state, ids, mask, length, opening)` and `decode(params, state, tokens, cache)`."""
    places = map(sharding_of, jax.tree.leaves(params))
    mesh = next((at.mesh for at in places if isinstance(at, NamedSharding) and at.num_devices > 1), None)
    if mesh is None:
        return _compiled(model, None)
    split = Split.on(mesh, roles_of(model))
    # Gathering every weight for each token would gain a single prompt nothing.
    return _compiled(model, split if rows > 1 else split._replace(batch=()))


@functools.lru_cache(maxsize=16)
def _compiled(model: Module, split: Split | None) -> Steps:
    def call(method: str, params: Any, state: Any, arrays: list[Array], arguments: Callable[..., Any]) -> Any:
        if split is None:
            return model.apply(params, *arguments(*arrays), state=state, method=method)
        rows = len(arrays[0])
        arrays = jax.tree.map(functools.partial(_filled, split.ways), arrays)
        with splitting(split.fitted(arrays)):
            arrays = jax.tree.map(keep_batch_split, arrays)
            logits, cache = model.apply(params, *arguments(*arrays), state=state, method=method)
        return logits[:rows], cache

    def prefill(params: Any, state: Any, ids: Array, mask: Array, length: int, opening: Array | None) -> Any:
        arrays = [ids, mask] if opening is None else [ids, mask, opening]
        return call("prefill", params, state, arrays, lambda ids, mask, *more: (ids, mask, length, *more))

    def decode(params: Any, state: Any, tokens: Array, cache: Any) -> Any:
        return call("decode", params, state, [tokens], lambda tokens: (tokens, cache))

    # Every process reads every row's token.
    jit = functools.partial(
        jax.jit, out_shardings=(split and NamedSharding(split.mesh, PartitionSpec()), None)
    )
    return jit(prefill, static_argnames="length"), jit(decode, donate_argnames="cache")


def _filled(ways: int, array: Array) -> Array:
    """`array`, with its last row repeated until the rows divide."""
    extra = -len(array) % ways
    return jnp.concatenate([array, jnp.repeat(array[-1:], extra, axis=0)]) if extra else array
