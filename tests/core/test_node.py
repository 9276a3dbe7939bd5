import collections
import copy
import dataclasses
import functools
import inspect
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from tests.core.toys import KEY, Bag, Block, X, names, tied

LAYER = fn.Linear(2, 2)


@dataclasses.dataclass
class Settings:
    value: object


class Holder:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("module", [fn.Linear(2, 2), fn.Sequential(LAYER), Block()])
def test_a_module_is_frozen_when_init_returns(module):
    fix = "with_" if hasattr(module, "bias") else "in __init__"
    with pytest.raises(AttributeError, match=f"frozen.*{fix}"):
        module.bias = None
    with pytest.raises(AttributeError, match="frozen"):
        del module.bias


def test_a_subclass_can_assign_after_its_parent_init():
    class Scaled(fn.Linear):
        def __init__(self, size):
            super().__init__(size, size)
            self.scale = fn.Param((), fn.init.ones)

    assert names(Scaled(2).init(KEY)) == ["bias", "scale", "weight"]
    assert list(inspect.signature(Scaled).parameters) == ["size"]


def test_forward_cannot_assign():
    with pytest.raises(AttributeError, match="update_buffers"):
        LAYER.apply(LAYER.init(KEY), method=lambda bound: setattr(bound, "cache", 1))


def test_collections_of_modules_become_containers():
    model = Bag(a=[LAYER, None], b=(fn.Linear(1, 1),), c={"x": [fn.Linear(1, 1, bias=False)]}, sizes=[1, 2])
    assert [type(m) for m in (model.a, model.b, model.c)] == [fn.ModuleList, fn.ModuleList, fn.ModuleDict]
    assert (len(model.a), model.sizes) == (2, [1, 2])
    assert names(model.init(KEY)) == ["a.0.bias", "a.0.weight", "b.0.bias", "b.0.weight", "c.x.0.weight"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({LAYER}, "hides a Linear inside a set"),
        ([LAYER, jnp.tanh], "hides a Linear"),
        ([LAYER.weight], "hides a Param"),
        (collections.deque([LAYER]), "hides a Linear"),
        (collections.namedtuple("Pair", "a")(LAYER), "hides a Linear"),
        (types.SimpleNamespace(a=LAYER), "hides a Linear"),
        (Settings([LAYER]), "hides a Linear"),
        (Holder(LAYER), "hides a Linear"),
        (functools.partial(LAYER), "hides a Linear"),
        (LAYER.forward, "hides a Linear"),
        (iter([LAYER]), "iterator"),
        (np.zeros(3), "holds an array"),
        ({"table": [jnp.zeros(3)]}, "holds an array"),
    ],
)
def test_nothing_with_arrays_can_hide(value, message):
    with pytest.raises(TypeError, match=rf"Bag\.thing .*{message}"):
        Bag(thing=value)
    with pytest.raises(TypeError, match=message):
        Bag(thing=None).with_(thing=value)


@pytest.mark.parametrize("name", ["init", "apply", "forward", "training", "with_"])
def test_a_method_cannot_be_assigned_over(name):
    with pytest.raises(AttributeError, match="another name"):
        Bag(**{name: 1})


def test_a_child_cannot_hold_its_parent():
    class Parent(fn.Module):
        def __init__(self):
            self.child = Bag(parent=self)

    with pytest.raises(TypeError, match="must be a tree"):
        Parent()


def test_with_copies_and_refuses_unknown_names():
    assert LAYER.with_(bias=None).bias is None
    assert LAYER.bias is not None
    with pytest.raises(AttributeError, match="Did you mean 'bias'"):
        LAYER.with_(biass=None)
    with pytest.raises(AttributeError, match="Did you mean 'trainable'"):
        LAYER.weight.with_(trainabel=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((2, 2)), fn.init.zeros), "takes a shape"),
        (((2,), 0.0), "initialiser"),
        (((-1,), fn.init.ones), "0 or more"),
    ],
)
def test_a_bad_declaration_raises(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fn.Param(*arguments)


MODELS = [
    Block,
    tied,
    lambda: fn.Sequential(fn.Linear(4, 4), fn.Linear(4, 4)),
    lambda: fn.freeze(Block(), "fc"),
    lambda: fn.eval_mode(Block(), "tally"),
    lambda: fn.autocast(Block(), jnp.bfloat16),
    lambda: fn.Scan(Block(), 2),
    lambda: Bag(value=1),
    lambda: Bag(value=1.0),
    lambda: Bag(value=Settings({"a": [1]})),
    lambda: Bag(value=bytearray(b"unhashable")),
    lambda: Bag(value=functools.partial(max, 1)),
]


@pytest.mark.parametrize("build", MODELS)
def test_models_compare_hash_and_pickle_by_structure(build):
    model = build()
    for twin in build(), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert twin == model
        assert hash(twin) == hash(model)
    assert all(other() != model for other in MODELS if other is not build)


def test_equal_models_share_a_compilation():
    traces = []

    @functools.partial(jax.jit, static_argnums=0)
    def run(model, params):
        traces.append(model)
        return model.apply(params, X)

    for _ in range(2):
        run(tied(), tied().init(KEY))
    assert len(traces) == 1


def test_a_deep_copy_is_not_tied_to_its_original():
    hash(LAYER)
    assert len(names(fn.Sequential(LAYER, copy.deepcopy(LAYER)).init(KEY))) == 4


def test_a_model_prints_as_a_tree():
    assert repr(Bag(width=3, inner=Bag(act=jnp.tanh, gain=fn.Param((3,), fn.init.ones)))) == (
        "Bag(\n  width=3\n  (inner): Bag(act=tanh, gain=Param((3,), float32))\n)"
    )


@pytest.mark.parametrize(
    ("library", "build"),
    [("torch.nn", lambda nn: nn.Linear(2, 2)), ("flax.nnx", lambda nnx: nnx.Linear(2, 2, rngs=nnx.Rngs(0)))],
)
def test_another_librarys_layer_is_refused_because_it_would_never_train(library, build):
    with pytest.raises(TypeError, match=r"Bag\.fc holds a .*from_flax"):
        Bag(fc=build(pytest.importorskip(library)))


def test_an_empty_stage_can_stand_among_modules():
    assert [len(stage) for stage in Bag(stages=[[], [LAYER]]).stages] == [0, 1]


def test_an_initialiser_that_was_not_called_says_so():
    with pytest.raises(TypeError, match=r"fn\.init\.normal\(\.\.\.\)"):
        fn.Param((2,), fn.init.normal)


def test_pytorchs_inplace_and_device_are_refused_unless_a_class_takes_them():
    with pytest.raises(TypeError, match=r"ReLU takes no inplace: .* Leave it out"):
        fn.ReLU(inplace=True)
    with pytest.raises(TypeError, match=r"Linear takes no device: .*sharding="):
        fn.Linear(2, 2, device="cpu")
    assert fn.Identity(inplace=True) == fn.Identity()


@pytest.mark.parametrize(
    ("layer", "changes"),
    [
        (fn.Linear(4, 10), {"out_features": 2}),
        (fn.Conv2d(4, 4, 3), {"groups": 2}),
        (fn.BatchNorm1d(4), {"affine": False}),
        (fn.LSTM(4, 4), {"num_layers": 2}),
        (fn.lora(fn.Sequential(fn.Linear(4, 4)), "0", rank=2)[0], {"rank": 4}),
    ],
)
def test_a_setting_that_would_need_other_parameters_cannot_change(layer, changes):
    with pytest.raises(ValueError, match="Build a new"):
        layer.with_(**changes)


def test_what_follows_from_a_setting_changes_with_it():
    class Scaled(fn.Module):
        def __init__(self, width):
            self.width, self.scale = width, width**-0.5

    assert Scaled(4).with_(width=16) == Scaled(16)
    assert fn.Conv2d(4, 4, 3).with_(stride=2, padding=1) == fn.Conv2d(4, 4, 3, 2, 1)
    assert fn.MultiheadAttention(8, 2).with_(num_heads=4) == fn.MultiheadAttention(8, 4)
    with pytest.raises(ValueError, match="2"):
        fn.Dropout().with_(p=2)
