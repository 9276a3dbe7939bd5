"""Checks every GPU kernel against its reference, then times a 1B Llama's step in funcnn, Flax and torch.compile.

It needs one NVIDIA GPU, jax, torch and flax, and downloads nothing. Jobs run in processes of their own, so one that
fails or hangs loses no other's result.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.card import llama, report
from benchmarks.card.worker import CONTESTANTS

WORKER = [sys.executable, "-m", "benchmarks.card.worker"]
# Checks are not timed, so several share the card. They get this share of the time.
CHECKERS, CHECKS_SHARE = 6, 0.25
# What a contestant must leave to each later one, as a share of the time.
RESERVE = 0.07
QUICK_CPU = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}",
}


def work(names, size, deadline, environment):
    """Each job's result, or its `"error"`. After a failure, a new process takes the remaining jobs."""
    results = {}
    while (left := names[len(results) :]) and (seconds := deadline - time.monotonic()) > 0:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            lines, log = Path(folder, "results"), Path(folder, "log")
            lines.touch()
            command = [*WORKER, lines, json.dumps(dataclasses.astuple(size)), *left]
            # A first step is timed without the programs of an earlier run.
            cold = {"JAX_ENABLE_COMPILATION_CACHE": "false", "TORCHINDUCTOR_CACHE_DIR": folder}
            settings = {"cwd": Path(__file__).parents[2], "env": os.environ | cold | environment}
            try:
                with log.open("w") as output:
                    ended = subprocess.run(command, stdout=output, stderr=output, timeout=seconds, **settings)
                cause = f"exit status {ended.returncode}"
            except subprocess.TimeoutExpired:
                cause = f"stopped after {seconds:.0f} seconds"
            done = [json.loads(line) for line in lines.read_text(encoding="utf-8").splitlines()]
            if len(done) < len(left):
                done.append({"error": cause, "log": log.read_text(encoding="utf-8", errors="replace")})
            results |= zip(left, done, strict=False)
    return results | {name: {"error": "no time was left"} for name in left}


def _arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the command on a CPU, with toy sizes")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="jobs whose names hold a text"
    )
    parser.add_argument("--seconds", type=float, default=465, help="the limit of the whole run (default 465)")
    parser.add_argument(
        "--wide", action="store_true", help="time six blocks of Llama 3 8B in place of the 1B"
    )
    parser.add_argument("--batch", type=int, help=f"rows of {llama.Size.length} tokens (default 4)")
    parser.add_argument("--peak", type=float, help="the card's dense bfloat16 TFLOP/s, if it is not known")
    parser.add_argument("--out", type=Path, default=Path("runs/card"), help="default runs/card")
    args = parser.parse_args(argv)
    if any(value is not None and not value > 0 for value in (args.seconds, args.batch, args.peak)):
        parser.error("--seconds, --batch and --peak must be positive")
    if args.tiny and (args.batch or args.wide):
        parser.error("--tiny has a batch and a width of its own")
    return args


def main(argv=None):
    args = _arguments(argv)
    end = time.monotonic() + args.seconds
    size = llama.TINY if args.tiny else llama.WIDE if args.wide else llama.Size()
    size = dataclasses.replace(size, batch=args.batch or size.batch)
    environment = QUICK_CPU if args.tiny else {}
    sharing = environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    survey = work(["survey"], size, end, sharing)["survey"]
    if "error" in survey:
        return survey.get("log") or survey["error"]
    checks, contestants = (
        [name for name in names if any(text in name for text in args.only)]
        for names in (survey["checks"], CONTESTANTS)
    )
    if not checks + contestants:
        return f"--only matches none of these jobs: {'; '.join([*survey['checks'], *CONTESTANTS])}"
    args.out.mkdir(parents=True, exist_ok=True)
    results = {}

    def record(found):
        results.update(found)
        for name, result in found.items():
            print(f"{name}: {result.get('error', 'done')}", flush=True)
        text = report.markdown(results, size, survey["device"], args.peak)
        (args.out / "results.md").write_text(text, encoding="utf-8")
        (args.out / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
        return text

    if args.tiny:  # Nothing is measured, so one process will do.
        text = record(work(checks + contestants, size, end, environment))
    else:
        deadline = time.monotonic() + CHECKS_SHARE * args.seconds if contestants else end
        with ThreadPoolExecutor(CHECKERS) as pool:
            jobs = [pool.submit(work, checks[i::CHECKERS], size, deadline, sharing) for i in range(CHECKERS)]
        found = {name: result for job in jobs for name, result in job.result().items()}
        text = record({name: found[name] for name in checks})
        for index, name in enumerate(contestants, 1):
            reserved = RESERVE * args.seconds * (len(contestants) - index)
            text = record(work([name], size, end - reserved, environment))
    print(f"\n{text}\nWrote results.md, and results.json with the logs of failures, in {args.out}")
    # A peer that cannot run only leaves a gap in the table.
    ours = [name for name in results if name in checks or name.startswith("funcnn")]
    failed = [name for name in ours if "error" in results[name]]
    return f"Failed: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
