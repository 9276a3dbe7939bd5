"""Compiles a training step of Llama 3 8B for eight GPUs that are not here, and prints what each would hold and move.

    JAX_PLATFORMS=cpu python -m benchmarks.llama_8b

It needs the `gpu-compiler` extra. The step has FSDP, bfloat16 autocast, clipped AdamW, packing, `scan` and `remat`.
"""

import argparse
import os

import jax
import jax.numpy as jnp
import optax

import funcnn as fn

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
# The sequences of a batch, and their length. Devices that have no sequence of their own share one.
BATCHES = [(8, 8192), (8, 32768), (1, 131072)]


def loss(model, batch):
    return model.loss(batch["input_ids"], batch["labels"], position_ids=batch["position_ids"])


def sized(card, rows, length, layers=32, compiler_options=None):
    """The step's `Estimate`."""
    mesh = fn.sharding.mesh(devices=fn.sharding.offline_devices(card, 8), data=rows, context=8 // rows)
    plan = fn.sharding.Plan(mesh, fsdp=("data", "context"), context_axis="context")
    model = fn.models.from_config(CONFIG | {"num_hidden_layers": layers}, scan=True, remat=True)
    model = fn.autocast(model, jnp.bfloat16)
    opt = optax.chain(optax.clip_by_global_norm(1.0), fn.optim.adamw(1e-5))
    run = fn.TrainState.create(plan.shard(jax.eval_shape(model.init, jax.random.key(0)), model), opt)
    ids = jax.ShapeDtypeStruct((rows, length), jnp.int32)
    batch = plan.shard_batch(dict.fromkeys(("input_ids", "labels", "position_ids"), ids))
    return fn.sharding.estimate(
        fn.train_step(model, loss, opt), run, batch, compiler_options=compiler_options
    )


def timed(*args):
    """The `Estimate`, and the CPU seconds of tracing and compiling, with those of ptxas."""
    jax.clear_caches()
    start = sum(os.times()[:4])
    return sized(*args), sum(os.times()[:4]) - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--card", choices=["h100", "a100"], default="h100")
    card = parser.parse_args().card
    jax.config.update("jax_enable_compilation_cache", False)
    sized(card, *BATCHES[0], 2)  # The first program pays for loading the compiler.
    for rows, length, layers in [(*BATCHES[0], 2), *((*batch, 32) for batch in BATCHES)]:
        estimate, seconds = timed(card, rows, length, layers)
        print(
            f"{rows} x {length} tokens, {layers} layers, {seconds:.1f} CPU seconds\n{estimate}\n", flush=True
        )


if __name__ == "__main__":
    main()
