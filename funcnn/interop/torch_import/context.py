"""What the PyTorch code of one call shares: its scope, its checks, and who decides its branches."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from funcnn.core.scope import Scope
from funcnn.interop.torch_import.cells import Cell
from funcnn.interop.torch_import.errors import refusal


@dataclass
class Call:
    """One entry from JAX into PyTorch code. It lasts no longer than that entry, so no trace depends on it.

    Attributes:
        scope: That of the module which is running.
        valid: Whether every check that could not be made while tracing holds.
        must_show: Whether one of those checks is of more than an index.
        decisions: The answers to the branches on traced values, if a module around can run again.
        skip: Whether LayerDrop skips the layer that is called next.
        skipped: The last such condition, which the code may ask about again.
        unread: Weak references to what custom Functions have made, which may still lack their gradients.
        seeds: The seeds that PyTorch's own generator had at the call's draws.
    """

    scope: Scope | None
    valid: Cell = field(default_factory=lambda: Cell(True, (), False))
    must_show: bool = False
    decisions: Any = None
    skip: Array | None = None
    skipped: Array | None = None
    unread: list[Any] = field(default_factory=list)
    seeds: set[int] = field(default_factory=set)

    def require(self, condition: Any, of_index: bool = False) -> None:
        """Where PyTorch would raise unless `condition` holds, the call's outputs are NaN."""
        self.must_show |= not of_index
        self.valid.write(jnp.logical_and(self.valid.read(), condition))


active: ContextVar[Call | None] = ContextVar("call", default=None)


def current() -> Call:
    call = active.get()
    if call is None:
        raise refusal("this tensor belongs to a call that has ended.", "Return it, or use fn.capture.")
    return call


def has_key() -> bool:
    scope = current().scope
    return scope is not None and scope.keys.root is not None


def next_key() -> Array:
    """A fresh key from the call's `rng`, for the rule of a random operator."""
    scope = current().scope
    if scope is None:
        raise refusal("a custom backward draws random numbers.", "Draw them in forward, and save them.")
    current().seeds.add(torch.initial_seed())
    return scope.next_key()
