"""Llama 3 8B on eight cards stays within its memory and traffic."""

import pytest

from benchmarks.llama_8b import BATCHES, sized
from tests.gpu_compiler.cards import CARDS, QUICKLY

# GiB on each device: temporary memory, and all collectives.
LIMITS = dict(zip(BATCHES, [(13.5, 35), (33, 35), (40, 120)], strict=True))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(("rows", "length"), BATCHES)
def test_a_step_fits(rows, length, card):
    estimate = sized(card, rows, length, compiler_options=QUICKLY)
    print(estimate)
    temporary, traffic = LIMITS[rows, length]
    assert estimate.arguments / 2**30 == pytest.approx(11.22, abs=0.01)
    assert estimate.temporary / 2**30 <= temporary
    assert estimate.traffic / 2**30 <= traffic
    # Each device ends with an eighth of every gradient, in float32.
    assert estimate.collectives["reduce-scatter"].bytes > 0.9 * 4 * 8.03e9 / 8
    assert f"8 x offline {card.upper()}" in str(estimate) and "% of the card" in str(estimate)
