"""Cross entropy whose exponentials, and then its gradient, overwrite the logits."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from funcnn.kernels.cpu.fusion import computed_once
from funcnn.ops.dispatch import differentiated, on_one_device
from funcnn.ops.loss import pick, softmax_terms


def _terms(x: Array, ids: Array, *, axis: int) -> Any:
    picked, peak = computed_once(pick(x, ids, axis)), lax.stop_gradient(x).max(axis, keepdims=True)
    # This changes no value, and makes the exponentials wait until the targets have been read.
    peak = jnp.maximum(peak, lax.stop_gradient(picked)) if on_one_device() else peak
    return peak, jnp.log(jnp.exp(x - peak).sum(axis, keepdims=True)), picked


softmax_terms.register(
    "cpu", when=lambda x, ids, axis: ids is not None and 0 not in x.shape, **differentiated(_terms)
)
