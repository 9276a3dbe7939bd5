"""Trains a small transformer on a mesh. The same script runs on a laptop and on a cluster.

    python examples/sharded_training.py                      # the GPUs here, or 4 simulated CPU devices
    srun python examples/sharded_training.py --model 8       # Slurm; mpirun works alike
    python examples/sharded_training.py --coordinator HOST:PORT --processes 2 --process-id 0   # and 1

The task is to sort: the model reads 8 tokens and writes them in order. A stopped run resumes from --out,
on any mesh. Machines that share no disk take a bucket, as in --out gs://bucket/sorter.
"""

import argparse
import os

import jax
import jax.numpy as jnp
import numpy as np

import funcnn as fn
import funcnn.functional as F

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 100, 8, 64, 8, 2
STYLES = {"embed": "vocab", "*.qkv": ("column", 3), "*.out": "row", "*.up": "column", "*.down": "row"}
# Set by the launchers whose clusters jax.distributed describes by itself.
LAUNCHERS = ("SLURM_STEP_NODELIST", "OMPI_MCA_orte_hnp_uri", "TPU_WORKER_HOSTNAMES")


class Block(fn.Module):
    def __init__(self):
        self.norm1, self.norm2 = fn.LayerNorm(WIDTH), fn.LayerNorm(WIDTH)
        self.qkv, self.out = fn.Linear(WIDTH, 3 * WIDTH), fn.Linear(WIDTH, WIDTH)
        self.up, self.down = fn.Linear(WIDTH, 4 * WIDTH), fn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        parts = jnp.split(self.qkv(self.norm1(x)), 3, -1)
        q, k, v = (part.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(
            F.rotary_embedding(q), F.rotary_embedding(k), v, is_causal=True
        )
        x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Sorter(fn.Module):
    def __init__(self):
        self.embed = fn.Embedding(VOCABULARY, WIDTH)
        self.blocks = fn.Scan(Block(), LAYERS)
        self.norm = fn.LayerNorm(WIDTH)
        self.head = fn.Linear(WIDTH, VOCABULARY, bias=False).with_(weight=self.embed.weight)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))) / WIDTH**0.5)


def loss(model, tokens):
    logits = model(tokens[:, :-1])
    return fn.sharding.vocab_parallel_cross_entropy(logits[:, LENGTH - 1 :], tokens[:, LENGTH:])


def load_rows(step, rows):
    """Some rows of one step's batch. A row does not depend on the process that loads it."""
    tokens = np.stack([np.random.default_rng([step, row]).integers(VOCABULARY, size=LENGTH) for row in rows])
    return np.concatenate([tokens, np.sort(tokens)], 1)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=int, help="tensor-parallel devices (2 if it can); the others do FSDP")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=64, help="rows a step, over all processes")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--out", default="runs/sharded", help="a folder that all processes see, or a URL")
    parser.add_argument("--cpu-devices", type=int, default=4, help="simulated in each process, without a GPU")
    parser.add_argument(
        "--cluster", action="store_true", help="join a cluster that JAX detects, such as a TPU pod"
    )
    parser.add_argument("--coordinator", help="HOST:PORT of process 0, without a launcher")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    return parser.parse_args()


def join_cluster(args):
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    elif args.cluster or any(name in os.environ for name in LAUNCHERS):
        jax.distributed.initialize()


def main():
    args = parse_arguments()
    fn.configure_cpu(devices=args.cpu_devices)
    join_cluster(args)
    say = print if jax.process_index() == 0 else lambda *_: None

    mesh = fn.sharding.mesh(data=-1, model=args.model or 2 - jax.device_count() % 2)
    plan = fn.sharding.Plan(mesh, fsdp="data")
    model = fn.sharding.parallelize(Sorter(), mesh, STYLES)
    opt = fn.optim.adamw(5e-3)
    run = fn.TrainState.create(model.init(jax.random.key(0), sharding=plan), opt)
    train = fn.train_step(model, loss, opt)
    rows = plan.local_rows(args.batch)
    say(f"mesh {dict(mesh.shape)} over {jax.process_count()} process(es)")

    with fn.checkpoint.Manager(f"{args.out}/steps", keep=2, model=model) as manager:
        if manager.steps():
            run = manager.restore(like=run)
            say(f"resuming after step {int(run.step)}")
        for step in range(int(run.step) + 1, args.steps + 1):
            run, metrics = train(run, plan.shard_batch(load_rows(step, rows)))
            value = float(metrics["loss"])
            if step % args.save_every == 0 or step == args.steps:
                say(f"step {step}: loss {value:.4f}")
                manager.save(step, run)
    fn.checkpoint.save(f"{args.out}/model.safetensors", model, run.params)
    say(f"wrote {args.out}/model.safetensors")


if __name__ == "__main__":
    main()
