"""A sequence that is split over devices gives one device's numbers."""

from functools import partial

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.attention import attend, context_plan, operands, under, with_gradients
from tests.data import normal
from tests.forms import assert_same_values, collectives


def placed(plan, arrays, *spec):
    return jax.device_put(arrays, NamedSharding(plan.mesh, P(*spec)))


@pytest.mark.parametrize(
    ("sizes", "length", "heads", "dropout_p"),
    [
        ({"data": 2, "context": 4}, 528, (4, 2), 0.0),
        ({"data": 2, "context": 2, "model": 2}, 24, (8, 4), 0.25),
        ({"data": 1, "context": 8}, 23, (6, 2), 0.0),
        ({"data": 2, "context": 4}, 24, (6, 3), 0.25),
    ],
    ids=["long", "with a model axis", "nothing divides", "dropout of heads that do not divide"],
)
def test_a_context_axis_gives_one_devices_numbers(sizes, length, heads, dropout_p):
    arrays, g, options = operands("all at once", length, heads=heads)
    options |= {"dropout_p": dropout_p, "rng": jax.random.key(0)}
    plan = context_plan(**sizes)
    actual = jax.jit(under(plan, length, options))(*placed(plan, [g, *arrays], "data"))
    assert_same_values(actual, jax.jit(with_gradients(partial(attend, **options)))(g, *arrays), 2e-5)


def test_no_device_gathers_the_whole_of_the_keys():
    plan, (arrays, g, options) = context_plan(data=2, context=4), operands("window", 528, heads=(8, 4))
    split = placed(plan, [g, *arrays], "data", None, "context")
    assert collectives(under(plan, 528, options), *split) == {"all-to-all"}


@pytest.mark.parametrize(("spec", "length"), [(P("a", "b"), 528), (P(None, None, "a", "b"), 24)])
def test_explicit_axes_give_one_devices_numbers(spec, length):
    arrays, g, options = operands("all at once", length)
    run, mesh = with_gradients(partial(attend, **options)), jax.make_mesh((2, 2), ("a", "b"))
    expected = jax.jit(run)(g, *arrays)
    with jax.set_mesh(mesh):
        actual = jax.jit(run)(jax.device_put(g, P(*spec[:3])), *jax.device_put(arrays, spec))
    assert_same_values(actual, expected, 2e-5)
    assert actual[0].sharding.is_equivalent_to(NamedSharding(mesh, P(*spec[:3])), 4)


def test_explicit_arrays_need_neither_a_context_nor_jit():
    x, mesh = normal(2, 2, 8, 4), jax.make_mesh((2, 2), ("a", "b"))
    q = jax.device_put(x, NamedSharding(mesh, P("a", None, "b")))
    assert_same_values(attend(q, q, x, is_causal=True), attend(x, x, x, is_causal=True))
