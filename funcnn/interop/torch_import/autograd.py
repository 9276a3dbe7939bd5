"""Custom `torch.autograd.Function`s: their `backward` becomes the gradient in JAX.

A Function's `forward` runs under `no_grad`, so its results carry no gradient. Autograd records nothing else
while tracing, so a tensor with a `grad_fn` is such a result, and gets its gradient when it is first read.
"""

import traceback
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from funcnn.interop.torch_import import context
from funcnn.interop.torch_import.cells import Cell, with_gradient_of, without_gradient
from funcnn.interop.torch_import.dispatch import Dispatcher, tracing
from funcnn.interop.torch_import.dtypes import jax_dtype, to_array
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.schemas import map_tensors, tensors_in
from funcnn.interop.torch_import.tensor import Spec, Traced, array_of, cell_of


def attach_backward(tensor: Traced) -> None:
    """Gives a result of a custom Function the gradient that the Function defines, once."""
    node, position = tensor.grad_fn, tensor.output_nr
    results = node.metadata.setdefault("results", {})
    if position in results or _is_being_saved():
        return
    function = getattr(node, "_forward_cls", None)
    if function is None or function is torch.utils.checkpoint.CheckpointFunction:
        raise refusal(
            f"{node.name()} needs PyTorch's autograd to run.",
            "For a checkpoint, pass use_reentrant=False, or leave it out and use fn.Remat.",
        )
    results[position] = tensor.cell
    value = without_gradient(to_array(tensor.cell.read()))
    if "carriers" not in node.metadata:
        node.metadata["carriers"] = None
        node.metadata["carriers"] = _carriers(function, node)
    if node.metadata["carriers"] is None:
        del results[position]  # It is another result of this Function, read as a saved tensor.
        return
    carrier = node.metadata["carriers"][position].read()
    tensor.cell = results[position] = Cell(with_gradient_of(carrier, value), tensor.stride(), True)


def _carriers(function: Any, node: Any) -> list[Cell]:
    """Zeros in place of each result, whose cotangents reach `backward` together: it need not be linear."""
    inputs = [_input(*edge) for edge in node.next_functions if edge[0] is not None]
    with Dispatcher().pushed():  # unpacking a saved result detaches it
        kept = {"saved_tensors": node.saved_tensors, **vars(node)}
    saved = [without_gradient(to_array(_cell(each).read())) for each in tensors_in(kept)]
    backward = _Backward(function, node, map_tensors(Spec.of, kept), inputs)

    def zeros(inputs: list[Array], saved: list[Array]) -> list[Array]:
        return [jnp.zeros(spec.shape, jax_dtype(spec.dtype)) for spec in backward.results]

    carry = jax.custom_vjp(zeros)
    carry.defvjp(lambda inputs, saved: (zeros(inputs, saved), saved), lambda *args: (backward(*args), None))
    return [Cell(array, (), True) for array in carry(inputs, saved)]


def _is_being_saved() -> bool:
    """Whether the reader is `Function.apply` itself, which has not finished its node yet."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    dispatching = ("funcnn.", "torch._dynamo.", "torch._compile")
    reader = next(frame for frame in frames if not frame.f_globals["__name__"].startswith(dispatching))
    return reader.f_code is torch.autograd.Function.apply.__code__


def _cell(tensor: torch.Tensor) -> Any:
    return tensor.cell if isinstance(tensor, Traced) else cell_of(tensor)


def _input(node: Any, position: int) -> Array:
    cell = node.variable.cell if hasattr(node, "variable") else node.metadata.get("results", {}).get(position)
    if cell is None:
        raise refusal("a custom Function ignores the result of another.", "Detach that argument.")
    return to_array(cell.read())


class _Backward:
    """A Function's `backward`. It holds no tracer of the forward pass."""

    def __init__(self, function: Any, node: Any, kept: Any, inputs: list[Array]) -> None:
        self.function, self.kept = function, kept
        self.needed = node.needs_input_grad
        self.results = [Spec.dense(result.shape, result.dtype) for result in node._input_metadata]
        self.inputs = [(array.shape, array.dtype) for array in inputs]

    def __call__(self, saved: list[Array], given: list[Array]) -> list[Array]:
        arrays = iter(saved)
        with tracing(context.Call(None)), torch.no_grad():
            kept = map_tensors(lambda spec: _tensor(next(arrays), spec), self.kept, Spec)
            cotangents = list(map(_tensor, given, self.results))
            ctx = SimpleNamespace(needs_input_grad=self.needed, **kept)
            defines_vjp = self.function.vjp is not torch.autograd.Function.vjp
            returned = (self.function.vjp if defines_vjp else self.function.backward)(ctx, *cotangents)
            returned = returned if isinstance(returned, tuple) else (returned,)
            gradients = [gradient for gradient, needed in zip(returned, self.needed, strict=False) if needed]
            return [
                jnp.zeros(shape, dtype) if g is None else array_of(g.sum_to_size(shape)).astype(dtype)
                for g, (shape, dtype) in zip(gradients, self.inputs, strict=True)
            ]


def _tensor(array: Array, spec: Spec) -> Traced:
    dense = Spec.dense(spec.shape, spec.dtype)
    return Traced(Cell(array, dense.strides, True), dense)
