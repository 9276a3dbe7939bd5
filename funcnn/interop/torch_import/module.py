"""`Imported`: the funcnn module that stands for one PyTorch module."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from funcnn.core import Module
from funcnn.core.module import scope_of

_MODULE_NAMES = frozenset(name for name in dir(Module) if not name.startswith("_"))


@dataclass(frozen=True, repr=False)
class Blueprint:
    """All of a PyTorch module but its weights: enough to build one like it around other tensors.

    Attributes:
        cls: The module's class.
        settings: Its other attributes, hooks among them, as `frozen.Freezer` keeps them.
        parameters: The name of each parameter, and whether it has a tensor.
        buffers: The same for buffers.
        children: The blueprint of each child.
        training: The flag that it keeps whatever a call's `train` says, if it keeps one.
        name: Its dotted name in the imported module, by which other modules' settings refer to it.
        switched: If its class has a `train` of its own, the mode that its settings belong to.
    """

    cls: Any
    settings: tuple[tuple[str, Any], ...]
    parameters: tuple[tuple[str, bool], ...]
    buffers: tuple[tuple[str, bool], ...]
    children: tuple[tuple[str, "Blueprint | None"], ...]
    training: bool | None
    name: str = field(compare=False)
    switched: bool | None = None

    @cached_property
    def _hash(self) -> int:
        return hash((self.cls, self.settings, self.children))

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_hash"}


@dataclass(frozen=True)
class Handoff:
    """The one argument of a call from a parent that is imported too, which keeps the tensors to itself."""

    run: Callable[[Any], Any]


class Imported(Module):
    """A PyTorch module. Its parameters, buffers and children are this module's, under the same names.

    Its settings, such as `config`, read as attributes, and its other methods are called as `forward` is.
    """

    _torch: Blueprint

    def __init__(self, blueprint: Blueprint, members: Mapping[str, Any]) -> None:
        vars(self).update(members, _torch=blueprint)

    @property
    def torch_class(self) -> Any:
        """The class of the PyTorch module."""
        return self._torch.cls

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Handoff):
            return args[0].run(self)
        return self.run_torch(_call_method, "__call__", *args, **kwargs)

    def run_torch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Traces `function(module, *args, **kwargs)`, where `module` is the PyTorch module with this call's arrays.

        Arrays go in as tensors, and tensors come back as arrays. This module must be bound.
        """
        from funcnn.interop.torch_import.session import run

        return run(self, function, args, kwargs)

    def _fn_entry(self, method: str) -> Callable[..., Any]:
        function = super()._fn_entry(method)
        original = getattr(self.torch_class, method, None)
        if not inspect.isfunction(original):
            return function
        return partial(_entered, self, method, function, list(inspect.signature(original).parameters)[1:])

    def __repr__(self) -> str:
        return self.torch_class.__name__ + super().__repr__().removeprefix(type(self).__name__)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # A child or parameter named `init` must not hide the method.
            if name in _MODULE_NAMES and name in object.__getattribute__(self, "__dict__"):
                return getattr(type(self), name).__get__(self)
            return super().__getattribute__(name)

        def __getattr__(self, name: str) -> Any:
            if name.startswith(("__", "_fn_")) or "_torch" not in vars(self):
                raise AttributeError(name)
            import torch

            from funcnn.interop.torch_import.frozen import Thawer
            from funcnn.interop.torch_import.leftovers import as_arrays

            scope = vars(self).get("_fn_scope")
            if scope is not None and (scope.path, name) in scope.frame.leftovers:
                return as_arrays(scope.frame.leftovers[scope.path, name], name)
            settings = dict(self._torch.settings)
            if name in settings:
                return Thawer().thaw(settings[name])
            if not hasattr(torch.nn.Module, name) and inspect.isfunction(
                getattr(self.torch_class, name, None)
            ):
                return partial(self.run_torch, _call_method, name)
            return Module.__getattribute__(self, name)


def _call_method(module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)


def _entered(
    model: Imported, method: str, function: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function`, unless `apply` may have kept an argument that was meant for the module."""
    unfilled = names[len(args) :]
    for name in ("train", "rng"):
        if name in unfilled and (name == "train" or scope_of(model).keys.root is not None):
            call = "model" if method == "forward" else f"model.{method}"
            raise TypeError(
                f"{model.torch_class.__name__}.{method} declares `{name}`, which apply keeps for itself. Pass it "
                f"by position, or pass a function: method=lambda model, *args: {call}(*args, {name}=...)."
            )
    return function(*args, **kwargs)
