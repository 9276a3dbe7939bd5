"""Comparisons with PyTorch. Importing this module skips the importing test file when torch is missing.

    compare_layer(Layer("Conv2d", 3, 4, 3, padding=1), normal(2, 3, 8, 8), tol=5e-4)
    compare_function("softmax", normal(2, 5), dim=1)
    assert_layer_refused(Layer("GroupNorm", 3, 4), normal(2, 4, 5))

Arguments are NumPy arrays, nested at will, and plain values. Arrays are traced under one `jax.jit`, and
the floating-point ones are differentiated unless they are marked `constant`.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.data import normal

torch = pytest.importorskip("torch")

REFUSALS = (ValueError, TypeError, IndexError)
TORCH_REFUSALS = (*REFUSALS, RuntimeError, AssertionError, ZeroDivisionError)


class _Constant(np.ndarray):
    pass


def constant(array):
    """Marks a floating-point argument that gets no gradient, such as class weights."""
    return np.asarray(array).view(_Constant)


class Layer:
    """A constructor call that both libraries understand. An argument may be a `Layer` too."""

    def __init__(self, name, /, *args, **kwargs):
        self.name, self.args, self.kwargs = name, args, kwargs

    def build(self, library):
        """The layer from `funcnn` or from `torch.nn`."""

        def convert(value):
            if isinstance(value, Layer):
                return value.build(library)
            return value if library is fn else _to_torch(value)

        args, kwargs = _map(convert, (self.args, self.kwargs))
        return getattr(library, self.name)(*args, **kwargs)

    def __repr__(self):
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.name}({', '.join(arguments)})"


def compare_layer(
    layer,
    /,
    *args,
    train=False,
    tol=1e-5,
    grad_tol=1e-3,
    double=False,
    may_refuse=False,
    jit=jax.jit,
    **kwargs,
):
    """Asserts that a layer has PyTorch's keys, outputs, gradients and updated buffers.

    Args:
        layer: A `Layer`, or a pair `(funcnn module, torch module)`. The weights are copied from PyTorch's,
            after adding noise to those that start constant, so that swapping two of them shows.
        *args: For `forward`, as are `**kwargs`.
        train: The mode of both.
        tol: The absolute and relative tolerance of outputs and buffers.
        grad_tol: That of the gradients of the inputs and of every parameter. None skips them.
        double: Runs PyTorch in float64, for inputs on which its own float32 result is inaccurate.
        may_refuse: If PyTorch raises, funcnn has to raise too. For arguments drawn by Hypothesis.
        jit: What compiles funcnn's side.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            twin = _torch_layer(layer, train)
            weights = _numpy(dict(twin.named_parameters())), _numpy(dict(twin.named_buffers()))
            tensors, output = _run_torch(twin.double() if double else twin, (args, kwargs), double)
        except TORCH_REFUSALS:
            if not may_refuse:
                raise
            return _assert_funcnn_refuses(layer, args, kwargs, train)
        model = layer.build(fn) if isinstance(layer, Layer) else layer[0]
        params, state = _load(model, *weights)

        def forward(params, args, kwargs):
            return model.apply_with_state(params, state, *args, train=train, rng=_key(), **kwargs)

        parameters = dict(twin.named_parameters())
        new_state = _compare(forward, params, (args, kwargs), parameters, tensors, output, tol, grad_tol, jit)
    buffers = _numpy(dict(twin.named_buffers()))
    assert_close({key: dotted(new_state)[key] for key in buffers}, buffers, tol, "buffer")


def compare_function(function, /, *args, tol=1e-5, grad_tol=1e-3, double=False, may_refuse=False, **kwargs):
    """Asserts that a function has PyTorch's outputs and gradients.

    `function` is a name in both `functional` modules, or a pair `(funcnn's, PyTorch's)`. The other
    arguments are those of `compare_layer`.
    """
    ours, theirs = _functions(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            tensors, output = _run_torch(theirs, (args, kwargs), double)
        except TORCH_REFUSALS:
            if not may_refuse:
                raise
            with pytest.raises(REFUSALS):
                ours(*args, **kwargs)
            return

        def forward(_, args, kwargs):
            return ours(*args, **kwargs), None

        _compare(forward, {}, (args, kwargs), {}, tensors, output, tol, grad_tol)


def in_both(function):
    """The pair for `compare_function`, from a function whose first argument is either `functional` module."""
    return functools.partial(function, F), functools.partial(function, torch.nn.functional)


def assert_layer_refused(layer, /, *args, train=False, match=None, **kwargs):
    """Asserts that both libraries raise, when they build `layer` or when they call it."""
    with pytest.raises(TORCH_REFUSALS):
        _run_torch(_torch_layer(layer, train), (args, kwargs))
    _assert_funcnn_refuses(layer, args, kwargs, train, match)


def assert_function_refused(function, /, *args, match=None, **kwargs):
    """Asserts that both libraries raise; `match` is a pattern for funcnn's message."""
    ours, theirs = _functions(function)
    with pytest.raises(TORCH_REFUSALS):
        _run_torch(theirs, (args, kwargs))
    with pytest.raises(REFUSALS, match=match):
        ours(*args, **kwargs)


def assert_close(actual, expected, tol, what="value"):
    """Asserts that two trees have the same shapes and, within `tol` (absolute and relative), values."""
    leaves, wanted = jax.tree.leaves_with_path(actual), jax.tree.leaves(_numpy(expected))
    assert len(leaves) == len(wanted), f"{what}: {len(leaves)} arrays, where PyTorch has {len(wanted)}"
    for (path, leaf), want in zip(leaves, wanted, strict=True):
        name = what + jax.tree_util.keystr(path)
        assert np.shape(leaf) == np.shape(want), f"{name}: shape {np.shape(leaf)}, not {np.shape(want)}"
        np.testing.assert_allclose(np.asarray(leaf, float), want, rtol=tol, atol=tol, err_msg=name)


def dotted(tree):
    """Nested dicts as one dict with state-dict keys."""
    return {_dotted_key(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def weights_from(twin, model):
    """`(params, state)` for `model`, with the values of the torch module `twin`."""
    return _load(model, _numpy(dict(twin.named_parameters())), _numpy(dict(twin.named_buffers())))


def _dotted_key(path):
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _key():
    return jax.random.key(0)


def _map(function, tree):
    """Like `jax.tree.map`, but keeps the order of dicts, which `ModuleDict` depends on."""
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_map(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def _numpy(tree):
    return _map(lambda leaf: leaf.detach().numpy().copy() if torch.is_tensor(leaf) else leaf, tree)


def _differentiable(leaf):
    return isinstance(leaf, np.ndarray) and not isinstance(leaf, _Constant) and leaf.dtype.kind == "f"


def _to_torch(leaf, double=False):
    if not isinstance(leaf, np.ndarray):
        return leaf
    dtype = {"f": torch.float64 if double else torch.float32, "i": torch.int64}.get(leaf.dtype.kind)
    return torch.tensor(np.array(leaf), dtype=dtype)


def _functions(function):
    if isinstance(function, str):
        return getattr(F, function), getattr(torch.nn.functional, function)
    return function


def _torch_layer(layer, train):
    torch.manual_seed(0)
    twin = layer.build(torch.nn) if isinstance(layer, Layer) else layer[1]
    with torch.no_grad():
        statistics = [buffer for name, buffer in twin.named_buffers() if "running_" in name]
        for tensor in [*twin.parameters(), *statistics]:
            if tensor.is_floating_point() and tensor.unique().numel() == 1:
                tensor += 0.5 * torch.rand_like(tensor)
    return twin.train(train)


def _run_torch(function, arguments, double=False):
    """Returns the tensors that gradients are wanted for, in JAX's order of leaves, and the output."""

    def convert(leaf):
        tensor = _to_torch(leaf, double)
        return tensor.requires_grad_() if _differentiable(leaf) else tensor

    args, kwargs = _map(convert, arguments)
    tensors = [
        leaf for leaf in jax.tree.leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.requires_grad
    ]
    return tensors, function(*args, **kwargs)


@functools.lru_cache(maxsize=16)
def _declared(model):
    return jax.eval_shape(lambda: (model.init(_key()), model.init_state()))


def _load(model, parameters, buffers):
    declared, state = _declared(model)
    shapes = {key: leaf.shape for key, leaf in dotted(declared).items()}
    assert shapes == {key: value.shape for key, value in parameters.items()}
    assert buffers.keys() <= dotted(state).keys()
    # A buffer that PyTorch lacks, such as an amax history, keeps its first value.
    own = {} if buffers.keys() == dotted(state).keys() else dotted(model.init_state())
    values = own | buffers | parameters

    def value(path, leaf):
        return np.asarray(values[_dotted_key(path)], leaf.dtype)

    return jax.tree.map_with_path(value, declared), jax.tree.map_with_path(value, state)


def _assert_funcnn_refuses(layer, args, kwargs, train, match=None):
    def zeros(leaf):
        return np.zeros(leaf.shape, leaf.dtype)

    with pytest.raises(REFUSALS, match=match):
        model = layer.build(fn) if isinstance(layer, Layer) else layer[0]
        params, state = jax.tree.map(zeros, _declared(model))
        # The arguments stay concrete, so that checks of their values run, but nothing is compiled.
        jax.eval_shape(
            lambda: model.apply_with_state(params, state, *args, train=train, rng=_key(), **kwargs)
        )


def _compare(forward, params, arguments, parameters, tensors, output, tol, grad_tol, jit=jax.jit):
    """Compares `forward(params, args, kwargs) -> (output, extra)` with PyTorch's run, and returns `extra`."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: np.asarray(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}
    varied = {i: arrays.pop(i) for i, leaf in enumerate(leaves) if _differentiable(leaf)}
    expected = jax.tree.leaves(output)
    floats = [tensor for tensor in expected if tensor.is_floating_point()]
    cotangents = [normal(*tensor.shape, seed=100 + i) for i, tensor in enumerate(floats)]

    def projected(params, varied, fixed, cotangents):
        traced = varied | fixed
        output, extra = forward(
            params, *structure.unflatten([traced.get(i, x) for i, x in enumerate(leaves)])
        )
        results = jax.tree.leaves(output)
        shapes = [tuple(tensor.shape) for tensor in expected]
        assert [result.shape for result in results] == shapes, f"PyTorch's output shapes are {shapes}"
        if grad_tol is None:
            return None, (results, extra)
        inexact = [result for result in results if jnp.issubdtype(result.dtype, jnp.floating)]
        total = sum((jnp.sum(y * c) for y, c in zip(inexact, cotangents, strict=True)), 0.0)
        return total, (results, extra)

    run = projected if grad_tol is None else jax.grad(projected, (0, 1), has_aux=True)
    gradients, (results, extra) = jit(run)(params, varied, arrays, cotangents)
    assert_close(results, expected, tol, "output")
    if grad_tol is not None:
        names = [*parameters, *(f"argument {i}" for i in varied)]
        ours = dotted(gradients[0]) | {f"argument {i}": value for i, value in gradients[1].items()}
        theirs = _torch_gradients(floats, cotangents, [*parameters.values(), *tensors])
        assert_close(ours, dict(zip(names, theirs, strict=True)), grad_tol, "gradient")
    return extra


def _torch_gradients(outputs, cotangents, tensors):
    total = sum((y * torch.tensor(c)).sum() for y, c in zip(outputs, cotangents, strict=True))
    if torch.is_tensor(total) and total.requires_grad:
        for tensor in tensors:
            tensor.grad = None
        total.backward()
    return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in tensors]
