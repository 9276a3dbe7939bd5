"""What an optimizer adds to a small Llama's step: `python -m benchmarks.optimizers`.

It prints the processor time to trace and compile the step on one device, then the collectives under FSDP.
"""

import time
from typing import Any

import jax
import numpy as np
import optax

import funcnn as fn

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MUON = fn.optim.muon(0.02, rest=fn.optim.adamw(), exclude=["*embed_tokens*", "lm_head.*"])
OURS = {"adamw": fn.optim.adamw(), "muon": MUON, "adafactor": fn.optim.adafactor()}


def compiled(opt: Any, layers: int, plan: Any = None) -> Any:
    model = fn.models.from_config({**CONFIG, "num_hidden_layers": layers}, scan=True)
    params, batch = jax.eval_shape(model.init, jax.random.key(0)), {"input_ids": np.zeros((8, 16), np.int32)}
    if plan is not None:
        params, batch = plan.shard(params, model), plan.shard_batch(batch)
    run = fn.TrainState.create(params, opt, state=model.init_state(), model=model)
    return fn.train_step(model, lambda model, batch: model.loss(**batch), opt).lower(run, batch).compile()


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    compiled(optax.sgd(0.1), 3)  # imports and caches
    for name, opt in (OURS | {"optax.contrib.muon": optax.contrib.muon(0.02)}).items():
        for layers in 2, 32:
            start = time.process_time()
            compiled(opt, layers)
            print(f"{name}, {layers} layers: {time.process_time() - start:.1f} s", flush=True)
    plan = fn.sharding.Plan(fn.sharding.mesh(data=8), fsdp="data")
    for name, opt in OURS.items():
        print(f"{name}, 32 layers: {fn.sharding.collectives(compiled(opt, 32, plan))}", flush=True)


if __name__ == "__main__":
    main()
