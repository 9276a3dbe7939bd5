import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import funcnn as fn
from tests.core.toys import KEY, Bag, Block, Noisy, Tally, X, assert_same, names, tied

MODEL = Block()
PARAMS, STATE = MODEL.init(KEY), MODEL.init_state()


def test_the_trees_leave_out_subtrees_without_leaves():
    assert (set(PARAMS), STATE) == ({"fc", "gain"}, {"tally": {"total": 0}})
    assert (Noisy().init(KEY), Noisy().init_state()) == ({}, {})


def test_apply_with_state_returns_new_buffers_and_changes_nothing():
    _, state = MODEL.apply_with_state(PARAMS, STATE, X, train=True, rng=KEY)
    np.testing.assert_allclose(state["tally"]["total"], MODEL.fc.apply(PARAMS["fc"], X).sum(), rtol=1e-6)
    assert STATE == {"tally": {"total": 0}}
    assert Block() == MODEL


def test_a_module_used_twice_sees_its_own_update():
    tally = Tally()
    model = fn.Sequential(tally, tally)
    _, state = model.apply_with_state({}, model.init_state(), jnp.ones(3), train=True)
    assert state == {"0": {"total": 6}}


def test_buffers_pass_no_gradient():
    def total(x):
        return Tally().apply_with_state({}, {"total": jnp.zeros(())}, x, train=True)[1]["total"]

    assert not jax.grad(total)(X).any()


def test_a_tied_weight_is_stored_once_and_gets_both_gradients():
    params = tied().init(KEY)
    assert names(params) == ["0.bias", "0.weight", "1.bias"]

    def by_hand(p):
        return ((X @ p["0"]["weight"].T + p["0"]["bias"]) @ p["0"]["weight"].T + p["1"]["bias"]).sum()

    expected = jax.jit(jax.grad(by_hand))(params)
    assert_same(jax.jit(jax.grad(lambda p: tied().apply(p, X).sum()))(params), expected, 1e-5)


def test_method_is_a_name_or_a_function_and_takes_keywords():
    class Pair(fn.Module):
        def __init__(self):
            self.fc = fn.Linear(4, 2)

        def encode(self, x, params=1.0):
            return self.fc(x) * params

    params = Pair().init(KEY)
    by_function = Pair().apply(params, X, method=lambda model, x: model.fc(x) * 2)
    assert_same(Pair().apply(params, X, method="encode", params=2.0), by_function)


def test_a_method_that_declares_a_reserved_name_points_to_the_function_form():
    class Cell(fn.Module):
        def forward(self, x, state=None):
            return x + state

    with pytest.raises(TypeError, match=r"declares `state`.*method=lambda"):
        Cell().apply({}, 1.0)
    assert Cell().apply({}, 1.0, method=lambda model, x: model(x, state=2.0)) == 3.0


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (PARAMS, {"train": True, "state": STATE, "rng": KEY}, r"lose the update of 'tally\.total'"),
        (PARAMS, {"train": True, "rng": KEY}, r"^tally: .*Pass state="),
        (PARAMS, {}, "^noise: .*Pass rng="),
        (PARAMS, {"rng": 0}, "one random key"),
        (PARAMS, {"rng": jax.random.split(KEY)}, "one random key"),
        (PARAMS, {"train": jnp.array(True)}, "static_argnames"),
        (PARAMS, {"method": "froward"}, "Did you mean 'forward'"),
        (PARAMS, {"state": {}}, r"Missing: 'tally\.total'"),
        (X, {}, "params must be the dict"),
        ({"params": PARAMS}, {}, r"Missing: 'gain'.*Unexpected: 'params\.gain'"),
        (PARAMS | {"gain": np.zeros(3)}, {}, r"^gain: expected shape \(4,\) in params, got \(3,\)"),
        (PARAMS | {"gain": [0.0] * 4}, {}, "^gain: expected an array"),
    ],
)
def test_a_bad_call_names_its_cause(params, options, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        MODEL.apply(params, X, **options)


def test_an_error_in_a_layer_starts_with_its_path():
    model = Bag(encoder=[Noisy(), Block()])
    with pytest.raises(ValueError, match=r"^encoder\.1\.fc: expected 4 features .* got shape \(4, 6\)"):
        model.apply(model.init(KEY), method=lambda bound: bound.encoder[1](X.T))


def test_an_integer_input_raises():
    with pytest.raises(TypeError, match=r"^fc: expected a floating-point input, got int32"):
        MODEL.apply(PARAMS, X.astype(np.int32))


@pytest.mark.parametrize(
    ("values", "message"), [({"totl": 0.0}, "Did you mean 'total'"), ({"total": X}, r"shape \(\)")]
)
def test_a_bad_buffer_update_raises(values, message):
    with pytest.raises(ValueError, match=message):
        Tally().apply_with_state({}, STATE["tally"], method=lambda bound: bound.update_buffers(**values))


def test_only_a_module_without_arrays_runs_unbound():
    assert fn.Sequential()(3) == 3
    for module in MODEL, Noisy():
        with pytest.raises(RuntimeError, match=r"model\.apply"):
            module(X)


def test_keys_depend_on_the_path_and_the_call_count_alone():
    def draw(model, *order):
        return model.apply({}, rng=KEY, method=lambda bound: [getattr(bound, name)(X) for name in order])

    first, second, other = draw(Bag(a=Noisy(), b=Noisy()), "a", "a", "b")
    assert not np.allclose(first, second)
    assert not np.allclose(first, other)
    assert_same(draw(Bag(c=Noisy(), b=Noisy(), a=Noisy()), "c", "b", "a")[1:], [other, first])


TRANSFORMS = [
    lambda f: jax.lax.scan(lambda carry, x: (carry, f(x)), 0, X),
    lambda f: jax.vmap(f)(X),
    lambda f: jax.jit(lambda x: f(x))(X),
    lambda f: jax.checkpoint(lambda x: f(x))(X),
    lambda f: jax.lax.cond(True, lambda x: f(x), lambda x: x, X),
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("wrap", [lambda module: module, fn.Remat])
@pytest.mark.parametrize(("module", "message"), [(Noisy(), "with_rng"), (Tally(), "would be lost")])
def test_effects_under_an_inner_transform_raise(transform, wrap, module, message):
    model = wrap(module)
    with pytest.raises(RuntimeError, match=message):
        model.apply_with_state({}, model.init_state(), train=True, rng=KEY, method=transform)


def test_with_rng_gives_each_iteration_its_own_key():
    def forward(bound):
        keys = jax.random.split(bound.next_rng(), 2)
        return jax.lax.map(lambda key: bound.with_rng(key)(X[0]), keys)

    first, second = MODEL.apply(PARAMS, rng=KEY, method=forward)
    assert not np.allclose(first, second)


def test_outer_transforms_wrap_apply_as_any_function():
    def forward(params, x):
        return MODEL.apply_with_state(params, STATE, x, train=True, rng=KEY)[0]

    expected = forward(PARAMS, X)
    assert_same(jax.jit(jax.checkpoint(forward))(PARAMS, X), expected, 1e-6)
    ensemble = jax.jit(jax.vmap(MODEL.init))(jnp.stack([KEY, jax.random.key(1)]))
    assert_same(jax.jit(jax.vmap(forward, (0, None)))(ensemble, X)[0], expected, 1e-6)
    mesh = Mesh(np.array(jax.devices()[:2]), "data")
    mapped = jax.shard_map(forward, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    assert_same(jax.jit(mapped)(PARAMS, np.concatenate([X, X]))[6:], expected, 1e-6)


@pytest.mark.parametrize("transform", [jax.checkpoint, jax.jit])
@pytest.mark.parametrize("parts", [list, lambda bound: [bound[:1], bound[1:]]])
def test_a_transform_of_a_child_does_not_reuse_the_trace_of_an_equal_one(transform, parts):
    def transformed(bound):
        first, second = parts(bound)
        return transform(second)(transform(first)(X))

    model = fn.Sequential(fn.Linear(4, 4), fn.Linear(4, 4))
    params = model.init(KEY)
    assert_same(model.apply(params, method=transformed), model.apply(params, X), 1e-6)


def test_bound_children_compare_by_identity_as_in_pytorch():
    def last(bound):
        return [(layer is bound[-1], layer == bound[-1]) for layer in bound]

    assert fn.Sequential(Noisy(), Noisy()).apply({}, method=last) == [(False, False), (True, True)]


@pytest.mark.parametrize("wrap", [fn.Remat, lambda m: fn.capture(m, ""), lambda m: fn.Scan(m, 2)])
def test_a_wrapper_does_not_hide_a_reserved_name(wrap):
    class Flagged(fn.Module):
        def forward(self, x, train=False):
            return x

    with pytest.raises(TypeError, match="declares `train`"):
        wrap(Flagged()).apply({}, X, train=True)


@pytest.mark.parametrize("model", [MODEL, fn.Remat(MODEL)])
@pytest.mark.parametrize(("name", "hint"), [("register_buffer", "fn.Buffer"), ("eval", "train=")])
def test_a_method_of_pytorchs_modules_names_its_counterpart(model, name, hint):
    with pytest.raises(AttributeError, match=hint):
        getattr(model, name)


def test_a_profile_names_each_layer_by_its_path():
    model = fn.Sequential(fn.Sequential(fn.Linear(4, 4), fn.Tanh()), fn.Scan(fn.Sequential(fn.Sigmoid()), 2))
    program = jax.jit(model.apply).lower(model.init(KEY), X).as_text(debug_info=True)
    assert "/0.1/" in program
    assert "1.*.0/" in program
