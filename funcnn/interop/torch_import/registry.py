"""The table of operators. An entry is a rule, written in JAX, or a rewrite, written in PyTorch.

For each operator the dispatcher tries its rewrite, its rule, and then PyTorch's own decomposition. A rewrite or
rule that returns `NotImplemented` passes the case on.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten


class Rule(NamedTuple):
    function: Callable[..., Any]
    promote: bool
    takes_out: bool


class Updated(NamedTuple):
    """What a rule returns if its operator also changes arguments: their new values, by the schema's names."""

    result: Any
    arguments: Mapping[str, Any]


RULES: dict[Any, Rule] = {}
REWRITES: dict[Any, Callable[..., Any]] = {}


def rule(*operators: Any, promote: bool = False) -> Callable[[Function], Function]:
    """Registers a JAX function for some overloads, or for all of an operator's that have no rule of their own.

    It gets every positional argument of the schema, and the keyword-only ones that are not at their defaults,
    less those about devices and memory. Tensors come as arrays, and dtypes as JAX's. With a required
    parameter `out`, it also gets the `jax.ShapeDtypeStruct` of each result. PyTorch has checked the arguments,
    and the results are cast to its dtypes. The in-place and `out=` forms need no rule.

    With `promote`, the arrays come in the dtype that an elementwise operator computes in.
    """

    def register(function: Function) -> Function:
        parameter = inspect.signature(function).parameters.get("out")
        takes_out = parameter is not None and parameter.default is parameter.empty
        RULES.update(dict.fromkeys(map(_key, operators), Rule(function, promote, takes_out)))
        return function

    return register


def rewrite(*operators: Any) -> Callable[[Function], Function]:
    """Registers a PyTorch function that computes an operator from others. It gets arguments as a rule does,
    but as tensors, and before PyTorch has checked them. Use it where the shape of a result depends on values.
    """

    def register(function: Function) -> Function:
        REWRITES.update(dict.fromkeys(map(_key, operators), function))
        return function

    return register


def find(table: Mapping[Any, Any], op: Any) -> Any:
    """The entry for an overload."""
    return table.get(op) or table.get(op.overloadpacket)


def _key(operator: Any) -> Any:
    operator = operator._opoverload if isinstance(operator, torch.library.CustomOpDef) else operator
    if not isinstance(operator, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise TypeError(
            f"expected an operator such as torch.ops.aten.add, or a torch.library.custom_op, got {operator!r}."
        )
    return operator
