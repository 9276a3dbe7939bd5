from functools import partial

import jax
import numpy as np

import funcnn.functional as F
from tests.kernels.cudnn import pretended_cudnn
from tests.kernels.row import Row
from tests.kernels.splash import pretended_tpu

attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
causal = partial(attend, is_causal=True)
branch = partial(Row, every_transform=False)
cuda = partial(Row, platform="cuda", dtype="bfloat16", context=pretended_cudnn)


def shapes(length, size=2):
    return [(2, 2, length, size), (2, 1, length, size), (2, 1, length, size)]


def padded(q, k, v):
    return causal(q, k, v, np.arange(k.shape[2]) > 2, dropout_p=0.25, rng=jax.random.key(0))


def packed(q, k, v, bias):
    ids = np.arange(q.shape[2]) // 200
    return causal(
        q, k, v, bias, dropout_p=0.25, rng=jax.random.key(0), segment_ids=ids, window=50, softcap=2.0
    )


ROWS = [
    Row("attention with a bias", attend, [*shapes(5), (5, 5)]),
    branch("attention, spans", causal, shapes(130)),
    branch("attention, spans with padding and dropout", padded, shapes(130)),
    branch("attention, half", causal, shapes(5), dtype="bfloat16", tol=0.02),
    Row("attention, tiles", causal, shapes(520)),
    branch("attention, tiles with every option", packed, [*shapes(801), (801, 801)]),
    *(Row(f"attention, {name} tiles", causal, shapes(520), platform=name) for name in ("cuda", "tpu")),
    cuda("attention, cuDNN", causal, shapes(4, 8)),
    Row("attention, splash", causal, shapes(128), platform="tpu", dtype="bfloat16", context=pretended_tpu),
]
