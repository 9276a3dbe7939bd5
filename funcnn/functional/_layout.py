"""Whether the images of the program being traced lie in memory with their channels last.

On a CPU, convolutions work channels last. XLA cancels the transposes between two of them inside a kernel, but stores
a channels-first value channels first. So the layers between them must work channels last too. Without a
convolution before them, the same transposes would double their time. So convolutions leave a note for the rest of their
trace. It decides only the order of axes in which a result is computed, and other platforms assign layouts themselves.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from funcnn.functional._fusion import marked

_Function = TypeVar("_Function", bound=Callable[..., Array])

_note = threading.local()


def note_convolution(y: Array) -> None:
    """Records that a convolution has made `y` in the current trace."""
    if isinstance(y, jax.core.Tracer):
        if not prefers_channels_last():
            _note.trace, _note.shapes = get_opaque_trace_state(), set()
        note_image(y)


def prefers_channels_last() -> bool:
    """Whether a convolution came earlier in the current trace."""
    return get_opaque_trace_state() == getattr(_note, "trace", None)


def note_image(y: Array) -> Array:
    """`y`, of shape `(N, C, ...)`. After a convolution, arrays of that shape count as images from now on."""
    if y.ndim > 2 and prefers_channels_last():
        _note.shapes.add(y.shape)
    return y


def is_image(x: Any) -> bool:
    """Whether `x` is likely to lie channels last. Tokens that follow a convolution do not."""
    return isinstance(x, jax.core.Tracer) and prefers_channels_last() and x.shape in _note.shapes


def channels_last(function: Callable[[Array], Array], x: Array) -> Array:
    """`function`, from one `(N, ..., C)` to another, of the image `x`."""
    return note_image(jnp.moveaxis(function(jnp.moveaxis(x, 1, -1)), -1, 1))


def elementwise(function: _Function) -> _Function:
    """Makes `function(input, *settings)` work channels last on an image, if its settings are scalars."""

    @wraps(function)
    def arranged(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_image(input) or any(getattr(setting, "ndim", 0) for setting in (*args, *kwargs.values())):
            return function(input, *args, **kwargs)
        return channels_last(lambda x: function(x, *args, **kwargs), input)

    return cast(_Function, arranged)


@contextmanager
def keeping_channels_last() -> Iterator[None]:
    """While a loop's body is traced, makes `keepable` mark its argument."""
    before, _note.keeping = getattr(_note, "keeping", False), True
    try:
        yield
    finally:
        _note.keeping = before


def keepable(y: Array) -> Array:
    """`y`. Under `keeping_channels_last`, it passes through a channels-last value that a checkpoint can keep."""
    if not getattr(_note, "keeping", False):
        return y
    return jnp.moveaxis(marked(jnp.moveaxis(y, 1, -1)), -1, 1)
