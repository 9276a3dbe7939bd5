"""What a lookup compiles to, and the rule on ids."""

import jax
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.data import ids, normal

TABLE = normal(300, 4)


def test_compiles_to_one_gather_and_no_product():
    model = fn.Embedding(300, 4)
    text = jax.jit(model.apply).lower({"weight": TABLE}, ids(300, 2, 3)).compile().as_text()
    assert (text.count(" gather("), text.count(" dot(")) == (1, 0)


def test_traced_ids_out_of_range_give_nan_and_no_gradient():
    bad = np.array([-1, 2, 300])
    rows = jax.jit(F.embedding)(bad, TABLE)
    np.testing.assert_array_equal(rows, [[np.nan] * 4, TABLE[2], [np.nan] * 4])
    gradient = jax.jit(jax.grad(lambda table, bad: F.embedding(bad, table).sum()))(TABLE, bad)
    assert np.flatnonzero(gradient[:, 0]).tolist() == [2]


@pytest.mark.parametrize("bad", [300, [0, -1], np.array([2**32]), "on the device"])
def test_concrete_ids_out_of_range_raise_even_inside_jit(bad):
    bad = jax.numpy.array([300]) if isinstance(bad, str) else bad
    with pytest.raises(IndexError, match=r"\[0, 300\)"):
        jax.jit(lambda table: F.embedding(bad, table))(TABLE)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.uint32])
def test_ids_may_have_any_integer_dtype(dtype):
    np.testing.assert_array_equal(F.embedding(np.array([100, 3], dtype), TABLE), TABLE[[100, 3]])


def test_the_padding_row_starts_at_zero():
    weight = fn.Embedding(4, 3, padding_idx=-1).init(jax.random.key(0))["weight"]
    assert np.asarray(weight).any(axis=1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_traced_id_out_of_range_spoils_its_bag_and_bad_offsets_spoil_all(mode):
    @jax.jit
    def bags(words, offsets):
        joined = F.embedding_bag(words, TABLE, offsets, mode=mode, include_last_offset=True)
        return F.embedding_bag(words[:4].reshape(2, 2), TABLE, mode=mode), joined

    words = np.array([1, 2, 3, 300, 7])
    equal, joined = bags(words, np.array([0, 2, 4]))
    assert np.isnan(equal).tolist() == [[False] * 4, [True] * 4]
    np.testing.assert_array_equal(joined, equal)
    np.testing.assert_array_equal(bags(words, np.array([0, 0, 2]))[1], [np.zeros(4), equal[0]])
    assert np.isnan(bags(words % 300, np.array([0, 3, 2]))[1]).all()


def test_a_half_precision_bag_adds_up_in_float32():
    total = jax.jit(lambda table: F.embedding_bag(np.zeros(1024, int), table, np.array([0]), mode="sum"))
    assert total(np.ones((1, 1), jax.numpy.bfloat16)).item() == 1024
