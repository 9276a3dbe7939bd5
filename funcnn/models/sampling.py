"""From logits to the next token."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn.core.initialize import check_key
from funcnn.models.generation_config import Defaults

# What transformers samples from when a checkpoint sets do_sample and no top_k.
_USUAL_TOP_K = 50


class Sampling(NamedTuple):
    """How to choose a token. A step that is None is left out of the compiled program."""

    temperature: float | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None


def first(*values: Any) -> Any:
    """The first value that is not None."""
    return next((value for value in values if value is not None), None)


def settings(
    defaults: Defaults,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    penalty: float | None,
    rng: Array | None,
) -> tuple[Sampling, int | None]:
    """The caller's options with the checkpoint's in the gaps, and `top_k`, which is compiled in."""
    if first(temperature, top_k, top_p) is not None or (defaults.do_sample and rng is not None):
        temperature = first(temperature, defaults.temperature, 1.0)
        top_k = first(top_k, defaults.top_k, _USUAL_TOP_K if defaults.do_sample else None)
        top_p = first(top_p, defaults.top_p)
    penalty = first(penalty, defaults.repetition_penalty)
    if temperature is not None and not 0 <= temperature < np.inf:
        raise ValueError(f"expected a temperature of 0 or more, got {temperature}.")
    if top_k is not None and operator.index(top_k) < 0:
        raise ValueError(f"expected top_k of 1 or more, or 0 for every token, got {top_k}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"expected top_p above 0 and at most 1, got {top_p}.")
    if defaults.min_p is not None and not 0 <= defaults.min_p <= 1:
        raise ValueError(f"expected min_p between 0 and 1, got {defaults.min_p}.")
    if penalty is not None and not penalty > 0:
        raise ValueError(f"expected a positive repetition_penalty, got {penalty}.")
    if temperature:
        if rng is None:
            raise ValueError("sampling needs a random key. Pass rng=, such as jax.random.key(0).")
        check_key(rng)
    top_p, penalty = (None if value == 1 else value for value in (top_p, penalty))
    return Sampling(temperature or None, top_p, defaults.min_p or None, penalty), top_k or None


@functools.partial(jax.jit, static_argnames="top_k")
def choose(
    logits: Array,
    seen: Array | None,
    allowed: Array | None,
    sampling: Sampling,
    rng: Any,
    step: int,
    top_k: int | None,
) -> tuple[Array, Array | None]:
    """The next token of each row, or -1 where the logits are NaN, and which tokens have now been seen."""
    if logits.ndim != 2:
        raise ValueError(
            f"expected prefill and decode to give logits of (batch, vocabulary), got {logits.shape}."
        )
    logits = logits.astype(jnp.float32)
    broken = jnp.isnan(logits).any(-1)
    if seen is not None and (penalty := sampling.repetition_penalty) is not None:
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    if allowed is not None:
        logits = jnp.where(allowed, logits, -jnp.inf)
    if sampling.temperature is None:
        tokens = logits.argmax(-1)
    else:
        logits = (logits - logits.max(-1, keepdims=True)) / sampling.temperature
        logits = truncated(logits, top_k, sampling.top_p)
        if sampling.min_p is not None:
            logits = jnp.where(logits < jnp.log(sampling.min_p), -jnp.inf, logits)
        tokens = jax.random.categorical(jax.random.fold_in(rng, step), logits)
    if seen is not None:
        seen |= jnp.arange(seen.shape[1]) == tokens[:, None]
    return jnp.where(broken, -1, tokens).astype(jnp.int32), seen


def truncated(logits: Array, top_k: int | None, top_p: float | None) -> Array:
    """Logits with minus infinity outside the `top_k` likeliest, and then outside the `top_p` nucleus."""
    if top_k is not None and top_k < logits.shape[-1]:
        least = jax.lax.top_k(logits, top_k)[0][..., -1:]
        logits = jnp.where(logits < least, -jnp.inf, logits)
    if top_p is None:
        return logits
    # Sorting a vocabulary takes XLA:CPU half as long as a small model's step. Non-negative floats order as
    # their bits do, so bisect on those for the least probability that the nucleus needs.
    probabilities = jax.nn.softmax(logits)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(index: Array, least: Array) -> Array:
        higher = least | (1 << (29 - index))
        mass = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(mass >= top_p, higher, least)

    least = jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1]))
    return jnp.where(bits < least, -jnp.inf, logits)
