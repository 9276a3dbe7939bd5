"""What transformers' models do that a trace cannot: choose kernels, skip layers at random, and mask with NumPy."""

import linecache
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from funcnn.core import Buffer
from funcnn.interop.torch_import.context import Call, current, next_key
from funcnn.interop.torch_import.errors import refusal, user_frame
from funcnn.interop.torch_import.frozen import Constant
from funcnn.interop.torch_import.tensor import Traced, array_of, wrap


def _is_theirs(module: Any) -> bool:
    return any(base.__module__.startswith("transformers.") for base in type(module).__mro__)


def settings(module: torch.nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    """A module's settings without PyTorch's own checkpointing, whose job `fn.Remat` does."""
    if not _is_theirs(module) or not values.get("gradient_checkpointing"):
        return values
    return values | {"gradient_checkpointing": False, "_gradient_checkpointing_func": None}


def prepare(stand_in: torch.nn.Module) -> None:
    """Chooses the library's implementations that have fixed shapes. They compute the same values."""
    own = vars(stand_in)
    config = getattr(own.get("config"), "__dict__", {})
    if "_is_expert_parallel" in own:
        config["_experts_implementation_internal"] = "grouped_mm"
    if "layers_are_rescaled" in own:
        # RWKV halves its later weights in place for evaluation, against overflow in float16. Its norms undo that.
        is_halved = own["layers_are_rescaled"] and len(stand_in.blocks) > config["rescale_every"]
        config["rescale_every"] *= is_halved
        own["layers_are_rescaled"] = is_halved or not stand_in.training
    attention = config.get("_attn_implementation_internal") or ""
    if "flash" in attention or "flex" in attention:
        config["_attn_implementation_internal"] = "sdpa"
    for name in ("_mask_hidden_states", "_mask_input_features"):
        method = getattr(type(stand_in), name, None)
        if method is not None and "_compute_mask_indices" in method.__code__.co_names:
            namespace = method.__globals__ | {"_compute_mask_indices": _spans}
            own[name] = MethodType(
                FunctionType(method.__code__, namespace, name, method.__defaults__), stand_in
            )


def as_setting(stand_in: torch.nn.Module, leaf: Any) -> Traced | None:
    """A constant for a buffer that is a whole number from the configuration, such as a stride. Shapes depend on it."""
    if not isinstance(leaf, Buffer) or leaf.persistent or not isinstance(leaf.init, Constant):
        return None
    is_setting = leaf.shape == () and leaf.dtype.kind == "i" and _is_theirs(stand_in)
    return torch.tensor(leaf.init.values().item()) if is_setting else None


def is_recomputed(stand_in: torch.nn.Module, buffer: str) -> bool:
    """Whether each call sets the buffer afresh before it reads it, as rotary embeddings that scale do."""
    return buffer.endswith("inv_freq") and _is_theirs(stand_in)


def _spans(
    shape: tuple[int, int], mask_prob: float, mask_length: int, attention_mask: Any = None, min_masks: int = 0
) -> Traced:
    """SpecAugment's mask, with the library's distribution, drawn from the call's `rng`."""
    batch, length = shape
    if not 1 <= mask_length <= length:
        raise ValueError(f"expected a mask_length from 1 to the length {length}, got {mask_length}.")
    lengths = jnp.full(batch, length) if attention_mask is None else array_of(attention_mask).sum(-1)
    rounding, choosing = jax.random.split(next_key())
    spans = jnp.maximum(
        jnp.floor(mask_prob * lengths / mask_length + jax.random.uniform(rounding)), min_masks
    )
    places = lengths - (mask_length - 1)
    spans = jnp.clip(jnp.minimum(spans, length // mask_length), 0, jnp.maximum(places, 0))
    scores = jnp.where(jnp.arange(length) < places[:, None], jax.random.uniform(choosing, shape), 2.0)
    started = jnp.cumsum(scores.argsort().argsort() < spans[:, None], axis=1)
    return wrap(started > jnp.pad(started, ((0, 0), (mask_length, 0)))[:, :length])


def is_layer_drop(condition: Array) -> bool:
    """Whether this branch is the library's LayerDrop. If so the layer runs, and `skippable` undoes it."""
    frame = user_frame()
    if frame is None or not frame.f_globals.get("__name__", "").startswith("transformers."):
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    skips = "dropout_probability" in frame.f_locals and ("layerdrop" in line or "skip_the_layer" in line)
    call = current()
    if skips and condition is not call.skipped:
        call.skip = call.skipped = condition
    return skips


def draws_in_vain(frame: FrameType) -> bool:
    """Whether this is LayerDrop on Python's generator, in a call that skips no layer whatever it draws."""
    module: Any = frame.f_locals.get("self")
    if "dropout_probability" not in frame.f_code.co_varnames or not _is_theirs(module):
        return False
    return not module.training or getattr(module, "layerdrop", 1) == 0


def skippable(call: Call, part: Any, layer: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a layer. Where LayerDrop skips it, its input comes back and its buffers stay as they were."""
    skip, call.skip = call.skip, None
    assert skip is not None
    hidden = args[0] if args else kwargs["hidden_states"]
    before = array_of(hidden)
    places = [(each.stand_in._buffers, name) for each in part.walk() for name in each.buffers]
    buffers = [(table, name, table[name], array_of(table[name])) for table, name in places]
    result = layer(*args, **kwargs)
    for table, name, tensor, old in buffers:
        if table[name] is not tensor and table[name].shape == old.shape:
            table[name] = wrap(jnp.where(skip, old, array_of(table[name])))
        elif (new := array_of(tensor)) is not old:
            tensor.cell.write(jnp.where(skip, old, new))
    first = result[0] if isinstance(result, tuple) else result
    is_listed = part.blueprint is None or part.blueprint.name.rpartition(".")[2].isdigit()
    if not is_listed or not isinstance(first, torch.Tensor) or first.shape != hidden.shape:
        raise refusal(
            "this layer does not return what it takes, so LayerDrop cannot skip it.", "Set layerdrop=0."
        )
    chosen = wrap(jnp.where(skip, before, array_of(first)))
    return (chosen, *result[1:]) if isinstance(result, tuple) else chosen
