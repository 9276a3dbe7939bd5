"""Moving optimizer state between `funcnn.optim` and `torch.optim`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from funcnn.core import Module
from funcnn.core.extras import require
from funcnn.core.forms import Encoded, Region, Shape
from funcnn.core.paths import flatten, nest
from funcnn.core.slots import Slot, slots
from funcnn.optim.transform import OptimizerState, flatten_named


def _is_ours(node: Any) -> bool:
    return isinstance(node, OptimizerState)


def _find(opt_state: Any) -> OptimizerState:
    found = [node for node in jax.tree.leaves(opt_state, is_leaf=_is_ours) if _is_ours(node)]
    if len(found) != 1:
        raise TypeError(
            f"expected the state of one optimizer from fn.optim, alone or in a chain, but found {len(found)}."
        )
    return found[0]


def _buffers(group: dict[str, Any], kind: str) -> set[str]:
    """The moments that a PyTorch optimizer keeps for one group."""
    if kind == "SGD":
        return {"momentum_buffer"} if group["momentum"] else set()
    return {"exp_avg", "exp_avg_sq"} | ({"max_exp_avg_sq"} if group["amsgrad"] else set())


def _kind(optimizer: Any) -> str:
    torch = require("torch", "moving optimizer state")
    for kind in "SGD", "Adam", "AdamW":
        if isinstance(optimizer, getattr(torch.optim, kind)):
            return kind
    raise TypeError(f"expected a torch.optim SGD, Adam or AdamW, got {type(optimizer).__name__}.")


def _pairs(
    model: Module, ours: OptimizerState, module: Any, optimizer: Any
) -> Iterator[tuple[Slot, dict[str, Any], dict[Shape, Any]]]:
    """Each parameter that has moments: its slot, those moments, and PyTorch's parameter for each layer."""
    kind = _kind(optimizer)
    tensors = dict(module.named_parameters(remove_duplicate=False))
    groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
    columns = {buffer: flatten(tree) for buffer, tree in ours.moments.items()}
    known = {
        key for slot in slots(model).values() for layer in np.ndindex(slot.stack) for key in slot.keys(layer)
    }
    for key in tensors.keys() - known:
        raise ValueError(f"{key}: the PyTorch module has this parameter, and the model does not.")
    for slot in filter(lambda slot: slot.is_param, slots(model).values()):
        moments = {
            name: column[slot.name] for name, column in columns.items() if column[slot.name] is not None
        }
        if any(isinstance(moment, Encoded) for moment in moments.values()):
            raise TypeError(
                f"{slot.name}: the scaled moments of fn.fp8.adamw have no counterpart in PyTorch."
            )
        layers = {}
        for layer in np.ndindex(slot.stack):
            key = slot.keys(layer)[0]
            if key not in tensors or tuple(tensors[key].shape) != slot.leaf.shape:
                raise ValueError(
                    f"{key}: the PyTorch module has no such parameter of shape {slot.leaf.shape}."
                )
            layers[layer] = tensor = tensors[key]
            theirs = _buffers(groups[id(tensor)], kind) if id(tensor) in groups else set()
            if slot.leaf.trainable and theirs != moments.keys():
                raise ValueError(
                    f"{key}: PyTorch's {kind} keeps {sorted(theirs)} for it, and funcnn's optimizer "
                    f"{sorted(moments)}. Give both the same options, and freeze the same parameters."
                )
        if slot.leaf.trainable and moments:
            yield slot, moments, layers


def optimizer_from_torch(
    model: Module, like: Any, module: Any, optimizer: Any, *, step: int | None = None
) -> Any:
    """The moments and step count of a `torch.optim` SGD, Adam or AdamW, as a funcnn optimizer's state.

    Hyperparameters do not move: make both optimizers with the same ones.

    Args:
        model: The funcnn model.
        like: A fresh state of the funcnn optimizer, such as `run.opt_state`, for its structure and placement.
        module: The PyTorch module, whose names pair the parameters.
        optimizer: The PyTorch optimizer. For a saved one, call its `load_state_dict` first.
        step: The number of updates so far, from which every schedule in `like` goes on. By default the most that
            a parameter has had. SGD does not record it, so it is needed if PyTorch's has a scheduler.
    """
    ours = _find(like)
    is_sgd = _kind(optimizer) == "SGD"
    if step is None and is_sgd and any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError(
            "this SGD has a scheduler, and does not count its steps. Pass step=scheduler.last_epoch."
        )
    columns = {buffer: flatten(tree) for buffer, tree in ours.moments.items()}
    counts: dict[str, int] = {}
    for slot, moments, layers in _pairs(model, ours, module, optimizer):
        states = {layer: optimizer.state.get(tensor, {}) for layer, tensor in layers.items()}
        steps = {int(state.get("step", step or 1)) if state else 0 for state in states.values()}
        if len(steps) > 1:
            raise ValueError(
                f"{slot.name}: the layers of a Scan share one count of steps, but have had {steps}."
            )
        counts[slot.name] = steps.pop()
        for buffer, old in moments.items():
            columns[buffer][slot.name] = _load(
                slot, old, {i: state.get(buffer) for i, state in states.items()}
            )
    total = max(counts.values(), default=0) if step is None else step
    missed = [total - counts.get(name, 0) for name in _names(ours)] or total
    new = OptimizerState(
        jnp.full_like(ours.step, total),
        {buffer: nest(column) for buffer, column in columns.items()},
        ours.missed.at[:].set(np.asarray(missed, np.int32)),
    )

    def moved(path: Any, node: Any) -> Any:
        if _is_ours(node):
            return new
        # Where optax's schedules and wrappers keep their position.
        return jnp.full_like(node, total) if path[-1] == GetAttrKey("count") else node

    return jax.tree.map_with_path(moved, like, is_leaf=_is_ours)


def _names(state: OptimizerState) -> list[str]:
    """The parameters, in the order of `state.missed`. There are none if the optimizer keeps no moments."""
    return flatten_named(next(iter(state.moments.values()), {}))[0]


def _load(slot: Slot, like: jax.Array, layers: dict[Shape, Any]) -> jax.Array:
    def fetch(layer: Shape, region: Region) -> np.ndarray:
        if layers[layer] is None:  # PyTorch makes a moment at its parameter's first gradient
            return np.zeros([part.stop - part.start for part in region])
        return layers[layer][region].detach().cpu().double().numpy()

    return jax.make_array_from_callback(
        like.shape, like.sharding, functools.partial(slot.read, fetch=fetch, dtype=like.dtype)
    )


def optimizer_to_torch(model: Module, opt_state: Any, module: Any, optimizer: Any) -> None:
    """Loads a funcnn optimizer's moments and step count into a `torch.optim` SGD, Adam or AdamW.

    Args:
        model: The funcnn model.
        opt_state: The state of its optimizer, such as `run.opt_state`.
        module: The PyTorch module, whose names pair the parameters.
        optimizer: The PyTorch optimizer, made with the same hyperparameters. Its state is replaced.
    """
    torch = require("torch", "moving optimizer state")
    ours = _find(opt_state)
    order = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    position = {id(tensor): index for index, tensor in enumerate(order)}
    counts = dict(zip(_names(ours), np.asarray(ours.step - ours.missed).tolist(), strict=False))
    states = {}
    for slot, moments, layers in _pairs(model, ours, module, optimizer):
        # Before its first step a parameter has no state in PyTorch, and SGD would dampen its gradient if it had.
        for layer, tensor in layers.items() if counts[slot.name] else ():
            state = {name: torch.tensor(np.array(slot.logical(m, layer))) for name, m in moments.items()}
            counter = {} if _kind(optimizer) == "SGD" else {"step": torch.tensor(float(counts[slot.name]))}
            states[position[id(tensor)]] = state | counter
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
