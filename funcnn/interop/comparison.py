"""Finding where a port first departs from its PyTorch original."""

import contextlib
import functools
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from funcnn.checkpoint import load_state_dict
from funcnn.checkpoint.loading import advising
from funcnn.checkpoint.torch_file import torch_to_numpy
from funcnn.core import Module
from funcnn.core.batch import is_tensor
from funcnn.core.extras import require
from funcnn.core.node import walk
from funcnn.layers import capture

_OUTPUT = "(output)"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found.

    Attributes:
        errors: The relative error of each layer's output, in the order in which PyTorch finished them.
            The model's own output comes last, as `"(output)"`.
        first_divergence: The first of those paths whose error is over the tolerance, or None.
    """

    errors: dict[str, float]
    first_divergence: str | None


class _Call(NamedTuple):
    name: str
    inputs: Any
    output: Any


def compare(
    model: Module, torch_module: Any, *inputs: Any, tolerance: float = 1e-4, **kwargs: Any
) -> Comparison:
    """Runs a port on its original's weights, in evaluation mode, and prints the error of every layer.

    The table points at the first layer to diverge, and says whether the cause is inside that layer or in
    the code before it. The PyTorch module is left as it was.

    Args:
        model: The port. Its keys must be the original's.
        torch_module: The original.
        *inputs: Arguments for both: tensors, arrays or plain values.
        tolerance: The largest error that counts as equal, as a norm relative to that of PyTorch's output.
        **kwargs: Keyword arguments for both.
    """
    torch = require("torch", "compare")
    if not isinstance(torch_module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module to compare with, got {type(torch_module).__name__}.")
    with advising("Give the port the original's attribute names and sizes."):
        params, state = load_state_dict(model, torch_module.state_dict())
    arguments = _snapshot((inputs, kwargs))
    calls = _run_torch(torch, torch_module, arguments)
    # PyTorch's hooks know a tied module by its first name only.
    first = {id(module): name for name, module in torch_module.named_modules()}
    names = {name: first[id(module)] for name, module in torch_module.named_modules(remove_duplicate=False)}
    watched = capture(model, lambda _, name: name != "" and name in names)
    output, captured = watched.apply(params, state=state, method=lambda m: m(*arguments[0], **arguments[1]))
    ours: dict[str, list[Any]] = defaultdict(list, {"": [output]})
    for path, value in captured.items():
        name = path.partition("#")[0]
        ours[names.get(name, name)].append(value)

    errors, shapes, first_bad, verdict = {}, {}, None, "Every layer matches."
    for label, call in _labelled(calls):
        if not ours[call.name]:
            continue
        value = ours[call.name].pop(0)
        errors[label] = _error(value, call.output, broadcast=label != _OUTPUT)
        shapes[label] = _shapes(value, call.output)
        if first_bad is None and not errors[label] <= tolerance:
            first_bad = label
            verdict = _verdict(label, _error_alone(model, params, state, call), tolerance)
    result = Comparison(errors, first_bad)
    _print(result, shapes, verdict)
    return result


def _snapshot(tree: Any) -> Any:
    """Tensors as NumPy arrays of their own, because an in-place layer may overwrite them later."""
    return jax.tree.map(lambda x: np.array(torch_to_numpy(x, "a tensor")) if is_tensor(x) else x, tree)


def _run_torch(torch: Any, root: Any, arguments: Any) -> list[_Call]:
    calls: list[_Call] = []
    pending: list[Any] = []
    device = next((tensor.device for tensor in root.parameters()), "cpu")

    def tensor(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | jax.Array):
            return leaf
        if leaf.dtype == jax.numpy.bfloat16:
            return torch.tensor(np.array(leaf, np.float32), dtype=torch.bfloat16, device=device)
        # As in JAX, NumPy's default float64 means float32 unless 64-bit types are on.
        dtype = (
            np.int64
            if leaf.dtype == np.int32
            else jax.numpy.result_type(leaf)
            if leaf.dtype.kind == "f"
            else None
        )
        return torch.tensor(np.array(leaf, dtype), device=device)

    def before(module: Any, args: Any, kwargs: Any) -> None:
        pending.append(_snapshot((args, kwargs)))

    def after(name: str, module: Any, args: Any, output: Any) -> None:
        calls.append(_Call(name, pending.pop(), _snapshot(_plain(output))))

    args, kwargs = jax.tree.map(tensor, arguments)
    with contextlib.ExitStack() as undo, torch.no_grad():
        for name, module in root.named_modules():
            undo.callback(setattr, module, "training", module.training)
            undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(functools.partial(after, name)))
        root.eval()(*args, **kwargs)
    return calls


def _plain(output: Any) -> Any:
    """A mapping, such as transformers' `ModelOutput`, as one that JAX looks into and does not sort."""
    return OrderedDict(output) if isinstance(output, Mapping) else output


def _labelled(calls: list[_Call]) -> Iterator[tuple[str, _Call]]:
    seen: Counter[str] = Counter()
    for call in calls:
        seen[call.name] += 1
        yield (call.name or _OUTPUT) + (f"#{seen[call.name]}" if seen[call.name] > 1 else ""), call


def _arrays(output: Any) -> list[np.ndarray]:
    return [np.asarray(x, np.float64) for x in jax.tree.leaves(_plain(output)) if hasattr(x, "shape")]


def _error(ours: Any, theirs: Any, broadcast: bool = True) -> float:
    """The largest relative error among the arrays that both outputs have. Other shapes give infinity.

    With `broadcast`, one side may leave out leading dimensions along which the other repeats it.
    """
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping) and (shared := ours.keys() & theirs.keys()):
        return max(_error(ours[name], theirs[name], broadcast) for name in shared)
    worst = 0.0
    for actual, expected in zip(_arrays(ours), _arrays(theirs), strict=False):
        if broadcast and _repeats(actual.shape, expected.shape):
            actual, expected = np.broadcast_arrays(actual, expected)
        finite = np.isfinite(expected)
        if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], True):
            return math.inf
        gap = np.linalg.norm(actual[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1.0)
        worst = max(worst, math.inf if np.isnan(gap) else float(gap))
    return worst if bool(_arrays(ours)) == bool(_arrays(theirs)) else math.inf


def _repeats(*shapes: tuple[int, ...]) -> bool:
    """Whether one shape ends in the other, without their leading ones."""
    short, long = sorted(
        (tuple(itertools.dropwhile(lambda size: size == 1, shape)) for shape in shapes), key=len
    )
    return long[len(long) - len(short) :] == short


def _shapes(ours: Any, theirs: Any) -> str:
    actual, expected = (", ".join(str(array.shape) for array in _arrays(output)) for output in (ours, theirs))
    return actual if actual == expected else f"{actual}; PyTorch has {expected}"


def _error_alone(model: Module, params: Any, state: Any, call: _Call) -> float | None:
    """The layer's error when it gets PyTorch's input, or None if it cannot be called by itself."""
    if tuple(call.name.split(".")) not in {path for path, _ in walk(model)}:
        return None

    def alone(bound: Module) -> Any:
        return functools.reduce(getattr, call.name.split("."), bound)(*call.inputs[0], **call.inputs[1])

    try:
        return _error(model.apply(params, state=state, method=alone), call.output)
    except (TypeError, ValueError):  # the port's layer takes other arguments
        return None


def _verdict(label: str, alone: float | None, tolerance: float) -> str:
    if label == _OUTPUT:
        return "Every layer matches, but the output does not: look at the model's own forward."
    if alone is None:
        return f"{label} is the first to diverge: look at it, and at the code that makes its input."
    if alone <= tolerance:
        return f"{label} is the first to diverge, but matches on PyTorch's input: look at the code before it."
    return f"{label} is the first to diverge, even on PyTorch's input: look at its arguments and its forward."


def _print(result: Comparison, shapes: dict[str, str], verdict: str) -> None:
    table = Table("path", "output", "relative error", "", box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for label, error in result.errors.items():
        mark = "[red]<- first to diverge[/red]" if label == result.first_divergence else ""
        table.add_row(escape(label), shapes[label], f"{error:.1e}", mark)
    console = Console()
    console.print(table)
    console.print(escape(verdict), soft_wrap=True)
