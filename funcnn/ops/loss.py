"""Cross entropy, at each position. The classes are dimension 1, or the only one."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.ops.dispatch import kernel


def cross_entropies(
    x: Array, target: Array, weights: Array | None, ignore_index: int, smoothing: float
) -> Array:
    """`-sum(weights * p * log_softmax(x))`, where `p` is the smoothed target: probabilities, or a one at each id."""
    axis = min(1, x.ndim - 1)
    classes = x.shape[axis]
    ids = None if target.ndim == x.ndim else target
    peak, log_total, picked = softmax_terms(x, ids, axis=axis)
    peak = lax.stop_gradient(peak)
    surprises = log_total - (x - peak)
    if weights is not None:
        surprises = surprises * weights.reshape(-1, *[1] * (x.ndim - axis - 1))
    if ids is None:
        mixed = target * (1 - smoothing) + smoothing / classes if smoothing else target
        return (surprises * mixed).sum(axis)

    ignored = target == ignore_index
    chosen = (log_total - (picked - peak)).squeeze(axis)
    losses = jnp.where(ignored, 0, chosen) * shares(target, weights, classes, ignore_index, x.dtype)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * jnp.where(ignored, 0, surprises.mean(axis))
    return losses


@kernel
def softmax_terms(x: Array, ids: Array | None, *, axis: int) -> tuple[Array, Array, Array | None]:
    """The largest logit, `log(sum(exp(x - largest)))`, and the logit that each id names."""
    peak = lax.stop_gradient(x).max(axis, keepdims=True, initial=-jnp.inf)
    log_total = jnp.log(jnp.exp(x - peak).sum(axis, keepdims=True))
    return peak, log_total, None if ids is None else pick(x, ids, axis)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def pick(x: Array, ids: Array, axis: int) -> Array:
    """The element along `axis` that each id names."""
    return jnp.take_along_axis(x, jnp.expand_dims(ids, axis), axis, mode="clip")


@pick.defjvp
def _pick_jvp(axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # A gather's own gradient is a scatter into zeros, which is one more array of the logits' size.
    x, ids = primals
    # JAX moves what no chunk changes out of a loop, and would keep positions of the logits' whole shape.
    row = [size if dim == axis else 1 for dim, size in enumerate(x.shape)]
    chosen = lax.broadcasted_iota(ids.dtype, row, axis) == jnp.expand_dims(ids, axis)
    return pick(x, ids, axis), lax.select(chosen, tangents[0], jnp.zeros_like(x)).sum(axis, keepdims=True)


def shares(ids: Array, weights: Array | None, classes: int, ignore_index: int, dtype: jnp.dtype) -> Array:
    """Each id's class weight: 0 if it is ignored, and NaN if it is out of range."""
    known = jnp.ones((), dtype) if weights is None else weights.at[ids].get(mode="clip")
    return jnp.where(ids == ignore_index, 0, jnp.where((ids >= 0) & (ids < classes), known, jnp.nan))
