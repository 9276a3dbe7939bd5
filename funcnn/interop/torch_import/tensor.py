"""`Traced`: the tensor that PyTorch code computes with while JAX traces."""

import weakref
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from torch.utils._python_dispatch import _disable_current_modes

from funcnn.interop.torch_import.cells import Cell, View
from funcnn.interop.torch_import.context import active
from funcnn.interop.torch_import.dtypes import from_numpy, to_array, to_numpy, torch_dtype
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.integers import narrow


class Spec(NamedTuple):
    """What PyTorch knows of a tensor without its values. Strides decide whether `reshape` gives a view."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.storage_offset())

    @classmethod
    def dense(cls, shape: Any, dtype: torch.dtype) -> "Spec":
        return cls(tuple(shape), dtype, torch._prims_common.make_contiguous_strides_for(tuple(shape)))


class Traced(torch.Tensor):
    """A CPU tensor with no memory of its own. Its `cell` holds a JAX array, or a real tensor if it is a constant."""

    cell: Cell | View
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cell: Cell | View, spec: Spec, requires_grad: bool = False) -> "Traced":
        # Autograd records no operator. It reads `requires_grad` only to give a custom Function its node.
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            spec.shape,
            spec.strides,
            spec.offset,
            dtype=spec.dtype,
            device="cpu",
            requires_grad=requires_grad and (spec.dtype.is_floating_point or spec.dtype.is_complex),
        )
        tensor.cell = cell
        if not requires_grad and spec.dtype.is_floating_point:
            cell.root.idle.append(weakref.ref(tensor))
        if not torch._C._is_fwd_grad_enabled() and (call := active.get()) is not None:
            call.unread.append(weakref.ref(tensor))
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Outside a call. A constant that a library has cached stays usable.
        args, kwargs = torch.utils._pytree.tree_map_only(cls, known, (args, kwargs or {}))
        return op(*args, **kwargs)

    def jax(self) -> Any:
        """The value. transformers looks for a tracer here, and then takes no shortcut that depends on values."""
        value = read(self)
        return value if isinstance(value, Array) else None

    def tolist(self) -> Any:
        return known(self).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        with _disable_current_modes():
            values = np.array(to_numpy(known(self)))
        # A write would not reach the tensor.
        values.flags.writeable = False
        return values

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if new is self:  # `module.to` with nothing to do
            return
        if (new.shape, new.dtype) != (self.shape, self.dtype):
            raise refusal("forward gives a tensor's `data` another shape or dtype.", "Make a new tensor.")
        self.detach().copy_(new)

    def register_hook(self, hook: Any) -> Any:
        raise refusal(
            "forward puts a hook on a tensor's gradient, which JAX would not run.",
            "Change the gradient in a torch.autograd.Function.",
        )

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __repr__(self) -> str:
        return f"Traced(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        constant = isinstance(self.cell.root.value, torch.Tensor)
        return format(self.item(), format_spec) if constant and not self.ndim else repr(self)


def wrap(array: Array, *, from_input: bool = True) -> Traced:
    """A tensor with the value of an array."""
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise refusal(
            f"PyTorch code cannot run on the symbolic shape {array.shape}.", "Export each size.", ""
        )
    spec = Spec.dense(array.shape, torch_dtype(array.dtype))
    return Traced(Cell(array, spec.strides, from_input), spec, torch.is_grad_enabled())


def constant(tensor: torch.Tensor) -> Traced:
    """A tensor that takes over a real one."""
    return Traced(Cell(tensor, tensor.stride(), False), Spec.of(tensor))


def cell_of(tensor: torch.Tensor) -> Cell | View:
    """Any tensor's memory. A real one comes from outside the module, and is a constant."""
    if not isinstance(tensor, Traced):
        if tensor.requires_grad:
            raise refusal(
                "forward uses a tensor that needs a gradient and is no parameter of the imported module.",
                "Reach it through `self` and not through a global variable, or detach it.",
            )
        return Cell(tensor.cpu(), tensor.stride(), False, locked="a tensor from outside the module")
    if tensor.grad_fn is not None:
        from funcnn.interop.torch_import.autograd import attach_backward

        attach_backward(tensor)
    return tensor.cell


def read(tensor: torch.Tensor) -> Any:
    """A tensor's value: a JAX array, or a real tensor."""
    with _disable_current_modes():
        return cell_of(tensor).read()


def array_of(tensor: torch.Tensor) -> Array:
    """A tensor's value as a JAX array."""
    with _disable_current_modes():
        return narrow(to_array(cell_of(tensor).read()))


def concrete(tensor: torch.Tensor) -> torch.Tensor | None:
    """A real tensor with the same values, if they are known. Without `jax.jit` they usually are."""
    with _disable_current_modes():
        value = cell_of(tensor).read()
        if isinstance(value, jax.core.Tracer):
            value = value.to_concrete_value()
        if value is None or isinstance(value, torch.Tensor):
            return value
        return from_numpy(value).to(tensor.dtype)


def known(tensor: torch.Tensor) -> torch.Tensor:
    """As `concrete`, and raises if the values are not known."""
    value = concrete(tensor)
    if value is None:
        raise refusal(
            "Python or a shape needs the values of a tensor, which are not known while JAX traces.",
            "Keep them in tensors of fixed shape, with torch.where or a mask; or call the model without jax.jit.",
        )
    return value
