"""Downloading the next leaves of a model while one is being placed."""

import collections
import math
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jax.sharding import Sharding

from funcnn.checkpoint.boxes import box_shape
from funcnn.checkpoint.bucket import CONNECTIONS
from funcnn.checkpoint.placing import Copies, read_part, remote_part
from funcnn.core.forms import Shape
from funcnn.core.slots import Slot

_AHEAD_BYTES = 48 << 20


class Job(NamedTuple):
    """A leaf to load. `download` gives the values of its `remote_part`."""

    slot: Slot
    layers: Mapping[Shape, Copies]
    sharding: Sharding | None
    dtype: np.dtype
    download: Future[np.ndarray] | None = None


def downloading(jobs: Iterable[Job]) -> Generator[Job, None, None]:
    """The jobs in order, each with its download begun if it lies in a bucket. Only numpy runs in the threads."""
    begun: collections.deque[tuple[Job, float]] = collections.deque()
    pool = ThreadPoolExecutor(CONNECTIONS)
    try:
        for job in jobs:
            slot, layers, sharding, dtype, _ = job
            is_simple = slot.leaf.encoding is None and len(layers) == math.prod(slot.stack)
            box = remote_part(slot, layers, sharding) if is_simple else None
            size = math.inf if box is None else math.prod(box_shape(box)) * dtype.itemsize
            while begun and (len(begun) > CONNECTIONS or sum(one[1] for one in begun) + size > _AHEAD_BYTES):
                yield begun.popleft()[0]
            if box is None:
                yield job
            else:
                begun.append((job._replace(download=pool.submit(read_part, slot, layers, dtype, box)), size))
        while begun:
            yield begun.popleft()[0]
    finally:
        pool.shutdown(cancel_futures=True)
