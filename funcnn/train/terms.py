"""The terms that a loss adds up over rows, as they are within the whole batch.

In `(losses * mask / mask.sum()).sum()` each term holds a statistic of the batch. With a microbatch's own, the sums of
all microbatches would be several times the loss. So the terms are computed again with the whole batch's.
"""

import math
from fractions import Fraction
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var

from funcnn.train.traces import ARITHMETIC, Trace, Twins, differ, has_rows, is_floating, shape_of


class Terms:
    """Adds to the microbatch's trace the equations that read the whole batch's statistics.

    Args:
        micro: The microbatch's trace.
        whole: The whole batch's.
        twins: What the two share.
        ratio: How many times as many rows the whole batch has.
        mixed: The results of calls and sorts in which the rows meet.
        at_hand: Whether the whole batch is. If not, no term that needs its statistics is known.

    Attributes:
        statistics: Further inputs of the microbatch's trace, with the value of the whole batch's that each is.
    """

    def __init__(
        self, micro: Trace, whole: Trace, twins: Twins, ratio: Fraction, mixed: set[Var], at_hand: bool
    ) -> None:
        self._micro, self._whole, self._ratio, self._at_hand = micro, whole, ratio, at_hand
        self.statistics: dict[Var, Var] = {}
        self._restated: dict[Var, Any] = {}
        with_rows = (var for var, atom in twins.micro.items() if has_rows(atom, var))
        self._from_rows = whole.from_batch | whole.downstream(with_rows)
        for small, big in twins.eqns:
            if not all(map(self._is_statistic, small.outvars, big.outvars)):
                self._restated |= zip(big.outvars, self.results(small, big), strict=True)
                self._restated |= dict.fromkeys(mixed.intersection(big.outvars))

    def results(self, small: JaxprEqn, big: JaxprEqn) -> list[Any]:
        """What the microbatch's equation gives within the whole batch. None where that needs the other rows."""
        pairs = list(zip(small.invars, big.invars, strict=True))
        operands = [self.value(*pair) for pair in pairs]
        is_known = all(operand is not None for operand in operands)
        if small.primitive.name in ARITHMETIC:
            # The model's outputs for other microbatches are not at hand.
            is_known &= not any(self._is_statistic(*pair) and self._needs_model(pair[1]) for pair in pairs)
        elif not is_known and any(map(self._is_weight, big.invars)):
            return list(small.outvars)  # Within the model, a microbatch is a batch, as it is for batch norm.
        if not is_known:
            return [None] * len(small.outvars)
        if all(new is old for new, old in zip(operands, small.invars, strict=True)):
            return list(small.outvars)
        return list(self._micro.add(small, operands, self._micro.checkpoints[small]))

    def value(self, micro: Any, whole: Any) -> Any:
        """One value of `results`."""
        if has_rows(micro, whole):
            is_table = is_floating(whole) and (isinstance(whole, Literal) or whole in self._whole.consts)
            if is_table or math.prod(shape_of(whole)) != math.prod(shape_of(micro)) * self._ratio:
                return None  # NumPy made it for this number of rows, or it has a value for each pair of them.
        # An integer may be an index into the microbatch.
        may_change = micro.aval == whole.aval and is_floating(whole)
        if isinstance(whole, Literal):
            return (whole if self._at_hand else None) if may_change and differ(micro, whole) else micro
        is_known = whole in self._restated or self._needs_model(whole)
        if may_change and self._is_statistic(micro, whole) and not is_known:
            if not self._at_hand:
                return None
            self._restated[whole] = Var(whole.aval)
            self.statistics[self._restated[whole]] = whole
        return self._restated.get(whole, micro)

    def _is_statistic(self, micro: Any, whole: Any) -> bool:
        return not has_rows(micro, whole) and isinstance(whole, Var) and whole in self._from_rows

    def _is_weight(self, whole: Any) -> bool:
        is_array = bool(shape_of(whole)) and isinstance(whole, Var)
        return is_array and self._needs_model(whole) and whole not in self._from_rows

    def _needs_model(self, whole: Any) -> bool:
        return whole in self._whole.from_model
