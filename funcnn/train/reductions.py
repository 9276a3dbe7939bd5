"""A loss function in two halves: what each microbatch gives, and what makes the whole batch's metrics of that."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.core.precision import accumulator
from funcnn.train.cuts import Cuts, Size
from funcnn.train.traces import Trace, is_floating, shape_of


class Reductions:
    """`function(*args, rng, batch) -> (metrics, rest)`, as `parts` for each microbatch and `finish` for them all.

    A value that comes from the rows in any other way than by a sum or an extreme, as a median does, is averaged
    over the microbatches if it is floating point, and is otherwise added up.

    Args:
        micro: The function's trace for each group of microbatches. Its metrics are a dict with a `"loss"`.
        whole: Its trace for the whole batch.
        batch: The whole batch.
        shares: The weight of each microbatch in an average.
        average_loss: Whether the loss is averaged by `shares`, however it was computed.
    """

    def __init__(
        self, micro: Sequence[Trace], whole: Trace, batch: Any, shares: Array, average_loss: bool
    ) -> None:
        self._whole, self._shares = whole, shares
        self._sizes = [Size(trace, whole, at_hand=True) for trace in micro]
        metrics: Any = jax.tree.structure(whole.results[0])
        self._metrics = metrics
        self._outputs = whole.outputs[: metrics.num_leaves]
        loss = metrics.unflatten(self._outputs)["loss"]
        cuts = Cuts(whole, self._sizes, loss if average_loss else None).at
        used, behind_loss = (whole.behind(ends, cuts)[1] for ends in (self._outputs, [loss]))
        self._cuts = {var: cut for var, cut in cuts.items() if var in used}
        self.in_loss = [i for i, var in enumerate(self._cuts) if var in behind_loss and is_floating(var)]
        """The positions of the parts through which the loss can have a gradient."""
        given = dict(zip(whole.batch, jax.tree.leaves(batch), strict=True))
        self._statistics = [
            dict(zip(wanted, whole.run([*wanted.values()], given), strict=True))
            for wanted in (size.terms.statistics for size in self._sizes)
        ]

    def parts(self, group: int, *args: Any, effects: bool = True) -> tuple[list[Array], Any]:
        """What one microbatch of a group gives to `finish`, and the rest of the function's result."""
        trace, cuts = self._sizes[group].trace, [cut.micro[group] for cut in self._cuts.values()]
        inputs = dict(zip(trace.jaxpr.invars, jax.tree.leaves(args), strict=True)) | self._statistics[group]
        values = trace.run(cuts + trace.outputs[len(self._outputs) :], inputs, effects)
        rest = jax.tree.unflatten(jax.tree.structure(trace.results[1]), values[len(cuts) :])
        return [jnp.asarray(value) for value in values[: len(cuts)]], rest

    def finish(self, groups: Sequence[Sequence[Array]]) -> dict[str, Any]:
        """The whole batch's metrics, from each group's stacked parts."""
        merged = {
            var: _joined(shape_of(var), parts) if cut.merge == "rows" else self._merged(cut.merge, parts)
            for (var, cut), *parts in zip(self._cuts.items(), *groups, strict=True)
        }
        return self._metrics.unflatten(map(jnp.asarray, self._whole.run(self._outputs, merged)))

    def _merged(self, merge: str, groups: Sequence[Array]) -> Array:
        parts = jnp.concatenate(groups)
        is_inexact = jnp.issubdtype(parts.dtype, jnp.inexact)
        if merge == "common":  # Only a buffer or a draw differs between microbatches.
            return parts.mean(0) if is_inexact else parts[-1]
        if merge == "average" and is_inexact:
            shares = self._shares.astype(accumulator(parts.dtype)).reshape(-1, *[1] * (parts.ndim - 1))
            # A microbatch with nothing to average has a NaN mean, which must count as zero.
            return jnp.where(shares == 0, 0, parts * shares).sum(0).astype(parts.dtype)
        return getattr(jnp, "sum" if merge == "average" else merge)(parts, axis=0).astype(parts.dtype)


def _joined(shape: tuple[int, ...], groups: Sequence[Array]) -> Array:
    """A value with an entry for each row, in whichever dimension has them."""
    for axis in range(len(shape)):
        before, after = shape[:axis], shape[axis + 1 :]
        fits = all(
            g.ndim == len(shape) + 1 and g.shape[1:] == (*before, g.shape[axis + 1], *after) for g in groups
        )
        if fits and sum(len(g) * g.shape[axis + 1] for g in groups) == shape[axis]:
            return jnp.concatenate(
                [jax.lax.collapse(jnp.moveaxis(g, 0, axis), axis, axis + 2) for g in groups], axis
            )
    raise ValueError(
        f"accumulate cannot join a metric of shape {groups[0].shape[1:]} for each microbatch into the whole batch's "
        f"{shape}. Return a value for each row, or reduce it."
    )
