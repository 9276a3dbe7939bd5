"""Cutting a loss function where it sums over the batch, so that parts of a batch give the whole batch's result.

The mean of `total / count` over microbatches is not the whole batch's `total / count`. So the function is traced for
a microbatch and for the whole batch, and a value that has another shape in the second trace has rows. Each microbatch
gives the sums over its rows. What follows those sums runs once, on their totals, as the whole batch's trace has it.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from funcnn.train.calls import Calls
from funcnn.train.terms import Terms
from funcnn.train.traces import LINEAR, Trace, Twins, has_rows, shape_of

# How the microbatches' results of each primitive are merged: by the NumPy function of this name.
_MERGES = {
    "reduce_sum": "sum",
    "dot_general": "sum",
    "scatter-add": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "any",
    "reduce_and": "all",
}


class Cut(NamedTuple):
    """A value that each microbatch gives, and how those become a value of the whole batch's trace.

    Attributes:
        micro: The value in the trace of each size of microbatch.
        merge: The name of a NumPy reduction, or `"rows"` to join them, `"average"`, or `"common"` for a value
            that does not come from the rows.
    """

    micro: list[Any]
    merge: str


class Size:
    """The trace for one size of microbatch, beside the whole batch's. Both give `(metrics, rest)`."""

    def __init__(self, micro: Trace, whole: Trace, at_hand: bool) -> None:
        metrics: Any = jax.tree.structure(whole.results[0])
        if metrics != jax.tree.structure(micro.results[0]):
            raise ValueError("the loss function must return the same metrics for any number of rows.")
        ratio = next(
            Fraction(shape_of(b)[0], shape_of(a)[0])
            for a, b in zip(micro.batch, whole.batch, strict=True)
            if has_rows(a, b)
        )
        self.trace = micro
        self.twins = Twins(
            micro, whole, zip(micro.outputs, whole.outputs[: metrics.num_leaves], strict=False)
        )
        self.calls = Calls(whole, self.twins, ratio)
        self.terms = Terms(micro, whole, self.twins, ratio, self.calls.mixed, at_hand)
        self.makers = {var: small for small, big in self.twins.eqns for var in big.outvars}


class Cuts:
    """Where to cut. A value that comes from the rows by no sum or extreme, as a median does, is averaged.

    Args:
        whole: The whole batch's trace.
        sizes: The microbatches'.
        averaged: A value to average, however it was computed.

    Attributes:
        at: The cut at each of some values of the whole batch's trace. Not all are needed.
    """

    def __init__(self, whole: Trace, sizes: Sequence[Size], averaged: Any = None) -> None:
        self._whole, self._sizes = whole, sizes
        self.at: dict[Var, Cut] = {}
        self._inexact: set[Var] = set()
        for var in [*whole.jaxpr.invars, *whole.makers]:
            if all(var in size.twins.micro for size in sizes):
                micro = [size.twins.micro[var] for size in sizes]
                if var is averaged:
                    self.at[var] = Cut(micro, "average")
                elif not self._decide(micro, var):
                    self._inexact.add(var)

    def _decide(self, micro: list[Any], var: Var) -> bool:
        """Cuts at a value, unless it can follow from earlier cuts. Returns whether it is then the whole batch's."""
        whole, sizes = self._whole, self._sizes
        if any(has_rows(atom, var) for atom in micro):
            values = (size.terms.value(atom, var) for size, atom in zip(sizes, micro, strict=True))
            self.at[var] = Cut(
                [old if new is None else new for new, old in zip(values, micro, strict=True)], "rows"
            )
            return True
        varies = var in whole.varying
        # Evaluation makes its key from a sum over the batch, but a draw belongs to its own batch.
        is_key = jax.dtypes.issubdtype(getattr(var.aval, "dtype", bool), jax.dtypes.prng_key)
        if not is_key and all(var in size.makers for size in sizes):
            smalls, big = [size.makers[var] for size in sizes], whole.makers[var]
            if any(any(map(has_rows, small.invars, big.invars)) for small in smalls):
                if merge := self._merge(big, var):
                    index = big.outvars.index(var)
                    parts = [size.terms.results(size.makers[var], big)[index] for size in sizes]
                    if all(part is not None for part in parts):
                        self.at[var] = Cut(parts, merge)
                        return True
            elif merge := self._reduces_further(smalls, big):
                self.at[var] = Cut(micro, merge)
                return True
            elif varies or var not in whole.from_model or not any(map(shape_of, big.invars)):
                # Anything else, such as a penalty on the weights, would stack a copy of them for each microbatch.
                if not any(isinstance(atom, Var) and atom in self._inexact for atom in big.invars):
                    return True
                if all(_is_linear(small, big) for small in smalls) and not self._shares_a_statistic(big):
                    return False
        self.at[var] = Cut(micro, "average" if var in whole.from_batch else "common")
        return not varies

    def _merge(self, eqn: JaxprEqn, var: Var) -> str | None:
        """How the results of an equation that takes rows and gives none are merged, if they can be."""
        if all(var in size.calls.totals for size in self._sizes):
            return "sum"
        if eqn.primitive.name != "scatter-add":
            return _MERGES.get(eqn.primitive.name)
        start = self._whole.makers.get(eqn.invars[0]) if isinstance(eqn.invars[0], Var) else None
        filled = start is not None and start.primitive.name == "broadcast_in_dim" and start.invars[0]
        return "sum" if isinstance(filled, Literal) and filled.val == 0 else None

    def _reduces_further(self, smalls: list[JaxprEqn], big: JaxprEqn) -> str | None:
        """The merge of `x.sum(0).sum()`. The later cut has one shape, whatever the length of each batch's rows."""
        if not big.primitive.name.startswith("reduce_") or not isinstance(big.invars[0], Var):
            return None
        cut = self.at.get(big.invars[0])
        if cut is None or cut.merge != _MERGES.get(big.primitive.name):
            return None
        return (
            cut.merge
            if all(a is small.invars[0] for a, small in zip(cut.micro, smalls, strict=True))
            else None
        )

    def _shares_a_statistic(self, eqn: JaxprEqn) -> bool:
        """Whether an exact operand holds a value of which an averaged one read each microbatch's own.

        A logsumexp adds back the maximum that it took from its terms, and both must be the same maximum.
        """
        whole, operands = self._whole, {atom for atom in eqn.invars if isinstance(atom, Var)}
        exact = whole.behind([*(operands - self._inexact)], self.at)[1] & self.at.keys()
        averaged = whole.behind([*(operands & self._inexact)], ())[1]
        return bool(exact & averaged & whole.from_model & whole.from_batch)


def _is_linear(small: JaxprEqn, big: JaxprEqn) -> bool:
    """Whether the operation gives the average of its results for the average of its operands."""
    name = big.primitive.name
    factors = list(zip(small.invars, big.invars, strict=True))[name == "div" :]
    same = (isinstance(a, Literal) and isinstance(b, Literal) and a.val == b.val for a, b in factors)
    return name in LINEAR or (name in ("mul", "div") and any(same))
