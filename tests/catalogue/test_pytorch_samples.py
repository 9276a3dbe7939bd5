"""The sample inputs that PyTorch tests its own modules with, run against every layer that funcnn has."""

import re

import pytest
from hypothesis import settings

import funcnn as fn
from tests.catalogue.row import quick_jit
from tests.oracle import Layer, assert_layer_refused, compare_layer, constant, torch

pytest.importorskip("expecttest")
PROFILE = settings.get_current_profile_name()
common_modules = pytest.importorskip("torch.testing._internal.common_modules")
settings.load_profile(PROFILE)  # That import loads PyTorch's own profile.

MODULES = [info for info in common_modules.module_db if hasattr(fn, info.module_cls.__name__)]
DROPPED_ARGUMENTS = ("device", "dtype", "inplace", "options")
# Hundreds of these samples consist of the same few operations, which eager JAX compiles only once.
EAGER = ("Transformer", "MultiheadAttention", "RNN", "GRU", "LSTM")
# These have about 300 and 40 samples, each with a loop to compile. Outside a search, every seventh runs.
STRIDES = {"LinearCrossEntropyLoss": 7, "CTCLoss": 7}
# PyTorch refuses weights of another dtype than the input; funcnn casts them on purpose.
MIXED_DTYPES = re.compile("expected scalar type|does not match weight dtype")


def convert(value):
    """A sample's argument in the oracle's terms."""
    if torch.is_tensor(value):
        array = value.detach().numpy()
        return array if value.requires_grad else constant(array)
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        return Layer(
            "TransformerEncoderLayer",
            value.self_attn.embed_dim,
            value.self_attn.num_heads,
            value.linear1.out_features,
            value.dropout.p,
            value.activation.__name__,
            batch_first=value.self_attn.batch_first,
            norm_first=value.norm_first,
            bias=value.linear1.bias is not None,
        )
    if value is torch.nn.functional.gelu:
        return "gelu"
    if isinstance(value, list | tuple):
        return type(value)(map(convert, value))
    return value


def call_of(arguments):
    kwargs = {
        name: convert(value) for name, value in arguments.kwargs.items() if name not in DROPPED_ARGUMENTS
    }
    return convert(arguments.args), kwargs


def layer_of(info, sample):
    args, kwargs = call_of(sample.constructor_input)
    return Layer(info.module_cls.__name__, *args, **kwargs)


def draw(info, source, train):
    torch.manual_seed(0)
    return source(info, device="cpu", dtype=torch.float32, requires_grad=True, training=train)


def name_of(info):
    return info.module_cls.__name__


def distinct_calls(info):
    """Yields `(layer, args, kwargs, train)`, less the samples that differ only in a dropped `options`."""
    has_running_statistics = "Norm" in name_of(info) and info.train_and_eval_differ
    for train in (True, False) if has_running_statistics else (True,):
        for sample in draw(info, info.module_inputs_func, train):
            if sample.constructor_input.kwargs.get("options") is None:
                yield layer_of(info, sample), *call_of(sample.forward_input), train


@pytest.mark.parametrize("info", MODULES, ids=name_of)
def test_samples_give_pytorchs_results(info):
    """Compares outputs and buffers, and the gradients of the first sample (of all, in a search)."""
    searching = PROFILE == "search"
    calls = list(distinct_calls(info))[:: 1 if searching else STRIDES.get(name_of(info), 1)]
    assert calls
    for index, (layer, args, kwargs, train) in enumerate(calls):
        options = {"jit": quick_jit, "grad_tol": 1e-3 if searching or index == 0 else None}
        if name_of(info).startswith(EAGER) and (searching or index > 0):
            options["jit"] = lambda function: function
        try:
            compare_layer(layer, *args, train=train, tol=5e-5, **options, **kwargs)
        except Exception as error:
            error.add_note(f"In sample {index}: {layer}")
            raise


@pytest.mark.parametrize("info", [info for info in MODULES if info.module_error_inputs_func], ids=name_of)
def test_samples_of_errors_are_refused(info):
    for error in draw(info, info.module_error_inputs_func, True):
        if MIXED_DTYPES.search(error.error_regex):
            continue
        sample = error.module_error_input
        args, kwargs = call_of(sample.forward_input) if sample.forward_input else ((), {})
        assert_layer_refused(layer_of(info, sample), *args, train=True, **kwargs)
