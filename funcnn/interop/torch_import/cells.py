"""Mutable memory over immutable values: what lets a tensor be changed in place, and through its views.

A value is a real tensor when it depends on no array, and a JAX array otherwise.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from funcnn.interop.torch_import.dtypes import to_array
from funcnn.interop.torch_import.errors import refusal


@dataclass
class Journal:
    """The cells and views that a stretch of code made and that still live, and what it overwrote in others."""

    # In the order of their making, so that every process traces the same program.
    made: "weakref.WeakKeyDictionary[Any, None]" = field(default_factory=weakref.WeakKeyDictionary)
    before: "dict[Cell, Any]" = field(default_factory=dict)

    def undo(self) -> None:
        for cell, value in self.before.items():
            cell.value, cell.version = value, cell.version + 1


_journals: ContextVar[tuple[Journal, ...]] = ContextVar("journals", default=())


@contextlib.contextmanager
def journal() -> Iterator[Journal]:
    """Records the effects of PyTorch code, so that they can cross the edge of a JAX transform."""
    record = Journal()
    token = _journals.set((*_journals.get(), record))
    try:
        yield record
    finally:
        _journals.reset(token)


class Cell:
    """The memory of one tensor and its views.

    Attributes:
        value: The value, or a function that reads it from the call's parameters or buffers.
        strides: How PyTorch would lay it out.
        from_input: Whether it depends on the call's arguments.
        locked: What the tensor is, if it cannot be written.
        uniform: Whether it is one draw from [0, 1).
        idle: Its tensors that need no gradient so far.
        watcher: A function to call when it or one of its views is read.
    """

    def __init__(self, value: Any, strides: tuple[int, ...], from_input: bool, locked: str = "") -> None:
        self.value, self.strides, self.from_input, self.locked = value, strides, from_input, locked
        self.version = 0
        self.uniform = False
        self.idle: list[weakref.ref[torch.Tensor]] = []
        self.watcher: Callable[[], None] | None = None
        for record in _journals.get():
            record.made[self] = None

    @property
    def root(self) -> "Cell":
        return self

    def read(self) -> Any:
        if self.watcher is not None:
            self.watcher()
        return self.value() if callable(self.value) else self.value

    def write(self, value: Any) -> None:
        if self.locked:
            raise refusal(
                f"forward changes {self.locked} in place, and the change would be lost.",
                "Compute a new tensor, or make this one a buffer with register_buffer.",
            )
        for record in _journals.get():
            if self not in record.made:
                record.before.setdefault(self, self.value)
        self.value, self.version, self.uniform = value, self.version + 1, False


class View:
    """A tensor that shares the memory of `parent`.

    `select` takes the parent's value to this one. `put(whole, part)`, if given, is a quicker way back than a
    scatter. No gradient passes a `detached` view to its parent. What is written to one has a gradient all the same,
    so its `history` keeps that.
    """

    def __init__(
        self,
        parent: "Cell | View",
        select: Callable[[Any], Any],
        value: Any,
        put: Callable[[Array, Array], Array] | None = None,
        detached: bool = False,
    ) -> None:
        self.parent, self.select, self.put = parent, select, put
        self.history = Cell(lambda: without_gradient(select(parent.read())), (), False) if detached else None
        self.root: Cell = parent.root
        self.cached = None if callable(self.root.value) else (self.root.version, value)
        for record in _journals.get():
            record.made[self] = None

    def read(self) -> Any:
        if self.cached is not None and self.cached[0] == self.root.version and self.root.watcher is None:
            return self.cached[1]
        value = self.select(self.parent.read())
        if self.history is None:
            return value
        if callable(self.history.value):
            return without_gradient(value)
        return with_gradient_of(self.history.read(), to_array(value))

    def write(self, value: Any) -> None:
        whole = self.parent.read()
        if isinstance(whole, torch.Tensor) and isinstance(value, torch.Tensor):
            whole = whole.clone()
            self.select(whole).copy_(value)
            self.parent.write(whole)
            return
        whole = to_array(whole)
        part = to_array(value)
        wide = whole.dtype != part.dtype and whole.dtype.kind == "i"  # See `integers`.
        with jax.enable_x64(wide or whole.dtype == "int64" or jax.enable_x64.value):
            whole, part = (whole.astype("int64"), part.astype("int64")) if wide else (whole, part)
            changed = (self.put or self._scatter)(whole, part)
        self.parent.write(changed if self.history is None else with_gradient_of(whole, changed))
        if self.history is not None and jnp.issubdtype(part.dtype, jnp.inexact):
            self.history.write(part)

    def _scatter(self, whole: Array, part: Array) -> Array:
        positions = self.select(jnp.arange(whole.size).reshape(whole.shape))
        return whole.ravel().at[positions].set(part).reshape(whole.shape)


def without_gradient(value: Any) -> Any:
    differentiable = isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.inexact)
    return jax.lax.stop_gradient(value) if differentiable else value


@jax.custom_jvp
def with_gradient_of(old: Array, new: Array) -> Array:
    """`new`, where autograd still sees `old`: it does not record a write under `no_grad` or through `detach`."""
    return new


@with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: Any, tangents: Any) -> Any:
    return with_gradient_of(*primals), tangents[0]
