"""A training run as one pytree, and compiled steps over it."""

from funcnn.train.evaluation import evaluate
from funcnn.train.state import TrainState
from funcnn.train.steps import eval_step, train_step

__all__ = ["TrainState", "eval_step", "evaluate", "train_step"]
