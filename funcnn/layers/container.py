"""Running modules one after another."""

from collections.abc import Mapping
from typing import Any

from funcnn.core import Module, ModuleDict, ModuleList
from funcnn.core.containers import Indexed, ParameterDict, ParameterList

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class Sequential(Indexed):
    """Passes its input through each module in turn. It takes modules, or one mapping of names to modules."""

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(args) == 1 and isinstance(args[0], Mapping):
            members: Mapping[str, Any] = args[0]
        else:
            members = {str(index): module for index, module in enumerate(args)}
        for name, module in members.items():
            self.add_module(name, module)

    def add_module(self, name: str, module: Module) -> None:
        """Adds a named module at the end, while the model is being built."""
        if module is None or isinstance(module, list | tuple | dict):
            raise TypeError(
                f"Sequential takes modules, got a {type(module).__name__}. Try Sequential(*layers)."
            )
        self._add(name, module)

    def _slice(self, names: list[str]) -> "Sequential":
        return Sequential({name: getattr(self, name) for name in names})

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input
