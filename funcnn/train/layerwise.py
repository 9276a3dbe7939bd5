"""Updating the low-memory weights of a `Scan` one layer at a time.

To encode an array, its largest element must be known first, so XLA holds it in float32. For a stack that is every
layer's weight and both moments, which is more than the encoding saves. So the step is traced, and the operations that
treat each layer alone move into a loop. Any optimizer works, with a global norm too, and the values stay the same.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import DropVar, JaxprEqn, Literal, Var

from funcnn.core import Module
from funcnn.core.forms import Shape
from funcnn.core.slots import slots
from funcnn.fp8.rounding import E4M3, E5M2
from funcnn.fp8.tensor import is_scaled
from funcnn.train.traces import Trace, shape_of

# An operation that is missing here runs on the whole stack, which costs memory and changes no value.
_ELEMENTWISE = frozenset(
    """abs add add_any and bitcast_convert_type clamp convert_element_type copy div eq exp floor ge gt integer_pow
    is_finite le log lt max min mul ne neg not or pow rsqrt select_n sharding_constraint shift_left
    shift_right_logical sign sqrt square stop_gradient sub xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")


def scaled_stacks(model: Module, tree: Any) -> set[Shape]:
    """The shapes of the `ScalingTensor`s in `tree` that hold several layers of the model."""
    stacked = {slot.shape for slot in slots(model).values() if slot.stack and slot.stack[0] > 1}
    return {leaf.shape for leaf in jax.tree.leaves(tree, is_leaf=is_scaled) if is_scaled(leaf)} & stacked


def by_layers(
    function: Callable[[Any], tuple[Any, Any]], old: Any, stacks: Collection[Shape]
) -> tuple[Any, Any]:
    """`function(old) -> (new, anything)`, where each new array of a shape in `stacks` overwrites the old by layers."""
    if not stacks:
        return function(old)
    trace = _Inlined(lambda old, *_: function(old), (old,), None, ())
    leaves = jax.tree.leaves(old)
    values: dict[Var, Any] = trace.consts | dict(zip(trace.jaxpr.invars, leaves, strict=True))
    # Everything is first traced on whole stacks. What the loops replace is then unused, and is never compiled.
    waiting: list[JaxprEqn] = []
    for eqn in trace.behind(trace.outputs, values, effects=True)[0]:
        if (
            eqn.primitive.name in _REDUCTIONS
            and shape_of(eqn.invars[0]) in stacks
            and 0 in eqn.params["axes"]
        ):
            values |= _evaluated(trace, waiting, values)
            values[eqn.outvars[0]], waiting = _reduced(trace, eqn, values), []
        else:
            waiting.append(eqn)
    values |= _evaluated(trace, waiting, values)
    results = [_read(atom, values) for atom in trace.outputs]

    for count in sorted({shape[0] for shape in stacks}):
        # A scale has the leading dimensions of its stack.
        shapes = {shape[:end] for shape in stacks if shape[0] == count for end in range(1, len(shape) + 1)}
        chosen = [index for index, leaf in enumerate(leaves) if jnp.shape(leaf) in shapes]
        pairs = {trace.jaxpr.invars[index]: trace.outputs[index] for index in chosen}
        write = partial(_overwritten, trace, values, pairs)
        new = lax.fori_loop(0, count, write, [_bits(leaves[index]) for index in chosen])
        for index, array in zip(chosen, new, strict=True):
            results[index] = array.view(results[index].dtype)
    return jax.tree.unflatten(jax.tree.structure(trace.results), results)


class _Inlined(Trace):
    calls: ClassVar = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def _read(atom: Any, values: dict[Var, Any]) -> Any:
    return jnp.asarray(atom.val, cast(Any, atom.aval).dtype) if isinstance(atom, Literal) else values[atom]


def _evaluated(trace: Trace, eqns: list[JaxprEqn], values: dict[Var, Any]) -> dict[Var, Any]:
    """All results of consecutive equations."""
    made = [var for eqn in eqns for var in eqn.outvars if not isinstance(var, DropVar)]
    part = trace.jaxpr.replace(constvars=[], invars=list(values), eqns=eqns, outvars=made)
    return dict(zip(made, jax.core.eval_jaxpr(part, [], *values.values()), strict=True))


def _reduced(trace: Trace, eqn: JaxprEqn, values: dict[Var, Any]) -> Array:
    """A reduction over a whole stack, as that of its layers' results."""

    def of_layer(index: Array) -> Array:
        return eqn.primitive.bind(_layer(trace, values, index, {}, eqn.invars[0]), **eqn.params)

    parts = lax.map(of_layer, jnp.arange(shape_of(eqn.invars[0])[0]))
    return eqn.primitive.bind(parts, **{**eqn.params, "axes": (0,)})


def _overwritten(
    trace: Trace, values: dict[Var, Any], pairs: dict[Any, Any], index: Array, arrays: list[Array]
) -> list[Array]:
    """`arrays`, the inputs in `pairs`, with one layer of their outputs."""
    known = {var: _slice(array, index).view(var.aval.dtype) for var, array in zip(pairs, arrays, strict=True)}
    layers = [_bits(_layer(trace, values, index, known, atom)) for atom in pairs.values()]
    # Without the barrier XLA reads one old stack while it writes another, and so has to copy it.
    updates = zip(arrays, lax.optimization_barrier(layers), strict=True)
    return [lax.dynamic_update_slice_in_dim(array, layer, index, 0) for array, layer in updates]


def _bits(x: Array) -> Array:
    """XLA:CPU widens all of a bfloat16 or float8 array to read or write a slice of it."""
    return x.view(f"uint{8 * x.itemsize}") if x.dtype in (jnp.bfloat16, E4M3, E5M2) else x


def _slice(x: Array, index: Array) -> Array:
    return lax.dynamic_slice_in_dim(_bits(x), index, 1).view(x.dtype)


def _layer(trace: Trace, values: dict[Var, Any], index: Array, known: dict[Any, Array], atom: Any) -> Array:
    """`atom[index : index + 1]`, from that layer of its operands if it needs no other."""
    if isinstance(atom, Literal):
        return _slice(_read(atom, values), index)
    if atom in known:
        return known[atom]
    eqn, (count, *rest) = trace.makers.get(atom), shape_of(atom)
    changes = None if eqn is None else _for_one_layer(eqn, (1, *rest))
    if eqn is None or changes is None:
        known[atom] = _slice(values[atom], index)
        return known[atom]
    aligned = tuple(eqn.params.get("broadcast_dimensions", (0,)))[:1] == (0,)
    operands = [
        _layer(trace, values, index, known, one)
        if aligned and shape_of(one)[:1] == (count,)
        else _read(one, values)
        for one in eqn.invars
    ]
    known[atom] = eqn.primitive.bind(*operands, **eqn.params | changes)
    if eqn.primitive.name == "iota" and eqn.params["dimension"] == 0:
        known[atom] += index.astype(known[atom].dtype)
    return known[atom]


def _for_one_layer(eqn: JaxprEqn, shape: Shape) -> dict[str, Any] | None:
    """The parameters with which an equation gives one layer, of `shape`. None if it mixes layers."""
    name, sharding = eqn.primitive.name, eqn.params.get("sharding")
    if any(tuple(getattr(sharding, "spec", ()))[:1]):
        return None  # The layers are on different devices.
    if name in _REDUCTIONS:
        return None if 0 in eqn.params["axes"] else {}
    if name in ("broadcast_in_dim", "iota"):
        return {"shape": shape}
    same_layers = shape_of(eqn.invars[0])[:1] == shape_of(eqn.outvars[0])[:1] if eqn.invars else False
    if name == "reshape" and same_layers and eqn.params["dimensions"] is None:
        return {"new_sizes": shape}
    return {} if name in _ELEMENTWISE else None
