"""Keeping the old values unless a condition holds."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from funcnn.ops.dispatch import kernel

Update = Callable[[list[Array]], list[Array]]


@kernel
def updated_if(condition: Array, old: list[Array], inputs: list[Array], *, update: Update) -> list[Array]:
    """`update(inputs)` if the scalar `condition` holds, and otherwise `old`."""
    return [jnp.where(condition, new, kept) for new, kept in zip(update(inputs), old, strict=True)]
