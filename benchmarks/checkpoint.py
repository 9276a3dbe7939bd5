"""Times checkpoints. Run it as `python -m benchmarks.checkpoint [orbax] [bytes] [leaves] [export]`.

orbax   saves 1 GiB split by rows over 4 devices and restores it split by columns, beside Orbax
bytes   does the same with 0.4 and 4 GiB
leaves  does the same with 1,000 and 10,000 small leaves
export  writes a 1 GiB model with `save`, and reads it with `load`, split by columns

Each save and restore has a process of its own. A save is timed until it is durable. A restore is timed just
after it, then again after dropping the files from the page cache. Memory is the rise of the process's
peak resident size, which needs Linux; a restore's includes the arrays that it returns. "user s" is the
first restore's processor time outside the kernel, which leaves out the cost of getting fresh memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from rich.console import Console
from rich.table import Table

import funcnn as fn

GIB = 1 << 30
# Each case is a library, a number of leaves and the side of each square float32 leaf.
SUITES = {
    "orbax": [("Manager", 64, 2048), ("Orbax", 64, 2048)],
    "bytes": [("Manager", 26, 2048), ("Manager", 256, 2048)],
    "leaves": [("Manager", 1_000, 32), ("Manager", 10_000, 32)],
    "export": [("save, load", 64, 2048)],
}


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(action):
    """The result of `action`, its seconds, and how far it raised the peak memory."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = memory("VmRSS"), time.perf_counter()
    result = jax.block_until_ready(action())
    return result, time.perf_counter() - start, memory("VmHWM") - before


def functions(library, folder, leaves, side, sharding):
    """A library's save and restore of a dict of `{"weight": array}` layers."""
    leaf = jax.ShapeDtypeStruct((side, side), np.float32, sharding=sharding)
    like = {str(number): {"weight": leaf} for number in range(leaves)}
    if library == "Orbax":
        import orbax.checkpoint

        saver = orbax.checkpoint.StandardCheckpointer()
        return (
            lambda tree: (saver.save(folder, tree), saver.wait_until_finished()),
            lambda: saver.restore(folder, like),
        )
    if library == "Manager":
        manager = fn.checkpoint.Manager(folder)
        return lambda tree: (manager.save(0, tree), manager.wait()), lambda: manager.restore(like)
    model = fn.Sequential(*[fn.Linear(side, side, bias=False) for _ in range(leaves)])
    return (
        lambda tree: fn.checkpoint.save(folder, model, tree),
        lambda: fn.checkpoint.load(folder, model, sharding=sharding)[0],
    )


def drop_from_cache(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def meshed(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), P(*spec))


def make_tree(base, leaves):
    rows = meshed("x")
    return jax.block_until_ready({str(n): {"weight": jax.device_put(base + n, rows)} for n in range(leaves)})


def work(phase, library, folder, leaves, side):
    jax.config.update("jax_num_cpu_devices", 4)
    save, restore = functions(library, folder, leaves, side, meshed(None, "x"))
    base = np.random.default_rng(0).standard_normal((side, side), np.float32)
    if phase == "save":
        tree = make_tree(base, leaves)
        return measure(lambda: save(tree))[1:]
    before = os.times().user
    restored, seconds, peak = measure(restore)
    user = os.times().user - before
    for number in (0, leaves - 1):
        np.testing.assert_array_equal(restored[str(number)]["weight"], base + number)
    del restored
    drop_from_cache(folder)
    return seconds, peak, user, measure(restore)[1]


def run_case(case, parent):
    """Seconds and bytes for the save, the restore, and the restore from the disk."""
    figures = []
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        for phase in ("save", "restore"):
            job = json.dumps([phase, str(Path(scratch, "checkpoint").absolute()), *case])
            command = [sys.executable, "-m", "benchmarks.checkpoint", "--job", job]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            figures += json.loads(output.splitlines()[-1])
    times = f"save {figures[0]:.2f} s, restore {figures[2]:.2f} s, from disk {figures[5]:.2f} s"
    print(f"{case[0]}, {case[1]} leaves: {times}", file=sys.stderr)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="a folder on the disk to measure")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        phase, folder, library, leaves, side = args.job
        print(json.dumps(work(phase, library, Path(folder), leaves, side)))
        return
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for suite in args.suites or SUITES:
        columns = ("", "GiB", "leaves", "save s", "save GiB", "restore s", "restore GiB")
        table = Table(*columns, "user s", "from disk s", title=suite)
        rounds = [[run_case(case, args.folder) for case in SUITES[suite]] for _ in range(args.repeats)]
        for (library, leaves, side), runs in zip(SUITES[suite], zip(*rounds, strict=True), strict=True):
            save, save_peak, warm, warm_peak, user, cold = map(statistics.median, zip(*runs, strict=True))
            figures = (save, save_peak / GIB, warm, warm_peak / GIB, user, cold)
            size = f"{leaves * side * side * 4 / GIB:.3f}"
            table.add_row(library, size, f"{leaves:,}", *(f"{figure:.2f}" for figure in figures))
        Console(width=120).print(table)


if __name__ == "__main__":
    main()
