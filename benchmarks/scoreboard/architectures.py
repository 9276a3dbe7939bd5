"""Every transformers architecture that can be built tiny: outputs and gradients under `jax.jit`, against PyTorch.

    python -m benchmarks.scoreboard.architectures [--again VERDICT ...] [TYPE ...]

Verdicts are kept in `build/architectures.jsonl`, so a run goes on where the last one stopped.
"""

import argparse
import collections
import contextlib
import copy
import functools
import gc
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import time
import warnings
import zlib
from pathlib import Path

from benchmarks.scoreboard import QUICK_COMPILE, trace_quickly

RESULTS = Path("build/architectures.jsonl")
PAGE = Path("docs/scoreboard-architectures.md")
CPU_SECONDS = 100
ENDED = "the scoreboard's time limit ended the process, or it crashed"
VERDICTS = ("right", "refused", "wrong", "unbuilt")
LIBRARIES = ("transformers", "torch", "jax")

TEXT = """# Scoreboard: architectures

`python -m benchmarks.scoreboard.architectures` writes this page. It takes the {types} types of `AutoModel` in
transformers {transformers}, builds each tiny and random, and runs it through `fn.interop.from_torch`, under `jax.jit`
with JAX {jax} on a CPU, against PyTorch {torch}.

| Types built | Right | Refused | Silently wrong |
|---|---|---|---|
| {built} | {right} ({share:.1%}) | {refused} | {wrong} |

## What is counted

- **The model** is the base model, without a head, and mostly with one or two layers. Its sizes and inputs are guessed
  from their names, and it gets the first guess that runs in PyTorch. A text batch has padding. The text has no image
  or audio tokens, so a model that needs them is tried on text alone.
- **Right** means that in evaluation every output and buffer is within 1e-4 of PyTorch's, and every parameter's gradient
  under random cotangents within 1e-3, as a relative distance. The model must also trace in training, if it runs so in
  PyTorch. It runs on funcnn's reference kernels.
- **Refused** means that it raised an error. Shapes that depend on values count here, although they work
  without `jax.jit`.
- **Not built** means that no guess runs in PyTorch, or that PyTorch's own results are random or not finite. These types
  are not counted.
"""


def judge(model_type):
    """The verdict, and the reason for one that is not "right"."""
    import jax
    import torch

    import funcnn as fn
    from benchmarks.scoreboard import check, tiny

    try:
        module, inputs = tiny.build(model_type, shallow=True)
        reference = check.expected(copy.deepcopy(module), (), inputs)
        if not reference[1] or not all(t.isfinite().all() for t in reference[2].values()):
            return "unbuilt", "PyTorch gives no finite gradient"
        with torch.no_grad():
            again = check.leaves(copy.deepcopy(module)(**copy.deepcopy(inputs)))
        check.close(check.arrays(again), reference[0], 1e-4, "PyTorch's own second run: ")
    except Exception as error:
        return "unbuilt", summary(error)
    trains = False
    with contextlib.suppress(Exception), torch.no_grad():
        trains = copy.deepcopy(module).train()(**copy.deepcopy(inputs)) is not None
    try:
        # The plain kernels compile sooner, and the tuned ones have tests of their own.
        with fn.reference_kernels():
            model, params, state = check.check(module, reference=reference, **inputs)
            if trains:
                call = functools.partial(model.apply_with_state, train=True, rng=jax.random.key(0))
                jax.eval_shape(call, params, state, **check.arrays(inputs))
    except check.Mismatch as error:
        return "wrong", str(error)
    except Exception as error:
        return "refused", summary(error)
    return "right", ""


def summary(error):
    """The error's first sentence, and the line of the model that it names."""
    lines = str(error).strip().splitlines() or [""]
    source = f" `{lines[2].strip()}`" if len(lines) > 2 and lines[1].startswith("  File") else ""
    return f"{type(error).__name__}: {lines[0].split('. ')[0][:240]}{source}"


def read():
    rows = map(json.loads, RESULTS.read_text().splitlines()) if RESULTS.exists() else ()
    return {row["type"]: row for row in rows}


def shuffled(name):
    """An order in which an unfinished run is a fair sample."""
    return zlib.crc32(name.encode())


def record(model_type, verdict, reason, seconds=0.0):
    with RESULTS.open("a") as file:
        print(
            json.dumps({"type": model_type, "verdict": verdict, "reason": reason, "seconds": seconds}),
            file=file,
        )


def work(types, seconds):
    """Judges some types. Each is recorded as refused first, which stands if it, or the timer, ends the process."""
    import jax
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    trace_quickly()
    # Many types are the same program.
    jax.config.update("jax_compilation_cache_dir", ".jax_cache/architectures")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    for model_type in types:
        record(model_type, "refused", ENDED)
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict, reason = judge(model_type)
        signal.setitimer(signal.ITIMER_PROF, 0)
        record(model_type, verdict, reason, round(time.process_time() - start, 1))
        print(model_type, verdict, reason, flush=True)
        # Without this the collector walks all of transformers again and again.
        gc.collect()
        gc.freeze()


def publish(rows):
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    groups = collections.defaultdict(list)
    for name in sorted(MODEL_MAPPING_NAMES):
        groups[rows[name]["verdict"] if name in rows else "waiting"].append(name)
    counts = {verdict: len(groups[verdict]) for verdict in VERDICTS}
    built = counts["right"] + counts["refused"] + counts["wrong"]
    versions = {name: importlib.metadata.version(name).partition("+")[0] for name in LIBRARIES}
    share = counts["right"] / built
    text = [TEXT.format(**counts, **versions, types=len(MODEL_MAPPING_NAMES), built=built, share=share)]
    for verdict, title in (("wrong", "Silently wrong"), ("refused", "Refused")):
        if groups[verdict]:
            text += [f"## {title}\n", "| Type | Why |", "|---|---|"]
            text += [
                f"| {name} | {rows[name]['reason'].replace('|', '&#124;')} |" for name in groups[verdict]
            ]
            text.append("")
    for verdict, title in (("right", "Right"), ("unbuilt", "Not built"), ("waiting", "Not run")):
        if groups[verdict]:
            text += [f"## {title} ({len(groups[verdict])})\n", ", ".join(groups[verdict]) + "\n"]
    PAGE.write_text("\n".join(text))
    print(counts)


def run(waiting, flags, seconds):
    """Judges the types anew. A process takes only so many, which bounds its memory."""
    RESULTS.write_text("".join(json.dumps(row) + "\n" for name, row in read().items() if name not in waiting))
    environment = os.environ | {"XLA_FLAGS": flags, "HF_HUB_OFFLINE": "1"}
    while waiting := sorted(set(waiting) - read().keys(), key=waiting.index):
        worker = [sys.executable, "-m", __spec__.name, "--worker", str(seconds)]
        subprocess.run([*worker, *waiting[:200]], env=environment)
        if waiting[0] not in read():
            raise SystemExit("the worker did not start.")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", help="judge these types again")
    parser.add_argument(
        "--again", nargs="+", default=(), choices=VERDICTS, help="and those with these verdicts"
    )
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    RESULTS.parent.mkdir(exist_ok=True)
    if options.worker:
        return work(options.types, options.worker)
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    rows = read()
    waiting = options.types or sorted(MODEL_MAPPING_NAMES.keys() - rows.keys(), key=shuffled)
    waiting += [name for name, row in rows.items() if row["verdict"] in options.again]
    run(waiting, QUICK_COMPILE, CPU_SECONDS // 5)
    # The quick compiler is very slow on a few programs, such as unrolled recurrences.
    ended = [name for name, row in read().items() if name in waiting and row["reason"] == ENDED]
    run(ended, "--xla_backend_optimization_level=0", CPU_SECONDS)
    publish(read())


if __name__ == "__main__":
    main()
