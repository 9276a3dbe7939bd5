"""Times a mixture of experts against a dense layer that has as many weights as one token uses.

    python -m benchmarks.experts

Both are gated feed-forward layers: in float32 on a CPU, and elsewhere in bfloat16, at the sizes of Qwen3-30B-A3B and
Mixtral. The routers are random; a skewed one favours some experts, as a trained one does.
"""

import argparse
from functools import partial

import jax
import numpy as np

import funcnn as fn
import funcnn.functional as F
from benchmarks.turns import race

# Tokens, their width, the width inside an expert, the experts, and how many of them a token uses.
CPU_SIZES = [(4096, 512, 1024, 16, 2), (1024, 512, 1024, 16, 2), (1, 1024, 2048, 16, 2)]
ACCELERATOR_SIZES = [(16384, 2048, 768, 128, 8), (16384, 4096, 14336, 8, 2)]


class Dense(fn.Module):
    def __init__(self, width, inner):
        self.gate_proj = fn.Linear(width, inner, bias=False)
        self.up_proj = fn.Linear(width, inner, bias=False)
        self.down_proj = fn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def forward(model, params, x):
    return model.apply(params, x)


def training(model, params, x):
    """The loss, and its gradients for the weights and the input."""
    return jax.value_and_grad(lambda params, x: (model.apply(params, x) ** 2).mean(), (0, 1))(params, x)


def compare(tokens, width, inner, experts, top_k, dtype, seconds):
    key = jax.random.key(0)
    dense, mixture = Dense(width, top_k * inner), fn.MixtureOfExperts(width, inner, experts, top_k)
    weights, params = dense.init(key, dtype=dtype), mixture.init(key, dtype=dtype)
    even = jax.random.normal(key, (tokens, width), dtype)
    inputs = {"even": even, "skewed": even + jax.random.normal(jax.random.key(1), (width,), dtype)}
    for work in (forward, training) if tokens > 1 else (forward,):
        run = jax.jit(work, static_argnums=0)
        calls = [
            partial(run, dense, weights, even),
            *(partial(run, mixture, params, x) for x in inputs.values()),
        ]
        jax.block_until_ready([call() for call in calls])
        base, *times = race(calls, seconds, rounds=5)
        cells = [
            f"{name} (busiest {busiest(params, x, top_k):.1f}x) {time / base:.2f}"
            for (name, x), time in zip(inputs.items(), times, strict=True)
        ]
        print(
            f"{tokens} x {width} -> {inner}, {work.__name__}: dense {base * 1e3:.1f} ms;",
            "; ".join(cells),
            flush=True,
        )


def busiest(params, x, top_k):
    """The busiest expert's tokens, over the mean."""
    router = np.asarray(params["gate"]["weight"], np.float32)
    chosen = np.argsort(np.asarray(x, np.float32) @ router.T)[:, -top_k:]
    return np.bincount(chosen.ravel()).max() * len(router) / chosen.size


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=0.05, help="the least length of a turn")
    seconds = parser.parse_args().seconds
    fn.configure_cpu()
    sizes, dtype = (
        (CPU_SIZES, "float32") if jax.default_backend() == "cpu" else (ACCELERATOR_SIZES, "bfloat16")
    )
    for size in sizes:
        compare(*size, dtype, seconds)


if __name__ == "__main__":
    main()
