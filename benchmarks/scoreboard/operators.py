"""PyTorch's own samples of its operators (`op_db`): outputs and gradients under `jax.jit`, against PyTorch.

    python -m benchmarks.scoreboard.operators [--again VERDICT ...] [NAME ...]

Verdicts are kept in `build/operators.jsonl`, so a run goes on where the last one stopped.
"""

import argparse
import collections
import fnmatch
import gc
import importlib.metadata
import json
import os
import re
import warnings
from pathlib import Path

from benchmarks.scoreboard import QUICK_COMPILE, trace_quickly

RESULTS = Path("build/operators.jsonl")
PAGE = Path("docs/scoreboard-operators.md")
SAMPLES = 4
VERDICTS = ("right", "refused", "wrong", "unfixed", "untried")

TEXT = """# Scoreboard: operators

`python -m benchmarks.scoreboard.operators` writes this page. It takes the {entries} entries of `op_db`, the table with
which PyTorch {torch} tests its own operators, and runs their samples through `fn.interop.from_torch`, under `jax.jit`
with JAX {jax} on a CPU. Every tensor of a sample is traced.

| Operators counted | Right | Refused | Silently wrong |
|---|---|---|---|
| {counted} | {right} ({share:.1%}) | {refused} | {wrong} |

## What is counted

- **Samples.** For each operator, a seeded choice of at most {samples} samples in float32, and at most {integers} in
  int64 if it takes both. An operator that takes no float32 gets {samples} in int64, or else in complex64. That makes
  {total} samples, of which {matched} matched PyTorch's values. Half precision and float64 inputs, and inputs that are
  not contiguous, are not tried.
- **Right** means that every sample gave PyTorch's shapes, dtypes (32 bits for 64), outputs, and gradients under
  random cotangents. Integers must be equal, except that int32's least and greatest stand for int64's.
  Other values have an `rtol` and `atol` of {tolerance}, as PyTorch's tests
  have between two devices; {close} of the right operators would also pass at a tenth of that. A sample
  that misses is also right if it matches PyTorch's run in float64. That decides: {rounded}.
- **Refused** means that at least one sample raised an error, and none was wrong. It includes operators whose shapes
  depend on values, although most of those work without `jax.jit`. It also includes an int64 result that does not fit
  in 32 bits: that raises without `jax.jit` and in a training step, but under a bare `jax.jit` only floating-point
  outputs can show it, as NaN.
- **Where PyTorch leaves a choice**, the rest is compared. Singular vectors and eigenvectors are compared as `op_db`
  prepares them, without their signs. On integers, `topk`, `kthvalue` and `mode` are compared without their indices.
- **Left out.** A sample that draws random numbers or returns uninitialised memory is checked only for shapes and
  dtypes, and an operator with no other samples is not counted unless it fails. Samples with sparse inputs are not
  tried, nor those that PyTorch cannot run on a CPU.
"""


def verdict(row):
    if row["wrong"] or row["refused"]:
        return "wrong" if row["wrong"] else "refused"
    return "right" if row["right"] else "unfixed" if row["unfixed"] else "untried"


def read():
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def tried(row):
    return row["right"] + row["unfixed"] + len(row["wrong"]) + len(row["refused"])


def publish(rows, tolerance):
    groups = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row["name"]):
        groups[verdict(row)].append(row)
    counts = {name: len(groups[name]) for name in VERDICTS}
    counted = counts["right"] + counts["refused"] + counts["wrong"]
    text = [
        TEXT.format(
            **counts,
            **{name: importlib.metadata.version(name).partition("+")[0] for name in ("torch", "jax")},
            entries=len(rows),
            counted=counted,
            share=counts["right"] / counted,
            samples=SAMPLES,
            integers=SAMPLES // 4,
            total=sum(map(tried, rows)),
            matched=sum(row["right"] for row in rows),
            tolerance=tolerance,
            rounded=", ".join(f"`{row['name']}`" for row in groups["right"] if row.get("rounded")) or "none",
            close=sum(row["distance"] <= tolerance / 10 for row in groups["right"]),
        )
    ]
    for name, title in (("wrong", "Silently wrong"), ("refused", "Refused")):
        if groups[name]:
            text += [f"## {title}\n", "| Operator | Samples | The first of them |", "|---|---|---|"]
            for row in groups[name]:
                reason = row[name][0].replace("Imported: ", "").partition(". ")[0].replace("|", "&#124;")
                reason = re.sub(r" to <function .*?0x\w+>", "", reason)
                text.append(f"| `{row['name']}` | {len(row[name])} of {tried(row)} | {reason} |")
            text.append("")
    for name, title in (("unfixed", "Checked only for shapes"), ("untried", "Not tried"), ("right", "Right")):
        text += [f"## {title}\n", ", ".join(f"`{row['name']}`" for row in groups[name]) + "\n"]
    PAGE.write_text("\n".join(text))
    print(counts)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="judge these operators again; globs such as 'linalg.*' work")
    parser.add_argument(
        "--again", nargs="+", default=(), choices=VERDICTS, help="and those with these verdicts"
    )
    options = parser.parse_args(arguments)
    os.environ["XLA_FLAGS"] = QUICK_COMPILE
    warnings.simplefilter("ignore")

    import jax
    from torch.testing._internal.common_methods_invocations import op_db

    from benchmarks.scoreboard.samples import TOLERANCE, score

    trace_quickly()
    gc.freeze()  # A branch on a value runs the collector, and `op_db` is large.

    rows, names = read(), [op.full_name for op in op_db]
    waiting = {name for name, row in rows.items() if verdict(row) in options.again}
    for pattern in options.names:
        waiting.update(fnmatch.filter(names, pattern) or parser.error(f"no operator matches {pattern!r}."))
    RESULTS.parent.mkdir(exist_ok=True)
    for count, op in enumerate(op for op in op_db if op.full_name in (waiting or set(names) - rows.keys())):
        rows[op.full_name] = row = score(op, SAMPLES)
        with RESULTS.open("a") as file:
            print(json.dumps(row), file=file)
        print(op.full_name, verdict(row), *(row["wrong"] + row["refused"])[:1], flush=True)
        if count % 50 == 49:
            jax.clear_caches()  # A process may map only so many programs.
    if rows.keys() >= set(names):
        publish([rows[name] for name in names], TOLERANCE)


if __name__ == "__main__":
    main()
