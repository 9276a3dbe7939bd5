"""Operators whose results share the memory of their first argument."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from funcnn.interop.torch_import.cells import Cell, View, without_gradient
from funcnn.interop.torch_import.dtypes import jax_dtype
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.integers import is_wide
from funcnn.interop.torch_import.registry import RULES, aten, find
from funcnn.interop.torch_import.schemas import infer, map_tensors, spelled_out, tensors_in
from funcnn.interop.torch_import.tensor import Spec, Traced

_REARRANGING = {
    getattr(aten, name)
    for name in ("view", "alias", "detach", "permute", "transpose", "t", "squeeze", "unsqueeze")
}


def apply(op: Any, args: Any, kwargs: dict[str, Any], parent: Cell | View) -> Any:
    """The views that `op` makes of `args[0]`, whose memory is `parent`."""
    source, *rest = args
    specs = _specs(op, args, kwargs)
    detached = op.overloadpacket is aten.detach or not torch.is_grad_enabled()
    if op is aten.as_strided.default:
        parent = parent.root
        select = partial(_strided, specs, parent.strides)
    else:
        select = partial(_select, op, rest, kwargs, specs)
    values = select(parent.read())
    made = iter(range(len(values)))

    def view(spec: Spec) -> Traced:
        index = next(made)

        def one(whole: Any) -> Any:
            return select(whole)[index]

        value = without_gradient(values[index]) if detached else values[index]
        put = _reinterpreted if spec.dtype != source_dtype else _put(op, rest, one)
        return Traced(View(parent, one, value, put, detached), spec, source_needs and not detached)

    source_dtype, source_needs = source.dtype, source.requires_grad
    return map_tensors(view, specs, Spec)


def become(target: Any, source: Traced) -> None:
    """Gives `target` the shape and memory of `source`, as `unsqueeze_` and its like do."""
    if not isinstance(target, Traced) or callable(target.cell.root.value):
        raise refusal(
            "forward reshapes a parameter, buffer or outside tensor in place.", "Make a new tensor."
        )
    with torch._C._DisableTorchDispatch():
        torch._C.TensorBase.data.__set__(target, source)
    target.cell = source.cell


def _specs(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return infer(op, args, kwargs)
    except (RuntimeError, ValueError):
        # A kernel on a real device may lay its result out otherwise than the meta device does.
        if op is not aten.view.default:
            raise
        return infer(aten.reshape.default, args, kwargs)


def _select(op: Any, rest: Any, kwargs: dict[str, Any], specs: Any, whole: Any) -> list[Any]:
    if isinstance(whole, torch.Tensor):
        return tensors_in(whole.reshape(*rest) if op is aten.view.default else op(whole, *rest, **kwargs))
    rule = find(RULES, op)
    if rule is None:
        raise refusal(
            f"the operator {op} has no translation to JAX.",
            f"Write one, and decorate it with @fn.interop.register_operator(torch.ops.{op}).",
        )
    positional, keywords = map_tensors(jax_dtype, spelled_out(op, [whole, *rest], kwargs), torch.dtype)
    if rule.takes_out:
        keywords["out"] = map_tensors(
            lambda s: jax.ShapeDtypeStruct(s.shape, jax_dtype(s.dtype)), specs, Spec
        )
    with jax.enable_x64(is_wide(whole) or jax.enable_x64.value):
        return jax.tree.leaves(rule.function(*positional, **keywords))


def _strided(spec: Spec, strides: tuple[int, ...], whole: Any) -> list[Any]:
    """`as_strided` counts from the start of the memory, whichever view it is called on."""
    order = np.argsort([-step for step in strides], kind="stable").tolist()
    if isinstance(whole, torch.Tensor):
        return [whole.permute(order).reshape(-1).as_strided(spec.shape, spec.strides, spec.offset)]
    positions = jnp.full(spec.shape, spec.offset)
    for axis, step in enumerate(spec.strides):
        positions += step * jax.lax.broadcasted_iota(positions.dtype, spec.shape, axis)
    return [whole.transpose(order).ravel()[positions]]


def _put(op: Any, rest: Any, select: Callable[[Array], Array]) -> Callable[[Array, Array], Array] | None:
    if op.overloadpacket in _REARRANGING:
        return partial(_rearranged, select)
    if op is aten.select.int:
        return partial(_indexed, rest[0], rest[1])
    if op is aten.slice.Tensor:
        _, dim, *bounds = spelled_out(op, [None, *rest], {})[0]
        return partial(_indexed, dim, slice(*bounds))
    return None


def _indexed(dim: int, index: int | slice, whole: Array, part: Array) -> Array:
    dim %= whole.ndim
    start, _, step = index.indices(whole.shape[dim]) if isinstance(index, slice) else (index, None, 1)
    if step == 1:
        return jax.lax.dynamic_update_index_in_dim(whole, part, start, dim)
    return whole.at[(slice(None),) * dim + (index,)].set(part)


def _rearranged(select: Callable[[Array], Array], whole: Array, part: Array) -> Array:
    numbers = part.astype(jnp.int8) if part.dtype == bool else part
    inverse = jax.linear_transpose(select, jax.ShapeDtypeStruct(whole.shape, numbers.dtype))
    return inverse(numbers)[0].astype(whole.dtype)


def _reinterpreted(whole: Array, part: Array) -> Array:
    raise refusal("forward writes through a view of another dtype.", "Compute a new tensor.")
