"""Each metric of a data set, from what its batches give one at a time.

The batches may differ in every size, and their number is not known. So each is traced beside one of twice its rows
and cut as for accumulation. A number that doubles between the two traces, as the divisor of a mean does, is a sum
over rows like any other.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from funcnn.train.cuts import Cut, Cuts, Size
from funcnn.train.traces import Trace, differ, has_rows, shape_of

_MERGES = {"sum": np.add, "max": np.maximum, "min": np.minimum, "any": np.logical_or, "all": np.logical_and}


@dataclasses.dataclass(frozen=True)
class Formula:
    """A metric as a function of parts, which are merged over the batches. Batches with equal formulas share them.

    Attributes:
        merges: How each part is merged.
        axis: The dimension that has the rows, for a metric with a value for each.
        text: The function, written out.
        finish: The function. Without one, the metric is its only part.
    """

    merges: tuple[str, ...]
    axis: int = 0
    text: str = ""
    finish: Callable[..., Any] | None = dataclasses.field(default=None, compare=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """What is known of a batch's metrics once it is traced: their tree, and the formula of each leaf."""

    rows: int
    metrics: Any
    formulas: list[Formula]


def parts_of(function: Callable[..., Any], run: Any, batch: Any) -> tuple[Recipe, list[list[Any]], Any]:
    """The recipe of `function(run, batch) -> metrics`, the parts of each metric, and the batch's own loss."""
    sizes = collections.Counter(len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf))
    rows = max(sizes, key=sizes.__getitem__, default=0)
    if not rows:
        raise ValueError(f"expected a batch of one row or more, got shapes {jax.tree.map(jnp.shape, batch)}.")

    def traced(batch: Any) -> Trace:
        return Trace(lambda run, _, batch: (function(run, batch), ()), (run,), None, batch, scalars_vary=True)

    own = traced(batch)
    try:
        twice = traced(
            jax.tree.map(lambda x: jnp.concatenate([x, x]) if jnp.shape(x)[:1] == (rows,) else x, batch)
        )
    except Exception as error:
        error.add_note(
            f"evaluate traces the loss with {2 * rows} rows in place of {rows} too, to learn what it sums over. "
            "Write it for any number of rows in the first dimension, or call fn.eval_step on each batch."
        )
        raise
    size = Size(own, twice, at_hand=False)
    cuts = Cuts(twice, [size]).at
    metrics: Any = jax.tree.structure(own.results[0])
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(own.results[0])]
    found = [
        _formula(twice, size, cuts, *each) for each in zip(names, own.outputs, twice.outputs, strict=True)
    ]
    wanted = [atom for _, atoms in found for atom in atoms] + [metrics.unflatten(own.outputs)["loss"]]
    inputs = dict(zip(own.jaxpr.invars, jax.tree.leaves((run, batch)), strict=True))
    values = map(jnp.asarray, own.run(wanted, inputs, effects=True))
    parts = [[next(values) for _ in atoms] for _, atoms in found]
    return Recipe(rows, metrics, [formula for formula, _ in found]), parts, next(values)


def _formula(
    twice: Trace, size: Size, cuts: dict[Var, Cut], name: str, own: Any, output: Any
) -> tuple[Formula, list[Any]]:
    """The formula of one metric, and its parts in the batch's own trace."""
    if has_rows(own, output):
        axes = [
            axis for axis, (a, b) in enumerate(zip(shape_of(own), shape_of(output), strict=False)) if a != b
        ]
        if len(axes) != 1 or len(shape_of(own)) != len(shape_of(output)):
            raise ValueError(
                f"evaluate cannot join metrics{name}, of shape {shape_of(own)}, over batches. Return a value for "
                "each row, or reduce it."
            )
        return Formula(("rows",), axes[0]), [own]
    parts: dict[Var, tuple[str, Any]] = {}
    is_exact = True

    def read(small: Any, big: Any) -> Any:
        nonlocal is_exact
        if differ(small, big):
            is_exact &= np.array_equal(2 * np.asarray(small.val), big.val)
            parts[var := Var(big.aval)] = "sum", small
            return var
        if isinstance(big, Var) and (big in cuts or big in twice.consts):
            parts[big] = (cuts[big].merge, cuts[big].micro[0]) if big in cuts else ("common", small)
        return big

    eqns = [
        eqn.replace(invars=list(map(read, size.makers[_known(size, eqn)].invars, eqn.invars)))
        for eqn in twice.behind([output], cuts)[0]
    ]
    result = read(own, output)
    if not is_exact or any(merge == "rows" for merge, _ in parts.values()):
        return Formula(("average",)), [own]
    if isinstance(result, Literal):
        return Formula(("common",)), [own]
    merges, atoms = tuple(merge for merge, _ in parts.values()), [atom for _, atom in parts.values()]
    if not eqns:
        return Formula(merges), atoms
    jaxpr = twice.jaxpr.replace(constvars=[], invars=list(parts), eqns=eqns, outvars=[result])
    return Formula(merges, text=str(jaxpr), finish=functools.partial(_finished, name, jaxpr)), atoms


def _known(size: Size, eqn: Any) -> Var:
    return next(var for var in eqn.outvars if var in size.makers)


def _finished(name: str, jaxpr: Jaxpr, *parts: Any) -> Any:
    typed = [np.asarray(part).astype(var.aval.dtype) for part, var in zip(parts, jaxpr.invars, strict=True)]  # type: ignore[attr-defined]
    for part, narrow in zip(parts, typed, strict=True):
        if narrow.dtype.kind in "iu" and np.any(narrow != part):
            raise OverflowError(
                f"metrics{name} is computed from a total of {np.max(part)}, which does not fit in {narrow.dtype}. "
                "Count in floating point, as in mask.sum(dtype=jnp.float32)."
            )
    return jax.core.eval_jaxpr(jaxpr, [], *typed)[0]


class _Total:
    """One value, merged over batches on the host, in 64 bits."""

    def __init__(self, name: str, merge: str, axis: int = 0) -> None:
        self._name, self._merge, self._axis = name, merge, axis
        self._values: list[np.ndarray] = []
        self.rows = 0

    def add(self, value: np.ndarray, rows: int) -> None:
        shapes = [list(each.shape) for each in (*self._values[:1], value)]
        if self._merge == "rows":
            shapes = [shape[: self._axis] + shape[self._axis + 1 :] for shape in shapes]
        if shapes[0] != shapes[-1]:
            raise ValueError(
                f"evaluate cannot join metrics{self._name}: one batch gives shape {self._values[0].shape}, and another "
                f"{value.shape}. Pad it to one shape, or reduce it."
            )
        self.rows += rows
        if self._merge == "rows":
            self._values.append(value)
            return
        self._dtype, self._is_mean = value.dtype, False
        if jnp.issubdtype(value.dtype, jnp.inexact):
            self._is_mean = self._merge in ("average", "common")
            value = value.astype(complex if value.dtype.kind == "c" else float) * (
                rows if self._is_mean else 1
            )
        elif value.dtype != bool:
            value = value.astype(np.int64)
        if self._values and (self._is_mean or self._merge != "common"):
            with np.errstate(invalid="ignore"):
                value = _MERGES.get(self._merge, np.add)(self._values[0], value)
        self._values = [value]

    def result(self) -> np.ndarray:
        if self._merge == "rows":
            return np.concatenate(self._values, self._axis)
        return self._values[0] / self.rows if self._is_mean else self._values[0]


class Totals:
    """The metrics of all the batches that were added."""

    def __init__(self) -> None:
        self._metrics: Any = None
        self._totals: dict[str, dict[Formula, list[_Total]]] = {}

    def add(self, recipe: Recipe, parts: list[list[np.ndarray]]) -> None:
        """Takes one batch's result of `parts_of`."""
        if self._metrics is None:
            self._metrics, leaves = recipe.metrics, recipe.metrics.unflatten(range(len(parts)))
            self._totals = {jax.tree_util.keystr(path): {} for path, _ in jax.tree.leaves_with_path(leaves)}
        if recipe.metrics != self._metrics:
            raise ValueError(f"the batches give different metrics: {self._metrics} and {recipe.metrics}.")
        for (name, groups), formula, values in zip(self._totals.items(), recipe.formulas, parts, strict=True):
            if formula not in groups:
                groups[formula] = [_Total(name, merge, formula.axis) for merge in formula.merges]
            for total, value in zip(groups[formula], values, strict=True):
                total.add(np.asarray(value), recipe.rows)

    def result(self) -> dict[str, Any]:
        """The metrics: Python numbers for scalars, and otherwise NumPy arrays."""
        values = []
        for name, groups in self._totals.items():
            # Formulas differ only where the loss does, as by a constant that depends on the length of the rows.
            merged = _Total(name, "average")
            for formula, totals in groups.items():
                parts = [total.result() for total in totals]
                value = np.asarray(parts[0] if formula.finish is None else formula.finish(*parts))
                if len(groups) > 1:
                    merged.add(value, totals[0].rows)
            value = np.asarray(merged.result()) if len(groups) > 1 else value
            values.append(value if value.ndim else value.item())
        return self._metrics.unflatten(values)
