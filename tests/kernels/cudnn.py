"""Stand-ins for cuDNN. Everything above its two kernels is JAX's own code: the checks, the rules, the partitioner."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax.numpy as jnp
import pytest
from jax.interpreters import mlir
from jax.nn import logsumexp

from funcnn.kernels.cuda import attention as cudnn
from funcnn.ops.attention import attention


@contextmanager
def pretended_cudnn(capability="8.0"):
    """Lets JAX trace cuDNN's attention on a machine without it, which is enough to lower it."""
    module = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    with (
        mock.patch.object(module, "check_cudnn_version", lambda: 91000),
        mock.patch.object(
            module, "check_compute_capability", lambda least: float(capability) >= float(least)
        ),
        mock.patch.object(cudnn, "available", lambda: True),
        mock.patch.object(cudnn, "_cards", lambda: [mock.Mock(compute_capability=capability)]),
    ):
        yield module


@contextmanager
def simulated_cudnn():
    """Runs the CUDA forms of attention on the CPU."""
    forms = [replace(form, platform="cpu") for form in attention.forms if form.platform == "cuda"]
    with pretended_cudnn() as module, mock.patch.object(attention, "forms", forms):
        mlir.register_lowering(module._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
        mlir.register_lowering(module._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")
        yield


def _scores(q, k, v, bias, lengths, *, scale, mask_type, sliding_window_length, **_):
    """The scores, the keys and values for each query head, and which keys are not padding."""
    k, v = (jnp.repeat(x.astype("float32"), q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("nlhe,nshe->nhls", q, k) * scale + (bias if bias.size else 0)
    behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    real = jnp.arange(k.shape[1]) < (
        lengths[:, None] if "PADDING" in mask_type.name else jnp.full((1, 1), jnp.inf)
    )
    seen = ((behind >= 0) | ("CAUSAL" not in mask_type.name)) & (behind < (sliding_window_length or jnp.inf))
    return jnp.where(seen & real[:, None, None], scores, -jnp.inf), k, v, real


def _forward(q, k, v, bias, _, lengths, *others, is_training, **settings):
    scores, _, v, _ = _scores(q, k, v, bias, lengths, **settings)
    totals = logsumexp(scores, -1)
    y = jnp.einsum("nhls,nshe->nlhe", jnp.exp(scores - totals[..., None]), v).astype(q.dtype)
    return (y, totals) if is_training else (y,)


def _backward(q, k, v, bias, _, lengths, *others, variadic_args, **settings):
    (totals, y, g), (scores, keys, values, real) = others[-3:], _scores(q, k, v, bias, lengths, **settings)
    weights = jnp.exp(scores - totals[..., None])
    means = jnp.einsum("nlhe,nlhe->nhl", g.astype("float32"), y)[..., None]
    g_scores = settings["scale"] * weights * (jnp.einsum("nlhe,nshe->nhls", g, values) - means)
    sums = (
        jnp.einsum("nhls,nlhe->nshe", *pair).reshape(*k.shape[:3], -1, k.shape[3]).sum(3)
        for pair in ((g_scores, q), (weights, g))
    )
    # Nothing promises a value at the padding.
    g_k, g_v = (jnp.where(real[:, :, None, None], x, jnp.nan) for x in sums)
    gradients = jnp.einsum("nhls,nshe->nlhe", g_scores, keys), g_k, g_v, *[bias * jnp.nan] * variadic_args[1]
    return [x.astype(q.dtype) for x in gradients]
