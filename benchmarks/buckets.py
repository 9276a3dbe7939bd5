"""Times 1 GiB to and from a bucket, beside obstore alone. Run it as `python -m benchmarks.buckets`.

It starts SeaweedFS's S3 server on the loopback address, so `weed` must be on the PATH (conda-forge's
`seaweedfs` has it). The arrays are 64 leaves of 16 MiB, split by rows over 4 devices. obstore alone uploads
their bytes as one object, and downloads that into memory.

The contenders take turns, and each save and restore has a process of its own. Memory is the rise of its peak
resident size, which needs Linux; a restore's includes what it returns.
"""

import argparse
import collections
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from obstore.store import S3Store
from rich.console import Console
from rich.table import Table

from benchmarks.checkpoint import GIB, functions, make_tree, measure, meshed

BUCKET, LEAVES, SIDE = "bench", 64, 2048
# With these obstore is faster, both ways, than with its default of 12 parts of 5 MiB.
PART_BYTES, IN_FLIGHT = 16 << 20, 4
# How each restores: by rows, as the arrays were saved, or by columns.
CASES = {"obstore": ["bytes"], "Manager": ["rows", "columns"], "save, load": ["rows", "columns"]}


@contextlib.contextmanager
def server():
    with contextlib.ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [one.getsockname()[1] for one in sockets]
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    options = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
    options += ["-master.peers=none", "-volume.max=0", "-master.volumeSizeLimitMB=2048"]
    address = f"http://127.0.0.1:{ports[0]}"
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL=address, AWS_METADATA_ENDPOINT=address, AWS_ALLOW_HTTP="true")
    # The server takes its one user from the environment too.
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_EC2_METADATA_DISABLED="true"
    )
    with tempfile.TemporaryDirectory() as folder:
        command = ["weed", "server", f"-dir={folder}", *options]
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as weed:
            try:
                make_bucket(address)
                S3Store(BUCKET).put("warm-up", bytes(64 << 20))
                yield
            finally:
                weed.kill()


def make_bucket(address):
    """obstore cannot. The retries wait for the server to start."""
    import boto3
    from botocore.config import Config

    config = Config(retries={"max_attempts": 8})
    boto3.client("s3", "us-east-1", endpoint_url=address, config=config).create_bucket(Bucket=BUCKET)


def bare_functions(key):
    store, size, count = S3Store(BUCKET), PART_BYTES, IN_FLIGHT

    def save(tree):
        shards = [shard.data for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards]
        parts = (np.asarray(shard).reshape(-1).view(np.uint8).data for shard in shards)
        store.put(key, parts, chunk_size=size, max_concurrency=count)

    def restore():
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda at: store.get_range(key, start=at, length=size), range(0, GIB, size)))

    return save, restore


def work(phase, key, library, by):
    jax.config.update("jax_num_cpu_devices", 4)
    base = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    if library == "obstore":
        save, restore = bare_functions(f"{key}/bytes")
    else:
        sharding = meshed("x") if by == "rows" else meshed(None, "x")
        save, restore = functions(library, f"s3://{BUCKET}/{key}", LEAVES, SIDE, sharding)
    if phase == "save":
        tree = make_tree(base, LEAVES)
        return measure(lambda: save(tree))[1:]
    restored, seconds, peak = measure(restore)
    if library == "obstore":
        assert sum(map(len, restored)) == GIB
    else:
        np.testing.assert_array_equal(restored["63"]["weight"], base + 63)
    return seconds, peak


def run(phase, key, library, by):
    """Its seconds and bytes."""
    command = [sys.executable, "-m", "benchmarks.buckets", "--job", json.dumps([phase, key, library, by])]
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    print(f"{library}, {phase} {by}: {figures[0]:.2f} s", file=sys.stderr)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(work(*args.job)))
        return
    runs = collections.defaultdict(list)
    with server():  # Each round leaves 3 GiB on its disk.
        for number, (library, ways) in enumerate(args.repeats * [*CASES.items()]):
            for phase, by in [("save", ways[0]), *(("restore", by) for by in ways)]:
                runs[library, phase, by].append(run(phase, f"case-{number}", library, by))
    medians = {case: list(map(statistics.median, zip(*found, strict=True))) for case, found in runs.items()}
    table = Table("", "", "", "seconds", "of obstore's speed", "memory GiB")
    for case, (seconds, peak) in medians.items():
        speed = medians["obstore", case[1], "bytes"][0] / seconds
        table.add_row(*case, f"{seconds:.2f}", f"{speed:.0%}", f"{peak / GIB:.2f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
