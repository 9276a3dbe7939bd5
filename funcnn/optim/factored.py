"""Adafactor.

It needs only sums along a weight's dimensions, so it works on a leaf as it is stored and split. optax's version
factors other dimensions, and has other bounds on the rate and the variance.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from funcnn.ops.entries import entries
from funcnn.optim.stored import Form
from funcnn.optim.transform import Groups, Leaf, Moments, Rate, Rule, check_range, transformation

# Each factor, and the dimension of a weight that it averages over.
FACTORS = {"row_var": -1, "col_var": -2}


def _mean(x: Array, form: Form, *dimensions: int) -> Array:
    """The mean along dimensions of each weight. Padding holds zeros, and is not counted."""
    size = math.prod(form.shape[dimension] for dimension in dimensions)
    return x.sum(form.axes(*dimensions), keepdims=True) / max(size, 1)


def _rms(x: Array, form: Form) -> Array:
    return jnp.sqrt(_mean(x * x, form, *range(len(form.shape))))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Adafactor(Rule):
    beta2_decay: float
    eps: tuple[float | None, float]
    d: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.eps, tuple | list) or len(self.eps) != 2:
            raise TypeError(f"expected eps as a pair such as (None, 1e-3), got {self.eps!r}.")
        check_range("eps[0]", 0 if self.eps[0] is None else self.eps[0])
        check_range("eps[1]", self.eps[1])
        if not isinstance(self.beta2_decay, Array) and not self.beta2_decay <= 0:
            raise ValueError(f"expected beta2_decay <= 0, got {self.beta2_decay}.")
        if not isinstance(self.d, Array) and not self.d >= 1:
            raise ValueError(f"expected a clipping threshold d >= 1, got {self.d}.")

    def buffers(self) -> list[str]:
        return [*FACTORS, "variance"]

    def buffers_for(self, form: Form) -> list[str]:
        return list(FACTORS) if len(form.shape) > 1 else ["variance"]

    def initial(self, buffer: str, zeros: Array, form: Form) -> Array:
        return _mean(zeros, form, FACTORS[buffer]) if buffer in FACTORS else zeros

    def step(self, steps: Array, lr: Any, leaves: list[Leaf]) -> list[tuple[Array, Moments]]:
        count = steps.astype(float) + 1
        share, rate = entries(count**self.beta2_decay), entries(jnp.minimum(lr, count**-0.5))
        return [self._leaf(leaf, lr, rate[leaf.position], share[leaf.position]) for leaf in leaves]

    def _leaf(self, leaf: Leaf, lr: Any, rate: Array, share: Array) -> tuple[Array, Moments]:
        if leaf.param is None:
            raise ValueError(
                f"{leaf.name}: Adafactor needs the parameters. Call update(grads, state, params)."
            )
        form, square, limits = leaf.form, leaf.grad * leaf.grad, jnp.finfo(leaf.grad.dtype)
        floor = limits.eps if self.eps[0] is None else self.eps[0]
        new = {
            buffer: (1 - share) * old
            + share * (_mean(square, form, FACTORS[buffer]) if buffer in FACTORS else square)
            for buffer, old in leaf.moments.items()
        }
        if "variance" in new:
            variance = new["variance"]
        else:
            total = jnp.maximum(_mean(new["row_var"], form, -2), jnp.maximum(floor, limits.tiny))
            variance = new["row_var"] * new["col_var"] / total
        # `tiny` keeps 0 / 0 out of the padding when eps is 0.
        direction = leaf.grad / jnp.sqrt(jnp.maximum(variance, jnp.maximum(floor * floor, limits.tiny)))
        size = rate * jnp.maximum(_rms(leaf.param, form), self.eps[1])
        update = -size / jnp.maximum(_rms(direction, form) / self.d, 1) * direction
        return self.shrunk(update, lr, leaf.param), new


def adafactor(
    lr: Rate = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: Rate = 0.0,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """Adafactor, as `torch.optim.Adafactor`. For a matrix it keeps one number a row and one a column.

    For a model with a `Scan` or experts, or from `parallelize`, give `TrainState.create` the `model`.

    Args:
        lr: The most that a step moves a weight, relative to its root mean square: a number or a schedule.
            At step `t` the bound is also `t ** -0.5`.
        beta2_decay: At step `t` the squared gradient enters its average with a share of `t ** beta2_decay`.
        eps: The least root of the variance, and the least root mean square that a weight is taken to have. None
            is the epsilon of the arithmetic, which is float32 for half-precision parameters too.
        d: The root mean square to which the direction is clipped.
        weight_decay: Each step shrinks a weight by `lr * weight_decay` of itself.
        maximize: Whether to climb the gradient.
        groups: Overrides by parameter path, as in `sgd`.
    """
    rule = _Adafactor(
        lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, maximize=maximize
    )
    return transformation(rule, groups)
