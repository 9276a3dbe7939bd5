"""Cross entropy whose exponentials, and then its gradient, overwrite the logits."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from funcnn.kernels.cpu.fusion import computed_once
from funcnn.ops.dispatch import on_one_device
from funcnn.ops.loss import is_class, softmax_terms


def _keep(x: Array, ids: Array, *, axis: int) -> Any:
    picked = computed_once(jnp.take_along_axis(x, jnp.expand_dims(ids, axis), axis, mode="clip"))
    peak = x.max(axis, keepdims=True)
    # This changes no value, and makes the exponentials wait until the targets have been read.
    peak = jnp.maximum(peak, picked) if on_one_device() else peak
    exponentials = jnp.exp(x - peak)
    total = exponentials.sum(axis, keepdims=True)
    return (peak, jnp.log(total), picked), (exponentials, total)


def _forward(x: Array, ids: Array, *, axis: int) -> Any:
    return _keep(x, ids, axis=axis)[0]


def _backward(saved: Any, g: Any, x: Array, ids: Array, *, axis: int) -> tuple[Array, None]:
    (exponentials, total), (_, g_log_total, g_picked) = saved, g
    return exponentials * (g_log_total / total) + jnp.where(is_class(ids, x.shape, axis), g_picked, 0), None


def _has_ids(x: Array, ids: Array | None, *, axis: int) -> bool:
    return ids is not None and 0 not in x.shape


softmax_terms.register("cpu", forward=_forward, keep=_keep, backward=_backward, when=_has_ids)
