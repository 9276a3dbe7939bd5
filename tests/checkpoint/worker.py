"""The processes that the crash tests start: `python -m tests.checkpoint.worker JOB FOLDER [ADDRESS ID]`."""

import atexit
import contextlib
import itertools
import json
import os
import signal
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
from funcnn.checkpoint import CheckpointError, Manager
from funcnn.checkpoint.files import locate, names_in
from funcnn.checkpoint.tensor import FileTensor
from tests.checkpoint.helpers import abstract, flip
from tests.data import normal

STEPS = 12
SHAPE = (256, 256)
LAYERS = fn.Sequential(*[fn.Linear(*SHAPE, bias=False) for _ in range(4)])


def everywhere(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P(*spec))


def weight(version):
    return normal(*SHAPE) + version


def versioned(version):
    """Parameters of `LAYERS` that tell which save they came from. One is replicated."""
    values = weight(version)
    places = [everywhere("x"), everywhere("x"), everywhere(None, "x"), everywhere()]
    return {
        str(n): {"weight": jax.make_array_from_callback(SHAPE, place, values.__getitem__)}
        for n, place in enumerate(places)
    }


def like(*spec):
    return {str(n): {"weight": abstract(SHAPE, everywhere(*spec))} for n in range(4)}


def version_of(params):
    """The version that every local shard of every leaf agrees on."""
    shards = [shard for leaf in jax.tree.leaves(params) for shard in leaf.addressable_shards]
    version = round(float((np.asarray(shards[0].data) - weight(0)[shards[0].index]).mean()))
    for shard in shards:
        np.testing.assert_array_equal(shard.data, weight(version)[shard.index])
    return version


def churn(folder):
    """Saves for ever, each step twice, and prints every version once it is durable."""
    manager = Manager(folder / "steps", keep=1)
    for version in itertools.count(1 + (manager.extra() or 0)):
        params = versioned(version)
        manager.save(version // 2, params, extra=version)
        fn.checkpoint.save(
            folder / "export", LAYERS, params, max_shard_size=[300_000, 300_000, "1GB"][version % 3]
        )
        manager.wait()
        print(version, flush=True)


def train(folder, die_at=None):
    """Trains with dropout and batch norm on shuffled data, resuming if it can. Returns losses by step."""
    model = fn.Sequential(fn.Linear(4, 8), fn.BatchNorm1d(8), fn.Dropout(0.5), fn.Linear(8, 1))
    opt = fn.optim.adamw(lambda step: 0.1 / (1 + step))
    params = {"0": {"weight": normal(8, 4), "bias": normal(8)}, "1": {"weight": normal(8), "bias": normal(8)}}
    params["3"] = {"weight": normal(1, 8), "bias": normal(1)}
    run = fn.TrainState.create(params, opt, state=model.init_state(), rng=jax.random.key(1))
    step = fn.train_step(model, lambda model, batch: (model(batch) ** 2).mean(), opt)
    data, order, losses = normal(100, 4), np.random.default_rng(0), {}
    with Manager(folder, keep=2) as manager:
        if manager.latest_step() is not None:
            run, order.bit_generator.state = manager.restore(like=run), manager.extra()
        for number in range(int(run.step) + 1, STEPS + 1):
            run, metrics = step(run, data[order.choice(100, 8)])
            losses[number] = float(metrics["loss"]).hex()
            if number % 2 == 0:
                manager.save(run.step, run, extra=order.bit_generator.state)
            if number == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return losses


def only_in(process, target, **options):
    return mock.patch(target, **options) if jax.process_index() == process else contextlib.nullcontext()


def check_restore_and_load(folder, loaded=2):
    """What one process saved is restored here, and each process reads only its half."""
    sizes, read_into, download = [], FileTensor.read_into, FileTensor.download
    with mock.patch.multiple(
        FileTensor,
        read_into=lambda *args: (sizes.append(args[1].nbytes), read_into(*args)),
        download=lambda *args: sizes.append(args[2]) or download(*args),
    ):
        assert version_of(Manager(folder / "from one").restore(like("x"))) == 1
        assert sum(sizes) == (0.5 + 0.5 + 1 + 1) * weight(0).nbytes
        sizes.clear()
        fn.checkpoint.save(folder / "gathered", LAYERS, versioned(2))
        assert version_of(fn.checkpoint.load(folder / "gathered", LAYERS, sharding=everywhere("x"))[0]) == 2
        assert sum(sizes) == loaded * weight(0).nbytes


def check_stored_forms(folder):
    """A padded, scaled and stacked leaf that spans the processes exports and loads again."""
    mesh = Mesh(np.array(jax.devices()), ("model",))
    model = fn.Sequential({"layers": fn.Scan(fn.Linear(4, 100, bias=False), 2)})
    model = fn.sharding.parallelize(model, mesh, {"layers.*": "vocab"})
    model = fn.fp8.convert_to_float8_training(model, weight_dtype="float16")
    tensors = {f"layers.{n}.weight": np.round(8 * normal(100, 4, seed=n)) for n in range(2)}
    params, _ = fn.checkpoint.load_state_dict(model, tensors)
    params, _ = fn.checkpoint.load_state_dict(model, fn.checkpoint.state_dict(model, params))
    fn.checkpoint.save(folder / "forms", model, params)
    for key, tensor in fn.checkpoint.read(folder / "forms").items():
        np.testing.assert_array_equal(tensor, tensors[key])


def check_faults(folder, writer="funcnn.checkpoint.safetensors_file._write_array"):
    """A fault in one process reaches both, and neither hangs."""
    manager, full = Manager(folder / "from two"), OSError(28, "No space left on device")
    manager.save(1, versioned(1), extra=jax.process_index())
    assert manager.extra() == jax.process_index()
    for own in (jax.process_index(), np.array([jax.process_index()]), jax.random.key(jax.process_index())):
        with pytest.raises(ValueError, match="different values for 'own'"):
            manager.save(2, {"own": own, "same": np.ones(2), "shared": versioned(2)})
    for process in range(2):
        with only_in(process, writer, side_effect=full):
            manager.save(2, versioned(2))
            with pytest.raises((OSError, RuntimeError)):
                manager.wait()
    with only_in(0, writer, side_effect=full):  # noqa: SIM117
        with pytest.raises((OSError, RuntimeError)):
            fn.checkpoint.save(folder / "gathered", LAYERS, versioned(3))
    with pytest.raises(ValueError, match="the same step"):
        manager.save(2 + jax.process_index(), versioned(2))
    assert manager.steps() == [1]

    manager.save(2, versioned(2))
    manager.wait()
    if jax.process_index() == 1:
        flip(*folder.glob("from two/step-00000002/*-00001.safetensors"), 2000)  # Its own rows.
    with pytest.warns(UserWarning, match="step 2 is damaged"):
        assert version_of(manager.restore(like("x"))) == 1
    with pytest.raises(CheckpointError):
        manager.restore(like("x"), step=2)

    def stall(path):
        while any(name.endswith(".partial") for name in names_in(folder / "late")):
            time.sleep(0.01)
        raise InterruptedError

    impatient = Manager(folder / "late", timeout=0.2)
    with only_in(1, "funcnn.checkpoint.snapshot.Snapshot.write", side_effect=stall):
        impatient.save(1, versioned(1))
        with pytest.raises(OSError if jax.process_index() else TimeoutError):
            impatient.wait()
    assert impatient.latest_step() is None


def main(job, folder, address=None, process=None):
    jax.config.update("jax_num_cpu_devices", 2)
    if address:
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(process),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=300,  # The tests end every process themselves.
        )
    if job == "train":
        train(folder, die_at=6)
    elif job == "resume":
        print(json.dumps([list(train(folder / name).items()) for name in ("killed", "whole")]))
    elif job == "exit":
        atexit.register(Manager(folder).save, 5, versioned(5))
        for step in range(5):
            Manager(folder).save(step, versioned(step))
    elif job == "cluster":
        check_restore_and_load(folder)
        check_stored_forms(folder)
        check_faults(folder)
    elif job == "bucket":
        check_restore_and_load(folder, loaded=4)  # A checksum covers both halves, and no map holds the other.
        check_faults(folder, "funcnn.checkpoint.bucket.BucketPath.upload")
    else:
        churn(folder)


if __name__ == "__main__":
    main(sys.argv[1], locate(sys.argv[2]), *sys.argv[3:])
