"""SGD, Adam, AdamW and RMSprop.

The running averages are optax's. The rest of its optimizers differs from `torch.optim`: it has no dampening,
its AMSGrad takes the maximum after the bias correction, and its RMSprop scales by the rate before momentum.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from funcnn.core.unused import is_no_gradient, no_gradient
from funcnn.ops.entries import entries
from funcnn.optim.transform import (
    Elementwise,
    Groups,
    LeafStep,
    Moments,
    Rate,
    check_range,
    in_use,
    transformation,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SGD(Elementwise):
    momentum: Any
    dampening: float
    nesterov: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("momentum", self.momentum)
        if self.nesterov and (self._is_dampened() or not in_use(self.momentum)):
            raise ValueError(
                "nesterov needs a momentum above 0 and no dampening, "
                f"got momentum={self.momentum} and dampening={self.dampening}."
            )

    def _is_dampened(self) -> bool:
        return not isinstance(self.dampening, Array) and self.dampening != 0

    def buffers(self) -> list[str]:
        return ["momentum_buffer"] if in_use(self.momentum) else []

    def at(self, steps: Array, lr: Any) -> LeafStep:
        # The first gradient enters the buffer whole.
        share = entries(jnp.where(steps == 0, 1, 1 - self.dampening))
        # A schedule can hold the momentum at 0 for the first steps.
        starts_late = isinstance(self.momentum, Array) and self._is_dampened()

        def leaf(index: int, grad: Array, moments: Moments, param: Array) -> tuple[Array, Moments]:
            grad = self.decayed(grad, param)
            if not moments:
                return -lr * grad, {}
            old, part = moments["momentum_buffer"], share[index]
            if starts_late:
                # A buffer that has had no gradient yet holds the negative zeros that stand for none.
                old = jnp.where(steps[index] == 0, no_gradient(old), old)
                part = jnp.where(is_no_gradient(old), 1, part)
            buffer = _unless_zero(self.momentum, self.momentum * old + part * grad, old)
            direction = grad + self.momentum * buffer if self.nesterov else buffer
            return -lr * _unless_zero(self.momentum, direction, grad), {"momentum_buffer": buffer}

        return leaf


def _unless_zero(momentum: Any, moving: Array, resting: Array) -> Array:
    """While a schedule holds the momentum at 0, PyTorch leaves the buffer alone and steps without it."""
    return jnp.where(momentum == 0, resting, moving) if isinstance(momentum, Array) else moving


def bias_correction(beta: Any, count: Array) -> Array:
    """`1 - beta**count`. Written so, it would lose four of float32's seven digits at beta 0.999."""
    if not in_use(beta):
        return jnp.ones_like(count)
    return -jnp.expm1(count * (jnp.log(beta) if isinstance(beta, Array) else math.log(beta)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Averaging(Elementwise):
    """What Adam and its relatives share: averages of the gradient and its square, and two kinds of decay."""

    betas: tuple[Any, Any]
    eps: float
    decoupled_weight_decay: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"expected betas as a pair such as (0.9, 0.999), got {self.betas!r}.")
        check_range("betas[0]", self.betas[0], below=1)
        check_range("betas[1]", self.betas[1], below=1)
        check_range("eps", self.eps)

    def buffers(self) -> list[str]:
        return ["exp_avg", "exp_avg_sq"]

    def averaged(self, grad: Array, moments: Moments, param: Array) -> tuple[Array, Moments]:
        """The gradient with any L2 penalty, and the new averages."""
        if not self.decoupled_weight_decay:
            grad = self.decayed(grad, param)
        mean = optax.tree.update_moment(grad, moments["exp_avg"], self.betas[0], 1)
        square = optax.tree.update_moment(grad, moments["exp_avg_sq"], self.betas[1], 2)
        return grad, {"exp_avg": mean, "exp_avg_sq": square}

    def shrunk(self, update: Array, lr: Any, param: Array) -> Array:
        return super().shrunk(update, lr, param) if self.decoupled_weight_decay else update


@dataclass(frozen=True, eq=False, kw_only=True)
class _Adam(Averaging):
    amsgrad: bool

    def buffers(self) -> list[str]:
        return [*super().buffers(), *(["max_exp_avg_sq"] if self.amsgrad else [])]

    def at(self, steps: Array, lr: Any) -> LeafStep:
        beta1, beta2 = self.betas
        count = steps.astype(float) + 1
        rate = entries(-lr / bias_correction(beta1, count))
        unbias = entries(bias_correction(beta2, count) ** -0.5)

        def leaf(index: int, grad: Array, moments: Moments, param: Array) -> tuple[Array, Moments]:
            _, new = self.averaged(grad, moments, param)
            square = new["exp_avg_sq"]
            if self.amsgrad:
                square = new["max_exp_avg_sq"] = jnp.maximum(moments["max_exp_avg_sq"], square)
            update = rate[index] * (new["exp_avg"] / (unbias[index] * jnp.sqrt(square) + self.eps))
            return self.shrunk(update, lr, param), new

        return leaf


@dataclass(frozen=True, eq=False, kw_only=True)
class _RMSprop(Elementwise):
    alpha: Any
    eps: float
    momentum: Any
    centered: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("alpha", "eps", "momentum"):
            check_range(name, getattr(self, name))

    def buffers(self) -> list[str]:
        used = {"square_avg": True, "momentum_buffer": in_use(self.momentum), "grad_avg": self.centered}
        return [name for name in used if used[name]]

    def at(self, steps: Array, lr: Any) -> LeafStep:
        def leaf(index: int, grad: Array, moments: Moments, param: Array) -> tuple[Array, Moments]:
            grad = self.decayed(grad, param)
            square = optax.tree.update_moment(grad, moments["square_avg"], self.alpha, 2)
            new = {"square_avg": square}
            if self.centered:
                mean = new["grad_avg"] = optax.tree.update_moment(grad, moments["grad_avg"], self.alpha, 1)
                # Under a steady gradient, rounding can make the variance negative.
                square = jnp.maximum(square - mean * mean, 0)
            direction = grad / (jnp.sqrt(square) + self.eps)
            if in_use(self.momentum):
                old = moments["momentum_buffer"]
                new["momentum_buffer"] = _unless_zero(self.momentum, self.momentum * old + direction, old)
                direction = _unless_zero(self.momentum, new["momentum_buffer"], direction)
            return -lr * direction, new

        return leaf


def sgd(
    lr: Rate = 1e-3,
    momentum: Rate = 0.0,
    dampening: float = 0.0,
    weight_decay: Rate = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """Stochastic gradient descent, as `torch.optim.SGD`.

    Args:
        lr: The rate: a number, or a schedule that maps the number of earlier updates to one. `momentum`,
            `weight_decay`, and the `betas` and `alpha` of other optimizers take schedules too.
        momentum: The share of the last step's direction that is kept.
        dampening: The share of a gradient that is left out of the momentum, from the second step on.
        weight_decay: An L2 penalty, added to the gradient.
        nesterov: Whether to look one step ahead. It needs momentum and no dampening.
        maximize: Whether to climb the gradient.
        groups: Maps globs of parameter paths to overrides of the other arguments, such as
            `{"*.bias": {"weight_decay": 0.0}}`. Every glob that matches a path applies, and the first wins
            a conflict. A glob that matches nothing raises. `"lr_scale"` multiplies a group's rate.
    """
    rule = _SGD(
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
    )
    return transformation(rule, groups)


def adam(
    lr: Rate = 1e-3,
    betas: tuple[Rate, Rate] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Rate = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """Adam, as `torch.optim.Adam`. Moments and arithmetic are float32 for half-precision parameters.

    Args:
        lr: The rate: a number or a schedule.
        betas: The decay of the averages of the gradient and of its square.
        eps: Added to the root of the second average.
        weight_decay: An L2 penalty, added to the gradient.
        amsgrad: Whether to divide by the largest second average so far.
        maximize: Whether to climb the gradient.
        decoupled_weight_decay: Whether to shrink the weights directly, as `adamw` does.
        groups: Overrides by parameter path, as in `sgd`.
    """
    rule = _Adam(
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=decoupled_weight_decay,
    )
    return transformation(rule, groups)


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[Rate, Rate] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Rate = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """`adam` that shrinks each weight by `lr * weight_decay` of itself a step, as `torch.optim.AdamW`."""
    return adam(
        lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True, groups=groups
    )


def rmsprop(
    lr: Rate = 1e-2,
    alpha: Rate = 0.99,
    eps: float = 1e-8,
    weight_decay: Rate = 0.0,
    momentum: Rate = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """RMSprop, as `torch.optim.RMSprop`.

    Args:
        lr: The rate: a number or a schedule.
        alpha: The decay of the average of the squared gradient.
        eps: Added to the root of that average.
        weight_decay: An L2 penalty, added to the gradient.
        momentum: The share of the last step's direction that is kept.
        centered: Whether to divide by the gradient's standard deviation, not its root mean square.
        maximize: Whether to climb the gradient.
        groups: Overrides by parameter path, as in `sgd`.
    """
    rule = _RMSprop(
        lr=lr,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        momentum=momentum,
        centered=centered,
        maximize=maximize,
    )
    return transformation(rule, groups)
