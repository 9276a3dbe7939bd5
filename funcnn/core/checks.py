"""Checks on the values of arrays, such as ids, and how one that fails under `jit` reaches the user.

A compiled program cannot raise. So a step only learns that something was wrong: from a NaN that the operation left
in its result, or from `watching`. It then changes nothing, and `first_failure` runs the batch again to say what.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import get_opaque_trace_state

from funcnn.core.tracing import carried_out

_ERRORS = {error.__name__: error for error in (IndexError, ValueError)}
_explaining = jax.make_user_context(False)
_in_step = jax.make_user_context(False)
# Each list belongs to one trace, so it never takes a value from another thread or from an inner program.
_watchers: dict[int, tuple[Any, list[Array]]] = {}


def check_values(values: Any, wrong: Any, error: type[IndexError | ValueError], message: str) -> None:
    """Raises `error` if any of `wrong` holds. `message` has one `{}`, for the first such element of `values`.

    If `wrong` is traced, the caller goes on, and gives NaN for those elements wherever its dtype has one.
    """
    if not isinstance(wrong, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            if wrong.any():
                raise error(message.format(np.asarray(values)[np.asarray(wrong)][0]))
    elif _explaining.value and wrong.size:
        from jax.experimental import checkify  # It takes long to import, and few programs get here.

        # The innermost scope is the layer's path, perhaps inside the name of a transform: `vmap(encoder.embed)`.
        layer = re.search(r"([^/()]+)\)*$", str(source_info_util.current_name_stack()))
        where = re.sub("[{}]", r"\g<0>\g<0>", f"{layer[1]}: ") if layer else ""
        text = f"{error.__name__}<{where}{message}>"
        checkify.check(~wrong.any(), text, jnp.ravel(values)[wrong.argmax()])
    else:
        for trace, failures in list(_watchers.values()):
            if carried_out(wrong, trace) is not None:
                failures.append(carried_out(wrong.any(), trace))


def stop_unless(valid: Array, message: str) -> None:
    """Makes a compiled program fail, for results that have no NaN to show a failed check. A step reports it instead.

    The program then holds a call to the host, which it makes only to fail.
    """

    def stop(valid: Any) -> None:
        if not valid:  # Under `vmap` both branches run.
            raise ValueError(message)

    if isinstance(valid, jax.core.Tracer) and not (_in_step.value or _explaining.value):
        jax.lax.cond(valid, lambda: None, lambda: jax.debug.callback(stop, valid))


@contextlib.contextmanager
def watching() -> Iterator[list[Array]]:
    """Gives a list that gets a boolean for each check in the present trace: whether it failed."""
    failures: list[Array] = []
    _watchers[id(failures)] = (get_opaque_trace_state(), failures)
    try:
        with _in_step(True):
            yield failures
    finally:
        del _watchers[id(failures)]


def first_failure(function: Callable[..., Any]) -> Callable[..., Exception | None]:
    """Makes a function that runs `function` compiled, and returns the error of the first check to fail."""

    @jax.jit
    def outcome(*args: Any) -> Any:
        from jax.experimental import checkify

        with _explaining(True):
            return checkify.checkify(function)(*args)[0]

    def explain(*args: Any) -> Exception | None:
        try:
            failure = outcome(*args).get()
        except ValueError:
            return None  # checkify cannot follow every program, such as a while loop under vmap.
        found = re.search(rf"({'|'.join(_ERRORS)})<(.*)>", failure or "")
        return _ERRORS[found[1]](found[2]) if found else None

    return explain
