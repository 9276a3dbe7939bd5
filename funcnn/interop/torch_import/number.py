"""`Number`: what `tensor.item()` gives while the value is not known."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from funcnn.interop.torch_import.schemas import map_tensors
from funcnn.interop.torch_import.tensor import known


class Number:
    """A traced `int` or `float`. Arithmetic stays traced, a comparison is a branch, and any other use raises."""

    __array_ufunc__ = None

    def __init__(self, tensor: torch.Tensor) -> None:
        least = torch.float32 if tensor.is_floating_point() else torch.int64
        self.tensor = tensor.detach().reshape(()).to(torch.promote_types(tensor.dtype, least), copy=True)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return float if self.tensor.is_floating_point() else int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*as_tensors(args), **as_tensors(kwargs or {}))

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __neg__(self) -> "Number":
        return Number(-self.tensor)

    def __abs__(self) -> "Number":
        return Number(self.tensor.abs())

    def __deepcopy__(self, memo: Any) -> "Number":
        return self

    def __repr__(self) -> str:
        return "Number(traced)"

    def _needed(self, *_: Any) -> Any:
        return known(self.tensor)  # raises

    __float__ = __int__ = __index__ = __round__ = __hash__ = __format__ = __str__ = _needed


def as_tensors(value: Any) -> Any:
    """Arguments with a tensor in place of each `Number`."""
    return map_tensors(lambda number: number.tensor, value, Number)


def _power(base: Any, exponent: Any) -> Any:
    # In Python a negative power of an integer is a fraction.
    return base**exponent if type(exponent) is int and exponent >= 0 else (base * 1.0) ** exponent


def _method(function: Callable[[Any, Any], Any], result: Any, reflected: bool = False) -> Any:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, int | float):
            # A tensor answers through its own reflected method.
            return NotImplemented
        operands = as_tensors((other, self) if reflected else (self, other))
        return result(function(*operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _function = _power if _name == "pow" else getattr(operator, _name)
    setattr(Number, f"__{_name}__", _method(_function, Number))
    setattr(Number, f"__r{_name}__", _method(_function, Number, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name), bool))
