"""The loss function as a flat list of equations, for a microbatch and for the whole batch."""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var

ARITHMETIC = ("add", "sub", "mul", "div")
LINEAR = ("add", "add_any", "sub", "neg", "convert_element_type")
_CHECKPOINT = "remat2"


class Flat:
    """The equations of a jaxpr, with those of each jitted function and each `jax.checkpoint` in place of its call."""

    # The primitives that are inlined, and the parameter that holds the body of each.
    calls: ClassVar = {"jit": "jaxpr", _CHECKPOINT: "jaxpr"}

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any] = ()) -> None:
        self.jaxpr = jaxpr
        self.consts = dict(zip(jaxpr.constvars, consts, strict=False))
        self.eqns: list[JaxprEqn] = []
        self.checkpoints: dict[JaxprEqn, tuple[JaxprEqn, ...]] = {}
        """The calls of `jax.checkpoint` around each equation, from the outermost."""
        self.outputs = self._inline(jaxpr, {var: var for var in [*jaxpr.constvars, *jaxpr.invars]}, ())
        self.makers = {var: eqn for eqn in self.eqns for var in eqn.outvars}

    def _inline(self, jaxpr: Jaxpr, names: dict[Var, Any], around: tuple[JaxprEqn, ...]) -> list[Any]:
        """Adds the equations of `jaxpr`, and of each call in it that is inlined."""

        def read(atoms: Iterable[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            if (inner := self._body(eqn)) is not None:
                body, values = (inner.jaxpr, inner.consts) if hasattr(inner, "consts") else (inner, ())
                consts = [Var(var.aval) for var in body.constvars]
                self.consts |= zip(consts, values, strict=True)
                given = zip([*body.constvars, *body.invars], consts + read(eqn.invars), strict=True)
                # The copy tells two calls of one function apart.
                inside = (*around, eqn.replace()) if eqn.primitive.name == _CHECKPOINT else around
                results = self._inline(body, dict(given), inside)
            else:
                results = self.add(eqn, read(eqn.invars), around)
            names |= zip(eqn.outvars, results, strict=True)
        return read(jaxpr.outvars)

    def _body(self, eqn: JaxprEqn) -> Any:
        """The function that `eqn` calls, if it is to be inlined."""
        name = eqn.primitive.name
        if name == "custom_jvp_call" and eqn.params["call_jaxpr"].jaxpr.debug_info.func_name == "_softmax":
            # Whether `jax.nn.softmax` is such a call depends on JAX's version. Its rule is the plain derivative.
            return eqn.params["call_jaxpr"]
        return eqn.params[self.calls[name]] if name in self.calls else None

    def add(self, eqn: JaxprEqn, operands: list[Any], around: tuple[JaxprEqn, ...]) -> list[Var]:
        """Adds a copy of `eqn` that reads `operands` inside the checkpoints `around`, and returns its results."""
        results = [var if isinstance(var, DropVar) else Var(var.aval) for var in eqn.outvars]
        self.eqns.append(eqn.replace(invars=operands, outvars=results))
        self.checkpoints[self.eqns[-1]] = around
        return results


class Trace(Flat):
    """`function(*args, rng, batch)`, with the values that depend on each kind of argument.

    Attributes:
        from_batch: The values that come from the rows of the batch, and if `scalars_vary` from its scalars.
        varying: Those, and the random ones: all that differs from one microbatch to the next.
        from_model: The values that need more than the batch: a parameter, a buffer or a key.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        rng: Any,
        batch: Any,
        scalars_vary: bool = False,
    ) -> None:
        closed, self.results = jax.make_jaxpr(function, return_shape=True)(*args, rng, batch)
        super().__init__(closed.jaxpr, closed.consts)
        *own, key, rows = jax.tree.unflatten(jax.tree.structure((*args, rng, batch)), self.jaxpr.invars)
        self.batch, keys = jax.tree.leaves(rows), jax.tree.leaves(key)
        frozen = [var for var, value in self.consts.items() if isinstance(value, jax.core.Tracer)]
        self.from_batch = self.downstream(self.batch if scalars_vary else filter(shape_of, self.batch))
        self.varying = self.from_batch | self.downstream(keys)
        self.from_model = self.downstream([*jax.tree.leaves(own), *frozen, *keys])

    def downstream(self, sources: Iterable[Var]) -> set[Var]:
        """`sources`, and the values that depend on them."""
        reached = set(sources)
        for eqn in self.eqns:
            if any(isinstance(atom, Var) and atom in reached for atom in eqn.invars):
                reached.update(eqn.outvars)
        return reached

    def behind(
        self, outputs: Sequence[Any], inputs: Container[Var], effects: bool = False
    ) -> tuple[list[JaxprEqn], set[Var]]:
        """The equations from `inputs` to `outputs`, with any such as a print if `effects`, and what they read."""
        needed, eqns = {atom for atom in outputs if isinstance(atom, Var)}, []
        for eqn in reversed(self.eqns):
            if (effects and eqn.effects) or any(var in needed and var not in inputs for var in eqn.outvars):
                eqns.append(eqn)
                needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
        return eqns[::-1], needed

    def run(self, outputs: Sequence[Any], inputs: dict[Var, Any], effects: bool = False) -> list[Array]:
        """Evaluates part of the trace."""
        eqns = self._in_checkpoints(self.behind(outputs, inputs, effects)[0], outputs, 0)
        part = self.jaxpr.replace(
            constvars=list(self.consts), invars=list(inputs), eqns=eqns, outvars=list(outputs)
        )
        return jax.core.eval_jaxpr(part, list(self.consts.values()), *inputs.values())

    def _in_checkpoints(self, eqns: list[JaxprEqn], outputs: Sequence[Any], depth: int) -> list[JaxprEqn]:
        """`eqns`, with those that came from a checkpoint at this depth or deeper back inside it."""
        needed, result = {atom for atom in outputs if isinstance(atom, Var)}, []
        for calls, group in itertools.groupby(
            eqns[::-1], lambda eqn: self.checkpoints[eqn][depth : depth + 1]
        ):
            own = list(group)[::-1]
            read = dict.fromkeys(atom for eqn in own for atom in eqn.invars if isinstance(atom, Var))
            for call in calls:
                made = dict.fromkeys(var for eqn in own for var in eqn.outvars)
                takes, gives = (
                    [var for var in read if var not in made],
                    [var for var in made if var in needed],
                )
                ends: Any = {
                    "invars": takes,
                    "outvars": gives,
                    "effects": {e for eqn in own for e in eqn.effects},
                }
                body = call.params["jaxpr"].replace(eqns=self._in_checkpoints(own, gives, depth + 1), **ends)
                # It may be a flag for each of the old operands.
                prevent_cse = bool(np.any(call.params["prevent_cse"]))
                own = [call.replace(params=call.params | {"jaxpr": body, "prevent_cse": prevent_cse}, **ends)]
            needed.update(read)
            result += own[::-1]
        return result[::-1]


class Twins:
    """Which value of the microbatch's trace stands for each of the whole batch's, as far as the two agree.

    Attributes:
        micro: The microbatch's value, for each of the whole batch's.
        eqns: The pairs of equations that do the same, the microbatch's first, in order.
    """

    def __init__(self, micro: Flat, whole: Flat, outputs: Iterable[tuple[Any, Any]]) -> None:
        self.micro: dict[Var, Any] = {big: small for small, big in outputs if isinstance(big, Var)}
        self.eqns: list[tuple[JaxprEqn, JaxprEqn]] = []
        for big in reversed(whole.eqns):
            known = (self.micro[var] for var in big.outvars if var in self.micro)
            small = next((micro.makers.get(atom) for atom in known if isinstance(atom, Var)), None)
            if small is not None and _outline(small) == _outline(big):
                self.eqns.append((small, big))
                for atom, var in zip(small.invars, big.invars, strict=True):
                    if isinstance(var, Var):
                        self.micro.setdefault(var, atom)
        self.eqns.reverse()


def shape_of(atom: Any) -> tuple[int, ...]:
    """The shape of a variable or a literal."""
    return getattr(atom.aval, "shape", ())


def is_floating(atom: Any) -> bool:
    """Whether a variable or a literal is floating point."""
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating)


def has_rows(micro: Any, whole: Any) -> bool:
    """Whether a value's shape depends on the size of the batch."""
    return shape_of(micro) != shape_of(whole)


def differ(micro: Any, whole: Any) -> bool:
    """Whether these are literals that depend on the size of the batch, as the divisor of a mean does."""
    return (
        isinstance(micro, Literal)
        and isinstance(whole, Literal)
        and not np.array_equal(micro.val, whole.val, equal_nan=True)
    )


def _outline(eqn: JaxprEqn) -> Any:
    return eqn.primitive, len(eqn.invars), len(eqn.outvars)
