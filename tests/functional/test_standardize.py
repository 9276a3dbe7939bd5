"""The norms' closed-form derivatives against those that JAX derives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnn.functional as F
from funcnn.functional._standardize import standardize
from tests.data import normal
from tests.forms import TRANSFORMS, assert_same, gradient

LAST = (0, 2, 3, 1)
# Axes, order and groups.
NORMS = {"batch": ((0, 2, 3), LAST, None), "instance": ((2, 3), None, None), "group": ((2, 3), LAST, 2)}
ARGUMENTS = normal(3, 4, 2, 5), normal(1, 4, 1, 1, seed=1), normal(1, 4, 1, 1, seed=2), np.float32(0.3)


def forms(name):
    axes, order, groups = NORMS[name]

    def tuned(x, weight, bias, eps):
        return standardize(x, weight, bias, eps, axes, order, groups)[0]

    def plain(x, weight, bias, eps):
        rows, over = (x, axes) if groups is None else (x.reshape(len(x), groups, -1), 2)
        y = (rows - rows.mean(over, keepdims=True)) / jnp.sqrt(rows.var(over, keepdims=True) + eps)
        return y.reshape(x.shape) * (1 if weight is None else weight) + (0 if bias is None else bias)

    return tuned, plain


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_norm_keeps_every_transform(transform, name):
    assert_same(transform, *forms(name), *ARGUMENTS)


@given(
    st.sampled_from(list(NORMS)), st.integers(1, 4), st.integers(1, 20), st.integers(1, 9), st.integers(2, 9)
)
def test_any_shape_equals_the_plain_form(name, batch, pairs, height, width):
    weight, bias = (normal(1, 2 * pairs, 1, 1, seed=seed) for seed in (1, 2))
    assert_same("grad", *forms(name), normal(batch, 2 * pairs, height, width), weight, bias, ARGUMENTS[3])


@pytest.mark.parametrize("missing", [(1,), (2,), (1, 2)])
def test_the_weight_and_the_bias_are_optional(missing):
    assert_same("grad", *forms("group"), *(None if i in missing else x for i, x in enumerate(ARGUMENTS)))


def test_the_gradient_can_be_transposed():
    def again(form):
        y, pull = jax.vjp(form, *ARGUMENTS)
        return jax.linear_transpose(pull, y)(ARGUMENTS)[0]

    np.testing.assert_allclose(
        *(jax.jit(again, static_argnums=0)(form) for form in forms("batch")), atol=1e-5
    )


def test_a_gradient_exports_with_a_symbolic_batch():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5"), np.float32)
    function = jax.jit(gradient(lambda x: F.layer_norm(x, 5)))
    x = normal(3, 5)
    np.testing.assert_allclose(jax.export.export(function)(rows).call(x)[0], function(x)[0], atol=1e-6)


@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_eps_may_differ_between_the_channels_of_a_group(transform):
    def plain(x, eps):
        rows = x.reshape(3, 2, -1)
        mean, variance = (jnp.repeat(part, 2, 1)[..., None, None] for part in (rows.mean(2), rows.var(2)))
        return (x - mean) / jnp.sqrt(variance + eps)

    eps = np.float32([0.1, 0.5, 1, 2]).reshape(4, 1, 1)
    assert_same(transform, lambda x, eps: forms("group")[0](x, None, None, eps), plain, ARGUMENTS[0], eps)


def test_group_norm_exports_with_a_symbolic_batch():
    function, x = jax.jit(gradient(lambda x: F.group_norm(x, 2))), ARGUMENTS[0]
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 2, 5"), x.dtype)
    np.testing.assert_allclose(jax.export.export(function)(symbolic).call(x), function(x), atol=1e-5)
