"""Elementwise steps between convolutions, which work channels last here.

XLA cancels transposes inside a kernel, but it stores a value with its axes in the order in which it was computed.
SiLU stores its sigmoid, which channels first would slow a network such as EfficientNet by a quarter.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.ops import activation, norm
from funcnn.ops.dispatch import Kernel, differentiated


def moved(arrays: Any, source: int, target: int) -> Any:
    """A tree of arrays with one axis of each moved."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, source, target), arrays)


def _channels_last(operation: Kernel, *arrays: Array | None) -> Array:
    return moved(operation.reference(*moved(arrays, 1, -1)), -1, 1)


def _has_channels(x: Array, by_channel: Array, *_: Any) -> bool:
    return x.ndim > 2 and by_channel.shape[1] > 1


def _is_image(x: Array, *_: Any) -> bool:
    """With three dimensions, it is more often a sequence of tokens. A wrong guess only costs time."""
    return x.ndim > 3


for _operation, _when in (activation.silu, _is_image), (norm.standardize_with, _has_channels):
    _operation.register("cpu", when=_when, **differentiated(partial(_channels_last, _operation)))
