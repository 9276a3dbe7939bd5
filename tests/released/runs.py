"""Three tiny training runs. As a script, it saves each after a few steps, with the losses that follow."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcnn as fn
import funcnn.functional as F

FOLDER = Path(__file__).with_name("runs")
BATCH = {"x": np.sin(np.arange(32, dtype=np.float32)).reshape(8, 4), "y": np.arange(8) % 2}
KEY = jax.random.key(0)
NET = fn.Sequential(fn.Linear(4, 4, bias=False), fn.BatchNorm1d(4), fn.Dropout(0.25), fn.Linear(4, 2))
SCHEDULED = fn.optim.adamw(
    optax.warmup_cosine_decay_schedule(0.01, 0.1, 4, 20), groups={"*.bias": {"weight_decay": 0.0}}
)
# The model, its optimizer and the step to save.
RUNS = {
    "adamw": (fn.freeze(NET, "0"), optax.chain(optax.clip_by_global_norm(1.0), SCHEDULED), 12),
    "lora": (fn.lora(NET, "0", rank=2), fn.optim.adamw(0.05), 1),
    "fp8": (fn.fp8.convert_to_float8_training(NET, weight_dtype=jnp.float16), fn.fp8.adamw(0.05), 3),
}


def start(name):
    model, opt, _ = RUNS[name]
    lean = model if name == "lora" else None
    return fn.TrainState.create(model.init(KEY), opt, state=model.init_state(), rng=KEY, model=lean)


def train(model, opt, run, steps):
    step = fn.train_step(model, lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]), opt)
    losses = []
    for _ in range(steps):
        run, metrics = step(run, BATCH)
        losses.append(float(metrics["loss"]))
    return run, losses


if __name__ == "__main__":
    following = {}
    for name, (model, opt, steps) in RUNS.items():
        run, _ = train(model, opt, start(name), steps)
        with fn.checkpoint.Manager(FOLDER / name) as manager:
            manager.save(steps, run)
        following[name] = train(model, opt, run, 4)[1]
    (FOLDER / "losses.json").write_text(json.dumps(following, indent=1) + "\n")
