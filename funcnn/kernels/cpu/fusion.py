"""Identity functions that steer fusion on XLA:CPU, for use inside its forms.

XLA copies any chain of cheap operations into each kernel that reads its result, even one that reads every element
nine times. `optimization_barrier` stops that only in newer versions, and never fixes an array's layout.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from funcnn.kernels import compat
from funcnn.ops.dispatch import on_one_device

Hint = Callable[[Array], Array] | None


def stored(x: Array) -> Array:
    """`x`, computed once and kept in memory, with its axes in this order."""
    return _hint.bind(x, value=_through_loop, gradient=None)


def store_gradient(x: Array) -> Array:
    """The identity. The gradient that comes back through it is `stored`."""
    return _hint.bind(x, value=None, gradient=_through_loop)


def computed_once(x: Array) -> Array:
    """`x`, written to memory for all its readers, and its gradient likewise. It adds no loop."""
    return _hint.bind(x, value=_unfused, gradient=_unfused)


def opaque(x: Array) -> Array:
    """`x`, with the steps behind it hidden from the simplifier, which would fold a transpose into a product."""
    return _hint.bind(x, value=lax.optimization_barrier, gradient=lax.optimization_barrier)


def transposed(x: Array) -> Array:
    """`x.mT` as a kernel of its own. XLA:CPU then moves whole tiles, which is several times faster."""

    def apart(x: Array) -> Array:
        return store_gradient(stored(x)) if on_one_device() else computed_once(opaque(x))

    return apart(apart(x).mT)


def _through_loop(x: Array) -> Array:
    """The loop never runs. Its state is not a tuple, whose parts XLA would copy."""
    return lax.while_loop(lambda _: lax.optimization_barrier(np.False_), lax.optimization_barrier, x)


def _unfused(x: Array) -> Array:
    if compat.BARRIER_STOPS_FUSION:
        return lax.optimization_barrier(x)
    # XLA:CPU never repeats a division, and LLVM then drops this one. Behind a barrier of their own, the ones would
    # be hoisted out of a loop.
    return lax.div(*lax.optimization_barrier((x, jnp.ones_like(x))))


_hint = Primitive("funcnn_hint")
_hint.def_impl(lambda x, **hints: x)
_hint.def_abstract_eval(lambda x, **hints: x)
ad.deflinear2(_hint, lambda g, _, value, gradient: [_hint.bind(g, value=gradient, gradient=value)])
batching.defvectorized(_hint)
mlir.register_lowering(_hint, mlir.lower_fun(lambda x, value, gradient: value(x) if value else x, False))
