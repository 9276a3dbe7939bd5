"""The results as Markdown."""

from importlib import metadata

from benchmarks.card.worker import CONTESTANTS

# Dense bfloat16 TFLOP/s, from NVIDIA's data sheets. The first name that the card's name holds counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
GOALS = [("funcnn bfloat16", "torch.compile bfloat16", 1.0), ("funcnn FP8", "funcnn bfloat16", 1.3)]


def _table(header, rows):
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return [*lines, ""] if rows else []


def _step(name, result, size, peak):
    seconds, memory, losses = result["seconds"], result["peak_bytes"], result["losses"]
    return [
        name,
        f"{size.batch * size.length / seconds:,.0f}",
        f"{size.flops / seconds / peak / 1e12:.1%}" if peak else "",
        f"{memory / 2**30:.1f}" if memory else "",
        f"{result['first_step']:.0f}",
        f"{losses[0]:.3f} to {losses[-1]:.3f}",
    ]


def markdown(results, size, device, peak=None):
    peak = peak or next((rate for name, rate in PEAKS.items() if name in device), None)
    packages = [name for name in ("jax", "flax", "torch") if any(metadata.distributions(name=name))]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    lines = [f"{device}; {versions}; {size.batch} x {size.length} tokens a step", ""]
    checks = [
        [name, f"{result['difference']:.1e}", f"{result['tolerance']:.0e}"]
        for name, result in results.items()
        if "difference" in result
    ]
    lines += _table(["Kernel", "Difference", "Tolerance"], checks)
    timed = {name: results[name] for name in CONTESTANTS if "seconds" in results.get(name, {})}
    header = ["Step", "Tokens a second", "Share of bfloat16's peak", "Peak GiB", "First step, s", "Loss"]
    lines += _table(header, [_step(name, result, size, peak) for name, result in timed.items()])
    for ours, other, goal in GOALS:
        if ours in timed and other in timed:
            ratio = timed[other]["seconds"] / timed[ours]["seconds"]
            lines.append(f"- {ours} is {ratio:.2f} times as fast as {other}. The goal is {goal}.")
    for name, result in results.items():
        if "error" in result:
            last = [line.strip()[:200] for line in result.get("log", "").strip().splitlines()[-3:]]
            lines.append(f"- FAILED {name}: {' / '.join([result['error'], *last])}")
    return "\n".join(lines) + "\n"
