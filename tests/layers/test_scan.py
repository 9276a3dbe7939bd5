import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from tests.core.toys import KEY, Bag, Block, Noisy, X, assert_same


def stacked(tree):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *(tree[str(i)] for i in range(len(tree))))


def train(model):
    """Parameters, output, new buffers and gradients."""

    def loss(params):
        y, state = model.apply_with_state(params, model.init_state(), X, train=True, rng=KEY)
        return (y * X).sum(), (y, state)

    params = model.init(KEY)
    grads, (y, state) = jax.jit(jax.grad(loss, has_aux=True))(params)
    return y, [params, state, grads]


def unrolled(build, n):
    return fn.Sequential(*(build() for _ in range(n)))


@pytest.mark.parametrize(
    ("model", "plain", "convert"),
    [
        (fn.Remat(Block()), Block(), lambda tree: tree),
        (fn.Scan(Block(), 3), unrolled(Block, 3), stacked),
        (fn.Scan(fn.Remat(Block()), 3), unrolled(Block, 3), stacked),
        (fn.Remat(fn.Scan(Block(), 3)), unrolled(Block, 3), stacked),
        (
            fn.Scan(fn.Scan(Block(), 2), 3),
            unrolled(lambda: unrolled(Block, 2), 3),
            lambda tree: stacked({key: stacked(inner) for key, inner in tree.items()}),
        ),
    ],
)
def test_values_keys_buffers_and_gradients_equal_the_plain_models(model, plain, convert):
    y, trees = train(model)
    expected_y, expected_trees = train(plain)
    assert_same((y, trees), (expected_y, [convert(tree) for tree in expected_trees]), 1e-4)


def test_each_layer_draws_its_own_key():
    _, outputs = fn.capture(fn.Scan(Noisy(), 2), "[01]").apply({}, jnp.zeros(8), rng=KEY)
    assert not np.allclose(outputs["0"], outputs["1"] - outputs["0"])


def test_a_second_call_sees_the_first_ones_buffers():
    def twice(model):
        options = {"train": True, "rng": KEY, "method": lambda bound: bound(bound(X))}
        return jax.jit(lambda p: model.apply_with_state(p, model.init_state(), **options)[1])(model.init(KEY))

    assert_same(twice(fn.Scan(fn.Remat(Block()), 2)), stacked(twice(unrolled(Block, 2))), 1e-4)


def test_the_program_does_not_grow_with_depth():
    def lines(n):
        model = fn.Scan(Block(), n)
        gradient = jax.grad(lambda params: model.apply(params, X, rng=KEY).sum())
        return jax.jit(gradient).lower(jax.eval_shape(model.init, KEY)).as_text().count("\n")

    assert lines(48) == lines(4)


def test_other_arguments_reach_every_layer_and_may_be_static():
    class Step(fn.Module):
        def forward(self, pair, amount, *, double):
            return pair[0] + amount * (2 if double else 1), pair[1]

    assert fn.Scan(fn.Remat(Step()), 3).apply({}, (0.0, 7), jnp.ones(()), double=True) == (6, 7)


def test_remat_keeps_no_activations():
    def kept(model):
        pullback = jax.eval_shape(lambda p: jax.vjp(lambda p: model.apply(p, X), p)[1], model.init(KEY))
        return sum(leaf.shape == X.shape for leaf in jax.tree.leaves(pullback))

    model = unrolled(lambda: fn.Linear(4, 4), 4)
    assert kept(fn.Remat(model)) <= 1 < kept(model)


def test_a_scan_returns_the_dtype_that_autocast_gives():
    model = fn.autocast(fn.Scan(fn.Linear(4, 4), 2), jnp.bfloat16)
    assert model.apply(model.init(KEY), X).dtype == jnp.bfloat16


@pytest.mark.parametrize("x", [X.astype(jnp.bfloat16), 1.0])
def test_a_block_may_widen_its_input_and_still_draws_the_same_keys(x):
    class Widening(fn.Module):
        def forward(self, x):
            return x + jax.random.normal(self.next_rng(), jnp.shape(x), jnp.float32)

    y, expected = (m.apply({}, x, rng=KEY) for m in (fn.Scan(Widening(), 2), unrolled(Widening, 2)))
    assert y.dtype == jnp.float32
    assert_same(y, expected, 1e-6)


def test_a_scan_can_carry_a_random_key():
    class Folding(fn.Module):
        def forward(self, key):
            return jax.random.fold_in(key, 1)

    assert fn.Scan(Folding(), 2).apply({}, KEY) == unrolled(Folding, 2).apply({}, KEY)


BLOCK = fn.Linear(4, 4)


@pytest.mark.parametrize(
    ("build", "method", "message"),
    [
        (lambda: fn.Scan(BLOCK, 0), "forward", "at least one layer"),
        (lambda: fn.Scan(fn.Linear(4, 3), 2), "forward", "must return what it takes"),
        (lambda: fn.Scan(fn.Linear(3, 3), 2), "forward", r"^\*: expected 3 features"),
        (lambda: Bag(a=BLOCK, b=fn.Scan(BLOCK, 2)), "forward", "tied across the edge of a Scan"),
        (lambda: fn.Scan(BLOCK, 2), lambda scan, x: scan.block(x), "Call the Scan itself"),
    ],
)
def test_misuse_names_its_cause(build, method, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        build().apply(build().init(KEY), X, method=method)


@pytest.mark.parametrize(
    "model",
    [fn.Scan(Block(), 2), fn.Remat(Block()), fn.Remat(fn.Scan(Block(), 2)), fn.Scan(fn.Remat(Block()), 2)],
    ids=["scan", "remat", "remat of scan", "scan of remat"],
)
def test_without_jit_a_second_call_gives_the_same_and_compiles_nothing(model, caplog):
    def loss(params):
        y, new = model.apply_with_state(params, state, X, train=True, rng=KEY)
        return (y * X).sum(), new

    def call():
        return loss(params), jax.grad(loss, has_aux=True)(params)

    params, state = model.init(KEY), model.init_state()
    assert_same(call(), jax.jit(call)(), 1e-4)
    with jax.log_compiles():
        call()
    assert "Compiling" not in caplog.text
