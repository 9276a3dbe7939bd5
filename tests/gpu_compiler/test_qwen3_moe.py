"""Qwen3-30B-A3B on eight H100s stays within their memory, and its experts stay on their cards."""

import pytest

from benchmarks.qwen3_30b import sized
from tests.gpu_compiler.cards import QUICKLY


def test_a_step_fits():
    estimate = sized("data", QUICKLY)
    print(estimate)
    # 30.5 billion weights, each with two moments.
    assert estimate.arguments == pytest.approx(30.53e9 * 12 / 8, rel=0.001)
    assert estimate.memory <= 0.92 * estimate.capacity
    assert estimate.traffic / 2**30 <= 30
