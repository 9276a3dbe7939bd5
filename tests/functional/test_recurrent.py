"""The recurrent loop against a plain loop over cells, and its padding and dropout."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import funcnn as fn
import funcnn.functional as F
from funcnn.functional import _recurrence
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


@pytest.fixture(autouse=True, scope="module")
def lanes_for_any_even_batch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_recurrence, "LEAST_ROWS", 2)
        patch.setattr(_recurrence, "LEAST_WORK", 1)
        yield
    jax.clear_caches()


@pytest.mark.parametrize("batch", [3, 4], ids=["whole", "in lanes"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_loop_keeps_every_transform(transform, batch):
    assert_same(transform, *forms("lstm"), normal(5, batch, 2), weights("lstm", 3))


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_lanes_equal_the_whole_batch_with_every_option(kind):
    w = weights(kind, 3)
    if kind == "lstm":
        w |= {"weight_hh": normal(12, 2), "weight_hr": normal(2, 3)}
    size = w["weight_hh"].shape[1]
    hx = (normal(2, 5, size), normal(2, 5, 3, seed=1)) if kind == "lstm" else normal(2, 5, size)

    def first_four(rows):
        def run(x, hx, w):
            x, hx = jax.tree.map(lambda array: array[:, :rows], (x, hx))
            results = getattr(F, kind)(x, hx, [[w, w]], lengths=np.array([2, 7, 1, 5, 3])[:rows])
            return jax.tree.map(lambda array: array[:, :4], results)

        return run

    assert_same("grad", first_four(4), first_four(5), normal(7, 5, 2), hx, w)


@pytest.mark.parametrize(("platform", "lanes"), [("cpu", True), ("cuda", False), ("tpu", False)])
def test_only_a_cpu_gets_lanes(platform, lanes):
    traced = jax.jit(gradient(forms("lstm")[0])).trace(abstract(5, 14, 2), weights("lstm", 3))
    products = [
        line for line in traced.lower(lowering_platforms=(platform,)).as_text().splitlines() if "dot_" in line
    ]
    assert any("<7x12xf32>" in line for line in products) == lanes


def temporaries_of_loops(text):
    """For each compiled loop with a product, the values that its body stores outside its state."""
    found = []
    for name in re.findall(r"body=(%[\w.\-]+)", text):
        body = text[text.index(f"\n{name} (") :].split("\n}")[0]
        if re.search(r"%(ynn_fusion|dot)", body):
            *values, root = re.findall(r"(%[\w.\-]+) = .*? ([a-z\-]+)\((.*)", body)
            state = re.findall(r"%[\w.\-]+", root[2])
            views = ("parameter", "get-tuple-element", "constant", "bitcast")
            found.append([value for value, kind, _ in values if kind not in views and value not in state])
    return found


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", GATES)
def test_the_loops_of_lanes_share_no_memory(kind, padded):
    def run(x, w):
        return getattr(F, kind)(x, None, [[w]], lengths=np.arange(16) % 5 + 1 if padded else None)[0]

    text = jax.jit(gradient(run)).lower(abstract(5, 16, 2), weights(kind, 192)).compile().as_text()
    assert temporaries_of_loops(text) == [[]] * 4


@pytest.mark.parametrize(("batch", "waits"), [(3, False), (4, True)], ids=["whole", "in lanes"])
def test_only_lanes_take_their_weight_gradients_first(batch, waits):
    traced = jax.jit(gradient(forms("lstm")[0])).trace(abstract(5, batch, 2), weights("lstm", 3))
    assert ("waits=True" in str(traced.jaxpr)) == waits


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


@pytest.mark.parametrize("kind", GATES)
def test_lanes_run_a_single_step(kind):
    assert_same("grad", *forms(kind), normal(1, 2, 2), weights(kind, 3))


def test_the_hessian_and_the_transposed_gradient_equal_the_plain_ones():
    def both(form):
        def run(x, w):
            y, pull = jax.vjp(lambda x: form(x, w), x)
            return jax.hessian(lambda x: (form(x, w) ** 2).sum())(x), jax.linear_transpose(pull, y)((x,))[0]

        return jax.jit(run)(normal(3, 2, 2), weights("gru", 3))

    for actual, expected in zip(*map(both, forms("gru")), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_gradient_can_be_recomputed():
    tuned, plain = forms("gru")
    assert_same("grad", jax.checkpoint(tuned), plain, normal(5, 4, 2), weights("gru", 3))


@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from(list(GATES)), st.integers(1, 9), st.integers(1, 20), st.integers(1, 40))
def test_any_shape_equals_the_plain_loop(kind, steps, batch, size):
    assert_same("grad", *forms(kind), normal(steps, batch, 2), weights(kind, size))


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
    x = abstract(4, 8, 2, spec=(None, "data"))

    def placed(x_whole, w):
        return gradient(forms("lstm")[0])(jax.lax.with_sharding_constraint(x_whole, x.sharding), w)[1]

    assert collectives(placed, abstract(4, 8, 2), weights("lstm", 3)) == {"all-reduce"}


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
