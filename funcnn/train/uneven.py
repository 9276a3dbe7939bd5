"""Keeping rows split where the devices do not divide them.

XLA splits such rows unevenly through most operations, but gathers them all on each device for a reshape that merges
them with the next dimension, as `logits.reshape(-1, classes)` does. Padded, reshaped and cut again, they stay split.
This changes no value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from funcnn.core.split import Split
from funcnn.train.traces import shape_of

T = TypeVar("T")


def keeping_rows_split(
    function: Callable[[], T], split: Split | None, batch: Any, microbatches: int = 1
) -> T:
    """`function()`, which is being traced and runs the model on `batch`, in this many microbatches."""
    rows, ways = (0, 1) if split is None else (split.fitted(batch).size, split.ways)
    sizes = {size for size in (rows // microbatches, -(-rows // microbatches)) if size > 1 and size % ways}
    if not sizes:
        return function()
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = jax.core.eval_jaxpr(_rewritten(closed.jaxpr, sizes, ways), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewritten(value: Any, sizes: set[int], ways: int) -> Any:
    """A jaxpr, or a parameter of an equation that may hold some."""
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_equation(eqn, sizes, ways) for eqn in value.eqns])
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr, sizes, ways))
    return tuple(_rewritten(each, sizes, ways) for each in value) if type(value) is tuple else value


def _equation(eqn: JaxprEqn, sizes: set[int], ways: int) -> JaxprEqn:
    if eqn.primitive.name != "reshape":
        # These hold the code of one device.
        if eqn.primitive.name in ("shard_map", "funcnn_kernel", "custom_partitioning"):
            return eqn
        return eqn.replace(params={name: _rewritten(each, sizes, ways) for name, each in eqn.params.items()})
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    rows, merged = sorted((*old, 0)[:1] + (*new, 0)[:1])
    is_number = jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.number)  # type: ignore[attr-defined]
    if rows not in sizes or merged == rows or merged % rows or eqn.params["dimensions"] or not is_number:
        return eqn
    (call,) = jax.make_jaxpr(jax.jit(partial(_reshaped, new, rows, -rows % ways)))(eqn.invars[0].aval).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def _reshaped(shape: tuple[int, ...], rows: int, spare: int, x: Array) -> Array:
    padded = jnp.pad(x, [(0, len(x) // rows * spare)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(shape[0] // rows * (rows + spare), *shape[1:])[: shape[0]]
