"""What a PyTorch user writes first raises an error that names the fix, and no fix is an argument that is lacking."""

import ast
import inspect
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.data import normal

KEY, X = jax.random.key(0), normal(2, 4)
LAYER = fn.Linear(4, 3)
PACKAGES = [fn, *filter(inspect.ismodule, (getattr(fn, name) for name in fn.__all__))]
OWNERS = ("", "fn", "F", "model", "layer", "TrainState")


def message(function, /, *args, **kwargs):
    with pytest.raises((AttributeError, ImportError, TypeError, ValueError, NotImplementedError)) as caught:
        function(*args, **kwargs)
    notes = getattr(caught.value, "__notes__", ())
    return "\n".join([str(caught.value), *(note for note in notes if "JAX_TRACEBACK" not in note)])


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("fn.Parameter", "fn.Param((n,), fn.init.ones)"),
        ("from funcnn import Parameter", "fn.Param("),
        ("from funcnn.optim import AdamW", "fn.optim.adamw."),
        ("fn.optim.Adam", "fn.optim.adam. An optimizer takes no parameters"),
        ("import funcnn.nn.functional", "`import funcnn.functional as F`"),
        ("fn.optim.adam(LAYER.init(KEY), lr=1e-3)", "no parameters"),
        ("fn.optim.adam().zero_grad()", "fn.train_step"),
        ("fn.optim.muon().step()", "fn.train_step"),
        ("fn.eval_step(LAYER, lambda model, x, y: 0)", "The batch may be a tuple"),
        ("fn.optim.lr_scheduler", "in snake case"),
        ("fn.optim.ReduceLROnPlateau", "fn.optim.reduce_lr_on_plateau."),
        ("fn.optim.swa_utils", "ema="),
        ("fn.optim.LBFGS", "optax"),
        ("fn.init.kaiming_normal_", "with_(init=fn.init.kaiming_normal(...))"),
        ("fn.init.zeros_", "with_(init=fn.init.zeros)"),
        ("fn.relu", "fn.functional.relu"),
        ("fn.zeros", "jnp.zeros"),
        ("fn.LazyLinear", "fn.Linear. Give it its sizes"),
        ("fn.Linaer", "'Linear'"),
        ("fn.MSELoss(reduce=False)", "reduction="),
        ("fn.Buffer(X)", "a shape and an initialiser"),
        ("fn.Param((2,), fn.init.ones, requires_grad=False)", "trainable=False"),
        ("fn.Sequential(fn.ReLU)", "ReLU(...)"),
        ("LAYER.zero_grad()", "nothing to clear"),
        ("LAYER.apply(lambda module: module)", "fn.replace"),
        ("LAYER.weight.data", "with_(init="),
        ("LAYER.weight.requires_grad = False", "fn.freeze"),
        ("LAYER.training = False", "pass train= to apply"),
        ("LAYER.extra = 1", "Assign it in __init__"),
        ("LAYER.apply(LAYER.init(KEY), X, training=True)", "train="),
        ("fn.BatchNorm1d(4, affine=False).apply({}, X, state={})", "TrainState.create(..., state=state)"),
    ],
)
def test_pytorchs_spelling_raises_with_the_fix(code, fix):
    assert fix in message(exec, code, dict(globals()))


def test_a_missing_name_is_still_missing():
    assert not hasattr(fn, "Parameter") and getattr(fn.optim, "Adam", None) is None


@pytest.mark.parametrize(
    "trace", [lambda f, x: f(jax.numpy.asarray(x)), jax.eval_shape], ids=["eager", "traced"]
)
@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("x.view(2, -1)", "x.reshape"),
        ("x.view(-1)", "x.reshape"),
        ("x.view(2, 2, 2)", "x.reshape"),
        ("x.size(0)", "x.shape[dim]"),
        ("x.mean(dim=1)", "axis"),
        ("x.unsqueeze(1)", "jnp.expand_dims"),
        ("x.flatten(1)", "fn.functional.flatten"),
        ("x[None].transpose(1, 2)", "x.swapaxes"),
        ("x.backward()", "fn.train_step"),
    ],
)
def test_a_tensors_method_in_a_model_raises_with_the_fix(code, fix, trace):
    def forward(x):
        return fn.Identity().apply({}, x, method=lambda _, x: eval(code, {"x": x}))

    assert fix in message(trace, forward, X)


def test_every_inplace_of_pytorchs_is_explained_by_name_and_by_position():
    nn, checked = pytest.importorskip("torch").nn, 0
    for ours, theirs in ((fn, nn), (F, nn.functional)):
        for name in ours.__all__:
            twin = getattr(theirs, name, None)
            own = twin.__init__ if inspect.isclass(twin) else twin
            if inspect.isfunction(own) and "inplace" in inspect.signature(own).parameters:
                before = [0.5] * list(inspect.signature(twin).parameters).index("inplace")
                assert "Leave it out" in message(getattr(ours, name), *before, True), name
                assert "Leave it out" in message(getattr(ours, name), *before, inplace=False), name
                checked += 1
    assert checked == 38


@pytest.mark.parametrize("name", ["model.pt", "model.pth", "pytorch_model.bin", "last.ckpt"])
def test_save_refuses_a_name_of_pytorchs_and_an_earlier_such_file_loads(name, tmp_path):
    params = LAYER.init(KEY)
    fn.checkpoint.save(tmp_path / "model.safetensors", LAYER, params)
    (tmp_path / "model.safetensors").rename(tmp_path / name)
    assert ".safetensors" in message(
        fn.checkpoint.save, tmp_path / name, LAYER, LAYER.init(jax.random.key(1))
    )
    np.testing.assert_array_equal(fn.checkpoint.load(tmp_path / name, LAYER)[0]["weight"], params["weight"])


def public(name):
    """The parameters of the public functions and methods of this name, or None if there is none."""
    found = [getattr(owner, name, None) for owner in (*PACKAGES, fn.Module, fn.TrainState)]
    signatures = [inspect.signature(each).parameters.values() for each in found if callable(each)]
    if signatures and not any(p.kind == p.VAR_KEYWORD for each in signatures for p in each):
        return {p.name for each in signatures for p in each}
    return None


def test_a_call_that_a_message_spells_out_has_those_arguments():
    wrong, checked = [], 0
    for path in Path(fn.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                for owner, name, inside in re.findall(r"([\w.]*?)(\w+)\(([^()]*=[^()]*)", node.value):
                    if owner.partition(".")[0] in OWNERS and (known := public(name)):
                        wrong += [
                            (path.name, name, a) for a in re.findall(r"(\w+)=", inside) if a not in known
                        ]
                        checked += 1
    assert checked > 10 and not wrong


def unfit_folder(folder):
    config = {"model_type": "gpt2", "n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 2, "vocab_size": 2}
    (folder / "config.json").write_text(json.dumps(config))
    fn.checkpoint.save(folder, LAYER, LAYER.init(KEY))
    return [folder]


def unfit_adapter(folder):
    adapted, other = fn.lora(fn.Sequential(LAYER), "0"), fn.Sequential(fn.Linear(5, 3))
    fn.models.save_adapter(folder, adapted, adapted.init(KEY))
    return folder, other, other.init(KEY)


def unfit_port(_):
    return LAYER, pytest.importorskip("torch").nn.Linear(5, 3, bias=False), X


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (fn.checkpoint.load_state_dict, lambda _: (LAYER, {"weight": X}), "Missing keys"),
        (fn.checkpoint.load, lambda folder: (*unfit_folder(folder), fn.Linear(2, 3)), "Shape mismatch"),
        (fn.models.from_pretrained, unfit_folder, "Missing keys"),
        (fn.models.load_adapter, unfit_adapter, "Shape mismatch"),
        (fn.interop.compare, unfit_port, "Missing keys"),
        (F.scaled_dot_product_attention, lambda _: (X, X, X, None, 0.5), "no key"),
        (F.dropout, lambda _: [X], "no key"),
        (fn.ReflectionPad1d(9).forward, lambda _: [X], "at most"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_shared_code_advises_only_arguments_of_the_function_that_was_called(
    function, arguments, cause, tmp_path
):
    text = message(function, *arguments(tmp_path))
    assert cause in text
    assert set(re.findall(r"(\w+)=", text)) <= inspect.signature(function).parameters.keys()
