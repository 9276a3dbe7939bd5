"""Runs PyTorch's operators on traced tensors: constants in PyTorch, and everything else through the registry."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from funcnn.core.precision import autocast_dtype
from funcnn.interop.torch_import import context, integers, operators, views  # noqa: F401
from funcnn.interop.torch_import.cells import Cell, View, with_gradient_of, without_gradient
from funcnn.interop.torch_import.dtypes import jax_dtype, to_array
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.functions import Functions
from funcnn.interop.torch_import.registry import REWRITES, RULES, Rule, Updated, aten, find
from funcnn.interop.torch_import.schemas import infer, map_tensors, spelled_out, tensors_in, traits
from funcnn.interop.torch_import.tensor import Spec, Traced, cell_of, constant, known

_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@contextlib.contextmanager
def tracing(call: context.Call) -> Iterator[None]:
    """Within this, and in this thread only, PyTorch's operators build JAX's program."""
    token = context.active.set(call)
    # Below autograd, an operator such as `linear` arrives whole.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch.jit.optimized_execution(False),
        Functions(),
        Dispatcher().pushed(),
    ):
        try:
            yield
        finally:
            context.active.reset(token)


class Dispatcher(TorchDispatchMode):
    """Sees every operator, those that make tensors too."""

    def __init__(self) -> None:
        super().__init__()
        self.expanding: list[Any] = []

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        # `with self` would also set flags that all threads share.
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        if kwargs.get("generator") is not None:
            raise refusal("forward draws from a torch.Generator.", "Leave it out: the call's rng is used.")
        # Autocast has cast the arguments by now.
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            return args[0] if isinstance(args[0], Traced) else constant(args[0].clone())
        facts = traits(op)
        if (function := find(REWRITES, op)) is not None:
            positional, keywords = spelled_out(op, args, kwargs)
            with self.pushed():
                result = function(*positional, **keywords)
            if result is not NotImplemented:
                return result
        if op.name().startswith("aten::_foreach_"):
            with self.pushed():  # PyTorch's own loop over the tensors
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if facts.functional is not None:
            return self._in_place(op, args, kwargs)
        if facts.is_composite and (facts.is_view or facts.written):
            return self._decompose(op, args, kwargs)
        cells = {id(tensor): cell_of(tensor) for tensor in tensors_in((args, kwargs))}
        constants = all(isinstance(cell.root.value, torch.Tensor) for cell in cells.values())
        if facts.is_view and (constants or find(RULES, op)):
            return views.apply(op, args, kwargs, cells[id(args[0])])
        if constants and not facts.is_random and not facts.written and op.overloadpacket not in _UPDATING:
            return _in_torch(op, *map_tensors(lambda tensor: cells[id(tensor)].read(), (args, kwargs)))
        if (rule := find(RULES, op)) is not None:
            result = _in_jax(rule, op, args, kwargs, cells)
            if result is not NotImplemented:
                return result
        return self._decompose(op, args, kwargs)

    def _in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        facts = traits(op)
        given = dict(zip(facts.names, args, strict=False)) | kwargs
        targets = [given[name] for name in facts.written]
        inputs = {name: value for name, value in kwargs.items() if name not in facts.written}
        result = self._run(facts.functional, (*args, *facts.defaults[len(args) :]), inputs)
        for target, source in zip(tensors_in(targets), tensors_in(result), strict=True):
            resized = source.shape != target.shape and facts.written[0] in kwargs
            if resized or torch.Tag.inplace_view in op.tags:
                views.become(target, source)
            elif source.shape != target.shape or not torch.can_cast(source.dtype, target.dtype):
                raise RuntimeError(
                    f"a result of {source.dtype} with shape {tuple(source.shape)} cannot be written to a tensor "
                    f"of {target.dtype} with shape {tuple(target.shape)}."
                )
            else:
                _write(target, source.cell.read(), source.cell.root.from_input)
        return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

    def _decompose(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        candidates = [op.decompose] if traits(op).is_composite else []
        if not _NEEDS_VALUES.isdisjoint(op.tags) and not candidates:
            with contextlib.suppress(NotImplementedError, RuntimeError):
                infer(op, args, kwargs)
                return self._expand(op, [decomposition_table.get(op)], args, kwargs)
            return _in_torch(op, *map_tensors(known, (args, kwargs)))
        candidates += [decomposition_table.get(op), getattr(op, "impl_aten", None)]
        return self._expand(op, candidates, args, kwargs)

    def _expand(self, op: Any, candidates: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # PyTorch defines some pairs of operators by each other.
        if self.expanding.count(op) < 3:
            self.expanding.append(op)
            try:
                with self.pushed():
                    for function in filter(None, candidates):
                        if (result := function(*args, **kwargs)) is not NotImplemented:
                            return result
            finally:
                self.expanding.pop()
        raise refusal(
            f"the operator {op} has no translation to JAX for these arguments.",
            f"Write one, and decorate it with @fn.interop.register_operator(torch.ops.{op}).",
        )


# These change their running statistics, and their schemas do not say so.
_UPDATING = {aten.batch_norm, aten.instance_norm, aten.native_batch_norm}


def _in_torch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return map_tensors(constant, op(*args, **kwargs))


def _in_jax(rule: Rule, op: Any, args: Any, kwargs: dict[str, Any], cells: dict[int, Cell | View]) -> Any:
    specs = _specs(op, args, kwargs)
    if traits(op).is_random and not cells and not context.has_key():
        # Some models draw in evaluation too, and never look at the result.
        return _result(op, Cell(context.next_key, specs.strides, False), specs)
    differentiable = torch.is_grad_enabled()
    values = {key: cell.read() for key, cell in cells.items()}
    operands = [*values.values(), *(tensors_in(args, int) if torch.Tag.pointwise in op.tags else ())]
    wide = any(integers.needs_64_bits(op, spec.dtype, operands) for spec in tensors_in(specs, Spec)[:1])

    def argument(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return jax_dtype(value)
        array = integers.narrow(to_array(values[id(value)]))
        array = array if differentiable else without_gradient(array)
        return array if dtype is None or array.dtype == dtype else array.astype(dtype)

    with autocast_dtype(None), jax.enable_x64(wide or jax.enable_x64.value):
        dtype = _promoted(specs, args) if rule.promote else None
        positional, keywords = map_tensors(
            argument, spelled_out(op, args, kwargs), torch.Tensor | torch.dtype
        )
        if rule.takes_out:
            keywords["out"] = map_tensors(
                lambda s: jax.ShapeDtypeStruct(s.shape, jax_dtype(s.dtype)), specs, Spec
            )
        result = rule.function(*positional, **keywords)
    if result is NotImplemented:
        return result
    from_input = any(cell.root.from_input for cell in cells.values())
    if isinstance(result, Updated):
        given = dict(zip(traits(op).names, args, strict=False)) | kwargs
        for name, value in result.arguments.items():
            _write(given[name], without_gradient(value), from_input)
        result = result.result
    arrays = iter(jax.tree.leaves(result))

    def tensor(spec: Spec) -> Traced:
        cell = Cell(_conform(next(arrays), spec, op, wide), spec.strides, from_input or traits(op).is_random)
        return _result(op, cell, spec)

    return map_tensors(tensor, specs, Spec)


def _result(op: Any, cell: Cell, spec: Spec) -> Traced:
    cell.uniform = op.overloadpacket is aten.rand
    return Traced(cell, spec._replace(offset=0), torch.is_grad_enabled())


def _specs(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return infer(op, args, kwargs)
    except (RuntimeError, AssertionError):
        floats = [tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()]
        if len(set(floats)) < 2:
            raise

    # As funcnn's layers do, compute in the input's dtype when parameters are kept in another.
    alike = map_tensors(lambda t: _on_meta(t).to(floats[0] if t.is_floating_point() else t.dtype), args)
    return infer(op, alike, kwargs)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _promoted(specs: Any, args: Any) -> Any:
    dtype = tensors_in(specs, Spec)[0].dtype
    if dtype == torch.bool and not isinstance(args[0], list):
        compares = len(args) > 1 and isinstance(args[1], torch.Tensor | int | float)
        dtype = torch.result_type(*map_tensors(_on_meta, args[:2])) if compares else args[0].dtype
    return jax_dtype(dtype)


def _conform(value: Any, spec: Spec, op: Any, wide: bool) -> Array:
    dtype = jnp.dtype("int64") if wide and spec.dtype == torch.int64 else jax_dtype(spec.dtype)
    with jax.enable_x64(wide or jax.enable_x64.value):
        array = jnp.asarray(value)
        if array.dtype != dtype or array.weak_type:
            array = jax.lax.convert_element_type(array, dtype)
    if array.shape != spec.shape:
        raise ValueError(f"expected shape {spec.shape} from the rule for {op}, got {array.shape}.")
    return array


def _write(target: torch.Tensor, value: Any, from_input: bool) -> None:
    # A custom Function's gradient must reach its inputs as they were before this.
    unread = context.current().unread
    while unread and torch._C._is_fwd_grad_enabled():
        if (result := unread.pop()()) is not None:
            cell_of(result)
    cell = cell_of(target)
    if isinstance(value, torch.Tensor):
        value = value.to(target.dtype)
    elif not (integers.is_wide(value) and target.dtype == torch.int64):
        value = integers.narrow(value).astype(jax_dtype(target.dtype))
    if not torch.is_grad_enabled() and target.requires_grad:
        value = with_gradient_of(to_array(cell.read()), to_array(value))
    cell.write(value)
    cell.root.from_input |= from_input
    if torch.is_grad_enabled() and isinstance(value, Array):
        while cell.root.idle:
            if (tensor := cell.root.idle.pop()()) is not None and tensor.is_leaf:
                tensor.requires_grad = True
