"""Optimizers with `torch.optim`'s arguments and numbers, as `optax.GradientTransformation`s."""

from funcnn.optim.adaptive import adagrad, nadam, radam
from funcnn.optim.factored import adafactor
from funcnn.optim.orthogonal import muon
from funcnn.optim.rules import adam, adamw, rmsprop, sgd
from funcnn.optim.stored import for_model
from funcnn.optim.transform import OptimizerState

__all__ = [
    "OptimizerState",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "for_model",
    "muon",
    "nadam",
    "radam",
    "rmsprop",
    "sgd",
]
