"""The hints to XLA:CPU change no value and move nothing between devices."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import funcnn.functional as F
from funcnn.functional._fusion import computed_flat, store_value
from tests.data import normal
from tests.forms import abstract, collectives, scratch_bytes


def test_a_kernel_computed_flat_keeps_its_values():
    w = normal(32, 16, 3, 3)
    np.testing.assert_array_equal(jax.jit(lambda w: computed_flat(2 * w))(w), 2 * w)


def test_a_sharded_kernel_is_not_flattened():
    stacked = abstract(3, 32, 32, 3, 3, spec=(None, None, "data"))
    assert not collectives(lambda w: computed_flat(2 * w) + w, stacked)


def test_a_stored_value_is_in_memory_once():
    x = abstract(64, 64)
    assert scratch_bytes(lambda x: (2 * x)[::2, ::2], x) == 0
    for keep in (store_value, lambda x: store_value(store_value(x).ravel()).reshape(x.shape)):
        assert scratch_bytes(lambda x, keep=keep: keep(2 * x)[::2, ::2], x) // (4 * x.size) == 1


@pytest.mark.parametrize("manual", [False, True])
def test_a_stored_image_that_padding_made_uneven_stays_sharded(manual):
    x, w = abstract(2, 8, 32, 32, spec=(None, None, "model")), abstract(8, 1, 3, 3)
    conv = partial(F.conv2d, stride=2, padding=1, groups=8)
    if manual:
        specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
        conv = jax.shard_map(conv, mesh=x.sharding.mesh, axis_names={"data"}, **specs)
    assert "all-gather" not in collectives(lambda x, w: conv(x, w).sum(), x, w)
