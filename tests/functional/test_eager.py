"""Called without `jit` in a loop, a function compiles only the first time."""

import jax
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.data import normal
from tests.forms import gradient

IDS, IMAGE = np.array([0, 2, 1, 1]), normal(1, 4, 4, 4)
WEIGHTS = {"weight_ih": normal(8, 3), "weight_hh": normal(8, 2)}
CASES = {
    "summed chunks": (lambda x: F.linear_cross_entropy(x, x[:3], IDS), normal(4, 3)),
    "mapped chunks": (lambda x: F.linear_cross_entropy(x, x[:3], IDS, reduction="none"), normal(4, 3)),
    "cross entropy": (lambda x: F.cross_entropy(x, IDS), normal(4, 3)),
    "blocked attention": (lambda x: F.scaled_dot_product_attention(x, x, x), normal(768, 1)),
    "lstm": (lambda x: F.lstm(x, None, [[WEIGHTS]]), normal(2, 2, 3)),
    "ctc": (lambda x: F.ctc_loss(x, IDS[1:3], 4, 2), normal(4, 3)),
    "pooling": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "resizing": (lambda x: F.interpolate(x, 3, mode="bilinear"), IMAGE),
}


@pytest.fixture
def compilations():
    events = []

    def record(event, *_, **__):
        events.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.mark.parametrize("reference", [False, True], ids=["forms", "plain"])
@pytest.mark.parametrize("name", CASES)
def test_a_second_call_compiles_nothing(compilations, name, reference):
    function, x = CASES[name]
    counts = []
    for _ in range(2):
        with fn.reference_kernels() if reference else jax.named_scope("forms"):
            function(x), gradient(function)(x)
        counts.append(len(compilations))
    assert counts[0] == counts[1]
