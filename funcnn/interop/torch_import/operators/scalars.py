"""Operators that hand a tensor's value to Python, and checks of values."""

from typing import Any

import torch
from torch import Tensor

from funcnn.interop.torch_import import branches, hugging_face
from funcnn.interop.torch_import.context import current
from funcnn.interop.torch_import.registry import aten, rewrite
from funcnn.interop.torch_import.tensor import array_of, cell_of, concrete, known


@rewrite(aten._local_scalar_dense, aten.item)
def item(x: Tensor) -> Any:
    if x.numel() == 1 and x.dtype == torch.bool:
        return is_nonzero(x)
    value = known(x)
    return value.tolist() if not value.ndim else NotImplemented if x.numel() != 1 else x.reshape(()).item()


@rewrite(aten.is_nonzero)
def is_nonzero(x: Tensor) -> Any:
    if x.numel() != 1:
        return NotImplemented
    x = x.reshape(()) if x.ndim else x
    if (value := concrete(x)) is not None:
        return bool(value.tolist())
    condition = array_of(x.bool())
    return False if hugging_face.is_layer_drop(condition) else branches.decide(condition)


@rewrite(aten.equal)
def equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@rewrite(aten.allclose)
def allclose(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> bool:
    return bool(torch.isclose(x, y, rtol, atol, equal_nan).all())


@rewrite(aten._is_all_true)
def checked(condition: Tensor) -> Tensor:
    """What `torch._check_tensor_all` asks. A check that cannot be made now is made when the program runs."""
    holds = condition.all()
    if concrete(holds) is not None:
        return holds
    current().require(array_of(holds))
    return torch.tensor(True)


@rewrite(aten._assert_async)
def assert_async(condition: Tensor, message: str = "an assertion on a tensor failed.") -> None:
    if not checked(condition.bool()):
        raise RuntimeError(message)


@rewrite(aten.lt.Scalar)
def below(x: Tensor, bound: float) -> Any:
    """A uniform draw is never below 0, so LayerDrop at a rate of 0 is no branch."""
    never = bound <= 0 and getattr(cell_of(x), "uniform", False)
    return torch.zeros(x.shape, dtype=torch.bool) if never else NotImplemented
