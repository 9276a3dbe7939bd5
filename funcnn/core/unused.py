"""Telling a parameter that the loss does not use from one whose gradient happens to be zero.

PyTorch gives the first no gradient, and its optimizers leave it alone. `jax.grad` must return an array, so here it
returns negative zeros. They add and scale as zeros do, and no sum of products gives them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Report = Callable[[str], None]


def no_gradient(like: Array) -> Array:
    """What stands for the gradient of a parameter that has none."""
    return -jnp.zeros_like(like)


def is_no_gradient(grad: Array) -> Array:
    """Whether `grad` is `no_gradient`, or a positive multiple of it."""
    return jnp.all((grad == 0) & jnp.signbit(grad))


def marking_unused(params: dict[str, Any], on_use: Report | None = None) -> dict[str, Any]:
    """`params`, such that each one that a differentiated result does not depend on gets `no_gradient`.

    While the backward pass is traced, `on_use` gets the name of each of the others.
    """
    pairs, structure = jax.tree.flatten_with_path(params)
    leaves = [leaf for _, leaf in pairs]
    traced = [
        index
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    if not traced:
        return params
    names = tuple(pairs[index][0][0].key for index in traced)
    for index, leaf in zip(traced, _marked(names, on_use, [leaves[i] for i in traced]), strict=True):
        leaves[index] = leaf
    return jax.tree.unflatten(structure, leaves)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _marked(names: tuple[str, ...], on_use: Report | None, leaves: list[Array]) -> list[Array]:
    return leaves


@partial(_marked.defjvp, symbolic_zeros=True)
def _marked_jvp(names: tuple[str, ...], on_use: Report | None, primals: Any, tangents: Any) -> Any:
    moving = {index: t for index, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
    joined = _join.bind(*moving.values(), names=tuple(names[index] for index in moving), on_use=on_use)
    changed = dict(zip(moving, joined, strict=True))
    return primals[0], [changed.get(index, tangent) for index, tangent in enumerate(tangents[0])]


def _transpose(
    cotangents: Sequence[Any], *_: Any, names: tuple[str, ...], on_use: Report | None
) -> list[Any]:
    for name, cotangent in zip(names, cotangents, strict=True):
        if on_use is not None and not isinstance(cotangent, ad.Zero):
            on_use(name)
    return [-ad.instantiate_zeros(c) if isinstance(c, ad.Zero) else _given(c) for c in cotangents]


def _given(grad: Array) -> Array:
    """A real gradient. That of a single number can be one product, and so a negative zero."""
    return _positive_zero(grad) if jnp.size(grad) == 1 else grad


@jax.custom_jvp
def _positive_zero(grad: Array) -> Array:
    return jnp.where(grad == 0, 0, grad)


_positive_zero.defjvps(lambda tangent, *_: tangent)


# The identity on all tangents at once, so that its transpose runs for the unused ones too.
_join = Primitive("parameter_tangents")
_join.multiple_results = True
_join.def_impl(lambda *tangents, **_: list(tangents))
_join.def_abstract_eval(lambda *tangents, **_: list(tangents))
ad.primitive_jvps[_join] = lambda primals, tangents, **_: (list(primals), list(tangents))
ad.primitive_transposes[_join] = _transpose
batching.primitive_batchers[_join] = lambda tangents, dims, **names: (
    _join.bind(*tangents, **names),
    list(dims),
)
mlir.register_lowering(_join, lambda context, *tangents, **_: list(tangents))
