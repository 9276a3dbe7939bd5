"""How much of PyTorch `fn.interop.from_torch` gets right: `python -m benchmarks.scoreboard`."""
