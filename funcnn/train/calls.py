"""Whether rows meet inside a call that cannot be inlined: a loop, a branch, a custom derivative.

From outside, any such call with rows in and rows out looks as if it took them one by one. So its body is followed in
the microbatch's trace and in the whole batch's, as the loss function itself is.
"""

import math
from enum import Flag, auto
from fractions import Fraction
from functools import reduce
from operator import or_
from typing import Any

from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from funcnn.train.traces import (
    ARITHMETIC,
    LINEAR,
    Flat,
    Trace,
    Twins,
    differ,
    has_rows,
    is_floating,
    shape_of,
)

_LOOPS = ("scan", "while")
# The primitives that go along an axis in order, and the parameter that names it.
_ORDERED = {"sort": "dimension", "rev": "dimensions"} | dict.fromkeys(
    ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"
)


class _Is(Flag):
    """What is known of a value."""

    FROM_MODEL = auto()
    FROM_ROWS = auto()
    TOTAL = auto()  # A sum over rows, which microbatches add up to.
    MIXED = auto()  # A row's value depends on other rows.


_NOTHING = _Is(0)


class Calls:
    """What the calls in a loss function do with the rows.

    Attributes:
        mixed: The results of calls, sorts and running sums in which a row's value depends on other rows.
        totals: The results that are sums over separate rows.
    """

    def __init__(self, whole: Trace, twins: Twins, ratio: Fraction) -> None:
        self.mixed: set[Var] = set()
        self.totals: set[Var] = set()
        self._ratio = ratio
        known = dict.fromkeys(whole.from_model, _Is.FROM_MODEL)
        for var in whole.from_batch:
            known[var] = known.get(var, _NOTHING) | _Is.FROM_ROWS
        self._follow(whole, twins, known, inside=False)

    def _follow(self, whole: Flat, twins: Twins, known: dict[Var, _Is], inside: bool) -> None:
        smalls = {id(big): small for small, big in twins.eqns}
        for big in whole.eqns:
            small = smalls.get(id(big), big)
            given = [_read(known, *pair) for pair in zip(small.invars, big.invars, strict=True)]
            has_any = any(map(has_rows, small.invars, big.invars))
            if has_any and (bodies := _bodies(small, big)):
                results = (self._call if inside else self._outer_call)(small, big, bodies, given)
            else:
                results = [self._plain(small, big, given, inside)] * len(big.outvars)
                if not inside and _goes_along_rows(small, big):
                    self.mixed.update(big.outvars)
            known |= zip(big.outvars, results, strict=True)

    def _outer_call(self, small: JaxprEqn, big: JaxprEqn, bodies: list[Any], given: list[_Is]) -> list[_Is]:
        # `Terms` hands a call the whole batch's value of a statistic that does not need the model.
        restated = [
            is_floating(b) and not has_rows(a, b) and _Is.FROM_MODEL not in each
            for a, b, each in zip(small.invars, big.invars, given, strict=True)
        ]
        inputs = [
            each & ~_Is.FROM_ROWS if is_so else each for each, is_so in zip(given, restated, strict=True)
        ]
        results = self._call(small, big, bodies, inputs)
        for var, result in zip(big.outvars, results, strict=True):
            if _Is.MIXED in result:
                self.mixed.add(var)
            elif _Is.TOTAL in result:
                self.totals.add(var)
        return [result & ~_Is.TOTAL for result in results]

    def _call(self, small: JaxprEqn, big: JaxprEqn, bodies: list[Any], given: list[_Is]) -> list[_Is]:
        results = [self._body(small, big, micro, whole, given) for micro, whole in bodies]
        if len(bodies) == 1 and big.primitive.name not in (*_LOOPS, "shard_map"):
            return results[0]
        return [reduce(or_, each) & ~_Is.TOTAL for each in zip(*results, strict=True)]

    def _body(self, small: JaxprEqn, big: JaxprEqn, micro: Flat, whole: Flat, given: list[_Is]) -> list[_Is]:
        """What is known of the results of one body, which takes the call's last operands."""
        twins = Twins(micro, whole, zip(micro.outputs, whole.outputs, strict=True))
        inputs, skipped = whole.jaxpr.invars, len(given) - len(whole.jaxpr.invars)

        def run(given: list[_Is]) -> list[_Is]:
            known = dict(zip(inputs, given, strict=True))
            self._follow(whole, twins, known, inside=True)
            return [_read(known, *pair) for pair in zip(micro.outputs, whole.outputs, strict=True)]

        given = given[skipped:]
        results = run(given)
        if big.primitive.name not in _LOOPS:
            return results
        # What a loop slices or stacks has one more dimension outside it. The rest is carried, or constant.
        sliced = [
            len(shape_of(a)) > len(shape_of(b)) for a, b in zip(big.invars[skipped:], inputs, strict=True)
        ]
        stacked = [
            len(shape_of(a)) > len(shape_of(b)) for a, b in zip(big.outvars, whole.outputs, strict=True)
        ]
        ends = [index for index, is_so in enumerate(stacked) if not is_so]
        starts = [index for index, is_so in enumerate(sliced) if not is_so][::-1][: len(ends)][::-1]
        for start, end in zip(starts, ends, strict=True):
            given[start] |= results[end]
        results = run(given) if ends else results
        lengths = [eqn.params.get("length") for eqn in (small, big)]
        # A loop along the rows may hand something from each to the next.
        if ends and lengths[0] != lengths[1]:
            for start, end in zip(starts, ends, strict=True):
                if _Is.FROM_ROWS in given[start] and is_floating(whole.outputs[end]):
                    given[start] |= _Is.MIXED
            results = [
                new if is_so else old for new, old, is_so in zip(run(given), results, stacked, strict=True)
            ]
        return results

    def _plain(self, small: JaxprEqn, big: JaxprEqn, given: list[_Is], inside: bool) -> _Is:
        result = reduce(or_, given, _NOTHING) & ~_Is.TOTAL
        gives_rows = any(map(has_rows, small.outvars, big.outvars))
        result |= _Is.FROM_ROWS if gives_rows else _NOTHING
        if big.primitive.name not in ARITHMETIC and any(map(_is_weight, big.invars, given)):
            return result & ~_Is.MIXED  # Within the model, a microbatch is a batch, as it is for batch norm.
        if not inside:
            return result
        if not gives_rows:
            return result | _Is.TOTAL if _Is.MIXED not in result and _is_total(small, big, given) else result
        if any(map(self._is_paired, [*small.invars, *small.outvars], [*big.invars, *big.outvars])):
            return result | _Is.MIXED
        operands = zip(small.invars, big.invars, given, strict=True)
        statistics = (
            _Is.FROM_ROWS in each and is_floating(b) and not has_rows(a, b) for a, b, each in operands
        )
        # Padding repeats nothing, so no row gets another's value.
        if (any(statistics) and big.primitive.name != "pad") or _goes_along_rows(small, big):
            return result | _Is.MIXED
        return result

    def _is_paired(self, micro: Any, whole: Any) -> bool:
        few, many = shape_of(micro), shape_of(whole)
        grown = sum(size * self._ratio == more for size, more in zip(few, many, strict=False))
        return grown > 1 and math.prod(many) >= math.prod(few) * self._ratio**2 > 0


def _read(known: dict[Var, _Is], micro: Any, whole: Any) -> _Is:
    own = known.get(whole, _NOTHING) if isinstance(whole, Var) else _NOTHING
    return own | _Is.FROM_ROWS if differ(micro, whole) else own


def _bodies(small: JaxprEqn, big: JaxprEqn) -> list[tuple[Flat, Flat]]:
    """The functions that give a call's results: the branches of a `cond`, or else one."""
    name = big.primitive.name
    if name == "funcnn_kernel" or name.startswith(("scatter", "reduce")):
        return []  # funcnn's own operations are the model's, and the others hold a function of two numbers.
    params = [{"body": eqn.params["body_jaxpr"]} if name == "while" else eqn.params for eqn in (small, big)]
    pairs = list(zip(*map(jaxprs_in_params, params), strict=False))
    fit = all(
        len(a.invars) == len(b.invars) <= len(big.invars)
        and len(a.outvars) == len(b.outvars) == len(big.outvars)
        for a, b in pairs
    )
    return [(Flat(a), Flat(b)) for a, b in pairs] if fit else []


def _is_weight(whole: Any, known: _Is) -> bool:
    return bool(shape_of(whole)) and _Is.FROM_MODEL in known and _Is.FROM_ROWS not in known


def _is_total(small: JaxprEqn, big: JaxprEqn, given: list[_Is]) -> bool:
    name, totals = big.primitive.name, [_Is.TOTAL in each for each in given]
    if name in ("reduce_sum", "dot_general") and all(map(has_rows, small.invars, big.invars)):
        return True
    if name in ("mul", "div"):
        factors = [_Is.FROM_ROWS not in each for each in given]
        return (totals[0] and factors[1]) or (name == "mul" and totals[1] and factors[0])
    return name in (*LINEAR, "reduce_sum") and all(totals)


def _goes_along_rows(small: JaxprEqn, big: JaxprEqn) -> bool:
    if big.primitive.name not in _ORDERED or not is_floating(big.outvars[0]):
        return False
    axes = big.params[_ORDERED[big.primitive.name]]
    few, many = shape_of(small.outvars[0]), shape_of(big.outvars[0])
    return any(few[axis] != many[axis] for axis in (axes if isinstance(axes, tuple) else (axes,)))
