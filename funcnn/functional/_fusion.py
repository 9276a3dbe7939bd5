"""Identity functions that steer fusion on XLA:CPU, or what a checkpoint keeps. They lower to nothing elsewhere.

XLA copies any chain of cheap operations into each kernel that reads its result, even one that reads every element
nine times. `optimization_barrier` stops that only from jax 0.11.1, and never fixes an array's layout.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from funcnn.functional._primitives import has_typed_axes, lowering

Hint = Callable[[Array], Array] | None


def stored(x: Array) -> Array:
    """`x`, computed once and kept in memory. For use in CPU lowerings."""
    return _stored.bind(x)


def store_value(x: Array) -> Array:
    """The identity. On a CPU, its result is `stored`."""
    return _hint.bind(x, value=stored, gradient=None)


def store_gradient(x: Array) -> Array:
    """The identity. On a CPU, the gradient that comes back through it is `stored`."""
    return _hint.bind(x, value=None, gradient=stored)


def computed_once(x: Array) -> Array:
    """`x`, written to memory for all its readers, and its gradient likewise. It adds no loop or call."""
    return _hint.bind(x, value=_unfused, gradient=_unfused)


def opaque(x: Array) -> Array:
    """`x`, with the steps behind it hidden from the simplifier, which would fold a transpose into a product."""
    return _hint.bind(x, value=lax.optimization_barrier, gradient=lax.optimization_barrier)


def marked(x: Array) -> Array:
    """`x`, as a step that a checkpoint's policy can keep. Unlike `checkpoint_name`, it has a transpose."""
    return _mark.bind(x)


def transposed(x: Array) -> Array:
    """`x.mT` as a kernel of its own. XLA:CPU then moves whole tiles, which is several times faster."""
    return _apart.bind(_apart.bind(x).mT)


def computed_flat(x: Array) -> Array:
    """`x`, computed as a matrix. XLA:CPU does not vectorise a long formula over a kernel's few taps."""
    if x.ndim < 3 or x.shape[-1] >= 16 or math.prod(x.shape[2:]) <= 1 or x.size < 2**12:
        return x
    return _flat.bind(x)


def computed_after(x: Array, floor: Array) -> Array:
    """`x`, which must be at least `floor`, and of its shape. On one CPU device, its readers wait for `floor`."""
    return x if has_typed_axes(x, floor) else _after.bind(x, floor)


def _batch_after(operands: Sequence[Array], dims: Sequence[int | None]) -> tuple[Array, int | None]:
    (x, floor), (dim, other) = operands, dims
    # An `x` that is not mapped must stay so, or its readers would run once for each `floor`.
    if dim is None or other is None:
        return x, dim
    return _after.bind(x, jnp.moveaxis(floor, other, dim)), dim


def _lower_stored(context: mlir.LoweringRuleContext, x: Any) -> Any:
    # On jax 0.10, a loop compiles a kernel of its own and a call does not. But a call adds copies on jax 0.12, and
    # gathers on a mesh. Inside `shard_map`, which may leave some axes to XLA, the context counts no devices.
    alone = getattr(context.module_context.axis_context, "num_devices", None) == 1
    form = _through_call if alone and jax.__version_info__ < (0, 11) else _through_loop
    return mlir.lower_fun(form, multiple_results=False)(context, x)


def _through_call(x: Array) -> Array:
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(x), inlineable=False)


def _through_loop(x: Array) -> Array:
    """The loop never runs. Its state is not a tuple, whose parts XLA would copy."""
    return lax.while_loop(lambda _: lax.optimization_barrier(np.False_), lax.optimization_barrier, x)


def _stored_flat(x: Array) -> Array:
    return stored(lax.collapse(x, 1)).reshape(x.shape)


def _unfused(x: Array) -> Array:
    if jax.__version_info__ >= (0, 11, 1):
        return lax.optimization_barrier(x)
    # XLA:CPU never repeats a division, and LLVM then drops this one. Behind a barrier of their own, the ones would
    # be hoisted out of a loop.
    return lax.div(*lax.optimization_barrier((x, jnp.ones_like(x))))


def _unchanged(x: Any, **hints: Hint) -> Any:
    return x


def _on_cpu(x: Array, *, value: Hint, gradient: Hint) -> Array:
    return x if value is None else value(x)


def _identity(name: str, on_cpu: Callable[..., Any], transpose: Callable[..., list[Array]]) -> Primitive:
    new = Primitive(name)
    new.def_impl(_unchanged)
    new.def_abstract_eval(_unchanged)
    ad.deflinear2(new, transpose)
    batching.defvectorized(new)
    mlir.register_lowering(new, lambda context, x, **hints: [x])
    mlir.register_lowering(new, on_cpu, platform="cpu")
    return new


_hint: Primitive = _identity(
    "funcnn_hint",
    mlir.lower_fun(_on_cpu, multiple_results=False),
    lambda g, _, value, gradient: [_hint.bind(g, value=gradient, gradient=value)],
)
_stored = _identity("funcnn_stored", _lower_stored, lambda g, _: [g])
_mark = _identity("funcnn_mark", lambda context, x: [x], lambda g, _: [g])
_flat = _identity("funcnn_flat", lowering(_stored_flat, _unchanged), lambda g, _: [g])
_apart: Primitive = _identity(
    "funcnn_apart",
    lowering(stored, lambda x: _unfused(lax.optimization_barrier(x))),
    lambda g, _: [_apart.bind(g)],
)

_after = Primitive("funcnn_after")
_after.def_impl(lambda x, floor: x)
_after.def_abstract_eval(lambda x, floor: x)
ad.defjvp(_after, lambda tangent, x, floor: tangent, None)
batching.primitive_batchers[_after] = _batch_after
mlir.register_lowering(_after, lambda context, x, floor: [x])
mlir.register_lowering(_after, lowering(jnp.maximum, lambda x, floor: x), platform="cpu")
