import jax
import jax.numpy as jnp
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.core.toys import KEY, Bag, Block, X, assert_same, names, tied


def nested():
    return Bag(fc=fn.Linear(4, 4), blocks=[Block(), Block()], stack=fn.Scan(Block(), 2))


def without_bias(layer):
    return layer.with_(bias=None)


@pytest.mark.parametrize(
    ("where", "left"),
    [
        ("fc", ["blocks.0", "blocks.1", "stack"]),
        ("*.fc", []),
        (["fc", "blocks.0.fc"], ["blocks.1", "stack"]),
        ("stack.*.fc", ["blocks.0", "blocks.1", ""]),
        ("stack.fc", ["blocks.0", "blocks.1", ""]),
        (lambda module, name: isinstance(module, fn.Linear) and name != "blocks.1.fc", ["blocks.1"]),
    ],
)
def test_replace_builds_where_asked_and_leaves_the_old_model(where, left):
    model = nested()
    params = jax.eval_shape(fn.replace(model, without_bias, where).init, KEY)
    assert [name for name in names(params) if "bias" in name] == sorted(
        f"{n}.fc.bias".lstrip(".") for n in left
    )
    assert model == nested()


def test_a_glob_does_not_match_again_inside_a_match():
    assert fn.replace(nested(), fn.Remat, "blocks.*").blocks[1] == fn.Remat(Block())


def test_a_predicate_can_choose_the_model_itself():
    assert fn.replace(fn.Linear(2, 2), without_bias, lambda module, name: name == "").bias is None


@pytest.mark.parametrize(
    ("build", "where", "message"),
    [
        (without_bias, "blocks.0.fcc", r"matches nothing.*Did you mean 'blocks\.0\.fc'"),
        (without_bias, ["fc", "nothing"], "'nothing' matches nothing"),
        (without_bias, "stack.0.fc", "only some layers of a Scan"),
        (without_bias, fn.Linear, "isinstance"),
        (without_bias, 3, "a glob or a list of globs"),
        (lambda layer: None, "fc", "must return a Module"),
    ],
)
def test_a_bad_replace_names_its_cause(build, where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fn.replace(nested(), build, where)


@pytest.mark.parametrize("where", ["0", "1", "*"])
def test_a_replaced_weight_stays_tied_at_every_alias(where):
    model = fn.replace(tied(), lambda _: fn.Linear(4, 4, dtype=jnp.float16), where)
    assert model[0].weight is model[1].weight
    assert model[0].weight.dtype == jnp.float16


def test_a_weight_of_another_shape_is_not_tied():
    assert len(names(fn.replace(tied(), lambda _: fn.Linear(4, 2), "1").init(KEY))) == 4


def test_a_tied_module_is_built_once():
    layer = fn.Linear(2, 2)
    model = fn.replace(Bag(a=layer, b=Bag(c=layer)), lambda _: fn.Linear(3, 3), "b.c")
    assert model.a is model.b.c
    assert model.a.in_features == 3


@pytest.mark.parametrize(
    ("where", "moving"),
    [("1", ["0.bias"]), ("*.bias", ["0.weight"]), (lambda _, name: name == "0", ["1.bias"])],
)
def test_frozen_leaves_get_no_gradient_and_stay_tied(where, moving):
    model = fn.freeze(tied(), where)
    params = model.init(KEY)
    assert_same(params, tied().init(KEY))
    grads = jax.jit(jax.grad(lambda p: model.apply(p, X).sum()))(params)
    assert names(jax.tree.map(lambda grad: grad if grad.any() else None, grads)) == moving


def test_a_pinned_module_and_its_children_never_train_even_when_replaced():
    model = fn.eval_mode(fn.Sequential(Block(), Block()), "0")
    for variant in model, fn.replace(model, lambda _: Block(), "0"):
        _, state = variant.apply_with_state(model.init(KEY), model.init_state(), X, train=True, rng=KEY)
        assert state["0"]["tally"]["total"] == 0
        assert state["1"]["tally"]["total"] != 0


class Head(fn.Module):
    def __init__(self):
        self.fc = fn.Linear(4, 4)

    def project(self, x):
        return jax.jit(F.linear)(x, self.fc.weight)


def test_autocast_reaches_layers_and_functions_in_its_module_only():
    model = Bag(half=fn.autocast(Head(), jnp.bfloat16), full=Head())
    params = model.init(KEY)

    def outputs(bound):
        return [bound.full.project(X), bound.half.project(X), bound.half.fc(X), bound.full.project(X)]

    assert [y.dtype for y in model.apply(params, method=outputs)] == [
        "float32",
        "bfloat16",
        "bfloat16",
        "float32",
    ]
    grads = jax.eval_shape(jax.grad(lambda p: model.apply(p, method=outputs)[2].sum()), params)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, grads))} == {"float32"}


def test_without_autocast_a_layer_computes_in_the_wider_dtype():
    layer = fn.Linear(4, 4)
    assert layer.apply(layer.init(KEY), X.astype(jnp.float16)).dtype == jnp.float32
    assert layer.apply(layer.init(KEY, dtype=jnp.bfloat16), X).dtype == jnp.float32


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_autocast_refuses_other_dtypes(dtype):
    with pytest.raises(TypeError, match="16 bits or more"):
        fn.autocast(Head(), dtype)


@pytest.mark.parametrize(
    ("build", "weights"),
    [
        (lambda old: fn.Sequential(fn.Linear(4, 4), *old), 4),
        (lambda old: fn.Sequential(*old[1:]), 2),
        (lambda old: fn.Sequential(*reversed(old)), 3),
        (lambda old: Bag(base=old, **{"0": fn.Linear(4, 4)}), 4),
    ],
)
def test_replace_ties_nothing_when_layers_move_to_other_names(build, weights):
    model = fn.replace(fn.Sequential(*(fn.Linear(4, 4) for _ in range(3))), build, "")
    assert sum(name.endswith("weight") for name in names(model.init(KEY))) == weights


def test_replace_keeps_a_tie_inside_the_replaced_module():
    model = fn.replace(tied(), lambda old: fn.Sequential(fn.Linear(4, 4), old[1]), "")
    assert model[0].weight is model[1].weight
