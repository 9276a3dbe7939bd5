"""The model's compiled steps in `generate`, on the devices that hold the parameters."""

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
# For each array of a cache, the dimension in which its rows follow their beams. None where they need not.
Axes = tuple[int | None, ...]


def compiled_steps(model: Module, params: Any, rows: int, beams: int = 1) -> Steps:
    """`prefill(params, state, ids, mask, length, opening)` and `decode(params, state, tokens, cache, parents, axes)`.

    Each of the `rows` stands for `beams` neighbours in the arrays. `parents` is `(rows, beams)`: which of those each
    token continues.
    """
    places = map(sharding_of, jax.tree.leaves(params))
    mesh = next((at.mesh for at in places if isinstance(at, NamedSharding) and at.num_devices > 1), None)
    if mesh is None:
        return _compiled(model, None, 1)
    split = Split.on(mesh, roles_of(model))
    # Gathering every weight for each token would gain a single prompt nothing.
    return _compiled(model, split if rows > 1 else split._replace(batch=()), beams)


@functools.lru_cache(maxsize=16)
def _compiled(model: Module, split: Split | None, beams: int) -> Steps:
    def call(method: str, params: Any, state: Any, arrays: list[Array], arguments: Callable[..., Any]) -> Any:
        if split is None:
            return model.apply(params, *arguments(*arrays), state=state, method=method)
        rows = len(arrays[0])
        # A prompt's beams share a device, so that no cache moves between devices.
        arrays = jax.tree.map(functools.partial(_filled, split.ways * beams), arrays)
        with splitting(split.fitted(arrays)):
            arrays = jax.tree.map(keep_batch_split, arrays)
            logits, cache = model.apply(params, *arguments(*arrays), state=state, method=method)
        return logits[:rows], cache

    def prefill(params: Any, state: Any, ids: Array, mask: Array, length: int, opening: Array | None) -> Any:
        arrays = [ids, mask] if opening is None else [ids, mask, opening]
        return call("prefill", params, state, arrays, lambda ids, mask, *more: (ids, mask, length, *more))

    def decode(
        params: Any, state: Any, tokens: Array, cache: Any, parents: Array | None = None, axes: Axes = ()
    ) -> Any:
        if parents is not None:
            leaves, tree = jax.tree.flatten(cache)
            order = _filled(split.ways if split else 1, parents)
            cache = jax.tree.unflatten(
                tree, [_following(order, *pair) for pair in zip(leaves, axes, strict=True)]
            )
        return call("decode", params, state, [tokens], lambda tokens: (tokens, cache))

    # Every process reads every row's token.
    jit = functools.partial(
        jax.jit, out_shardings=(split and NamedSharding(split.mesh, PartitionSpec()), None)
    )
    return jit(prefill, static_argnames="length"), jit(
        decode, static_argnames="axes", donate_argnames="cache"
    )


def _filled(ways: int, array: Array) -> Array:
    """`array`, with its last row repeated until the rows divide."""
    extra = -len(array) % ways
    return jnp.concatenate([array, jnp.repeat(array[-1:], extra, axis=0)]) if extra else array


def _following(parents: Array, array: Array, axis: int | None) -> Array:
    """`array`, with each beam's row replaced by its parent's."""
    if axis is None:
        return array
    grouped = array.reshape(*array.shape[:axis], *parents.shape, *array.shape[axis + 1 :])
    take = functools.partial(jnp.take, axis=axis, mode="clip")
    return jax.vmap(take, (axis, 0), axis)(grouped, parents).reshape(array.shape)


def row_axes(
    model: Module, params: Any, state: Any, inputs: tuple[Any, ...], length: int, cache: Any
) -> Axes:
    """Where a cache from `prefill` of these `inputs` has its rows. Only a trace with fewer can tell."""
    shapes = tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(cache))
    leaves, tree = jax.tree.flatten((params, state, inputs))
    types = tuple(jax.ShapeDtypeStruct(jnp.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)
    return _row_axes(model, tree, types, length, shapes)


@functools.lru_cache(maxsize=64)
def _row_axes(model: Module, tree: Any, types: Any, length: int, shapes: tuple[tuple[int, ...], ...]) -> Axes:
    axes: list[int | None] = []

    def single_row(params: Any, state: Any, inputs: tuple[Any, ...]) -> None:
        ids, mask, *opening = jax.tree.map(lambda array: array[:1], inputs)
        _, cache = model.apply(params, ids, mask, length, *opening, state=state, method="prefill")
        leaves = jax.tree.leaves(cache)
        _, later = model.apply(params, jnp.zeros(1, jnp.int32), cache, state=state, method="decode")
        for shape, one, after in zip(shapes, leaves, jax.tree.leaves(later), strict=True):
            grown = [dim for dim, size in enumerate(jnp.shape(one)) if size != shape[dim]]
            # What `decode` only hands on, such as an encoder's keys, is the same for all of a prompt's beams.
            if not grown or after is one:
                axes.append(None)
            elif len(grown) == 1 and one.shape[grown[0]] == 1:
                axes.append(grown[0])
            else:
                raise NotImplementedError(
                    "a beam search needs the rows in one dimension of their own in each array of the cache, "
                    f"and for a single row one has the shape {one.shape}."
                )

    jax.eval_shape(single_row, *tree.unflatten(types))
    return tuple(axes)
