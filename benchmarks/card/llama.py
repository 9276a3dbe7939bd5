"""The training step that every library takes: one Llama, the same weights and batch, and clipped AdamW.

Weights and moments are float32, and products are bfloat16 or FP8. In FP8 the head stays bfloat16.
"""

import math
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

RATE, DECAY, CLIP = 1e-4, 0.1, 1.0
EPSILON, THETA = 1e-5, 500_000.0


@dataclass(frozen=True)
class Size:
    """By default Llama 3.2 1B's, whose head is its embedding."""

    batch: int = 4
    length: int = 2048
    vocabulary: int = 128256
    width: int = 2048
    hidden: int = 8192
    depth: int = 16
    heads: int = 32
    groups: int = 8

    @property
    def head(self):
        return self.width // self.heads

    @property
    def projections(self):
        """The `(out, in)` of a block's weights."""
        square, keys = (self.width, self.width), (self.groups * self.head, self.width)
        up = self.hidden, self.width
        shapes = square, keys, keys, square, up, up, up[::-1]
        return dict(zip(("q", "k", "v", "o", "gate", "up", "down"), shapes, strict=True))

    @property
    def flops(self):
        """Of a step. Causal attention counts half of its two square products."""
        block = sum(map(math.prod, self.projections.values())) + self.length * self.width
        return 6 * self.batch * self.length * (self.depth * block + self.vocabulary * self.width)


# Six of the 32 blocks of Llama 3 8B, with as large a share of its vocabulary.
WIDE = Size(vocabulary=24064, width=4096, hidden=14336, depth=6)
TINY = Size(batch=2, length=16, vocabulary=96, width=64, hidden=96, depth=1, heads=4, groups=2)


def tokens(size):
    return np.random.default_rng(0).integers(size.vocabulary, size=(size.batch, size.length), dtype=np.int32)


@cache
def _noise():
    return np.random.default_rng(1).standard_normal(1_000_003, np.float32)


def pattern(size, name):
    """The numbers that fill the weight `"embed"` or `"<layer>.<projection>"`, repeated row after row.

    Drawing a billion on the host would take longer than the timed steps. Their count is prime, so no two rows agree.
    """
    return np.roll(_noise(), zlib.crc32(name.encode()) % len(_noise())) * np.float32(size.width**-0.5)


def rotations(size):
    """The cosines and sines of the rotary embedding, `(length, head / 2)`."""
    angles = np.arange(size.length)[:, None] * THETA ** (-np.arange(0, size.head, 2) / size.head)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
