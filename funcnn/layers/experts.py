"""A mixture of experts: many feed-forward networks, of which each token uses a few."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import funcnn.functional as F
from funcnn.core import Module, Param, Wrapper
from funcnn.core.forms import Encoded
from funcnn.core.leaves import Initializer
from funcnn.core.module import bind, scope_of
from funcnn.core.node import altered, own_leaves, walk
from funcnn.core.paths import Layers, Path, listing
from funcnn.core.precision import autocast_dtype, floating
from funcnn.core.rewrite import rebuild
from funcnn.core.scope import Frame, Keys, Scope
from funcnn.core.slots import slots
from funcnn.core.split import splitting
from funcnn.functional.routing import check_top_k, top_routes
from funcnn.functional.routing_split import through_experts
from funcnn.init import fan_in_uniform
from funcnn.layers.activation import SiLU
from funcnn.layers.dropout import Dropout
from funcnn.layers.linear import Linear
from funcnn.layers.lora import Factor
from funcnn.ops.routing import Routes

__all__ = ["MixtureOfExperts", "with_router_logits"]

# True inside `with_router_logits`.
_recording = jax.make_user_context(False)


class Recorded(NamedTuple):
    """A router's output among a call's captured outputs, which `Scan` and `Remat` carry out of their bodies."""

    logits: Array


class Router(Module):
    """The logits of the experts. It is no `Linear`, so FP8 and LoRA leave the choices to full precision."""

    def __init__(self, weight: Param) -> None:
        self.weight = weight

    def forward(self, input: Array) -> Array:
        return F.linear(input, self.weight)


class Expert(Module):
    """`down(act_fn(gate(x)) * up(x))`, with the three layers under their `names`."""

    def __init__(self, names: tuple[str, ...], layers: Sequence[Linear], activation: Module) -> None:
        self.names = names
        for name, layer in zip(names, layers, strict=True):
            setattr(self, name, layer)
        self.act_fn = activation

    def forward(self, input: Array) -> Array:
        gate, up, down = (getattr(self, name) for name in self.names)
        return down(self.act_fn(gate(input)) * up(input))


class _RowByRow(Wrapper):
    """Dropout with a key for each row, so that a token's mask does not depend on which others chose its expert."""

    seeds: Array

    def forward(self, input: Array) -> Array:
        keys, dropout = jax.random.wrap_key_data(self.seeds, impl="threefry2x32"), self.module
        return jax.vmap(lambda key, row: dropout.with_rng(key)(row))(keys, input)


@dataclasses.dataclass(frozen=True)
class _Pure:
    """An expert as a function of its arrays. It runs when the program is lowered, so it keeps the call's modes."""

    block: Module
    training: bool
    autocast: Any

    def __call__(self, learned: Any, fixed: Any, rows: Array, seeds: Array | None) -> Array:
        def seeded(_: Module, module: Module) -> Module:
            return altered(_RowByRow(module), {"seeds": seeds}) if isinstance(module, Dropout) else module

        block = self.block if seeds is None else rebuild(self.block, seeded)
        frame = Frame(slots(self.block), learned | fixed)
        with autocast_dtype(self.autocast), splitting(None):
            output = bind(block, Scope(frame, Keys(None), self.training, autocast=self.autocast))(rows)
        if frame.effects.written:
            raise NotImplementedError(
                f"an expert runs on a few tokens at a time, so it cannot update {listing(frame.effects.written)}."
            )
        if frame.effects.captured:
            raise NotImplementedError(
                "an output cannot be captured inside an expert. Capture the layer around it."
            )
        return output


class Experts(Module):
    """`n` experts like `block`. As under a `Scan`, their arrays are stacked in `params` and apart in a state dict."""

    def __init__(self, block: Module, n: int) -> None:
        self.block = block
        self.n = n

    def _fn_segments(self, name: str) -> Path:
        return (Layers(self.n, id(vars(self)["block"]), routed=True),)

    def __len__(self) -> int:
        return self.n

    def forward(self, input: Array, routes: Routes) -> Array:
        scope, block = scope_of(self), vars(self)["block"]
        learned, fixed = {}, {}
        for slot in slots(block).values():
            value = scope.read(slot.leaf)
            if slot.is_param and slot.leaf.trainable:
                learned[slot.name] = value.dequantize() if isinstance(value, Encoded) else value
            else:
                fixed[slot.name] = value
        if self.training and any(_draws(module) for _, module in walk(block)):
            routes = routes._replace(
                seeds=jax.random.bits(self.next_rng(), (*routes.chosen.shape, 2), jnp.uint32)
            )
        narrow = scope.autocast if all(_follows_autocast(module) for _, module in walk(block)) else None
        return through_experts(
            _Pure(block, self.training, scope.autocast), input, routes, learned, fixed, narrow
        )


def _follows_autocast(module: Module) -> bool:
    """Whether the module's own arrays, if any, are read only in the dtype of an `autocast` around it."""
    return module._fn_mode.autocast is None and (type(module) in (Linear, Factor) or not own_leaves(module))


def _draws(module: Module) -> bool:
    return isinstance(module, Dropout) and 0 < module.p < 1 and not module._fn_mode.pinned


class MixtureOfExperts(Module):
    """Sends each token of `(..., hidden_size)` to its `top_k` most probable experts, and adds up their outputs.

    No token is dropped, however uneven the choices are. The keys are those of Mixtral's and Qwen3-MoE's
    checkpoints: `gate.weight`, and `experts.0.gate_proj.weight` and so on. In `params` the experts are stacked, so
    `experts.gate_proj.weight` is `(num_experts, intermediate_size, hidden_size)`.

    Args:
        hidden_size: The size of the last dimension of the input and of the output.
        intermediate_size: The width inside an expert, which is `down(activation(gate(x)) * up(x))`.
        num_experts: How many experts there are.
        top_k: How many of them each token uses.
        activation: A module; `SiLU()` by default.
        normalize: Whether the probabilities of a token's experts are scaled to a sum of 1.
        jitter: In training, each input value is multiplied by a random number within this distance of 1.
        names: The keys of an expert's gate, up and down layers. Mixtral's are `("w1", "w3", "w2")`.
        init: The initialiser of all weights. By default it is `Linear`'s.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: Module | None = None,
        normalize: bool = True,
        jitter: float = 0.0,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
        init: Initializer | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        check_top_k(top_k, operator.index(num_experts))
        if not 0 <= jitter <= 1:
            raise ValueError(f"expected a jitter from 0 to 1, got {jitter!r}.")
        if not isinstance(activation, Module | None):
            raise TypeError(f"expected a module as the activation, such as fn.GELU(), got {activation!r}.")
        free = {name for name in names if isinstance(name, str) and name.isidentifier()} - {"names", "act_fn"}
        if isinstance(names, str) or len(names) != 3 or len(free.difference(dir(Expert))) != 3:
            raise ValueError(
                f"expected three different names for the gate, up and down layers, got {names!r}."
            )
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.top_k = operator.index(num_experts), operator.index(top_k)
        self.normalize, self.jitter = normalize, jitter

        def projection(inputs: int, outputs: int) -> Linear:
            layer = Linear(inputs, outputs, bias=False, dtype=dtype)
            return layer if init is None else layer.with_(weight=layer.weight.with_(init=init))

        widening = hidden_size, intermediate_size
        layers = projection(*widening), projection(*widening), projection(*widening[::-1])
        self.gate = Router(Param((num_experts, hidden_size), init or fan_in_uniform(hidden_size), dtype))
        expert = Expert(tuple(names), layers, SiLU() if activation is None else activation)
        self.experts = Experts(expert, self.num_experts)

    def forward(self, input: Array) -> Array:
        x = floating(input)
        if x.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"expected {self.hidden_size} features in the last dimension, got shape {x.shape}."
            )
        if self.training and self.jitter:
            noise = jax.random.uniform(
                self.next_rng(), x.shape, jnp.float32, 1 - self.jitter, 1 + self.jitter
            )
            x = (x * noise).astype(x.dtype)
        logits = self.gate(x)
        if _recording.value:
            scope = scope_of(self)
            scope.capture(scope.path, Recorded(logits))
        return self.experts(x, top_routes(logits, self.top_k, self.normalize))


def with_router_logits(module: Module, /, *args: Any, **kwargs: Any) -> tuple[Any, list[Array]]:
    """Calls a module. Returns its output, and the `(..., num_experts)` logits of each `MixtureOfExperts` that ran.

    Use it inside a loss function or a `forward`, or as the `method` of `apply`. `F.load_balancing_loss` takes the list.
    """
    if not isinstance(module, Module):
        raise TypeError(f"expected a module and then its arguments, got {type(module).__name__} first.")
    captured = scope_of(module).frame.effects.captured
    start = len(captured)
    with _recording(True):
        output = module(*args, **kwargs)
    logits = [value.logits for _, value in captured[start:] if isinstance(value, Recorded)]
    if not _recording.value:
        captured[start:] = [item for item in captured[start:] if not isinstance(item[1], Recorded)]
    return output, logits
