"""Modules with a `train` of their own, which may hold a part in evaluation, drop a cache or change a setting."""

from types import FunctionType
from typing import Any

import torch


def overrides_train(module: torch.nn.Module) -> bool:
    """Whether a module's class has its own `train`. That of transformers' base class only chooses kernels."""
    return type(module).train.__module__ not in ("torch.nn.modules.module", "transformers.modeling_utils")


def rehearse(root: torch.nn.Module) -> tuple[set[int], dict[int, Any]]:
    """Switches a weightless copy to training and back.

    Returns the modules that stayed in evaluation, as frozen batch norms do, and the copy of each module, which
    has lost whatever its `train` drops. Both go by the originals' ids.
    """
    switching = [module for module in root.modules() if overrides_train(module)]
    if not switching and not any(type(vars(m).get("train")) is FunctionType for m in root.modules()):
        return set(), {}
    copies: dict[int, Any] = {}

    def shell(module: Any) -> Any:
        if module is not None and id(module) not in copies:
            copies[id(module)] = copy = object.__new__(type(module))
            vars(copy).update(vars(module), _modules={k: shell(m) for k, m in module._modules.items()})
            for table in ("_parameters", "_buffers"):
                tensors = vars(module)[table].items()
                vars(copy)[table] = {k: None if t is None else t.detach().to("meta") for k, t in tensors}
        return copies.get(id(module))

    shell(root).train()
    held = {key for key, copy in copies.items() if not copy.training}
    for module in switching:
        type(module).train(copies[id(module)], module.training)
    return held, copies


def switch(modules: dict[Any, bool | None]) -> None:
    """Runs the modules' own `train`, if one is called in another mode than it was imported in.

    `modules` are the stand-ins, parents first, each with its blueprint's `switched`. Their flags stay.
    """
    flags = {module: module.training for module in modules}
    if any(mode not in (None, flags[module]) for module, mode in modules.items()):
        for module, mode in modules.items():
            if mode is not None:
                type(module).train(module, flags[module])
        for module, flag in flags.items():
            vars(module)["training"] = flag
