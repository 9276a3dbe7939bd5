"""Cutting a loss function where it sums over the batch, so that microbatches give the whole batch's result.

The mean of `total / count` over microbatches is not the whole batch's `total / count`. So the function is traced for
a microbatch and for the whole batch, and a value that has another shape in the second trace has rows. Each microbatch
gives the sums over its rows. What follows those sums runs once, on their totals, as the whole batch's trace has it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from funcnn.core.precision import accumulator
from funcnn.train.terms import Terms
from funcnn.train.traces import Trace, Twins, has_rows, is_floating, shape_of

# From one value for each microbatch, stacked, to the whole batch's.
Merge = Callable[[Array], Array]

_MERGES: dict[str, Any] = {
    "reduce_sum": jnp.sum,
    "dot_general": jnp.sum,
    "scatter-add": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.any,
    "reduce_and": jnp.all,
}
_LINEAR = ("add", "add_any", "sub", "neg", "convert_element_type")


class _Cut(NamedTuple):
    """A value that each microbatch gives, and how those become a value of the whole batch's trace."""

    micro: Any
    merge: Merge


class Reductions:
    """`function(*args, rng, batch) -> (metrics, rest)`, as `parts` for each microbatch and `finish` for them all.

    A value that comes from the rows in any other way than by a sum or an extreme, as a median does, is averaged
    over the microbatches if it is floating point, and is otherwise added up.

    Args:
        function: Its metrics are a dict with a `"loss"`.
        args: Its arguments before the key.
        rng: The key, or None. Each microbatch has another.
        micro: One microbatch.
        whole: The whole batch.
        shares: The weight of each microbatch in an average.
        average_loss: Whether the loss is averaged by `shares`, however it was computed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        rng: Any,
        micro: Any,
        whole: Any,
        shares: Array,
        average_loss: bool,
    ) -> None:
        self._micro, self._whole = (Trace(function, args, rng, batch) for batch in (micro, whole))
        self._shares = shares
        structures: list[Any] = [jax.tree.structure(tree) for tree in self._micro.results]
        self._metrics, self._rest = structures
        if self._metrics != jax.tree.structure(self._whole.results[0]):
            raise ValueError("accumulate needs the same metrics for a microbatch as for the whole batch.")
        self._outputs = self._whole.outputs[: self._metrics.num_leaves]
        twins = Twins(self._micro, self._whole, zip(self._micro.outputs, self._outputs, strict=False))
        self._terms = Terms(self._micro, self._whole, twins, len(shares))
        loss = self._metrics.unflatten(self._outputs)["loss"]
        self._cuts: dict[Var, _Cut] = {}
        self._inexact: set[Var] = set()
        makers = {var: (small, big) for small, big in twins.eqns for var in big.outvars}
        for var in [*self._whole.jaxpr.invars, *self._whole.makers]:
            if var is loss and average_loss:
                self._cuts[var] = _Cut(twins.micro[var], self._average)
            elif var in twins.micro and not self._decide(twins.micro[var], var, makers.get(var)):
                self._inexact.add(var)

        used, behind_loss = (self._whole.behind(ends, self._cuts)[1] for ends in (self._outputs, [loss]))
        self._cuts = {var: cut for var, cut in self._cuts.items() if var in used}
        self.in_loss = [i for i, var in enumerate(self._cuts) if var in behind_loss and is_floating(var)]
        """The positions of the parts through which the loss can have a gradient."""
        batch = dict(zip(self._whole.batch, jax.tree.leaves(whole), strict=True))
        statistics = self._terms.statistics
        self._statistics = dict(zip(statistics, self._whole.run([*statistics.values()], batch), strict=True))

    def parts(self, *args: Any, effects: bool = True) -> tuple[list[Array], Any]:
        """What one microbatch gives to `finish`, and the rest of the function's result."""
        trace, cuts = self._micro, [cut.micro for cut in self._cuts.values()]
        inputs = dict(zip(trace.jaxpr.invars, jax.tree.leaves(args), strict=True)) | self._statistics
        values = trace.run(cuts + trace.outputs[len(self._outputs) :], inputs, effects)
        return [jnp.asarray(v) for v in values[: len(cuts)]], self._rest.unflatten(values[len(cuts) :])

    def finish(self, parts: Sequence[Array]) -> dict[str, Any]:
        """The whole batch's metrics, from the stacked parts of all microbatches."""
        merged = {var: cut.merge(part) for (var, cut), part in zip(self._cuts.items(), parts, strict=True)}
        return self._metrics.unflatten(map(jnp.asarray, self._whole.run(self._outputs, merged)))

    def _decide(self, micro: Any, whole: Var, makers: tuple[JaxprEqn, JaxprEqn] | None) -> bool:
        """Cuts at a value, unless it can follow from earlier cuts. Returns whether it is then the whole batch's."""
        if has_rows(micro, whole):
            rows = self._terms.value(micro, whole)
            self._cuts[whole] = _Cut(micro if rows is None else rows, partial(_joined, shape_of(whole)))
            return True
        varies = whole in self._whole.varying
        if makers is not None:
            small, big = makers
            if any(map(has_rows, small.invars, big.invars)):
                if self._merges(big) and (part := self._terms.results(small, big)[0]) is not None:
                    self._cuts[whole] = _Cut(part, partial(_merged, _MERGES[big.primitive.name]))
                    return True
            elif varies or whole not in self._whole.from_model or not any(map(shape_of, big.invars)):
                # Anything else, such as a penalty on the weights, would stack a copy of them for each microbatch.
                if not any(isinstance(atom, Var) and atom in self._inexact for atom in big.invars):
                    return True
                if _is_linear(small, big) and not self._shares_a_statistic(big):
                    return False
        self._cuts[whole] = _Cut(micro, self._average if whole in self._whole.from_batch else _common)
        return not varies

    def _shares_a_statistic(self, eqn: JaxprEqn) -> bool:
        """Whether an exact operand holds a value of which an averaged one read each microbatch's own.

        A logsumexp adds back the maximum that it took from its terms, and both must be the same maximum.
        """
        whole, operands = self._whole, {atom for atom in eqn.invars if isinstance(atom, Var)}
        exact = whole.behind([*(operands - self._inexact)], self._cuts)[1] & self._cuts.keys()
        averaged = whole.behind([*(operands & self._inexact)], ())[1]
        return bool(exact & averaged & whole.from_model & whole.from_batch)

    def _merges(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive.name != "scatter-add":
            return eqn.primitive.name in _MERGES
        start = self._whole.makers.get(eqn.invars[0]) if isinstance(eqn.invars[0], Var) else None
        filled = start is not None and start.primitive.name == "broadcast_in_dim" and start.invars[0]
        return isinstance(filled, Literal) and filled.val == 0

    def _average(self, parts: Array) -> Array:
        if not jnp.issubdtype(parts.dtype, jnp.inexact):
            return parts.sum(0).astype(parts.dtype)
        shares = self._shares.astype(accumulator(parts.dtype)).reshape(-1, *[1] * (parts.ndim - 1))
        # A microbatch with nothing to average has a NaN mean, which must count as zero.
        return jnp.where(shares == 0, 0, parts * shares).sum(0).astype(parts.dtype)


def _common(parts: Array) -> Array:
    """A value that does not come from the rows. Only a buffer or a draw differs between microbatches."""
    return parts.mean(0) if jnp.issubdtype(parts.dtype, jnp.inexact) else parts[-1]


def _is_linear(small: JaxprEqn, big: JaxprEqn) -> bool:
    """Whether the operation gives the average of its results for the average of its operands."""
    name = big.primitive.name
    factors = list(zip(small.invars, big.invars, strict=True))[name == "div" :]
    same = (isinstance(a, Literal) and isinstance(b, Literal) and a.val == b.val for a, b in factors)
    return name in _LINEAR or (name in ("mul", "div") and any(same))


def _merged(reduce: Callable[..., Array], parts: Array) -> Array:
    return reduce(parts, axis=0).astype(parts.dtype)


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
