"""What one `apply` call knows: its arrays, its random keys, and what it has written so far."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from funcnn.core.leaves import Leaf
from funcnn.core.node import Mode, Node
from funcnn.core.paths import Path, flatten, fold_hash, listing, path_hashes, stack_of, suggestion
from funcnn.core.slots import Slot, slots
from funcnn.core.tracing import carried_out, check_visible, only_derivatives_since

_INSIDE = "under a JAX transform (lax.scan, lax.cond, vmap, jit or the like) inside forward"


class Effects(NamedTuple):
    """Buffer values by name, and captured outputs with their paths."""

    written: dict[str, Array]
    captured: list[tuple[Path, Any]]


@dataclass
class Frame:
    """The arrays of one call, or of one `Remat` or `Scan` body within it.

    `leftovers`, which a call's frames share, is what imported modules have left in their attributes.
    """

    slots: Mapping[int, Slot]
    values: dict[str, Any]
    trace: Any = field(default_factory=get_opaque_trace_state)
    effects: Effects = field(default_factory=lambda: Effects({}, []))
    leftovers: dict[Any, Any] = field(default_factory=dict)


@dataclass
class Keys:
    """A root key, the trace in which it may be used, and how often each path has drawn from it."""

    root: Array | None
    trace: Any = field(default_factory=get_opaque_trace_state)
    counts: Counter[Path] = field(default_factory=Counter)


@dataclass(frozen=True)
class Scope:
    """A bound module's view of its call. `layer` holds the traced index of each `Scan` around it."""

    frame: Frame
    keys: Keys
    training: bool
    path: Path = ()
    layer: tuple[Array, ...] = ()
    autocast: Any = None

    def enter(self, segments: Path, mode: Mode) -> "Scope":
        """The scope of a child."""
        autocast = self.autocast if mode.autocast is None else mode.autocast
        training = self.training and not mode.pinned
        return Scope(self.frame, self.keys, training, self.path + segments, self.layer, autocast)

    def slot(self, leaf: Leaf) -> Slot:
        if id(leaf) not in self.frame.slots:
            raise RuntimeError("this Param or Buffer is not part of the model. Declare it in __init__.")
        return self.frame.slots[id(leaf)]

    def current(self, slot: Slot) -> Any:
        """A slot's stored leaf, with this call's writes."""
        if slot.name not in self.frame.values:
            raise ValueError(f"the buffer {slot.name!r} is needed. Pass state=, from model.init_state().")
        if slot.is_param or slot.leaf.merge is not None:
            return self.frame.values[slot.name]
        return self.frame.effects.written.get(slot.name, self.frame.values[slot.name])

    def read(self, leaf: Leaf) -> Any:
        """This layer's stored leaf. A frozen one passes no gradient."""
        self._check_layer()
        slot = self.slot(leaf)
        value = self.current(slot)
        return jax.lax.stop_gradient(value) if slot.is_param and not leaf.trainable else value

    def write(self, slot: Slot, value: Array) -> None:
        written = self.frame.effects.written
        if slot.leaf.merge is not None and slot.name in written:
            value = slot.leaf.merge(written[slot.name], value)
        if (value := carried_out(value, self.frame.trace)) is None:
            check_visible()
            raise RuntimeError(
                f"the buffer {slot.name!r} was written {_INSIDE}, so the update would be lost. Use fn.Scan, "
                "fn.Remat or a Python loop, or return the value from the transform and write it outside. For "
                "the gradient at each row of a batch, take jax.grad of the sum of the outputs."
            )
        written[slot.name] = value

    def capture(self, path: Path, output: Any) -> None:
        if self.frame.trace != get_opaque_trace_state():
            raise RuntimeError(f"an output cannot be captured {_INSIDE}. Capture the module around it.")
        self.frame.effects.captured.append((path, output))

    def next_key(self) -> Array:
        self._check_layer()
        if self.keys.root is None:
            raise ValueError(
                "a random key is needed. Pass rng= to apply, or for a step to TrainState.create, such as "
                "jax.random.key(0)."
            )
        if not only_derivatives_since(self.keys.trace):
            check_visible()
            raise RuntimeError(
                f"a random key was drawn {_INSIDE}, where every iteration would get the same one. Split "
                "self.next_rng() outside the transform, and call child.with_rng(key)(x) inside it."
            )
        hashes = path_hashes(self.path, self.keys.counts[self.path])
        self.keys.counts[self.path] += 1
        return fold_hash(self.keys.root, jnp.asarray(hashes)[self.layer] if self.layer else hashes)

    def _check_layer(self) -> None:
        if len(self.layer) != len(stack_of(self.path)):
            raise RuntimeError("the block of a Scan has no arrays of its own. Call the Scan itself.")

    def fork(self) -> Callable[..., "Scope"]:
        """Call before a transform. Inside it, the result makes a scope whose effects `absorb` takes back."""
        may_draw = only_derivatives_since(self.keys.trace)
        written = self.frame.effects.written
        visible = {s.name: self.current(s) for s in self.frame.slots.values() if s.name in written}

        def inside(values: Mapping[str, Any] | None = None, layer: tuple[Array, ...] = ()) -> Scope:
            frame = Frame(self.frame.slots, {**self.frame.values, **visible, **(values or {})})
            frame.leftovers = self.frame.leftovers
            keys = replace(self.keys, trace=frame.trace if may_draw else None)
            return replace(self, frame=frame, keys=keys, layer=self.layer + layer)

        return inside

    def absorb(self, effects: Effects) -> None:
        for slot in self.frame.slots.values():
            if slot.name in effects.written:
                self.write(slot, effects.written[slot.name])
        for path, output in effects.captured:
            self.capture(path, output)


def checked_leaves(model: Node, tree: Any, label: str) -> dict[str, Any]:
    """Checks `params` or `state`, as `label` says, against the model, and returns its leaves by name."""
    if not isinstance(tree, Mapping):
        source = "model.init(key)" if label == "params" else "model.init_state()"
        visits = " To apply a function to modules, as PyTorch's apply does, use fn.replace."
        raise TypeError(
            f"{label} must be the dict that {source} returns, got {type(tree).__name__}."
            + (visits if inspect.isroutine(tree) else "")
        )
    values = flatten(tree)
    wanted = {slot.name: slot for slot in slots(model).values() if slot.is_param == (label == "params")}
    if values.keys() != wanted.keys():
        missing = [name for name in wanted if name not in values]
        extra = [name for name in values if name not in wanted]
        raise ValueError(
            f"{label} does not fit this {type(model).__name__}."
            + (f" Missing: {listing(missing)}." if missing else "")
            + (f" Unexpected: {listing(extra)}.{suggestion(extra[0], missing)}" if extra else "")
            + (
                " After changing a model, model.init(key, reuse=params) and model.init_state() make its trees."
                if values or label == "params"
                else " model.init_state() makes it, and a run takes it in TrainState.create(..., state=state)."
            )
        )
    for name, value in values.items():
        wanted[name].check(value, label)
    return values


def gather(model: Node, tree: Any, label: str) -> dict[str, Any]:
    """`checked_leaves`, with NumPy arrays copied into JAX's."""
    values = checked_leaves(model, tree, label)
    return {
        name: jnp.asarray(v.copy()) if isinstance(v, np.ndarray | np.generic) else v
        for name, v in values.items()
    }
