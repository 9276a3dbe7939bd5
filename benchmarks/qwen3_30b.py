"""Compiles a training step of Qwen3-30B-A3B for eight H100s that are not here, and prints what each would need.

    JAX_PLATFORMS=cpu python -m benchmarks.qwen3_30b

It needs the `gpu-compiler` extra. The step has FSDP, bfloat16 autocast, clipped AdamW, packing, `scan`, `remat` and the
balancing loss, and 4,096 tokens on each card.
"""

import jax
import jax.numpy as jnp
import optax

import funcnn as fn
from benchmarks.llama_8b import loss

CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "output_router_logits": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
}


def sized(expert_axis, compiler_options=None):
    """The step's `Estimate`."""
    mesh = fn.sharding.mesh(devices=fn.sharding.offline_devices("h100", 8), data=8)
    plan = fn.sharding.Plan(mesh, fsdp="data", expert_axis=expert_axis)
    model = fn.autocast(fn.models.from_config(CONFIG, scan=True, remat=True), jnp.bfloat16)
    opt = optax.chain(optax.clip_by_global_norm(1.0), fn.optim.adamw(1e-5))
    run = fn.TrainState.create(plan.shard(jax.eval_shape(model.init, jax.random.key(0)), model), opt)
    ids = jax.ShapeDtypeStruct((8, 4096), jnp.int32)
    batch = plan.shard_batch(dict.fromkeys(("input_ids", "labels", "position_ids"), ids))
    return fn.sharding.estimate(
        fn.train_step(model, loss, opt), run, batch, compiler_options=compiler_options
    )


if __name__ == "__main__":
    for axis in ("data", None):
        print(f"expert_axis={axis!r}\n{sized(axis)}\n", flush=True)
