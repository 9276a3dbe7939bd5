"""From a PyTorch module to a funcnn model, and from its tensors to `params` and `state`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.sharding import Sharding
from jax.typing import DTypeLike

from funcnn import init
from funcnn.core import Buffer, Module, Param
from funcnn.core.containers import Container
from funcnn.core.leaves import Leaf
from funcnn.core.node import Mode, altered, children, own_leaves, seal
from funcnn.core.paths import Tree, nest
from funcnn.core.slots import Placer, check_placer, slots
from funcnn.interop.torch_import import hugging_face, modes
from funcnn.interop.torch_import.dtypes import exact_dtype, jax_dtype, narrowed, to_numpy
from funcnn.interop.torch_import.errors import TracingError
from funcnn.interop.torch_import.frozen import Constant, Freezer
from funcnn.interop.torch_import.layers import counterpart
from funcnn.interop.torch_import.module import Blueprint, Imported

# What `torch.nn.Module.__init__` sets, and which of those a call needs.
_BOOKKEEPING = {*vars(torch.nn.Module()), "_compiled_call_impl"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
)


def model_of(module: torch.nn.Module) -> Module:
    """The funcnn model for a PyTorch module. Its parameters may be on the meta device."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, got {type(module).__name__}.")
    root = _unwrapped(module)
    return _Converter(root).convert(root, "")[0]


def arrays_of(
    module: torch.nn.Module, model: Module, sharding: Placer | Sharding | None, dtype: DTypeLike | None
) -> tuple[Tree, Tree]:
    """Copies of the module's tensors, as the `params` and `state` of `model`."""
    check_placer(model, sharding)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {jnp.dtype(dtype)}.")
    params: Tree = {}
    state: Tree = {}
    for slot in slots(model).values():
        owner = _unwrapped(module)
        *path, name = slot.name.split(".")
        for part in path:
            owner = _unwrapped(owner._modules[part])
        tensor, placement = (owner._parameters | owner._buffers)[name], slot.sharding(sharding)
        if tensor.is_meta:
            value: Any = jax.ShapeDtypeStruct(slot.shape, slot.dtype(dtype), sharding=placement)
        else:
            value = jax.device_put(
                narrowed(to_numpy(tensor)).astype(slot.dtype(dtype), copy=False), placement
            )
        (params if slot.is_param else state)[slot.name] = value
    return nest(params), nest(state)


def _unwrapped(module: Any) -> Any:
    """The module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module


@dataclass(frozen=True)
class _NoValues:
    """The initialiser of a buffer that was on the meta device."""

    def __call__(self, rng: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        raise ValueError(
            "this buffer was imported from the meta device, so it has no initial values. Load it."
        )


class _Converter:
    """Converts each module and tensor once, so that ties stay."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.freezer = Freezer(root)
        self.training = root.training
        self.held, self.rehearsed = modes.rehearse(root)
        self.modules: dict[int, tuple[Module, Blueprint]] = {}
        self.leaves: dict[int, Leaf] = {}

    def convert(self, module: torch.nn.Module, name: str) -> tuple[Module, Blueprint]:
        module = _unwrapped(module)
        if id(module) not in self.modules:
            _check(module, name or type(module).__name__)
            self.modules[id(module)] = self._convert(module, name)
        return self.modules[id(module)]

    def _convert(self, module: torch.nn.Module, name: str) -> tuple[Module, Blueprint]:
        pairs = {
            key: (None, None) if child is None else self.convert(child, f"{name}.{key}" if name else key)
            for key, child in module._modules.items()
        }
        members = {key: child for key, (child, _) in pairs.items()}
        flag = self._flag(module)
        pinned = all(self._flag(each) is False for each in module.modules())
        settings = _settings(self.rehearsed.get(id(module), module))
        blueprint = Blueprint(
            cls=type(module),
            settings=tuple((key, self.freezer.freeze(value)) for key, value in settings.items()),
            parameters=tuple((key, tensor is not None) for key, tensor in module._parameters.items()),
            buffers=tuple((key, tensor is not None) for key, tensor in module._buffers.items()),
            children=tuple((key, child) for key, (_, child) in pairs.items()),
            training=None if pinned else flag,
            name=name,
            switched=module.training if modes.overrides_train(module) else None,
        )
        tensors = {key: t for key, t in (module._parameters | module._buffers).items() if t is not None}
        # Blocks that share a list, or refer to each other, must run in one call.
        entangled = not name and type(module) is torch.nn.Sequential and self._is_entangled()
        layer = None if entangled else _layer(module, members, tensors, blueprint)
        declared = dict(own_leaves(layer)) if layer is not None else {}
        leaves = {key: self._leaf(module, key, tensor, declared.get(key)) for key, tensor in tensors.items()}
        result = Imported(blueprint, leaves | members) if layer is None else altered(layer, leaves | members)
        seal(result)
        return altered(result, {"_fn_mode": Mode(pinned=True)}) if pinned else result, blueprint

    def _is_entangled(self) -> bool:
        return self.freezer.has_links and any(isinstance(each, Imported) for each, _ in self.modules.values())

    def _flag(self, module: torch.nn.Module) -> bool | None:
        """The mode that a module keeps: its own if that is not the root's, or the one that `train()` leaves."""
        if module.training != self.training:
            return module.training
        return False if id(module) in self.held else None

    def _leaf(self, module: torch.nn.Module, key: str, tensor: torch.Tensor, declared: Leaf | None) -> Leaf:
        if id(tensor) not in self.leaves:
            # With 64 bits declared, an export widens the narrow array again.
            counts = declared is not None and declared.dtype.kind == "i"
            dtype = jax_dtype(tensor.dtype) if counts else exact_dtype(tensor.dtype)
            if key in module._parameters:
                draw = _initialiser(key, tensor) if declared is None else declared.init
                leaf: Leaf = Param(tensor.shape, draw, dtype, trainable=tensor.requires_grad)
            else:
                persistent = key not in module._non_persistent_buffers_set
                values = _NoValues() if tensor.is_meta else Constant.of(to_numpy(tensor))
                leaf = Buffer(tensor.shape, values if declared is None else declared.init, dtype, persistent)
            self.leaves[id(tensor)] = leaf
        return self.leaves[id(tensor)]


def _check(module: torch.nn.Module, name: str) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TracingError(f"{name}: a TorchScript module has no Python forward. Import the original module.")
    if module._backward_hooks or module._backward_pre_hooks:
        raise TracingError(
            f"{name}: JAX would not run this module's backward hook. Remove it, or change the gradient in a "
            "torch.autograd.Function."
        )
    for key, tensor in (module._parameters | module._buffers).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise TracingError(
                f"{name}.{key}: a lazy module has no shapes yet. Call it once, then import it."
            )
        if tensor is not None and tensor._backward_hooks:
            raise TracingError(
                f"{name}.{key}: JAX would not run the hook on this parameter's gradient. Remove it, and change "
                "the gradient in the optimizer."
            )
        if tensor is not None and (tensor.is_quantized or tensor.layout != torch.strided):
            raise TracingError(f"{name}.{key}: expected a dense tensor, got a quantized or sparse one.")


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    settings = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
    hooks = {key: vars(module)[key] for key in (*_HOOKS, *_HOOK_OPTIONS) if vars(module)[key]}
    return hugging_face.settings(module, settings | hooks)


def _layer(module: Any, members: dict[str, Any], tensors: dict[str, Any], blueprint: Blueprint) -> Any:
    """funcnn's own layer for `module`, if it would compute the same."""
    settings = dict(blueprint.settings)
    if any(key in settings for key in (*_HOOKS, "forward")):
        return None
    layer = counterpart(module, members)
    if layer is None or (blueprint.training is not None and _depends_on_mode(module)):
        return None
    shapes = {key: leaf.shape for key, leaf in own_leaves(layer)}
    if shapes != {key: tuple(tensor.shape) for key, tensor in tensors.items()}:
        return None
    inner = dict(children(layer))
    if inner.keys() != {key for key, child in members.items() if child is not None}:
        return None
    # A layer may read its children's parameters, which only its own kind of child is sure to have.
    alike = isinstance(layer, Container) or all(type(members[key]) is type(inner[key]) for key in inner)
    return layer if alike else None


def _depends_on_mode(module: torch.nn.Module) -> bool:
    kinds = ("dropout", "batchnorm", "instancenorm", "rnn")
    attends = isinstance(module, torch.nn.MultiheadAttention | torch.nn.RReLU)
    return attends or type(module).__module__.rpartition(".")[2] in kinds


def _initialiser(key: str, tensor: torch.Tensor) -> Any:
    """What `model.init` draws for a parameter that no layer of funcnn's declares."""
    if "bias" in key or not tensor.is_floating_point():
        return init.zeros
    return init.ones if tensor.ndim == 1 else init.normal(0.0, 0.02)
