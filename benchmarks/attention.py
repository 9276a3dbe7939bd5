"""What causal attention and its gradients cost under windows and packed documents: `python -m benchmarks.attention`.

It runs on whatever device JAX finds: in float32 on a CPU, and in bfloat16 elsewhere.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.table import Table

import funcnn as fn
import funcnn.functional as F
from benchmarks.turns import race


def masks(length):
    """By name, the options and how many keys each query sees."""
    at, found = np.arange(length), {}
    for width in (length // 32, length // 16, length // 8, length // 4):
        found[f"window of {width}"] = {"window": width}, np.minimum(at + 1, width)
    width = length // 8
    found[f"documents of {width}"] = {"segment_ids": at[None] // width}, at % width + 1
    return found | {"causal only": ({}, at + 1)}


def compiled(options, arrays):
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True, **options)

    def step(g, *arrays):
        y, pullback = jax.vjp(attend, *arrays)
        return y, pullback(g)

    return jax.jit(step).lower(*arrays).compile()


def main():
    fn.configure_cpu()
    device = jax.devices()[0]
    small = device.platform == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16384 if small else 32768)
    length = parser.parse_args().length
    if length < 32:
        parser.error("--length must be at least 32")

    heads, size, dtype = (4, 64, jnp.float32) if small else (32, 128, jnp.bfloat16)
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    arrays = [jnp.asarray(draw((1, n, length, size)), dtype) for n in (heads, heads, heads // 4, heads // 4)]
    cases = masks(length)
    steps = [compiled(options, arrays) for options, _ in cases.values()]
    times = race([partial(step, *arrays) for step in steps], 0.1, rounds=5)

    title = f"{length} tokens, {heads} heads of {size}, on {device.device_kind}"
    table = Table("mask", "keys a query", "ms", "temporary MiB", title=title)
    for (name, (_, keys)), step, seconds in zip(cases.items(), steps, times, strict=True):
        memory = step.memory_analysis().temp_size_in_bytes
        table.add_row(name, f"{keys.mean():.0f}", f"{seconds * 1e3:.0f}", f"{memory / 2**20:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
