"""Data, fully sharded and tensor parallelism, on `jax.sharding`."""

from funcnn.sharding.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from funcnn.sharding.loss import vocab_parallel_cross_entropy
from funcnn.sharding.meshes import mesh
from funcnn.sharding.offline import Estimate, estimate, offline_devices
from funcnn.sharding.plan import Plan
from funcnn.sharding.styles import parallelize
from funcnn.sharding.traffic import collectives

__all__ = [
    "ColumnParallelLinear",
    "Estimate",
    "Plan",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "collectives",
    "estimate",
    "mesh",
    "offline_devices",
    "parallelize",
    "vocab_parallel_cross_entropy",
]
