"""Telling an optimizer that reads shapes how a model stores its weights.

An array does not say whether it is one weight or a stack of them. optax's wrappers pass no extra argument to `init`,
so the answer travels in a context.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import optax
from jax.sharding import Sharding

from funcnn.core import Module
from funcnn.core.forms import Layout, Shape
from funcnn.core.paths import listing
from funcnn.core.placement import mesh_of
from funcnn.core.slots import Placer, Slot, check_placer, slots

_told = jax.make_user_context(None)


@dataclass(frozen=True)
class Form:
    """How one leaf holds its weights.

    Attributes:
        shape: The shape of one weight, as a state dict has it.
        stack: The leading dimensions that `Scan` and experts add.
        layout: How each weight is padded or folded.
        place: The leaf's sharding, if that is known.
        apart: Leaves of equal forms may be computed as one batch. A name here prevents that.
    """

    shape: Shape
    stack: Shape = ()
    layout: Layout | None = None
    place: Sharding | None = None
    apart: str = ""

    @classmethod
    def of(cls, slot: Slot, place: Sharding | None = None) -> "Form":
        return cls(slot.leaf.shape, slot.stack, slot.leaf.layout, place)

    @property
    def stored(self) -> Shape:
        """The leaf's shape."""
        return self.stack + (self.shape if self.layout is None else self.layout.shape(self.shape))

    def axes(self, *dimensions: int) -> tuple[int, ...]:
        """The leaf's dimensions that hold these of a weight."""
        logical = [dimension % len(self.shape) for dimension in dimensions]
        laid_out = logical if self.layout is None else [a for d in logical for a in self.layout.axes(d)]
        return tuple(len(self.stack) + axis for axis in laid_out)


def stored_as(forms: Mapping[str, Form] | None) -> AbstractContextManager[Any]:
    """The context in which optimizers take the leaves of these names to have these forms."""
    # A frozenset keeps its hash, which every jitted function asks for.
    return _told(None if forms is None else frozenset(forms.items()))


def forms_of(names: Iterable[str], leaves: Iterable[Any], *, certain: bool = False) -> list[Form | None]:
    """The form of each leaf that is not None.

    Without a context each is taken for one plain weight. With `certain`, one that may be something else raises.
    """
    pairs = list(zip(names, leaves, strict=True))
    if _told.value is None:
        for name, leaf in pairs if certain else ():
            if leaf is not None and (doubt := _doubt(name, leaf)):
                raise ValueError(
                    f"{name}: this optimizer's step depends on each weight's shape, and an array of shape "
                    f"{leaf.shape} {doubt}. Outside train_step, use fn.optim.for_model(opt, model). For arrays "
                    "that are each one plain weight, the model may be None."
                )
        return [None if leaf is None else Form(_shape(leaf)) for _, leaf in pairs]
    known = dict(_told.value)
    return [None if leaf is None else _looked_up(known, name, _shape(leaf)) for name, leaf in pairs]


def _shape(leaf: Any) -> Shape:
    """That of an array, an encoded array or a number."""
    return tuple(getattr(leaf, "shape", ()))


def _doubt(name: str, leaf: Any) -> str | None:
    if len(_shape(leaf)) > (1 if name.endswith("bias") else 2):
        return "may hold the layers of a Scan, experts, or a fused projection"
    if _shape(leaf) and not mesh_of(jax.tree.leaves(leaf)[0]).empty:
        return "on a mesh may be padded by parallelize"
    return None


def _looked_up(known: Mapping[str, Form], name: str, shape: Shape) -> Form:
    if not known:
        return Form(shape)
    if name not in known:
        raise ValueError(f"{name}: the optimizer's model has no such parameter, only {listing(known)}.")
    if known[name].stored != shape:
        raise ValueError(f"{name}: the optimizer's model stores shape {known[name].stored}, got {shape}.")
    return known[name]


def is_optimizer(opt: Any) -> bool:
    """Whether `opt` has optax's interface."""
    return hasattr(opt, "init") and hasattr(opt, "update") and not isinstance(opt, Module)


def telling(opt: optax.GradientTransformation, forms: Mapping[str, Form]) -> optax.GradientTransformation:
    """`opt`, which runs under `stored_as(forms)`. With no forms, every leaf is one plain weight."""

    def init(params: Any) -> Any:
        with stored_as(forms):
            return opt.init(params)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        with stored_as(forms):
            return optax.with_extra_args_support(opt).update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def for_model(
    opt: optax.GradientTransformation, model: Module | None, sharding: Placer | Sharding | None = None
) -> optax.GradientTransformation:
    """`opt` for a loop of your own, such that `muon` and `adafactor` know stacked, fused and padded weights.

    `train_step` does this by itself.

    Args:
        opt: Any optax optimizer, such as a chain with one of the two in it.
        model: The model whose `params` it gets, or None if each array is one plain weight.
        sharding: The `Plan` that placed them. With it, Muon deals whole matrices out to the devices.
    """
    if not is_optimizer(opt):
        raise TypeError(f"expected for_model(opt, model), got a {type(opt).__name__} as the optimizer.")
    if model is None:
        if sharding is not None:
            raise ValueError("sharding= places a model's parameters, so it needs the model.")
        return telling(opt, {})
    params = [slot for slot in slots(model).values() if slot.is_param]
    check_placer(model, sharding)
    places = [None if sharding is None else slot.sharding(sharding) for slot in params]
    return telling(opt, {slot.name: Form.of(slot, at) for slot, at in zip(params, places, strict=True)})
