"""Any PyTorch module as a funcnn model.

A module's own `forward` runs while JAX traces, on tensors that hold JAX's values. Read it in this order:

- `convert`, `layers`, `frozen`, `modes`: a PyTorch module becomes a tree of `Imported` modules and funcnn's own layers.
- `module`, `stand_ins`, `session`, `boundary`, `output`: a call rebuilds the PyTorch objects around the call's arrays.
- `tensor`, `cells`, `dispatch`, `registry`, `operators/`: each ATen operator becomes JAX operations.
- `branches`, `number`, `selection`, `autograd`, `integers`, `hidden_state`, `leftovers`, `hugging_face`:
  what a plain trace would get wrong.

Only this file, `module`, `output` and `errors` can be imported without PyTorch.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from jax.sharding import Sharding
from jax.typing import DTypeLike

from funcnn.core.extras import require
from funcnn.core.paths import Tree
from funcnn.core.slots import Placer
from funcnn.interop.torch_import.errors import TracingError
from funcnn.interop.torch_import.module import Imported
from funcnn.interop.torch_import.output import Output

__all__ = ["Imported", "Output", "TracingError", "from_torch", "register_operator"]

Rule = TypeVar("Rule", bound=Callable[..., Any])


def from_torch(
    module: Any, sharding: Placer | Sharding | None = None, dtype: DTypeLike | None = None
) -> tuple[Any, Tree, Tree]:
    """`(model, params, state)` for any `torch.nn.Module`, which does not change.

    The model takes the module's arguments, with arrays in place of tensors, at any shape. PyTorch is needed
    when JAX traces it, and not when the compiled program runs.

    Args:
        module: The module. A tensor on the meta device gives a `jax.ShapeDtypeStruct`.
        sharding: A `Plan`, or one sharding for every leaf.
        dtype: The dtype of floating-point parameters. By default each keeps its own.
    """
    require("torch", "from_torch")
    from funcnn.interop.torch_import import convert

    model = convert.model_of(module)
    return model, *convert.arrays_of(module, model, sharding, dtype)


def register_operator(*operators: Any) -> Callable[[Rule], Rule]:
    """A decorator that makes a JAX function the translation of PyTorch operators in imported models.

    The function takes the operator's arguments, with arrays in place of tensors, and returns arrays. JAX
    differentiates it.

    Args:
        *operators: Such as `torch.ops.aten.erfinv`, one of its overloads, or a `torch.library.custom_op`.
    """
    require("torch", "register_operator")
    from funcnn.interop.torch_import import operators as _  # noqa: F401  (a user's rule replaces ours)
    from funcnn.interop.torch_import.registry import rule

    return rule(*operators)
