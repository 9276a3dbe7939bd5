"""A moving average of the parameters, as `torch.optim.swa_utils.AveragedModel` keeps one."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn.core.explicit import on_auto_axes
from funcnn.core.forms import Encoded
from funcnn.core.paths import Tree, flatten, listing, nest
from funcnn.core.placement import put, sharding_of
from funcnn.fp8.tensor import dequantize, encode, is_scaled
from funcnn.train.objective import widen

Decay = float | Callable[[Array], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Average:
    """What a run keeps for `run.ema`.

    Attributes:
        params: The averages, in float32 or wider. None stands for a parameter that never changes.
        counts: How many values each average has taken in, an int32 vector in the order of the sorted names.
        decay: The share of the average that an update keeps, or a function of the count that gives it.
    """

    params: Tree
    counts: Array
    decay: Decay = field(metadata={"static": True})

    @classmethod
    def of(cls, learned: Tree, decay: Decay) -> "Average":
        """An average that has taken in nothing yet. `learned` has None for frozen leaves."""
        values = {name: _wide(leaf) if _can_train(leaf) else None for name, leaf in flatten(learned).items()}
        return cls(nest(values), jnp.zeros(len(values), jnp.int32), decay)

    def restarted(self, params: Tree) -> "Average":
        """An average with the leaves and placement of this one, which starts from `params`."""
        kept = flatten(self.params)
        learned = {name: None if kept[name] is None else leaf for name, leaf in flatten(params).items()}
        new = on_auto_axes(Average.of)(nest(learned), self.decay)
        return jax.tree.map(lambda leaf, old: put(jnp.copy(leaf), sharding_of(old)), new, self)

    def check(self, learned: Tree) -> None:
        """Raises unless each leaf of `learned` has an average."""
        values = flatten(self.params)
        if lacking := [
            n for n, leaf in flatten(learned).items() if leaf is not None and values.get(n) is None
        ]:
            raise ValueError(
                f"this step trains {listing(lacking, 3)}, of which the run keeps no average. After unfreezing "
                "a parameter, start with TrainState.create(run.params, opt, state=run.state, model=model, ema=...)."
            )

    def after(self, params: Tree, names: Container[str]) -> "Average":
        """The average, once it has taken in those of `params` that are in `names`."""
        values, new = dict(sorted(flatten(self.params).items())), flatten(params)
        moves = [name in names and value is not None for name, value in values.items()]
        decays = jax.vmap(self.decay)(self.counts) if callable(self.decay) else None
        for index, name in enumerate(values):
            if moves[index]:
                old, now = values[name], _wide(new[name])
                weight = 1 - (self.decay if decays is None else decays[index].astype(old.dtype))  # type: ignore[operator]
                values[name] = jnp.where(self.counts[index] == 0, now, old + weight * (now - old))
        return replace(self, params=nest(values), counts=self.counts + np.array(moves, np.int32))

    def as_params(self, params: Tree) -> Tree:
        """`params`, with each average in the place, dtype and encoding of its parameter."""
        averages, leaves = flatten(self.params), flatten(params)
        for name, average in averages.items():
            if average is not None and (is_scaled(leaves[name]) or leaves[name].dtype != average.dtype):
                averages[name] = _stored_like(average, leaves[name])
        return nest(leaves | {name: average for name, average in averages.items() if average is not None})


def check_decay(decay: Any) -> None:
    """Raises unless `decay` is a valid `ema=`."""
    if callable(decay):
        if (shape := jnp.shape(jax.eval_shape(decay, np.int32(0)))) != ():
            raise ValueError(f"ema must give one decay for a count of updates, got shape {shape}.")
    elif not isinstance(decay, Real) or isinstance(decay, bool):
        raise TypeError(
            f"ema must be a decay, such as 0.999, or a function of the count, got {decay!r:.100}."
        )
    elif not 0 <= float(decay) <= 1:
        raise ValueError(f"expected 0 <= ema <= 1, the share of the average that a step keeps, got {decay}.")


def _can_train(leaf: Any) -> bool:
    if leaf is None or isinstance(leaf, Encoded):
        return is_scaled(leaf)
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _wide(leaf: Any) -> Array:
    return widen(dequantize(leaf))


def _stored_like(average: Array, param: Any) -> Any:
    if not is_scaled(param):
        return average.astype(param.dtype)
    return on_auto_axes(lambda array: encode(array, param.dtype, param.scale.ndim))(average)
