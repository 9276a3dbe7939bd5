"""The few PyTorch functions that read a tensor's values before any operator is dispatched."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from funcnn.interop.torch_import import selection
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.number import Number, as_tensors
from funcnn.interop.torch_import.operators.loss import linear_cross_entropy
from funcnn.interop.torch_import.schemas import tensors_in
from funcnn.interop.torch_import.tensor import Traced, concrete, known

_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray}
_FILLING = {torch.full, torch.full_like, torch.Tensor.new_full}
_NUMBERS = {torch.Tensor.__float__, torch.Tensor.__int__, torch.Tensor.__index__}
_LINEAR_CROSS_ENTROPY = getattr(torch.nn.functional, "linear_cross_entropy", None)  # new in PyTorch
_AUTOGRAD = {torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward}


class Functions(TorchFunctionMode):
    """While this is active, PyTorch's layers also leave out their fused paths for inference."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        special = tensors_in((args, kwargs), Number | selection.Selected)
        if any(type(each) is selection.Selected for each in special):
            return selection.apply(function, args, kwargs)
        if (selected := selection.select(function, args, kwargs)) is not NotImplemented:
            return selected
        if function is torch.Tensor.item and _is_unknown_number(args[0]):
            return Number(args[0])
        if special:
            if function in _CONSTRUCTORS and type(args[0]) is Number:
                return args[0].tensor.clone().to(kwargs.get("dtype"))
            args, kwargs = as_tensors((args, kwargs))
        if function in _AUTOGRAD:
            raise refusal("forward calls PyTorch's autograd.", "Take that gradient with jax.grad, outside.")
        # `torch.vmap` calls a custom Function through such an operator, as in transformers' masks.
        if isinstance(function, torch._ops.HigherOrderOperator) and function.name() != "custom_function_call":
            with self:
                return _higher_order(function, *args)
        if function in _FILLING and isinstance(args[-1] if len(args) > 1 else None, Traced):
            kind = 0.0 if args[-1].is_floating_point() else False if args[-1].dtype == torch.bool else 0
            return function(*args[:-1], kind, **kwargs).fill_(args[-1].detach())
        if function in _CONSTRUCTORS and args and isinstance(args[0], list | tuple) and tensors_in(args[0]):
            return _stacked(args[0]).detach().to(kwargs.get("dtype"))
        if function is torch.Tensor.new_tensor and isinstance(args[1], list | tuple) and tensors_in(args[1]):
            return _stacked(args[1]).detach().to(kwargs.get("dtype") or args[0].dtype)
        if function in _NUMBERS and isinstance(args[0], Traced) and _is_constant(args[0]):
            # `torch.LongTensor([...])` asks for these where no operator is dispatched.
            return function(known(args[0]))
        if function is _LINEAR_CROSS_ENTROPY and kwargs.get("options") is not None:
            return linear_cross_entropy(function, *args, **kwargs)
        if function is torch.Tensor.__getitem__ or function is torch.Tensor.__setitem__:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_traced_integer, index)):
                return _indexed(args[0], index, *args[2:])
        return function(*args, **kwargs)


def _higher_order(operator: Any, *args: Any) -> Any:
    if operator.name() != "cond":
        raise refusal(f"{operator.name()} has no translation to JAX.", "Write it with plain operators.")
    condition, if_true, if_false, operands = args
    return (if_true if condition else if_false)(*operands)


def _is_unknown_number(tensor: torch.Tensor) -> bool:
    is_number = tensor.numel() == 1 and tensor.dtype != torch.bool and not tensor.is_complex()
    return is_number and concrete(tensor) is None


def _stacked(data: Any) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item) for item in data])
    return data.reshape(()) if isinstance(data, torch.Tensor) else torch.tensor(data)


def _is_traced_integer(index: Any) -> bool:
    if not isinstance(index, Traced) or index.ndim or index.dtype not in (torch.int32, torch.int64):
        return False
    return not _is_constant(index)


def _is_constant(tensor: Traced) -> bool:
    return isinstance(tensor.cell.root.value, torch.Tensor)


def _indexed(tensor: torch.Tensor, index: tuple[Any, ...], *value: Any) -> torch.Tensor | None:
    """`tensor[index]`, or an assignment to it, with one traced integer taken out of the index."""
    position = next(i for i, part in enumerate(index) if _is_traced_integer(part))
    before, after = index[:position], index[position + 1 :]
    if any(part is Ellipsis for part in before):
        dim = tensor.ndim - 1 - sum(map(_dimensions, after))
    else:
        dim = sum(map(_dimensions, before))
    indices = [None] * dim + [index[position]]
    part, rest = torch.ops.aten.index(tensor, indices), (*before, *after)
    if any(map(_is_traced_integer, rest)):
        result = _indexed(part, rest, *value)
    else:
        result = part.__setitem__(rest, *value) if value else part[rest]
    if value:
        torch.ops.aten.index_put_(tensor, indices, part)
    return result


def _dimensions(part: Any) -> int:
    """How many dimensions one part of an index takes."""
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if isinstance(part, torch.Tensor) and part.dtype == torch.bool else 1
