"""Times a mixture of experts against a dense layer that has as many weights as one token uses.

    python -m benchmarks.experts

Both are gated feed-forward layers in float32. The routers are random; a skewed one favours some experts, as a
trained one does.
"""

import argparse
from functools import partial

import jax
import numpy as np

import funcnn as fn
import funcnn.functional as F
from benchmarks.turns import race

EXPERTS, TOP_K = 16, 2
# Tokens, their width, and the width inside an expert.
SIZES = [(4096, 512, 1024), (1024, 512, 1024), (1, 1024, 2048)]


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


def compare(tokens, width, inner, seconds):
    key = jax.random.key(0)
    dense, mixture = Dense(width, TOP_K * inner), fn.MixtureOfExperts(width, inner, EXPERTS, TOP_K)
    weights, params = dense.init(key), mixture.init(key)
    even = jax.random.normal(key, (tokens, width))
    inputs = {"even": even, "skewed": even + jax.random.normal(jax.random.key(1), (width,))}
    for work in (forward, training) if tokens > 1 else (forward,):
        run = jax.jit(work, static_argnums=0)
        calls = [
            partial(run, dense, weights, even),
            *(partial(run, mixture, params, x) for x in inputs.values()),
        ]
        jax.block_until_ready([call() for call in calls])
        base, *times = race(calls, seconds, rounds=5)
        cells = [
            f"{name} (busiest {busiest(params, x):.1f}x) {time / base:.2f}"
            for (name, x), time in zip(inputs.items(), times, strict=True)
        ]
        print(
            f"{tokens} x {width} -> {inner}, {work.__name__}: dense {base * 1e3:.1f} ms;",
            "; ".join(cells),
            flush=True,
        )


def busiest(params, x):
    """The busiest expert's tokens, over the mean."""
    chosen = np.argsort(np.asarray(x) @ np.asarray(params["gate"]["weight"]).T)[:, -TOP_K:]
    return np.bincount(chosen.ravel()).max() * EXPERTS / chosen.size


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=0.05, help="the least length of a turn")
    seconds = parser.parse_args().seconds
    fn.configure_cpu()
    for size in SIZES:
        compare(*size, seconds)


if __name__ == "__main__":
    main()
