"""Which of JAX's transforms inside a call its random keys and buffer updates can pass.

`jax.grad`, `vjp` and `jvp` run their function once, on the values of the trace around them, so they change nothing
about a draw or an update. `vmap` does too, for a value that it does not map. The others make a program of their own.

JAX has no public way to tell them apart. A trace that lacks the attributes read here counts as one of the others.
"""

from typing import Any

import jax
from jax.extend.core import find_top_trace, get_opaque_trace_state, set_current_trace


def only_derivatives_since(home: Any) -> bool:
    """Whether the present trace is `home`, a `get_opaque_trace_state()`, or just differentiates within it."""
    traces = _inside(home)
    return traces is not None and all(hasattr(trace, "to_primal_tangent_pair") for trace in traces)


def carried_out(tree: Any, home: Any) -> Any:
    """The arrays of `tree` as values of the trace `home`, or None if a transform since then keeps them in."""
    if (traces := _inside(home)) is None:
        return None
    leaves, structure = jax.tree.flatten(tree)
    for trace in traces:
        if hasattr(trace, "to_primal_tangent_pair"):
            leaves = [trace.to_primal_tangent_pair(leaf)[0] for leaf in leaves]
        elif hasattr(trace, "to_batch_info") and all(trace.to_batch_info(x)[1] is None for x in leaves):
            leaves = [trace.to_batch_info(leaf)[0] for leaf in leaves]
        else:
            return None
    return jax.tree.unflatten(structure, leaves)


def check_visible() -> None:
    """Raises if this JAX hides even a plain derivative. Call it before blaming another transform."""
    home = get_opaque_trace_state()

    def probe(x: Any) -> Any:
        if not only_derivatives_since(home):
            raise RuntimeError(
                "with the installed JAX, this funcnn cannot draw a key or write a buffer under any transform "
                "inside forward or a loss, even jax.grad. Upgrade funcnn, or call that part through fn.eval_mode."
            )
        return x

    jax.vjp(probe, 0.0)


def _inside(home: Any) -> list[Any] | None:
    """The traces from the present one out to `home`, without that. None if it is not among them."""
    traces: list[Any] = []
    trace = find_top_trace(())
    while trace is not None:
        with set_current_trace(trace):
            if get_opaque_trace_state() == home:
                return traces
        traces.append(trace)
        trace = getattr(trace, "parent_trace", None)
    return None
