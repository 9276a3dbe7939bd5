"""Time and memory of one AdamW step in float32, bfloat16, each FP8 recipe and Flax's FP8.

    python -m benchmarks.fp8

The model is a stack of residual MLP blocks, on whatever device JAX finds. Parameters are float32 except in
low-memory mode; activations are bfloat16 except in the float32 row. A CPU emulates FP8 and gains no speed.
"""

import argparse
import statistics
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from rich.console import Console
from rich.table import Table

import funcnn as fn

RATE = 1e-4
CONVERSIONS = {
    "float32": None,
    "bfloat16": None,
    "tensorwise": {"recipe": "tensorwise"},
    "rowwise": {"recipe": "rowwise"},
    "blockwise": {"recipe": "blockwise"},
    "delayed": {"recipe": "delayed"},
    "low-memory": {"weight_dtype": jnp.float16},
}
VARIANTS = [*CONVERSIONS, "flax-fp8"]


class Block(fn.Module):
    def __init__(self, width):
        self.fc1 = fn.Linear(width, 4 * width)
        self.fc2 = fn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.fc2(jax.nn.relu(self.fc1(x)))


class FlaxStack(nn.Module):
    blocks: int

    @nn.compact
    def __call__(self, x):
        def dense(features):
            return nn.Dense(features, dtype=x.dtype, dot_general_cls=nn.Fp8DirectDotGeneralOp)

        for _ in range(self.blocks):
            x = x + dense(x.shape[-1])(jax.nn.relu(dense(4 * x.shape[-1])(x)))
        return x


def mean_square(y):
    return jnp.mean(jnp.square(y.astype(jnp.float32)))


def funcnn_step(name, x, blocks):
    """`(step, run, bytes of weights, gradients and moments)`."""
    model = fn.Sequential(*(Block(x.shape[-1]) for _ in range(blocks)))
    if CONVERSIONS[name] is not None:
        model = fn.fp8.convert_to_float8_training(model, **CONVERSIONS[name])
    model = model if name == "float32" else fn.autocast(model, jnp.bfloat16)
    opt = fn.fp8.adamw(RATE) if name == "low-memory" else fn.optim.adamw(RATE)
    run = fn.TrainState.create(model.init(jax.random.key(0)), opt, state=model.init_state())
    gradient = fn.fp8.value_and_grad(lambda params: mean_square(model.apply(params, x, state=run.state)))
    held = size_of(run.params, jax.eval_shape(gradient, run.params)[1], run.opt_state)
    return fn.train_step(model, lambda model, x: mean_square(model(x)), opt), run, held


def flax_step(x, blocks):
    """As `funcnn_step`. Flax returns its new scales and histories as their gradients."""
    model, opt = FlaxStack(blocks), optax.adamw(RATE)
    variables = jax.jit(model.init)(jax.random.key(0), x)

    def step(run, x):
        variables, opt_state = run
        loss, grads = jax.value_and_grad(lambda variables: mean_square(model.apply(variables, x)))(variables)
        updates, opt_state = opt.update(grads["params"], opt_state, variables["params"])
        params = optax.apply_updates(variables["params"], updates)
        after = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        return (after, opt_state), {"loss": loss}

    run = variables, opt.init(variables["params"])
    return jax.jit(step, donate_argnums=0), run, size_of(run, variables)


def size_of(*trees):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


def measure(name, args):
    """The median seconds of a step, the bytes that it holds, and the compiled step's peak bytes."""
    x = np.random.default_rng(0).standard_normal((args.tokens, args.width), np.float32)
    x = jnp.asarray(x, jnp.float32 if name == "float32" else jnp.bfloat16)
    step, run, held = flax_step(x, args.blocks) if name == "flax-fp8" else funcnn_step(name, x, args.blocks)
    compiled = step.lower(run, x).compile()
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak += memory.output_size_in_bytes - memory.alias_size_in_bytes
    seconds = []
    for _ in range(1 + args.steps):
        start = time.perf_counter()
        run, metrics = jax.block_until_ready(compiled(run, x))
        seconds.append(time.perf_counter() - start)
    if not np.isfinite(metrics["loss"]):
        raise FloatingPointError(f"{name} reached a loss of {metrics['loss']}, so its time means nothing.")
    return statistics.median(seconds[1:]), held, peak


def main():
    fn.configure_cpu()
    device = jax.devices()[0]
    small = device.platform == "cpu"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=512 if small else 4096)
    parser.add_argument("--tokens", type=int, default=256 if small else 8192)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5 if small else 30, help="timed steps, after a first")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    if min(args.width, args.tokens, args.blocks, args.steps) < 1:
        parser.error("sizes and --steps must be at least 1")

    count = args.blocks * (8 * args.width**2 + 5 * args.width)
    title = f"{count / 1e6:.1f}M parameters, {args.tokens} tokens, on {device.device_kind}"
    table = Table("variant", "ms a step", "bytes a parameter", "peak MiB", title=title)
    for name in args.variants:
        seconds, held, peak = measure(name, args)
        table.add_row(name, f"{seconds * 1e3:.1f}", f"{held / count:.2f}", f"{peak / 2**20:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
