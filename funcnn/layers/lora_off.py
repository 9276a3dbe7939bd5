"""Computing the base model with an adapted model's parameters."""

from typing import Any, TypeVar

from jax import Array

from funcnn.core import Module
from funcnn.core.node import altered, walk_leaves
from funcnn.core.paths import listing
from funcnn.core.rewrite import rebuild
from funcnn.core.slots import slots
from funcnn.layers.lora import LoRA, adapters_of

__all__ = ["disable_lora"]

M = TypeVar("M", bound=Module)


class DisabledLoRA(LoRA):
    """An adapter with an `alpha` of 0, whose factors are not read."""

    def forward(self, input: Array) -> Array:
        return self.module(input)

    def _projection(self, x: Array) -> tuple[Any, Any] | None:
        return self.module._projection(x)

    @property
    def weight(self) -> Any:
        return self.module.weight


def disable_lora(model: M) -> M:
    """A model with the same trees that skips its adapters, and so computes the base model.

    It also takes the bound model inside a loss, where it is the reference of DPO or of a KL penalty. No gradient
    comes from it.

    Raises:
        ValueError: The model has no adapters, or other parameters train too, so that `params` loses the base.
    """
    adapters = adapters_of(model).values()
    if not adapters:
        raise ValueError(
            f"this {type(model).__name__} has no adapters. Pass the model that fn.lora returned."
        )
    factors = {
        id(leaf) for one in adapters for part in (one.lora_A, one.lora_B) for _, leaf in walk_leaves(part)
    }
    table = slots(model).items()
    if moving := [
        slot.name for key, slot in table if slot.is_param and slot.leaf.trainable and key not in factors
    ]:
        raise ValueError(
            f"{listing(moving, 3)} train beside the adapters, so without those this is not the base model. "
            "Freeze them with fn.freeze, or run the base model on a copy of its parameters."
        )
    return rebuild(
        model,
        lambda _, layer: altered(layer, {"alpha": 0.0}, DisabledLoRA) if isinstance(layer, LoRA) else layer,
    )
