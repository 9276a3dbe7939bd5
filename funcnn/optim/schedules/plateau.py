"""The scheduler that follows a validation metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey

from funcnn.core.placement import put, sharding_of
from funcnn.optim.schedules.base import check_choice, check_numbers, count
from funcnn.optim.schedules.curves import table

Run = TypeVar("Run")


class Plateau(NamedTuple):
    """What `reduce_lr_on_plateau` keeps in an optimizer's state. It starts as zeros.

    Attributes:
        last_epoch: How many metrics have been reported.
        best: The best of them, as the two uint32 halves of a float64: rounded, it could change a close comparison.
        num_bad_epochs: How many in a row were no better.
        cooldown_counter: How many more will not count as bad.
        reductions: How often patience has run out.
    """

    last_epoch: Any
    best: Any
    num_bad_epochs: Any
    cooldown_counter: Any
    reductions: Any

    @classmethod
    def start(cls) -> "Plateau":
        """The state before the first metric."""
        first, *rest = (jnp.zeros((), jnp.int32) for _ in range(4))
        return cls(first, jnp.zeros(2, jnp.uint32), *rest)


class _Watch(NamedTuple):
    """When a metric has reached a plateau."""

    mode: str
    patience: float
    threshold: float
    threshold_mode: str
    cooldown: int

    def after(self, state: Plateau, metric: float) -> Plateau:
        reports, words, bad, cooling, reductions = jax.device_get(state)
        sign = 1 if self.mode == "max" else -1
        best = np.array(words).view(np.float64).item() if reports else -sign * math.inf
        margin = sign * self.threshold
        mark = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        best, bad = (metric, 0) if sign * metric > sign * mark else (best, bad + 1)
        if cooling > 0:
            bad, cooling = 0, cooling - 1
        if bad > self.patience:
            bad, cooling, reductions = 0, self.cooldown, reductions + 1
        return Plateau(reports + 1, np.array([best]).view(np.uint32), bad, cooling, reductions)


@dataclass(frozen=True, eq=False)
class ReduceOnPlateau:
    """What `reduce_lr_on_plateau` returns. It stands where a schedule does, in one of `fn.optim`'s optimizers."""

    _watch: _Watch
    _rate: Callable[[Any], Any]  # of the number of reductions

    def __call__(self, step: Any) -> NoReturn:
        raise TypeError(
            "reduce_lr_on_plateau keeps its state in one of fn.optim's optimizers, so give it to one as it is. "
            'optax.inject_hyperparams does so with static_args="lr". The step\'s metrics have the rate as "lr".'
        )

    def step(self, run: Run, metrics: Any = None, *, only: str | tuple[str, ...] | None = None) -> Run:
        """Returns `run` with one more validation metric counted. Call it outside `jit`; no step compiles again.

        Args:
            run: A `TrainState`, or an optimizer's state.
            metrics: One number, such as the validation loss. Every process must give the same.
            only: The key of the optimizer in `{glob: optimizer}`, if more than one reduces on a plateau. Muon
                with `rest=` counts as two, `"muon"` and `"rest"`.
        """
        if metrics is None or isinstance(metrics, dict) or math.prod(np.shape(metrics)) != 1:
            raise TypeError(
                f'expected the run and one number, as in run = scheduler.step(run, metrics["loss"]), got '
                f"{type(run).__name__} and {metrics!r:.200}."
            )
        pairs, structure = jax.tree.flatten_with_path(run, is_leaf=lambda node: isinstance(node, Plateau))
        keys = {
            index: [part.key for part in path if isinstance(part, DictKey)]
            for index, (path, node) in enumerate(pairs)
            if isinstance(node, Plateau)
        }
        if not keys:
            raise ValueError(
                "this run has no optimizer that reduces on a plateau. Make the optimizer with this scheduler as its "
                "lr, and the run with that optimizer."
            )
        wanted = only if only is None or isinstance(only, str) else " ".join(only)
        chosen = [index for index in keys if wanted is None or wanted in keys[index]]
        if not chosen or (only is None and len(chosen) > 1):
            known = list(dict.fromkeys(key for own in keys.values() for key in own))
            raise ValueError(
                f"expected only= to name one of the optimizers that reduce on a plateau, {known}, got {only!r}."
                if known
                else f"expected a run with one optimizer that reduces on a plateau, and no only=, got {only!r}."
            )
        leaves = [leaf for _, leaf in pairs]
        for index in chosen:
            new = self._watch.after(leaves[index], float(metrics))
            leaves[index] = Plateau(*map(_placed_like, new, leaves[index]))
        return jax.tree.unflatten(structure, leaves)


def _placed_like(value: Any, old: Any) -> Any:
    return put(np.asarray(value, old.dtype), sharding_of(old))


def reduce_lr_on_plateau(
    lr: float,
    mode: Literal["min", "max"] = "min",
    factor: float = 0.1,
    patience: int = 10,
    threshold: float = 1e-4,
    threshold_mode: Literal["rel", "abs"] = "rel",
    cooldown: int = 0,
    min_lr: float = 0,
    eps: float = 1e-8,
) -> ReduceOnPlateau:
    """Lowers the rate when a metric stops improving, as `ReduceLROnPlateau`.

    Give it to an optimizer as its `lr`, and after each validation call `run = scheduler.step(run, metric)`.

    Args:
        lr: The first rate.
        mode: Whether a lower or a higher metric is better.
        factor: Multiplies the rate at each reduction.
        patience: How many metrics in a row may be no better than the best before the next reduces the rate.
        threshold: By how much a metric must beat the best.
        threshold_mode: Whether `threshold` is a share of the best, or a difference.
        cooldown: How many metrics after a reduction do not count as bad.
        min_lr: The lowest rate.
        eps: A reduction by no more than this is left out.
    """
    check_numbers(lr=lr, factor=factor, patience=patience, min_lr=min_lr, eps=eps)
    check_numbers(-math.inf, threshold=threshold)
    check_choice("mode", mode, ("min", "max"))
    check_choice("threshold_mode", threshold_mode, ("rel", "abs"))
    if factor >= 1:
        raise ValueError(f"expected factor < 1, got {factor}.")
    rates = [lr]
    while rates[-1] - (lower := max(rates[-1] * factor, min_lr)) > eps:
        rates.append(lower)
    watch = _Watch(mode, patience, threshold, threshold_mode, count("cooldown", cooldown))
    return ReduceOnPlateau(watch, table(np.array(rates)))
