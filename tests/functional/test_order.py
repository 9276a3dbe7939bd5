"""`gradient_last` orders kernels on one CPU device, and changes no value anywhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from funcnn.functional._order import gradient_last
from tests.data import normal
from tests.forms import TRANSFORMS, abstract, assert_exports, assert_same, assert_same_values, gradient

ARGS = normal(4, 2), normal(2, 6, seed=1), normal(6, seed=2)


def plain(x, w, b):
    return jnp.tanh(x @ w + b)


def ordered(*args):
    return plain(*gradient_last(*args))


def waits(function, *args, platform="cpu"):
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
    return "optimization_barrier" in lowered.as_text()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_it_keeps_every_transform(transform):
    assert_same(transform, ordered, plain, *ARGS)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 2, None), (1, None, 0)])
def test_any_argument_can_be_mapped(axes):
    args = [x if axis is None else np.stack([x, -x, 2 * x], axis) for x, axis in zip(ARGS, axes, strict=True)]
    assert_same("grad", *(jax.vmap(form, axes) for form in (ordered, plain)), *args)


def test_a_nan_in_another_gradient_stays_there():
    def pull(*gradients):
        return jax.vjp(lambda *args: tuple(gradient_last(*args)), *ARGS)[1](gradients)

    gradients = ARGS[0], np.full_like(ARGS[1], np.nan), ARGS[2]
    jax.tree.map(np.testing.assert_array_equal, jax.jit(pull)(*gradients), gradients)


def test_an_empty_array_is_not_waited_for():
    assert_same("grad", ordered, plain, normal(4, 0), normal(0, 6), normal(6))


def test_a_mapped_axis_may_have_a_symbolic_size_that_can_be_0():
    mapped = jax.vmap(gradient(ordered), (None, 0, None))
    assert_exports(lambda ws: mapped(ARGS[0], ws[1:], ARGS[2]), "b, 2, 6", normal(3, 2, 6))


def test_only_the_cotangents_may_have_an_explicit_axis():
    def pull(x, w, b):
        return jax.vjp(lambda *args: tuple(gradient_last(*args)), *ARGS)[1]((x, w, b))

    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Explicit,))
    stacked = jax.device_put([x[None] for x in ARGS], jax.NamedSharding(mesh, jax.P("a")))
    assert_same_values(jax.jit(jax.vmap(pull))(*stacked), stacked)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_waits(platform):
    assert waits(gradient(ordered), *ARGS, platform=platform) == (platform == "cpu")


def test_a_mesh_does_not_wait():
    assert not waits(gradient(ordered), abstract(4, 2, spec=("data",)), *ARGS[1:])


@pytest.mark.parametrize(
    "function",
    [
        ordered,
        TRANSFORMS["jvp"](ordered),
        jax.grad(lambda *args: ordered(*args).sum()),
        jax.grad(lambda *args: ordered(*args).sum(), (1, 2)),
        lambda *args: gradient(ordered)(*args)[0],
        lambda *args: gradient(ordered)(*args)[1:],
    ],
    ids=["value", "tangent", "others frozen", "first frozen", "others unread", "first unread"],
)
def test_nothing_waits_unless_both_gradients_are_used(function):
    assert not waits(function, *ARGS)
