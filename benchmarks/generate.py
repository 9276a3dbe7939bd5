"""Decoding speed in funcnn and transformers: `python -m benchmarks.generate [MODEL]`.

Each library runs in a process of its own, in float32, and decodes greedily with its end token off. A rate
counts the tokens after the first, so it leaves out reading the prompt; the last column includes that.

A step reads every weight, so the speed of memory bounds it. After each call, the library sums one array of the
weights' size. The faster library's median is taken as the speed at which the machine reads the weights.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import timeit

import numpy as np
from rich.console import Console
from rich.table import Table

READS = 16


def funcnn_generator(name, ids, count):
    import jax
    import jax.numpy as jnp

    import funcnn as fn

    model, params, _ = fn.models.from_pretrained(name)
    array = jnp.ones(sum(leaf.size for leaf in jax.tree.leaves(params)))

    def generate(tick):
        return fn.models.generate(model, params, ids, count, eos_token_id=(), stream=tick)

    return generate, lambda: float(array.sum())


def transformers_generator(name, ids, count):
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    model.generation_config.eos_token_id = None
    ids = torch.tensor(ids, device=device)

    class Streamer:
        def __init__(self, put):
            self.put = put

        def end(self):
            pass

    @torch.inference_mode()
    def generate(tick):
        options = {"max_new_tokens": count, "do_sample": False, "streamer": Streamer(tick)}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu().numpy()

    array = torch.ones(model.num_parameters(), device=device)
    return generate, lambda: float(array.sum())


LIBRARIES = {"funcnn": funcnn_generator, "transformers": transformers_generator}


def measure(args):
    ids = np.random.default_rng(0).integers(100, 10_000, (args.batch, args.prompt))
    generate, read = LIBRARIES[args.library](args.model, ids, args.tokens)
    calls, rates, ticks, reads = [], [], [], []
    for _ in range(1 + args.repeats):
        started = time.perf_counter()
        tokens = generate(lambda _: ticks.append(time.perf_counter()))
        calls.append(time.perf_counter() - started)
        rates.append(args.batch * (args.tokens - 1) / (ticks[-1] - ticks[-args.tokens]))
        reads.append(READS / timeit.timeit(read, number=READS))
    later = {"calls": calls[1:], "rates": rates[1:], "reads": reads[1:]}
    return {"tokens": tokens.tolist(), "first": calls[0], **later}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=16, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in each row")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--library", choices=LIBRARIES, help="measure only this one, and print JSON")
    args = parser.parse_args()
    if args.tokens < 2 or args.repeats < 1:
        parser.error("a rate needs at least 2 tokens and 1 repeat")
    if args.library:
        print(json.dumps(measure(args)))
        return

    results = {}
    table = Table("library", "tokens/s", "range", "first call (s)", "later calls (s)", title=args.model)
    for library in LIBRARIES:
        command = [sys.executable, "-m", "benchmarks.generate", *sys.argv[1:], "--library", library]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        result = results[library] = json.loads(output.splitlines()[-1])
        rates, call = result["rates"], statistics.median(result["calls"])
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        table.add_row(
            library, f"{statistics.median(rates):.1f}", spread, f"{result['first']:.2f}", f"{call:.2f}"
        )
    Console().print(table)
    ours, theirs = (statistics.median(results[library]["rates"]) for library in LIBRARIES)
    print(f"funcnn decodes {ours / theirs:.2f} times as fast.")
    reads = max(statistics.median(result["reads"]) for result in results.values())
    share = ours / args.batch / reads
    print(f"The machine reads the weights {reads:.1f} times a second. funcnn steps at {share:.0%} of that.")
    if results["funcnn"]["tokens"] != results["transformers"]["tokens"]:
        sys.exit("The two libraries chose different tokens.")


if __name__ == "__main__":
    main()
