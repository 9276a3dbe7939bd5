"""Deep stacks: compiling a block once, and recomputing it in the backward pass."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.core import Module, Wrapper
from funcnn.core.module import bind, scope_of
from funcnn.core.node import altered, walk_leaves
from funcnn.core.paths import Layers, Path
from funcnn.core.scope import Effects, Scope

__all__ = ["Remat", "Scan"]

# True while a `Remat` outside `jit` traces its body, which will then run one operation at a time.
_eager_body = jax.make_user_context(False)


def _is_eager() -> bool:
    """Whether operations run as they come, and are not collected into a program."""
    return _eager_body.value or not isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)


def _in_turn(body: Callable[..., Any], carry: Any, layers: Any) -> tuple[Any, Any]:
    """`lax.scan` as a Python loop. Outside `jit`, JAX would compile the new body at every call, and keep it."""
    leaves, tree = jax.tree.flatten(layers)
    carry, outputs = jax.tree.map(jnp.asarray, carry), []
    for layer in zip(*map(jnp.unstack, leaves), strict=True):
        carry, output = body(carry, jax.tree.unflatten(tree, layer))
        outputs.append(output)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)


def _arrays_of(scope: Scope, paths: list[Path]) -> tuple[dict[str, Array], list[Any]]:
    """A body's effects as arrays that a transform can return. The captured paths go to `paths`."""
    written, captured = scope.frame.effects
    paths[:] = [path for path, _ in captured]
    return written, [output for _, output in captured]


class Remat(Wrapper):
    """Runs `module` again in the backward pass instead of keeping its activations.

    It adds no path segment, so the trees, state-dict keys and dropout masks are those of `module`.

    Args:
        module: What to run again.
        policy: One of `jax.checkpoint_policies`, which names the results to keep. By default none is kept.
    """

    def __init__(self, module: Module, *, policy: Callable[..., Any] | None = None) -> None:
        if policy is not None and (isinstance(policy, Module) or not callable(policy)):
            raise TypeError(
                f"expected a policy such as jax.checkpoint_policies.dots_saveable, or None, got {policy!r}."
            )
        super().__init__(module)
        self.policy = policy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        outer = scope_of(module)
        inside = outer.fork()
        paths: list[Path] = []

        # The body closes over the arguments, so those that are not arrays stay static.
        def body() -> Any:
            scope = inside()
            return altered(module, {"_fn_scope": scope})(*args, **kwargs), _arrays_of(scope, paths)

        # A loop already keeps XLA from merging the second run into the first.
        with _eager_body(_is_eager()):
            output, (written, outputs) = jax.checkpoint(
                body, prevent_cse=not outer.layer, policy=self.policy
            )()
        outer.absorb(Effects(written, list(zip(paths, outputs, strict=True))))
        return output


class _Widened(Exception):
    """The block returned wider dtypes than it took, so the loop must start again with those."""


class Scan(Module):
    """`n` layers like `block`, each with its own arrays, run in turn and compiled once.

    `scan(x, *args, **kwargs)` repeats `x = block(x, *args, **kwargs)`, where `x` is any pytree that keeps its
    shapes. Each leaf in `params` and `state` has a leading dimension of `n`. State-dict keys, initial values
    and dropout masks are those of a `Sequential` of `n` such blocks.
    """

    def __init__(self, block: Module, n: int) -> None:
        if not isinstance(block, Module):
            raise TypeError(f"Scan takes a funcnn module as its block, got {type(block).__name__}.")
        if operator.index(n) < 1:
            raise ValueError(f"Scan needs at least one layer, got n={n}.")
        self.block = block
        self.n = operator.index(n)

    def _fn_segments(self, name: str) -> Path:
        return (Layers(self.n, id(vars(self)["block"])),)

    def _fn_entry(self, method: str) -> Callable[..., Any]:
        if method == "forward":
            self.block._fn_entry(method)  # it gets the arguments
        return super()._fn_entry(method)

    def __len__(self) -> int:
        return self.n

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self._loop(lambda block, x, _: (block(x, *args, **kwargs), None), x)[0]

    def _loop(self, step: Callable[[Any, Any, Array], tuple[Any, Any]], x: Any) -> tuple[Any, Any]:
        """Repeats `x, y = step(block, x, index)`. Returns the last `x`, and the `y` of all layers, stacked."""
        outer = scope_of(self)
        block = vars(self)["block"]
        inside = outer.fork()
        slots = [outer.slot(leaf) for _, leaf in walk_leaves(block)]
        stacked = {slot.name: outer.current(slot) for slot in slots if slot.name in outer.frame.values}
        paths: list[Path] = []
        dtypes: list[Any] = []
        counts = outer.keys.counts.copy()

        def body(carry: Any, layer: tuple[Array, dict[str, Any]]) -> Any:
            # The body may run several times, and must draw the same keys.
            outer.keys.counts.subtract(outer.keys.counts - counts)
            scope = inside(layer[1], (layer[0],))
            output, y = step(bind(block, scope, self._fn_segments("block")), carry, layer[0])
            dtypes[:] = [jax.tree.map(jnp.result_type, output)]
            return _as_carry(output, carry), (y, _arrays_of(scope, paths))

        loop: Callable[..., Any] = _in_turn if _is_eager() else jax.lax.scan
        while True:
            try:
                x, (ys, (written, outputs)) = loop(body, x, (jnp.arange(self.n), stacked))
                break
            except _Widened as wider:
                x = jax.tree.map(jnp.asarray, x, wider.args[0])
        depth = len(outer.path)
        captured = [
            (
                (*path[:depth], str(index), *path[depth + 1 :]),
                jax.tree.map(operator.itemgetter(index), output),
            )
            for index in range(self.n)
            for path, output in zip(paths, outputs, strict=True)
        ]
        outer.absorb(Effects(written, captured))
        return jax.tree.map(jnp.asarray, x, dtypes[0]), ys


def _as_carry(output: Any, carry: Any) -> Any:
    """Checks a block's output against its input. The loop carries the wider of their dtypes."""
    given, returned = (jax.tree.map(jax.typeof, tree) for tree in (carry, output))
    outlines = {(jax.tree.structure(t), *(x.shape for x in jax.tree.leaves(t))) for t in (given, returned)}
    if len(outlines) > 1:
        raise ValueError(
            f"the block of a Scan must return what it takes, but it took {given} and returned {returned}. "
            "Move layers that change the shape out of the Scan."
        )
    wide = jax.tree.map(jnp.result_type, carry, output)
    if jax.tree.leaves(wide) != [old.dtype for old in jax.tree.leaves(given)]:
        raise _Widened(wide)
    return jax.tree.map(jnp.asarray, output, wide)
