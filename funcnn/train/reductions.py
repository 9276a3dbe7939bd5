"""Cutting a loss function where it sums over the batch, so that microbatches give the whole batch's result.

The mean of `total / count` over microbatches is not the whole batch's `total / count`. So the function is traced for
a microbatch and for the whole batch, and a value that has another shape in the second trace has rows. Each microbatch
gives the sums over its rows. What follows those sums runs once, on their totals, as the whole batch's trace has it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var

from funcnn.core.precision import accumulator

# From one value for each microbatch, stacked, to the whole batch's.
Merge = Callable[[Array], Array]

_SUMS = ("reduce_sum", "dot_general")
_EXTREMES = {"reduce_max": jnp.max, "reduce_min": jnp.min, "reduce_or": jnp.any, "reduce_and": jnp.all}
_LINEAR = ("add", "add_any", "sub", "neg", "convert_element_type")


class _Cut(NamedTuple):
    """A value that each microbatch gives, and the value of the whole batch's trace that it becomes."""

    micro: Any
    whole: Var
    merge: Merge


class _Trace:
    """`function(*args)`, with the equation that makes each value and the values that depend on the arguments."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        closed, self.results = jax.make_jaxpr(function, return_shape=True)(*args)
        self.jaxpr = closed.jaxpr
        self.consts = dict(zip(self.jaxpr.constvars, closed.consts, strict=True))
        self.eqns: list[JaxprEqn] = []
        self.outputs = self._inline(self.jaxpr, {var: var for var in [*self.consts, *self.jaxpr.invars]})
        self.makers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        batch = self.jaxpr.invars[len(jax.tree.leaves(args[:-1])) :]
        self.from_rows = self._downstream(var for var in batch if var.aval.shape)
        self.from_arguments = self._downstream(self.jaxpr.invars)

    def _inline(self, jaxpr: Jaxpr, names: dict[Var, Any]) -> list[Any]:
        """Adds the equations of `jaxpr`, and of each jitted function in it that returns a scalar."""

        def read(atoms: Iterable[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "jit" and any(not _shape(var) for var in eqn.outvars):
                inner = eqn.params["jaxpr"]
                consts = [Var(var.aval) for var in inner.jaxpr.constvars]
                self.consts |= zip(consts, inner.consts, strict=True)
                given = zip(
                    [*inner.jaxpr.constvars, *inner.jaxpr.invars], consts + read(eqn.invars), strict=True
                )
                results = self._inline(inner.jaxpr, dict(given))
            else:
                results = [var if isinstance(var, DropVar) else Var(var.aval) for var in eqn.outvars]
                self.eqns.append(eqn.replace(invars=read(eqn.invars), outvars=results))
            names |= zip(eqn.outvars, results, strict=True)
        return read(jaxpr.outvars)

    def _downstream(self, sources: Iterable[Var]) -> set[Var]:
        reached = set(sources)
        for eqn in self.eqns:
            if any(isinstance(atom, Var) and atom in reached for atom in eqn.invars):
                reached.update(eqn.outvars)
        return reached

    def run(
        self, inputs: Sequence[Var], eqns: list[JaxprEqn], outputs: list[Any], values: Any
    ) -> list[Array]:
        """Evaluates part of the trace."""
        part = self.jaxpr.replace(
            constvars=list(self.consts), invars=list(inputs), eqns=eqns, outvars=outputs
        )
        return jax.core.eval_jaxpr(part, list(self.consts.values()), *values)


class Reductions:
    """`function(*args, batch) -> (metrics, rest)`, as `parts` for each microbatch and `finish` for them all.

    A value that comes from the rows in any other way than by a sum or an extreme, as a median does, is averaged
    over the microbatches if it is floating point, and is otherwise added up.

    Args:
        function: Its metrics are a dict with a `"loss"`.
        args: Its arguments before the batch.
        micro: One microbatch.
        whole: The whole batch.
        shares: The weight of each microbatch in an average.
        average_loss: Whether the loss is averaged by `shares`, however it was computed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        micro: Any,
        whole: Any,
        shares: Array,
        average_loss: bool,
    ) -> None:
        self._micro, self._whole = (_Trace(function, (*args, batch)) for batch in (micro, whole))
        self._shares = shares
        self._metrics, self._rest = map(jax.tree.structure, self._micro.results)
        if jax.tree.structure(self._whole.results[0]) != self._metrics:
            raise ValueError("accumulate needs the same metrics for a microbatch as for the whole batch.")
        self._cuts: dict[Var, _Cut] = {}
        self._exact: dict[Var, bool] = {}
        count = self._metrics.num_leaves
        pairs = list(zip(self._micro.outputs[:count], self._whole.outputs[:count], strict=True))
        micro_loss, whole_loss = pairs[self._metrics.unflatten(range(count))["loss"]]
        if average_loss and isinstance(whole_loss, Var):
            self._cut(micro_loss, whole_loss, self._average, exact=True)
        for pair in pairs:
            self._visit(*pair)
        self._tail, used = self._between(self._whole.outputs[:count])
        self._cuts = {var: cut for var, cut in self._cuts.items() if var in used}
        behind_loss = self._between([whole_loss])[1]
        self.in_loss = [
            index
            for index, var in enumerate(self._cuts)
            if var in behind_loss and jnp.issubdtype(_dtype(var), jnp.floating)
        ]
        """The positions of the parts through which the loss can have a gradient."""

    def parts(self, *args: Any) -> tuple[list[Array], Any]:
        """What one microbatch gives to `finish`, and the rest of the function's result."""
        trace, cuts = self._micro, [cut.micro for cut in self._cuts.values()]
        outputs = cuts + trace.outputs[self._metrics.num_leaves :]
        values = trace.run(trace.jaxpr.invars, trace.eqns, outputs, jax.tree.leaves(args))
        return [jnp.asarray(v) for v in values[: len(cuts)]], self._rest.unflatten(values[len(cuts) :])

    def finish(self, parts: Sequence[Array]) -> dict[str, Any]:
        """The whole batch's metrics, from the stacked parts of all microbatches."""
        merged = [cut.merge(part) for cut, part in zip(self._cuts.values(), parts, strict=True)]
        outputs = self._whole.outputs[: self._metrics.num_leaves]
        values = self._whole.run(list(self._cuts), self._tail, outputs, merged)
        return self._metrics.unflatten(map(jnp.asarray, values))

    def _visit(self, micro: Any, whole: Any) -> bool:
        """Cuts at or before a value. Returns whether `finish` then gives what the whole batch would."""
        if isinstance(whole, Literal) or whole in self._whole.consts:
            return True
        if whole not in self._exact:
            self._exact[whole] = self._decide(micro, whole)
        return self._exact[whole]

    def _decide(self, micro: Any, whole: Var) -> bool:
        if _shape(micro) != _shape(whole):
            return self._cut(micro, whole, partial(_joined, _shape(whole)), exact=True)
        has_rows = whole in self._whole.from_rows
        average = partial(self._cut, micro, whole, self._average if has_rows else self._common, not has_rows)
        small, big = isinstance(micro, Var) and self._micro.makers.get(micro), self._whole.makers.get(whole)
        if not small or not big or (small.primitive, len(small.invars)) != (big.primitive, len(big.invars)):
            return average()
        name, operands = big.primitive.name, list(zip(small.invars, big.invars, strict=True))
        if any(_shape(a) != _shape(b) for a, b in operands):
            if name in _SUMS:
                growth = math.prod(_shape(big.invars[0])) / max(math.prod(_shape(small.invars[0])), 1)
                return self._cut(micro, whole, partial(_total, growth), exact=True)
            if name in _EXTREMES:
                return self._cut(micro, whole, partial(_EXTREMES[name], axis=0), exact=True)
            return average()
        if not has_rows and whole in self._whole.from_arguments and any(map(_shape, big.invars)):
            return average()  # such as a penalty on the weights
        if all([self._visit(*pair) for pair in operands]):  # noqa: C419 (each must be visited)
            return True
        scales = name in ("mul", "div") and any(
            isinstance(a, Literal) and isinstance(b, Literal) and a.val == b.val
            for a, b in operands[name == "div" :]
        )
        return False if name in _LINEAR or scales else average()

    def _cut(self, micro: Any, whole: Var, merge: Merge, exact: bool) -> bool:
        self._cuts[whole], self._exact[whole] = _Cut(micro, whole, merge), exact
        return exact

    def _between(self, outputs: Sequence[Any]) -> tuple[list[JaxprEqn], set[Var]]:
        """The equations from the cuts to `outputs`, and the values that they read."""
        needed, eqns = {atom for atom in outputs if isinstance(atom, Var)}, []
        for eqn in reversed(self._whole.eqns):
            if any(var in needed and var not in self._cuts for var in eqn.outvars):
                eqns.append(eqn)
                needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
        return eqns[::-1], needed

    def _average(self, parts: Array) -> Array:
        if not jnp.issubdtype(parts.dtype, jnp.inexact):
            return parts.sum(0).astype(parts.dtype)
        shares = self._shares.astype(accumulator(parts.dtype)).reshape(-1, *[1] * (parts.ndim - 1))
        # A microbatch with nothing to average has a NaN mean, which must count as zero.
        return jnp.where(shares == 0, 0, parts * shares).sum(0).astype(parts.dtype)

    def _common(self, parts: Array) -> Array:
        """A value that does not come from the rows. Only a random one differs between microbatches."""
        return parts.mean(0) if jnp.issubdtype(parts.dtype, jnp.inexact) else parts[-1]


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _dtype(atom: Any) -> Any:
    return atom.aval.dtype


def _total(growth: float, parts: Array) -> Array:
    """A sum whose terms are `growth` times as many in the whole batch. Over pairs of rows, it is an estimate."""
    total = parts.sum(0)
    return (total if growth == len(parts) else total * (growth / len(parts))).astype(parts.dtype)


def _joined(shape: tuple[int, ...], parts: Array) -> Array:
    """A value with an entry for each row, in whichever dimension has them."""
    micro = parts.shape[1:]
    for axis in range(len(micro)):
        if shape == (*micro[:axis], micro[axis] * len(parts), *micro[axis + 1 :]):
            return jnp.moveaxis(parts, 0, axis).reshape(shape)
    raise ValueError(
        f"accumulate cannot join a metric of shape {micro} for each microbatch into the whole batch's {shape}. "
        "Return a value for each row, or reduce it."
    )
