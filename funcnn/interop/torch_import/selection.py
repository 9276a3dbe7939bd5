"""`x[mask]` and `nonzero` while the mask is not known: the chosen rows, padded to as many as there could be.

Only the functions here take a `Selected`, and none lets the padding reach a result. Any other use raises.
"""

import math
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

from funcnn.interop.torch_import.cells import Cell
from funcnn.interop.torch_import.context import current
from funcnn.interop.torch_import.errors import refusal, user_line
from funcnn.interop.torch_import.number import Number, as_tensors
from funcnn.interop.torch_import.operators.indexing import check_mask
from funcnn.interop.torch_import.registry import aten
from funcnn.interop.torch_import.schemas import map_tensors, tensors_in
from funcnn.interop.torch_import.tensor import Spec, Traced, array_of, concrete

_SHAPELESS = """__get__ __hash__ dim ndimension is_floating_point is_complex is_contiguous element_size new_zeros
    new_ones new_full new_tensor"""
_ELEMENTWISE = """rsub truediv rdiv rtruediv floordiv rpow mod invert and or xor iadd isub imul idiv itruediv radd
    rmul type float double half bfloat16 long int bool cpu detach clone contiguous zeros_like ones_like where
    masked_fill clamp clip dropout relu gelu silu leaky_relu elu softplus log_sigmoid square isfinite"""
_TO_PYTHON = ("equal", "__bool__", "__int__", "__long__", "__float__")
# The position of `dim`, in functions that treat each index of the other dimensions alone.
_DIM_AT = dict.fromkeys(
    ("norm", "normalize", "cosine_similarity", "chunk", "split", "topk"), 2
) | dict.fromkeys(
    """sum mean amax amin max min any all argmax argmin logsumexp softmax log_softmax unsqueeze squeeze unbind cat
    stack gather""".split(),  # noqa: SIM905
    1,
)
_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"


class Selected(Traced):
    """The first `count` of `rows`. The others repeat a chosen row, so that what is computed from them is finite."""

    rows: Tensor
    count: Tensor
    line: str

    @classmethod
    def of(cls, rows: Tensor, count: Tensor, line: str) -> "Selected":
        spec = Spec.dense(rows.shape, rows.dtype)
        tensor = cls(
            Cell(partial(_refuse, "passing it on", line), spec.strides, True), spec, rows.requires_grad
        )
        tensor.rows, tensor.count, tensor.line = rows, count, line
        return tensor

    def like(self, result: Any) -> Any:
        """The result of a function that treats each row alone."""
        return map_tensors(
            lambda t: self if t is self.rows else Selected.of(t, self.count, self.line), result
        )

    def filled(self, padding: Any) -> Tensor:
        """The rows, with this in place of the padding."""
        live = torch.arange(len(self.rows)) < self.count
        return torch.where(live.reshape(-1, *[1] * (self.rows.ndim - 1)), self.rows, padding)

    # PyTorch's parser would ask a `Number` among the sizes for its value.
    def _resized(self, function: Any, /, *sizes: Any, **options: Any) -> Tensor:
        with torch._C.DisableTorchFunction():
            return apply(function, (self, *sizes), options)

    expand = partialmethod(_resized, Tensor.expand)
    reshape = partialmethod(_resized, Tensor.reshape)
    view = partialmethod(_resized, Tensor.view)


def _refuse(use: str, line: str) -> Any:
    raise refusal(
        f"a shape needs the values of a mask, which are not known while JAX traces: {use} needs the number of "
        "elements selected here.",
        "Keep them in tensors of fixed shape, with torch.where or a mask; or call the model without jax.jit.",
        line,
    )


def _require(condition: Tensor) -> None:
    current().require(array_of(condition))


def _is_unknown(mask: Any) -> bool:
    is_plain = type(mask) is Traced and mask.ndim > 0 and mask.numel() > 0
    return is_plain and concrete(mask) is None


def _is_basic(index: Any) -> bool:
    return all(part is None or part is Ellipsis or type(part) in (int, slice) for part in index)


def _nonzero(mask: Tensor) -> Selected:
    found = Selected.of(
        torch.nonzero_static(mask, size=mask.numel(), fill_value=0), (mask != 0).sum(), user_line()
    )
    return found.like(found.filled(found.rows[:1]))


def _places(x: Tensor, index: Any) -> tuple[Any, ...]:
    """An index as a tuple, with coordinates in place of an unknown mask that leads it."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if not (
        isinstance(first, Tensor) and first.dtype == torch.bool and _is_unknown(first) and _is_basic(rest)
    ):
        return (first, *rest)
    check_mask(x, 0, first)
    found = _nonzero(first)
    return (*found.like(found.rows.unbind(1)), *rest)


def select(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a function that selects by an unknown mask, or else `NotImplemented`."""
    if function is Tensor.__getitem__:
        index = _places(*args)
        return apply(function, (args[0], index), {}) if isinstance(index[0], Selected) else NotImplemented
    if function in (torch.masked_select, Tensor.masked_select) and len(args) == 2 and _is_unknown(args[1]):
        x, mask = torch.broadcast_tensors(*args)
        return select(Tensor.__getitem__, (x.flatten(), mask.flatten()), {})
    finds = function in (torch.nonzero, Tensor.nonzero, torch.where, torch.argwhere)
    if finds and len(args) == 1 and kwargs.keys() <= {"as_tuple"} and _is_unknown(args[0]):
        found = _nonzero(args[0])
        return (
            found.like(found.rows.unbind(1)) if function is torch.where or kwargs.get("as_tuple") else found
        )
    return NotImplemented


def apply(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function that has a `Selected` among its arguments."""
    name, given = function.__name__, tensors_in((args, kwargs), Selected)
    if name == "__get__" and function.__self__.__name__ == "shape":
        name = "size"
    if name in _SHAPELESS.split():
        return function(*args, **kwargs)
    result = NotImplemented
    if all(each.grad_fn is None for each in given):  # else it comes from a custom Function
        if name == "__setitem__":
            args = (args[0], _places(*args[:2]), args[2])
        args, kwargs = _aligned((args, kwargs))
        call = _Call(function, args, kwargs, tensors_in((args, kwargs), Selected)[0])
        result = _RULES.get(name, _along if name in _DIM_AT else _elementwise)(call)
    return _refuse(f"`{name}`", given[0].line) if result is NotImplemented else result


def _aligned(value: Any) -> Any:
    """Gives all selections the same padding. PyTorch demands that they have the same length."""
    first, *others = given = tensors_in(value, Selected)
    for other in others:
        if other.count is not first.count:
            _require(other.count == first.count)
    most = min(len(each.rows) for each in given)
    return map_tensors(lambda s: s if len(s.rows) == most else s.like(s.rows[:most]), value, Selected)


class _Call:
    """A function and its arguments, of which `first` is the first selection."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], first: Selected) -> None:
        self.function, self.args, self.kwargs, self.first = function, args, kwargs, first
        self.name = function.__name__

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def by_rows(self, **changes: Any) -> Any:
        args, kwargs = as_tensors(map_tensors(lambda s: s.rows, (self.args, self.kwargs | changes), Selected))
        return self.first.like(self.function(*args, **kwargs))

    def broadcasts(self) -> bool:
        """Whether the selections' rows line up, and every other tensor is the same for all rows."""
        rank = self.first.ndim
        return all(
            t.ndim == rank if isinstance(t, Selected) else t.ndim < rank or (t.ndim == rank and len(t) == 1)
            for t in tensors_in((self.args, self.kwargs))
        )


def _elementwise(call: _Call) -> Any:
    name = call.name.strip("_")
    if name in ("to", "type_as"):
        return call.by_rows() if call.args[0] is call.first else call.args[0].to(call.first.dtype)
    packet: Any = getattr(aten, name, None)
    tagged = packet and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    in_place = call.name.startswith("__i") or call.name == f"{name}_"
    if not (tagged or name in _ELEMENTWISE.split()) or call.name in _TO_PYTHON:
        return NotImplemented
    if name == "where" and len(call.args) < 3:
        return NotImplemented
    fits = call.broadcasts() and "out" not in call.kwargs and (call.args[0] is call.first or not in_place)
    return call.by_rows() if fits else NotImplemented


def _along(call: _Call) -> Any:
    """A function with a `dim`, which is harmless unless that is the first one."""
    dim, first = call.argument(_DIM_AT[call.name], "dim"), call.first
    if call.name == "gather" and dim == 0 and call.args[0] is not first:
        return call.by_rows()
    if type(dim) not in (int, type(None)) or any(type(t) is not Selected for t in tensors_in(call.args)):
        return NotImplemented
    if dim is not None and dim % (first.ndim + (call.name in ("unsqueeze", "stack"))):
        return call.by_rows() if call.broadcasts() else NotImplemented
    if call.name not in ("sum", "mean", "any", "all", "max", "min") or call.kwargs.keys() - {
        "dim",
        "keepdim",
    }:
        return NotImplemented
    return _reduced(call.name, first, *call.args[1:], **call.kwargs)


def _reduced(name: str, x: Selected, *args: Any, **kwargs: Any) -> Any:
    if name == "mean":
        total = x.filled(0).sum(*args, **kwargs, dtype=torch.promote_types(x.dtype, torch.float32))
        return (total / (x.count * (x.rows[0].numel() // total.numel()))).to(x.dtype)
    padding: Any = name == "all"
    if name in ("max", "min"):
        _require(x.count > 0)
        # Floating-point values that are equal would share the gradient.
        padding = (-math.inf if name == "max" else math.inf) if x.is_floating_point() else x.rows[:1]
    return getattr(x.filled(padding), name)(*args, **kwargs)


def _size(call: _Call) -> Any:
    shape, dim = (Number(call.first.count), *call.first.rows.shape[1:]), call.argument(1, "dim")
    return shape if dim is None else shape[dim]


def _reshaped(call: _Call) -> Any:
    x, *sizes = call.args
    sizes = [-1] if call.name == "flatten" and not sizes else sizes
    first, *rest = sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes or [None]
    is_free = type(first) is Number or (type(first) is int and first == -1)
    if x is not call.first or call.kwargs or not is_free or any(type(size) is not int for size in rest):
        return NotImplemented
    if call.name == "expand":
        rows = x.rows.expand(len(x.rows), *rest) if len(rest) == x.ndim - 1 else None
    elif -1 in rest:
        rows = x.rows.reshape(len(x.rows), *rest) if type(first) is Number else None
    else:
        rows = None if x.rows[0].numel() % math.prod(rest) else x.rows.reshape(-1, *rest)
    if rows is None or (call.name == "flatten" and call.args[1:]):
        return NotImplemented
    count = x.count if len(rows) == len(x.rows) else x.count * (len(rows) // len(x.rows))
    if type(first) is Number:
        _require(first.tensor == count)
    return Selected.of(rows, count, x.line)


def _leading(index: Any) -> int:
    """How many selections of positions lead an index that is basic after them, or 0."""
    chosen = [part for part in index if isinstance(part, Selected)]
    fits = all(part.dtype == torch.int64 and part.ndim == 1 for part in chosen)
    return len(chosen) if fits and _is_basic(index[len(chosen) :]) else 0


def _get(call: _Call) -> Any:
    x, index = call.args
    index = index if isinstance(index, tuple) else (index,)
    if x is call.first:
        taken = sum(part is not None and part is not Ellipsis for part in index)
        whole = _is_basic(index) and (index[0] == slice(None) or (index[0] is Ellipsis and taken < x.ndim))
        return call.by_rows() if whole else NotImplemented
    if not _leading(index):
        return NotImplemented
    found = call.by_rows()
    # If nothing is chosen, no row is known to be harmless.
    return found.like(found.filled(torch.where(found.count > 0, found.rows.detach(), False)))


def _set(call: _Call) -> Any:
    x, index, values = as_tensors(call.args)
    if isinstance(x, Selected) or not _leading(index):
        return NotImplemented
    first, *rest = index
    rest = map_tensors(lambda s: s.rows, rest, Selected)
    if isinstance(values, Tensor):
        rank = x[(first.rows, *rest)].ndim
        if values.ndim != rank if isinstance(values, Selected) else values.ndim >= rank:
            return NotImplemented
    # The padding goes to one more row, which is dropped.
    longer = torch.cat([x, x[:1]])
    _require(((first.rows >= -len(x)) & (first.rows < len(x))).all())
    longer[(first.like(first.rows % len(x)).filled(len(x)), *rest)] = getattr(values, "rows", values)
    x.copy_(longer[:-1])
    return None


def _index_add(call: _Call) -> Any:
    if [isinstance(arg, Selected) for arg in call.args] != [False, False, True, True] or call.args[1] != 0:
        return NotImplemented
    x, dim, index, values = call.args
    return call.function(x, dim, index.rows, values.filled(False), **call.kwargs)


def _only(position: int, least_rank: Callable[[_Call], int]) -> Callable[[_Call], Any]:
    """The rule of a function that treats alone each row of one argument, given that it has enough dimensions."""

    def rule(call: _Call) -> Any:
        given = tensors_in((call.args, call.kwargs), Selected)
        is_alone = len(given) == 1 and call.argument(position, "") is call.first
        return call.by_rows() if is_alone and call.first.ndim >= least_rank(call) else NotImplemented

    return rule


def _loss(call: _Call) -> Any:
    x, target = call.args[:2]
    how, options = call.kwargs.get("reduction"), call.kwargs
    if (
        type(x) is not Selected
        or type(target) is not Selected
        or x.ndim < 1 + (call.name not in _LOSSES.split())
    ):
        return NotImplemented
    if how not in ("mean", "sum", "none") or any(
        options.get(old) is not None for old in ("size_average", "reduce")
    ):
        return NotImplemented
    if call.name in _LOSSES.split() and (not call.broadcasts() or options.get("weight") is not None):
        return NotImplemented
    if call.name in _LOSSES.split() or target.is_floating_point() or how == "none":
        losses = call.by_rows(reduction="none")
        return losses if how == "none" else _reduced(how, losses)
    return call.function(x.rows, target.filled(options["ignore_index"]), **options)


def _ctc(call: _Call) -> Any:
    """Targets that are joined end to end. Their lengths say where they stop."""
    if tensors_in((call.args[:1], call.args[2:], call.kwargs), Selected) or call.first.ndim != 1:
        return NotImplemented
    x, targets, steps, lengths, *rest = call.args
    _require(torch.as_tensor(lengths).sum() == targets.count)
    return call.function(x, targets.filled(-1), steps, lengths, *rest, **call.kwargs)


_RULES: dict[str, Callable[[_Call], Any]] = {
    "size": _size,
    "numel": lambda call: Number(call.first.count * call.first.rows[0].numel()),
    "__getitem__": _get,
    "__setitem__": _set,
    "ctc_loss": _ctc,
    "linear": _only(0, lambda call: 2),
    "embedding": _only(0, lambda call: 1),
    "index_select": lambda call: _only(2, lambda call: 1)(call) if call.args[1:2] == (0,) else NotImplemented,
    **dict.fromkeys(
        ("matmul", "__matmul__"),
        _only(0, lambda call: 2 if call.args[1].ndim <= 2 else call.args[1].ndim + 1),
    ),
    **dict.fromkeys(("layer_norm", "rms_norm"), _only(0, lambda call: len(call.args[1]) + 1)),
    **dict.fromkeys(("view", "reshape", "flatten", "expand"), _reshaped),
    **dict.fromkeys(("index_add", "index_add_"), _index_add),
    **dict.fromkeys(("cross_entropy", "nll_loss", *_LOSSES.split()), _loss),
}
