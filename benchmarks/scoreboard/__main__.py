"""Runs both halves of the scoreboard, or the one that is named first, with that half's own arguments."""

import subprocess
import sys

HALVES = ("operators", "architectures")

half, *arguments = sys.argv[1:] or [None]
if half not in (None, *HALVES):
    raise SystemExit(f"usage: python -m benchmarks.scoreboard [{' | '.join(HALVES)} [ARGUMENT ...]]")
for name in [half] if half else HALVES:
    subprocess.run([sys.executable, "-m", f"benchmarks.scoreboard.{name}", *arguments], check=True)
