"""Adagrad, RAdam and NAdam.

The running averages are optax's. Its Adagrad adds `eps` under the root, its RAdam adds it after the bias correction,
and its NAdam has no schedule of momentum.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from funcnn.ops.entries import entries
from funcnn.optim.rules import Averaging, bias_correction
from funcnn.optim.stored import Form
from funcnn.optim.transform import Elementwise, Groups, LeafStep, Moments, Rate, check_range, transformation


@dataclass(frozen=True, eq=False, kw_only=True)
class _Adagrad(Elementwise):
    lr_decay: float
    initial_accumulator_value: float
    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lr_decay", "initial_accumulator_value", "eps"):
            check_range(name, getattr(self, name))

    def buffers(self) -> list[str]:
        return ["sum"]

    def initial(self, buffer: str, zeros: Array, form: Form) -> Array:
        return zeros + jnp.asarray(self.initial_accumulator_value, zeros.dtype)

    def at(self, steps: Array, lr: Any) -> LeafStep:
        rate = entries(-lr / (1 + steps.astype(float) * self.lr_decay))

        def leaf(index: int, grad: Array, moments: Moments, param: Array) -> tuple[Array, Moments]:
            grad = self.decayed(grad, param)
            total = moments["sum"] + grad * grad
            return rate[index] * (grad / (jnp.sqrt(total) + self.eps)), {"sum": total}

        return leaf


def _window(beta: Any, count: Array) -> Array:
    """RAdam's `rho_t`, the length of the plain average that the second moment amounts to.

    The paper takes it as the difference of two numbers near `2 / (1 - beta)`. In float32 that starts the adaptive
    steps one too early at beta 0.9999. Here it is `count * share(count * h) + 1 - share(h)`, with `h = -log(beta) / 2`.
    """

    def share(x: Any) -> Array:
        """`1 + 1 / x - coth(x)`."""
        series = 1 - x * (1 / 3 - x**2 * (1 / 45 - x**2 * (2 / 945 - x**2 / 4725)))
        return jnp.where(x < 0.25, series, 1 / x - 2 / jnp.expm1(2 * x))

    half = -jnp.log1p(jnp.asarray(beta - 1, float)) / 2
    return count * share(count * half) + (1 - share(half))


@dataclass(frozen=True, eq=False, kw_only=True)
class _RAdam(Averaging):
    def at(self, steps: Array, lr: Any) -> LeafStep:
        beta1, beta2 = self.betas
        count = steps.astype(float) + 1
        rho, limit = _window(beta2, count), 2 / (1 - beta2) - 1
        rectified = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        scale = jnp.where(rho > 5, jnp.sqrt(rectified * bias_correction(beta2, count)), 1)
        rate, adapts = entries(-lr * scale / bias_correction(beta1, count)), entries(rho > 5)

        def leaf(index: int, grad: Array, moments: Moments, param: Array) -> tuple[Array, Moments]:
            _, new = self.averaged(grad, moments, param)
            root = jnp.where(adapts[index], jnp.sqrt(new["exp_avg_sq"]) + self.eps, 1)
            return self.shrunk(rate[index] * (new["exp_avg"] / root), lr, param), new

        return leaf


@dataclass(frozen=True, eq=False, kw_only=True)
class _NAdam(Averaging):
    momentum_decay: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("momentum_decay", self.momentum_decay)

    def buffers(self) -> list[str]:
        return [*super().buffers(), "mu_product"]

    def initial(self, buffer: str, zeros: Array, form: Form) -> Array:
        return jnp.ones((), zeros.dtype) if buffer == "mu_product" else zeros

    def at(self, steps: Array, lr: Any) -> LeafStep:
        beta1, beta2 = self.betas
        count = steps.astype(float) + 1
        mu, mu_next = (
            entries(beta1 * (1 - 0.5 * jnp.exp(math.log(0.96) * self.momentum_decay * t)))
            for t in (count, count + 1)
        )
        unbias = entries(bias_correction(beta2, count) ** -0.5)

        def leaf(index: int, grad: Array, moments: Moments, param: Array) -> tuple[Array, Moments]:
            grad, new = self.averaged(grad, moments, param)
            product = new["mu_product"] = moments["mu_product"] * mu[index]
            ahead = (1 - mu[index]) / (1 - product) * grad
            ahead += mu_next[index] / (1 - product * mu_next[index]) * new["exp_avg"]
            root = unbias[index] * jnp.sqrt(new["exp_avg_sq"]) + self.eps
            return self.shrunk(-lr * (ahead / root), lr, param), new

        return leaf


def adagrad(
    lr: Rate = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: Rate = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """Adagrad, as `torch.optim.Adagrad`.

    Args:
        lr: The rate: a number or a schedule.
        lr_decay: After `n` steps of a parameter, its rate is divided by `1 + n * lr_decay`.
        weight_decay: An L2 penalty, added to the gradient.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Added to the root of that sum.
        maximize: Whether to climb the gradient.
        groups: Overrides by parameter path, as in `sgd`.
    """
    rule = _Adagrad(
        lr=lr,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
        maximize=maximize,
    )
    return transformation(rule, groups)


def radam(
    lr: Rate = 1e-3,
    betas: tuple[Rate, Rate] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Rate = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """Rectified Adam, as `torch.optim.RAdam`. The arguments are `adam`'s.

    Its first five steps or so use the momentum alone, and the adaptive ones after them start small.
    """
    rule = _RAdam(
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
    return transformation(rule, groups)


def nadam(
    lr: Rate = 2e-3,
    betas: tuple[Rate, Rate] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Rate = 0.0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
) -> optax.GradientTransformation:
    """Adam with Nesterov's momentum, as `torch.optim.NAdam`.

    At step `t` the momentum is `betas[0] * (1 - 0.96 ** (t * momentum_decay) / 2)`. The other arguments are `adam`'s.
    """
    rule = _NAdam(
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        momentum_decay=momentum_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
    return transformation(rule, groups)
