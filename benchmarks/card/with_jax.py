"""What the contestants on JAX share."""

import jax
import jax.numpy as jnp

from benchmarks.card import llama

_repeated = jax.jit(jnp.resize, static_argnums=1)


def weight(size, name, shape):
    return _repeated(llama.pattern(size, name), shape)


class Trainer:
    """A subclass sets `run`, and `update(run, ids)`, which gives the next run and its metrics."""

    def __init__(self, size):
        self.ids = jnp.asarray(llama.tokens(size))

    def step(self):
        self.run, metrics = self.update(self.run, self.ids)
        return metrics["loss"]

    def wait(self):
        jax.block_until_ready(self.run)

    def peak_bytes(self):
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
