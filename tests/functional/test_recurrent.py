"""The recurrent loop against a plain loop over cells, and its padding and dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import funcnn as fn
import funcnn.functional as F
from tests.data import normal
from tests.forms import TRANSFORMS, abstract, assert_exports, assert_same, collectives, gradient

X = normal(4, 3, 2)
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def weights(kind, size):
    rows = GATES[kind] * size
    shapes = {"weight_ih": (rows, 2), "weight_hh": (rows, size), "bias_ih": (rows,), "bias_hh": (rows,)}
    return {name: normal(*shape, seed=seed) / size**0.5 for seed, (name, shape) in enumerate(shapes.items())}


def forms(kind):
    def tuned(x, w):
        return getattr(F, kind)(x, None, [[w]])[0]

    def plain(x, w):
        def step(state, x):
            state = getattr(F, f"{kind}_cell")(
                x, state, w["weight_ih"], w["weight_hh"], w["bias_ih"], w["bias_hh"]
            )
            return state, jax.tree.leaves(state)[0]

        zeros = jnp.zeros((x.shape[1], w["weight_hh"].shape[1]))
        return jax.lax.scan(step, (zeros, zeros) if kind == "lstm" else zeros, x)[1]

    return tuned, plain


def test_a_weight_gradient_that_nothing_reads_is_not_computed():
    def products(argnums):
        def by_input(x, w):
            return jax.grad(lambda x, w: forms("lstm")[0](x, w).sum(), argnums)(x, w)[0]

        return jax.jit(by_input).lower(abstract(5, 4, 2), weights("lstm", 3)).as_text().count("dot_general")

    assert products((0, 1)) == products((0,))


@pytest.mark.parametrize("mapped", [3, 5], ids=["as many as steps", "more than steps"])
def test_second_derivatives_pass_through_vmap(mapped):
    def penalty(form):
        return lambda xs, w: jax.vmap(gradient(form), (0, None))(xs, w)[0]

    assert_same("grad", *map(penalty, forms("lstm")), normal(mapped, 3, 2, 2), weights("lstm", 3))


def test_the_hessian_and_the_transposed_gradient_equal_the_plain_ones():
    def both(form):
        def run(x, w):
            y, pull = jax.vjp(lambda x: form(x, w), x)
            return jax.hessian(lambda x: (form(x, w) ** 2).sum())(x), jax.linear_transpose(pull, y)((x,))[0]

        return jax.jit(run)(normal(3, 2, 2), weights("gru", 3))

    for actual, expected in zip(*map(both, forms("gru")), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from(list(GATES)), st.integers(1, 9), st.integers(1, 20), st.integers(1, 40))
def test_any_shape_equals_the_plain_loop(kind, steps, batch, size):
    assert_same("grad", *forms(kind), normal(steps, batch, 2), weights(kind, size))


def test_a_half_precision_weight_gradient_is_summed_over_the_steps_in_float32():
    def by_weight(dtype):
        w = {"weight_ih": jnp.ones((1, 1), dtype), "weight_hh": jnp.zeros((1, 1), dtype)}
        return jax.grad(lambda w: F.rnn(jnp.ones((2000, 1), dtype), None, [[w]])[0].sum())(w)["weight_hh"]

    with fn.reference_kernels():
        np.testing.assert_allclose(np.float32(by_weight(jnp.bfloat16)), by_weight(jnp.float32), rtol=0.01)


def test_a_stack_equals_its_layers_one_after_another():
    lengths, key = np.array([41, 7, 20]), jax.random.key(0)

    def stacked(x, w):
        y, (h, c) = F.lstm(x, None, [[w], [w]], lengths=lengths, dropout_p=0.5, rng=key)
        return jnp.concatenate([y, h, c])

    def apart(x, w):
        x, (h1, c1) = F.lstm(x, None, [[w]], lengths=lengths)
        x = F.dropout(x, 0.5, rng=jax.random.fold_in(key, 1))
        y, (h2, c2) = F.lstm(x, None, [[w]], lengths=lengths)
        return jnp.concatenate([y, h1, h2, c1, c2])

    assert_same("grad", stacked, apart, normal(41, 3, 2), weights("lstm", 2))


def test_a_sharded_batch_stays_on_its_devices():
    x = abstract(4, 8, 2, spec=(None, "data"))
    assert collectives(gradient(forms("lstm")[0]), x, weights("lstm", 3)) == {"all-reduce"}


def test_lanes_stay_on_their_devices_when_only_jit_knows_the_sharding():
    x = abstract(4, 16, 2, spec=(None, "data"))

    def placed(x_whole, w):
        return gradient(forms("lstm")[0])(jax.lax.with_sharding_constraint(x_whole, x.sharding), w)[1]

    assert collectives(placed, abstract(4, 16, 2), weights("lstm", 96)) == {"all-reduce"}


def padded(x, lengths):
    return F.gru(x, None, [[weights("gru", 3)] * 2], lengths=lengths)


def test_the_padding_may_hold_anything():
    lengths = np.array([4, 1, 2])
    dirty = np.where(np.arange(4)[:, None, None] < lengths[:, None], X, np.nan)
    run = jax.jit(TRANSFORMS["grad"](lambda x: padded(x, lengths)))
    jax.tree.map(np.testing.assert_array_equal, run(dirty), run(X))


def test_a_traced_length_out_of_range_gives_nan():
    _, last = jax.jit(padded)(X, np.array([0, 4, 5]))
    assert np.isnan(last[0, :, 0]).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([0, 1, 2], "from 1 to 4"),
        ([1, 5, 2], "from 1 to 4"),
        ([1, 2], r"shape \(3,\)"),
        ([1.0, 2, 3], "integer"),
    ],
)
def test_bad_lengths_raise(lengths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        padded(X, lengths)


def test_dropout_between_layers_follows_the_key():
    model = fn.RNN(2, 8, 2, dropout=0.5)
    params = model.init(jax.random.key(0))
    run = jax.jit(lambda seed: model.apply(params, X, train=True, rng=jax.random.key(seed))[1])
    first, second = run(0), run(1)
    np.testing.assert_array_equal(first[0], second[0])
    assert not np.allclose(first[1], second[1])


@pytest.mark.parametrize("split", ["input", "weights"])
def test_the_loop_runs_inside_shard_map(split):
    def gradients(x, w):
        return jax.grad(lambda x, w: F.lstm(x, None, [[w]])[0].sum(), axis)(x, w)

    args, axis = [X, weights("lstm", 3)], int(split == "weights")
    expected = jax.jit(gradients)(*args)
    args[axis] = jax.tree.map(lambda leaf: np.concatenate([leaf, leaf]), args[axis])
    specs = tuple(jax.P("devices") if index == axis else jax.P() for index in range(2))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("devices",))
    twice = jax.jit(jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=jax.P("devices")))(*args)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, np.concatenate([b, b]), atol=1e-5), twice, expected
    )


@pytest.mark.parametrize("kind", GATES)
def test_exports_with_a_symbolic_batch(kind):
    assert_exports(TRANSFORMS["grad"](forms(kind)[0]), "4, b, 2", X, weights(kind, 3))
