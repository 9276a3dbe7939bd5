"""What to write in place of PyTorch's names and arguments that funcnn lacks."""

import contextlib
import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from funcnn.core.paths import suggestion


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: fix for names, fix in table.items() for name in names.split()}


NEW_INIT = "layer = layer.with_(weight=layer.weight.with_(init=fn.init.{}))"
NO_NN = "funcnn itself stands for torch.nn: write fn.Linear, and `import funcnn.functional as F`."
_NEW_VALUES = f"For other initial values, write {NEW_INIT.format('normal(std=0.02)')}."
_GRADIENTS = (
    "Gradients are results, not attributes: fn.train_step takes them and applies them, as jax.grad can."
)
_FREEZE = "fn.freeze(model, where) gives a model whose chosen parameters do not train."

OF_MODULES = _by_name(
    {
        "register_buffer": "Assign self.name = fn.Buffer(shape, init).",
        "register_parameter": "Assign self.name = fn.Param(shape, init), or None.",
        "add_module register_module": "Call setattr(self, name, module) in __init__.",
        "buffers named_buffers get_parameter get_buffer reset_parameters": (
            "model.init(key) and model.init_state() make the arrays, and fn.summary(model) counts them."
        ),
        "state_dict load_state_dict": "Use the function of that name in fn.checkpoint.",
        "train eval": "The mode belongs to a call: pass train= to apply or apply_with_state.",
        "to to_empty cuda cpu half float double bfloat16": (
            "A model holds no arrays: pass sharding= or dtype= to model.init. JAX uses an accelerator by itself."
        ),
        "modules named_modules children named_children get_submodule set_submodule": (
            "fn.replace visits modules and changes them."
        ),
        "zero_grad": f"There is nothing to clear. {_GRADIENTS}",
        "requires_grad_": _FREEZE,
        "register_forward_hook register_forward_pre_hook": (
            "fn.capture returns the outputs of chosen layers, and fn.replace wraps them."
        ),
        "flatten_parameters": "Leave the call out.",
        "compile": "Use jax.jit(model.apply). fn.train_step compiles its step by itself.",
    }
)

OF_LEAVES = _by_name(
    {
        "data detach numpy item copy_ fill_ zero_ normal_ uniform_": (
            f"It only declares an array, which is in the tree that model.init or init_state makes. {_NEW_VALUES}"
        ),
        "size numel": "Read its shape.",
        "grad": _GRADIENTS,
        "requires_grad requires_grad_": _FREEZE,
    }
)

_OF_PACKAGES = _by_name(
    {
        "Parameter parameter": (
            "Declare one with fn.Param(shape, init): nn.Parameter(torch.ones(n)) is fn.Param((n,), fn.init.ones)."
        ),
        "nn": NO_NN,
        "utils": (
            "See fn.weight_norm, fn.spectral_norm and fn.functional.pad_sequence. Gradients are clipped by "
            "fn.train_step(..., max_grad_norm=1.0), and fn.data.batches takes PyTorch's DataLoader."
        ),
        "Tensor tensor as_tensor from_numpy": "funcnn computes on JAX's arrays: jnp.asarray makes one.",
        "cat": "Use jnp.concatenate(arrays, axis=...).",
        "manual_seed rand randn randint randn_like": (
            "Random numbers come from a key, such as jax.random.key(0), or self.next_rng() in forward: see jax.random."
        ),
        "no_grad inference_mode": "Only jax.grad and fn.train_step take gradients. In a loss, use lax.stop_gradient.",
        "save load": "See fn.checkpoint.save and fn.checkpoint.load.",
        "cuda device": "JAX uses an accelerator by itself. jax.devices() lists what it found.",
        "compile jit": "Use jax.jit. fn.train_step compiles its step by itself.",
        "amp GradScaler": 'Use fn.autocast(model, dtype), and for float16 fn.train_step(..., loss_scale="dynamic").',
        "DataParallel parallel distributed": "A fn.sharding.Plan spreads a model and its batches over devices.",
        "SyncBatchNorm": "Under jax.jit, fn.BatchNorm already takes its statistics over all devices.",
        "DropPath drop_path": 'Use fn.StochasticDepth(p, "row").',
        "lr_scheduler": (
            "A scheduler is a function of fn.optim, named in snake case. It takes the base rate in place of the "
            "optimizer, and goes in as lr: fn.optim.adamw(fn.optim.cosine_annealing_lr(1e-3, T_max=100))."
        ),
        "swa_utils": "fn.TrainState.create(..., ema=0.999) keeps averaged weights, and SWALR is fn.optim.swa_lr.",
        "upsample upsample_nearest upsample_bilinear": "Use fn.functional.interpolate.",
    }
)

# How a namesake is used, where that is not as in PyTorch. `{}` is its name.
_USES = {
    "funcnn.init": f" It changes no weight: give it to fn.Param(shape, init), or write {NEW_INIT}.",
    "funcnn.optim": (
        " An optimizer takes no parameters, as in fn.optim.adam(lr=1e-3), and goes to fn.TrainState.create and "
        "fn.train_step. A scheduler takes the base rate, and goes in as the optimizer's lr."
    ),
}


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _fix(name: str, package: ModuleType, packages: Sequence[ModuleType]) -> str:
    if name in _OF_PACKAGES:
        return f" {_OF_PACKAGES[name]}"
    if package is packages[0] and name in vars(jnp):
        return f" Use jnp.{name}."
    wanted = _plain(name.removeprefix("Lazy"))
    found = [(each, own) for each in (package, *packages) for own in each.__all__ if _plain(own) == wanted]
    if not found:
        other = " Any optax optimizer or schedule works too." * package.__name__.endswith("optim")
        return suggestion(name, package.__all__) + other
    home, own = next((pair for pair in found if pair[1] == name), found[0])
    call = own + "(...)" * inspect.isfunction(getattr(home, own))
    use = " Give it its sizes." if name.startswith("Lazy") else _USES.get(home.__name__, "").format(call)
    return f" Use {home.__name__.replace('funcnn', 'fn')}.{own}.{use}"


def explain_missing(*packages: ModuleType) -> None:
    """Makes the error for a name that one of `packages` lacks say what to write. The first is `funcnn` itself."""

    def missing(package: ModuleType, name: str) -> Any:
        fix = "" if name.startswith("_") else _fix(name, package, packages)
        # `from package import name` would replace an AttributeError's message with its own.
        caller = sys._getframe(1)
        imports = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
        error = ImportError if imports and f"{package.__name__}.{name}" not in sys.modules else AttributeError
        raise error(f"module {package.__name__!r} has no attribute {name!r}.{fix}")

    for package in packages:
        vars(package)["__getattr__"] = functools.partial(missing, package)


_DROPPED = _by_name(
    {
        "inplace": "JAX arrays never change, and jax.jit reuses their memory by itself. Leave it out.",
        "device": "a model holds no arrays. Leave it out, and place the arrays with model.init(key, sharding=...).",
        "size_average reduce": "PyTorch has deprecated it. Pass reduction=.",
    }
)
# The layers and functions whose last positional argument in PyTorch is `inplace`.
_IN_PLACE = {
    *("relu", "relu6", "leakyrelu", "rrelu", "threshold", "elu", "celu", "selu", "silu", "mish"),
    *("hardtanh", "hardsigmoid", "hardswish", "alphadropout", "featurealphadropout"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
}


def _takes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(*args, **kwargs)
    except TypeError:
        return False
    return True


def refuse_dropped(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises if a call to a layer's class or to a function has an argument that only PyTorch's takes."""
    names = [name for name in _DROPPED.keys() & kwargs.keys() if not _takes(function, **{name: None})]
    flagged = args and isinstance(args[-1], bool) and _plain(function.__name__) in _IN_PLACE
    if flagged and not _takes(function, *args):
        names.append("inplace")
    if names:
        raise TypeError(f"{function.__name__} takes no {names[0]}: {_DROPPED[names[0]]}")


def without_inplace(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which explains that it lacks `inplace` if its namesake in PyTorch has that."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        refuse_dropped(function, args, kwargs)
        return function(*args, **kwargs)

    return checked if _plain(function.__name__) in _IN_PLACE else function


_OF_ARRAYS = _by_name(
    {
        "unsqueeze": "jnp.expand_dims(x, axis)",
        "permute": "x.transpose(...)",
        "expand expand_as": "jnp.broadcast_to(x, shape)",
        "to type type_as float half long int bool": "x.astype(dtype)",
        "contiguous clone cpu cuda": "x itself",
        "detach": "jax.lax.stop_gradient(x)",
        "dim": "x.ndim",
        "numel": "x.size",
        "t": "x.T",
        "clamp": "x.clip(low, high)",
        "chunk": "jnp.split(x, count, axis)",
        "masked_fill masked_fill_": "jnp.where(mask, value, x)",
        "softmax log_softmax relu sigmoid": "the function of that name in fn.functional",
        "abs exp log sqrt square pow tanh sin cos matmul": "the function of that name in jax.numpy",
        "backward": "fn.train_step or jax.grad, on a function that returns the loss",
    }
)
# What JAX and Python say when an array is used as a tensor, and the fix.
_MISTAKES = {
    r"argument of array\.view|Cannot interpret '\(?-?\d|view\(\) takes": "For x.view(...), write x.reshape(...).",
    "'int' object is not callable": "For x.size(dim), write x.shape[dim].",
    r"\b_\w+\(\) got an unexpected keyword argument '(dim|keepdim)'": "JAX says axis and keepdims for dim and keepdim.",
    r"for 'order' argument: -?\d": "For x.flatten(start_dim), write fn.functional.flatten(x, start_dim).",
    "isn't a permutation of operand dimensions": "For x.transpose(a, b), write x.swapaxes(a, b).",
    r"must be Tensor, not \S*(ArrayImpl|Tracer)": "PyTorch takes no JAX array. Use fn.functional or jax.numpy.",
    r"in the item\(\) method": "Return the array itself, as a loss or a metric, and call item() outside the step.",
    r"forward\(\) got an unexpected keyword argument 'training'": "The mode is the train= of apply.",
}


@contextlib.contextmanager
def explaining_tensor_code() -> Iterator[None]:
    """Adds the fix to an error that comes of treating an array as a PyTorch tensor."""
    try:
        yield
    except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
        fixes = [fix for pattern, fix in _MISTAKES.items() if re.search(pattern, str(error))]
        lacked = re.search(r"(?:Array|Tracer).* has no attribute '?(\w+)", str(error))
        if lacked and lacked[1] in _OF_ARRAYS:
            fixes.append(f"For x.{lacked[1]}, use {_OF_ARRAYS[lacked[1]]}.")
        for fix in set(fixes) - set(getattr(error, "__notes__", ())):
            error.add_note(fix)
        raise
