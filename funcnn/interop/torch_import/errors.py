"""The importer's refusal, and the line of PyTorch code that caused it."""

import contextlib
import linecache
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

_LIBRARIES = ("torch", "funcnn", "jax", "contextlib", "functools")


class TracingError(Exception):
    """PyTorch code does something that cannot become a JAX program with the same meaning."""


_refusals: ContextVar[list[TracingError] | None] = ContextVar("refusals", default=None)


@contextlib.contextmanager
def uncaught() -> Iterator[None]:
    """Raises a refusal that the module's own `except` has caught: PyTorch would not have taken that way."""
    made: list[TracingError] = []
    token = _refusals.set(made)
    try:
        yield
    except TypeError:
        # PyTorch's parser of arguments catches one, and then finds no overload.
        if not made:
            raise
    finally:
        _refusals.reset(token)
    if made:
        raise made[0]


def is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def user_frame() -> FrameType | None:
    """The innermost frame of the imported module's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame):
        frame = frame.f_back
    return frame


def user_line() -> str:
    """Where that frame is, as a traceback shows it."""
    frame = user_frame()
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'


def refusal(cause: str, fix: str, line: str | None = None) -> TracingError:
    """An error that gives the cause, the way out and the user's line. The module's path is added later."""
    error = TracingError(f"{cause} {fix}{user_line() if line is None else line}")
    if (made := _refusals.get()) is not None:
        made.append(error)
    return error
