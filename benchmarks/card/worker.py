"""Runs jobs in turn, and adds a line to a file for each: `python -m benchmarks.card.worker file size job...`.

The first failure ends the process, because a fault on a GPU spoils all later calls.
"""

import importlib
import json
import statistics
import sys
import time

from benchmarks.card import llama

# In the order in which they run, so that the last are the ones lost if time runs out.
CONTESTANTS = {
    "funcnn bfloat16": ("with_funcnn", False),
    "torch.compile bfloat16": ("with_torch", False),
    "funcnn FP8": ("with_funcnn", True),
    "Flax bfloat16": ("with_flax", False),
    "Flax FP8": ("with_flax", True),
    "torch.compile FP8": ("with_torch", True),
}
WARM_UP, ROUNDS, STEPS = 3, 3, 5


def survey(size):
    import jax

    from benchmarks.card import kernels

    device = jax.devices()[0]
    if size != llama.TINY and device.platform != "gpu":
        sys.exit(f"expected a GPU, but JAX found only a {device.device_kind}. To try a CPU, pass --tiny.")
    return {"device": device.device_kind, "checks": list(kernels.checks(size == llama.TINY))}


def check(size, name):
    from benchmarks.card import kernels

    return kernels.run(kernels.checks(size == llama.TINY)[name])


def race(size, name):
    module, fp8 = CONTESTANTS[name]
    trainer, losses = importlib.import_module(f"benchmarks.card.{module}").Trainer(size, fp8), []

    def timed(steps):
        trainer.wait()
        start = time.perf_counter()
        losses.extend(trainer.step() for _ in range(steps))
        trainer.wait()
        return (time.perf_counter() - start) / steps

    first = timed(1)
    timed(WARM_UP - 1)
    seconds = statistics.median(timed(STEPS) for _ in range(ROUNDS))
    losses = list(map(float, losses))
    result = {"first_step": first, "seconds": seconds, "peak_bytes": trainer.peak_bytes(), "losses": losses}
    return result if losses[-1] < losses[0] else result | {"error": "its loss did not fall"}


def main(file, size, *names):
    size = llama.Size(*json.loads(size))
    for name in names:
        result = survey(size) if name == "survey" else (race if name in CONTESTANTS else check)(size, name)
        with open(file, "a", encoding="utf-8") as lines:
            print(json.dumps(result), file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
