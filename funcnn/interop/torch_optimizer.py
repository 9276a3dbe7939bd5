"""Moving optimizer state between `funcnn.optim` and `torch.optim`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from funcnn.checkpoint.reforming import factor_of
from funcnn.core import Module
from funcnn.core.extras import require
from funcnn.core.forms import Encoded, Region, Shape
from funcnn.core.paths import flatten, nest
from funcnn.core.slots import Slot, slots
from funcnn.optim.factored import FACTORS
from funcnn.optim.transform import OptimizerState, flatten_named

_AVERAGES = ("exp_avg", "exp_avg_sq")
# For each optimizer, the moments that it always keeps, and those that an option of a group adds.
_KINDS: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    "SGD": ((), {"momentum": "momentum_buffer"}),
    "AdamW": (_AVERAGES, {"amsgrad": "max_exp_avg_sq"}),
    "Adam": (_AVERAGES, {"amsgrad": "max_exp_avg_sq"}),
    "RAdam": (_AVERAGES, {}),
    "NAdam": ((*_AVERAGES, "mu_product"), {}),
    "RMSprop": (("square_avg",), {"momentum": "momentum_buffer", "centered": "grad_avg"}),
    "Adagrad": (("sum",), {}),
    "Adafactor": (("variance",), {}),
    "Muon": (("momentum_buffer",), {}),
}
_UNCOUNTED = ("SGD", "Muon")


def _is_ours(node: Any) -> bool:
    return isinstance(node, OptimizerState)


def _find(model: Module, opt_state: Any, module: Any, optimizer: Any) -> tuple[KeyPath, OptimizerState]:
    """The state that stands for `optimizer`, and where it is. Among several, it has the same parameters."""
    found = [pair for pair in jax.tree.leaves_with_path(opt_state, is_leaf=_is_ours) if _is_ours(pair[1])]
    if len(found) > 1:
        held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        keys = {key for key, tensor in module.named_parameters(remove_duplicate=False) if id(tensor) in held}
        names = {slot.name for slot in slots(model).values() if slot.keys((0,) * len(slot.stack))[0] in keys}
        sharing = [pair for pair in found if names & _by_parameter(pair[1]).keys()]
        found = sharing or [pair for pair in found if not pair[1].moments]
    if len(found) != 1:
        raise TypeError(
            "expected the state of one optimizer from fn.optim for the parameters of this "
            f"{type(optimizer).__name__}, but found {len(found)}."
        )
    return found[0]


def _by_parameter(state: OptimizerState) -> dict[str, dict[str, Any]]:
    """The moments of each parameter that has any."""
    found: dict[str, dict[str, Any]] = {}
    for buffer, tree in state.moments.items():
        for name, moment in flatten(tree).items():
            if jax.tree.leaves(moment):  # neither None nor optax's placeholder
                found.setdefault(name, {})[buffer] = moment
    return found


def _buffers(group: dict[str, Any], kind: str, tensor: Any) -> set[str]:
    """The moments that a PyTorch optimizer keeps for a parameter of one group."""
    if kind == "Adafactor" and tensor.ndim > 1:
        return set(FACTORS)
    always, optional = _KINDS[kind]
    return {*always, *(buffer for option, buffer in optional.items() if group[option])}


def _kind(optimizer: Any) -> str:
    torch = require("torch", "moving optimizer state")
    for kind in _KINDS:
        if isinstance(optimizer, getattr(torch.optim, kind, ())):
            return kind
    raise TypeError(f"expected one of torch.optim's {', '.join(_KINDS)}, got {type(optimizer).__name__}.")


def _slot_of(buffer: str, slot: Slot) -> Slot:
    """How a moment of the parameter in `slot` is stored."""
    if buffer == "mu_product":  # One number serves all layers.
        return Slot(slot.leaf.with_(shape=(), layout=None), ((slot.name,),))
    return factor_of(slot, buffer) if buffer in FACTORS else slot


def _pairs(
    model: Module, ours: OptimizerState, module: Any, optimizer: Any
) -> Iterator[tuple[Slot, dict[str, Any], dict[Shape, Any]]]:
    """Each parameter that has moments: its slot, those moments, and PyTorch's parameter for each layer."""
    kind, kept = _kind(optimizer), _by_parameter(ours)
    tensors = dict(module.named_parameters(remove_duplicate=False))
    groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
    known = {
        key for slot in slots(model).values() for layer in np.ndindex(slot.stack) for key in slot.keys(layer)
    }
    for key in tensors.keys() - known:
        raise ValueError(f"{key}: the PyTorch module has this parameter, and the model does not.")
    for slot in filter(lambda slot: slot.is_param, slots(model).values()):
        moments = kept.get(slot.name, {})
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
            theirs = _buffers(groups[id(tensor)], kind, tensor) if id(tensor) in groups else set()
            if slot.leaf.trainable and theirs != moments.keys():
                raise ValueError(
                    f"{key}: PyTorch's {kind} keeps {sorted(theirs)} for it, and funcnn's optimizer "
                    f"{sorted(moments)}. Give both the same options, freeze the same parameters, and pass "
                    "model= to TrainState.create."
                )
        if slot.leaf.trainable and moments:
            yield slot, moments, layers


def optimizer_from_torch(
    model: Module, like: Any, module: Any, optimizer: Any, *, step: int | None = None
) -> Any:
    """The moments and step count of a `torch.optim` optimizer, as the state of its namesake in `fn.optim`.

    Hyperparameters do not move: make both optimizers with the same ones. For several optimizers, call it once
    for each, with the last result as `like`.

    Args:
        model: The funcnn model.
        like: A fresh state of the funcnn optimizer, such as `run.opt_state`, for its structure and placement.
        module: The PyTorch module, whose names pair the parameters.
        optimizer: The PyTorch optimizer. For a saved one, call its `load_state_dict` first.
        step: The number of updates so far, from which every schedule in `like` goes on. By default the most that
            a parameter has had. SGD and Muon do not record it, so it is needed if they have a scheduler.
    """
    kind = _kind(optimizer)
    home, ours = _find(model, like, module, optimizer)
    if step is None and kind in _UNCOUNTED and any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError(
            f"this {kind} has a scheduler, and does not count its steps. Pass step=, the number of updates so far: "
            "scheduler.last_epoch, times the updates in an epoch if the scheduler steps once an epoch."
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
            if counts[slot.name]:
                columns[buffer][slot.name] = _load(
                    _slot_of(buffer, slot), old, {layer: state[buffer] for layer, state in states.items()}
                )
    total = max(counts.values(), default=0) if step is None else step
    missed = [total - counts.get(name, 0) for name in _names(ours)] or total
    new = ours._replace(
        step=jnp.full_like(ours.step, total),
        moments={buffer: nest(column) for buffer, column in columns.items()},
        missed=ours.missed.at[:].set(np.asarray(missed, np.int32)),
    )

    def moved(path: KeyPath, node: Any) -> Any:
        if _is_ours(node):
            return new if path == home else node
        # Where optax's schedules and wrappers keep their position. Another optimizer's state is under another key.
        fork = next((mine for mine, other in zip(path, home, strict=False) if mine != other), None)
        is_count = path[-1] == GetAttrKey("count") and not isinstance(fork, DictKey)
        return jnp.full_like(node, total) if is_count else node

    return jax.tree.map_with_path(moved, like, is_leaf=_is_ours)


def _names(state: OptimizerState) -> list[str]:
    """The parameters, in the order of `state.missed`. There are none if the optimizer keeps no moments."""
    return flatten_named(next(iter(state.moments.values()), {}))[0]


def _load(slot: Slot, like: jax.Array, layers: dict[Shape, Any]) -> jax.Array:
    def fetch(layer: Shape, region: Region) -> np.ndarray:
        tensor = layers[layer] if slot.stack else next(iter(layers.values()))
        return tensor[region].detach().cpu().double().numpy()

    read = functools.partial(slot.read, fetch=fetch, dtype=like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, read)


def optimizer_to_torch(model: Module, opt_state: Any, module: Any, optimizer: Any) -> None:
    """Loads a funcnn optimizer's moments and step count into its namesake in `torch.optim`.

    Args:
        model: The funcnn model.
        opt_state: The state of its optimizer, such as `run.opt_state`. Of several, the one with the same
            parameters is taken.
        module: The PyTorch module, whose names pair the parameters.
        optimizer: The PyTorch optimizer, made with the same hyperparameters. Its state is replaced.
    """
    torch = require("torch", "moving optimizer state")
    kind = _kind(optimizer)
    _, ours = _find(model, opt_state, module, optimizer)
    order = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    position = {id(tensor): index for index, tensor in enumerate(order)}
    counts = dict(zip(_names(ours), np.asarray(ours.step - ours.missed).tolist(), strict=False))
    # Adagrad needs a state for frozen parameters too.
    states = optimizer.state_dict()["state"] if kind == "Adagrad" else {}
    for slot, moments, layers in _pairs(model, ours, module, optimizer):
        # Before its first step only Adagrad has a state for a parameter. SGD would dampen its gradient if it had.
        if not counts[slot.name] and kind != "Adagrad":
            continue
        for tensor in layers.values():
            counter = {} if kind in _UNCOUNTED else {"step": torch.tensor(float(counts[slot.name]))}
            states[position[id(tensor)]] = counter
        for buffer, moment in moments.items():
            own, stored = _slot_of(buffer, slot), np.asarray(moment)
            for layer, tensor in layers.items():
                value = own.logical(stored, layer[: len(own.stack)])
                states[position[id(tensor)]][buffer] = torch.tensor(np.array(value))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
