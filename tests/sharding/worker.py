"""One process of the two-process test: `python -m tests.sharding.worker ADDRESS PROCESS_ID`."""

import json
import sys

import jax

import funcnn as fn
from funcnn.models import generate
from funcnn.sharding import Plan, mesh, parallelize
from tests.data import normal
from tests.models.test_generation_loops import BIGRAM, Bigram
from tests.sharding.nets import BLOCK_STYLES, Block, drawn, train

# name: (mesh sizes, FSDP axis). In the last, both processes hold every row of the batch.
CASES = {
    "fsdp and tensor": ({"data": 2, "model": 2}, "data"),
    "tensor across processes": ({"model": 2, "data": 2}, None),
}


def batches():
    return [{"x": normal(8, 4, 16, seed=step), "y": normal(8, 4, 16, seed=100 + step)} for step in range(4)]


def model():
    return Block(16, heads=2, dropout=0.1)


def samples(plan):
    params = plan.shard(BIGRAM, Bigram()) if plan else BIGRAM
    return generate(Bigram(), params, [[1], [2], [3]], 8, do_sample=True, rng=jax.random.key(0)).tolist()


def evaluated(plan):
    """Over a full batch, and one with three rows for each process's two devices."""

    def loss(model, batch):
        return (model(batch["x"]) ** 2).mean() * batch["scale"], {"rows": batch["x"][:, 0]}

    net, whole = fn.Linear(4, 2), [normal(8, 4), normal(6, 4)]
    loader = [{"x": x[plan.local_rows(len(x))] if plan else x, "scale": 2.0} for x in whole]
    run = fn.TrainState.create(drawn(net, plan)[0], fn.optim.sgd(0.1))
    metrics = fn.evaluate(net, loss, run, fn.data.batches(loader, plan))
    return [metrics["loss"], *metrics["rows"].tolist()]


def rates(plan):
    """Those of three steps whose metric, an array on the mesh, never improves."""
    net, plateau = fn.Linear(4, 2), fn.optim.reduce_lr_on_plateau(0.5, "max", factor=0.5, patience=0)
    opt, found = fn.optim.sgd(plateau), []
    run = fn.TrainState.create(drawn(net, plan)[0], opt)
    step = fn.train_step(net, lambda model, x: model(x).mean(), opt)
    for _ in range(3):
        run, metrics = step(run, plan.shard_batch(normal(4, 4)[plan.local_rows(4)]))
        run = plateau.step(run, metrics["lr"])
        found.append(float(metrics["lr"]))
    return found


def main(address, process_id):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=60,
        shutdown_timeout_seconds=60,
    )
    results = {}
    for name, (sizes, fsdp) in CASES.items():
        plan = Plan(mesh(**sizes), fsdp=fsdp)
        net = parallelize(model(), plan.mesh, BLOCK_STYLES) if "model" in sizes else model()
        rows = plan.local_rows(8)
        parts = [{key: value[rows] for key, value in batch.items()} for batch in batches()]
        results[name] = {"rows": rows.tolist(), "losses": train(net, plan, parts)[0]}
    results["evaluated"] = evaluated(Plan(mesh(data=4)))
    results["rates"] = rates(Plan(mesh(data=4)))
    print(json.dumps(results | {"samples": samples(plan)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
