"""Optimizers and schedules with `torch.optim`'s arguments and numbers, for optax."""

from funcnn.optim.adaptive import adagrad, nadam, radam
from funcnn.optim.factored import adafactor
from funcnn.optim.orthogonal import muon
from funcnn.optim.rules import adam, adamw, rmsprop, sgd
from funcnn.optim.schedules.base import Schedule
from funcnn.optim.schedules.composed import chained_scheduler, per_epoch, sequential_lr
from funcnn.optim.schedules.cycles import cosine_annealing_warm_restarts, cyclic_lr, one_cycle_lr
from funcnn.optim.schedules.decay import (
    constant_lr,
    cosine_annealing_lr,
    exponential_lr,
    lambda_lr,
    linear_lr,
    multi_step_lr,
    multiplicative_lr,
    polynomial_lr,
    step_lr,
    swa_lr,
)
from funcnn.optim.schedules.plateau import ReduceOnPlateau, reduce_lr_on_plateau
from funcnn.optim.schedules.warm_up import (
    get_constant_schedule_with_warmup,
    get_cosine_schedule_with_warmup,
    get_linear_schedule_with_warmup,
)
from funcnn.optim.spellings import explained as _explained
from funcnn.optim.state import OptimizerState
from funcnn.optim.stored import for_model

__all__ = [
    "OptimizerState",
    "ReduceOnPlateau",
    "Schedule",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "chained_scheduler",
    "constant_lr",
    "cosine_annealing_lr",
    "cosine_annealing_warm_restarts",
    "cyclic_lr",
    "exponential_lr",
    "for_model",
    "get_constant_schedule_with_warmup",
    "get_cosine_schedule_with_warmup",
    "get_linear_schedule_with_warmup",
    "lambda_lr",
    "linear_lr",
    "multi_step_lr",
    "multiplicative_lr",
    "muon",
    "nadam",
    "one_cycle_lr",
    "per_epoch",
    "polynomial_lr",
    "radam",
    "reduce_lr_on_plateau",
    "rmsprop",
    "sequential_lr",
    "sgd",
    "step_lr",
    "swa_lr",
]

for _make in adafactor, adagrad, adam, adamw, muon, nadam, radam, rmsprop, sgd:
    globals()[_make.__name__] = _explained(_make)
