"""Times a training step of further networks beside PyTorch's, on a CPU. Both keep freed memory."""

import argparse
import math
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import torch

import funcnn as fn
from benchmarks import report, workloads
from benchmarks.networks import SHAPES, Networks
from benchmarks.trainers import Funcnn, Torch
from benchmarks.turns import race


def steps(name, shape):
    """A step in funcnn, then PyTorch's in each memory format. Raises unless their first losses agree."""
    batch, ours = workloads.features(shape, 10), Funcnn()
    workload = SimpleNamespace(torch=partial(Networks(torch.nn, torch.cat, torch.permute).build, name))
    peers = []
    for _ in range(1 + (len(shape) == 4)):
        peers.append(Torch())
        peers[-1].create(workload)
        peers[-1].prepare(batch)
    for peer in peers[1:]:
        peer.flip_layout()

    ours.model = Networks(fn, jnp.concatenate, jnp.transpose).build(name)
    ours.run = fn.checkpoint.load_state_dict(ours.model, peers[0].model.state_dict())
    ours.prepare(batch)
    loss, wanted = float(ours.step()), float(peers[0].step())
    if not math.isclose(loss, wanted, rel_tol=1e-4):
        raise AssertionError(f"{name}: the first loss is {loss} in funcnn and {wanted} in PyTorch")
    return [trainer.step for trainer in (ours, *peers)]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    parser.add_argument("-n", "--networks", nargs="+", choices=SHAPES, default=SHAPES, metavar="NAME")
    names = parser.parse_args().networks
    if torch.cuda.is_available():
        parser.error("this compares CPU times. Hide the GPU with CUDA_VISIBLE_DEVICES=")
    jax.config.update("jax_platforms", "cpu")
    fn.configure_cpu()
    rows = []
    for name in names:
        ours, *theirs = race(steps(name, SHAPES[name]), seconds=0.3)
        times = (f"{seconds * 1e3:.1f}" for seconds in (ours, min(theirs)))
        rows.append([name, "×".join(map(str, SHAPES[name])), *times, f"{min(theirs) / ours:.2f}"])
    print(report.table(["Network", "Batch", "funcnn ms", "PyTorch ms", "Speed"], rows))


if __name__ == "__main__":
    main()
