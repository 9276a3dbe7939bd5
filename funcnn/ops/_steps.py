"""A call that has faster forms, and the steps that differentiation makes of it.

A call is a `Value`. Differentiation splits it into a `Keep` and a `Tangent`, and transposition turns the latter
into a `Gradient`. Each step takes a flat list of arrays, and has two methods: `on(platform)` is what runs there,
and `plain` is what any further transform sees.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

Function = Callable[..., Any]
Mask = tuple[bool, ...]

alone = jax.make_user_context(True)


def on_one_device() -> bool:
    """In a form, whether XLA leaves the program whole. If not, any axis may turn out to be sharded.

    The types of what `keep` saves must not depend on it.
    """
    return alone.value


@dataclass(frozen=True)
class Form:
    """The arguments of `Kernel.register`."""

    platform: str
    forward: Function | None
    keep: Function | None
    backward: Function | None
    when: Function | None
    exportable: bool
    essential: bool

    def takes(self, arrays: Sequence[Any], settings: dict[str, Any]) -> bool:
        return self.when is None or self.when(*arrays, **settings)


class Bilinear(NamedTuple):
    """The rules of an operation that is linear in each of its two arrays. Its forms then serve every transform.

    Attributes:
        transpose: `transpose(index, cotangent, other, **settings)` gives the gradient of one array.
        batch: `batch(arrays, dims, **settings)` gives the result under `vmap`, and its mapped axis.
    """

    transpose: Function
    batch: Function


class Call(NamedTuple):
    """What is static in a call. `precision` and `x64` are JAX's settings then, which lowering must restore."""

    reference: Function
    forms: tuple[Form, ...]
    inputs: Any
    settings: tuple[tuple[str, Any], ...]
    precision: str | None
    x64: bool
    bilinear: Bilinear | None

    def under(self, function: Function, *arguments: Any) -> Any:
        with jax.default_matmul_precision(self.precision):
            return function(*arguments, **dict(self.settings))

    def run(self, function: Function, operands: Sequence[Any], *first: Any) -> Any:
        return self.under(function, *first, *self.inputs.unflatten(operands))

    def plain(self, *operands: Any) -> Any:
        return self.run(self.reference, operands)


class _Layout(NamedTuple):
    """What one form saves: a tree whose leaves are operands, by their index, or new arrays, marked None."""

    tree: Any
    sources: list[int | None]
    types: tuple[Any, ...]


class Kept(NamedTuple):
    """The forward pass before a gradient, in one form or, for None, in the plain function."""

    call: Call
    moving: Mask
    form: Form | None

    def run(self, *operands: Any) -> tuple[Any, Any]:
        call, form = self.call, self.form
        if form is None:
            return jax.vjp(of_marked(call.plain, operands, self.moving), *compress(operands, self.moving))
        if form.keep is None:
            return call.run(form.forward or call.reference, operands), None
        return call.run(form.keep, operands)

    def layout(self, operands: Sequence[Any]) -> _Layout:
        if self.form is not None and self.form.keep is None:
            return _Layout(jax.tree.structure(None), [], ())
        traced = trace(Kept.run, self, *operands)
        (result, tree), jaxpr = traced.out_tree.children(), traced.jaxpr.jaxpr
        index, saved = {id(v): i for i, v in enumerate(jaxpr.invars)}, jaxpr.outvars[result.num_leaves :]
        return _Layout(
            tree, [index.get(id(v)) for v in saved], tuple(v.aval for v in saved if id(v) not in index)
        )


@dataclass(frozen=True)
class Value:
    """From the operands to the results."""

    call: Call

    def plain(self, *operands: Any) -> list[Any]:
        return jax.tree.leaves(self.call.plain(*operands))

    def on(self, platform: str | None, *operands: Any) -> list[Any]:
        form = self.form(platform)
        return jax.tree.leaves(self.call.run((form and form.forward) or self.call.reference, operands))

    def form(self, platform: str | None) -> Form | None:
        return next((form for form in self.call.forms if form.platform == platform), None)


@dataclass(frozen=True)
class Keep(Value):
    """From the operands to the results and what each form saves. All but one form save zeros that nothing reads."""

    moving: Mask
    saved: tuple[tuple[Any, ...], ...]

    def plain(self, *operands: Any) -> list[Any]:
        return [*super().plain(*operands), *map(ad.zeros_like_aval, sum(self.saved, ()))]

    def on(self, platform: str | None, *operands: Any) -> list[Any]:
        kept = Kept(self.call, self.moving, self.form(platform))
        result, saved = _inlined(Kept.run, kept, *operands)
        new = [source is None for source in kept.layout(operands).sources]
        own, types = self.own(platform), sum(self.saved, ())
        others = [None if mine else ad.zeros_like_aval(t) for mine, t in zip(own, types, strict=True)]
        return [*jax.tree.leaves(result), *merged(own, list(compress(jax.tree.leaves(saved), new)), others)]

    def own(self, platform: str | None) -> Mask:
        """Which of the saved arrays are those of the platform's form."""
        pairs = zip((None, *self.call.forms), self.saved, strict=True)
        return tuple(form is self.form(platform) for form, types in pairs for _ in types)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """A derivative's operands, as the call's own, the saved arrays, and the linear ones."""
        first, second = len(self.moving), len(self.moving) + sum(map(len, self.saved))
        return operands[:first], operands[first:second], operands[second:]


@dataclass(frozen=True)
class Tangent:
    """From the operands, the saved arrays and the tangents of the moving operands to those of the results."""

    call: Call
    keep: Keep

    def plain(self, *operands: Any) -> list[Any]:
        (primals, _, tangents), moving = self.keep.split(operands), self.keep.moving
        function = of_marked(self.call.plain, primals, moving)
        slopes = jax.jvp(function, tuple(compress(primals, moving)), tuple(tangents))[1]
        return list(filter(inexact, jax.tree.leaves(slopes)))

    def on(self, platform: str | None, *operands: Any) -> list[Any]:
        return self.plain(*operands)


@dataclass(frozen=True)
class Gradient:
    """The transpose of `Tangent`. It takes the cotangents that are `given`, and the others are zero."""

    call: Call
    keep: Keep
    given: Mask

    def plain(self, *operands: Any) -> list[Any]:
        primals, _, cotangents = self.keep.split(operands)
        _, pullback = Kept(self.call, self.keep.moving, None).run(*primals)
        return list(pullback(self._cotangent(primals, cotangents)))

    def on(self, platform: str | None, *operands: Any) -> list[Any]:
        keep, form = self.keep, self.keep.form(platform)
        primals, everyones, cotangents = keep.split(operands)
        layout = Kept(self.call, keep.moving, form).layout(primals)
        new = compress(everyones, keep.own(platform))
        saved = layout.tree.unflatten([next(new) if i is None else primals[i] for i in layout.sources])
        cotangent = self._cotangent(primals, cotangents)
        if form is None or form.backward is None:
            return list(saved(cotangent))
        gradients: list[Any] = []
        parts = self.call.run(form.backward, primals, saved, cotangent)
        for tree, part in zip(self.call.inputs.children(), parts, strict=True):
            empty = part is None or not tree.num_leaves
            gradients += [None] * tree.num_leaves if empty else tree.flatten_up_to(part)
        pairs = compress(zip(primals, gradients, strict=True), keep.moving)
        return [jnp.zeros_like(x) if g is None else g.astype(x.dtype) for x, g in pairs]

    def _cotangent(self, primals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        traced = trace(Call.plain, self.call, *primals)
        types, given, rest = traced.jaxpr.out_avals, iter(self.given), iter(cotangents)
        return traced.out_tree.unflatten(
            next(rest) if inexact(t) and next(given) else ad.zeros_like_aval(t.to_tangent_aval())
            for t in types
        )


def inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def merged(mask: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `chosen` in the places that `mask` marks."""
    rest = iter(chosen)
    return [next(rest) if marked else other for marked, other in zip(mask, others, strict=True)]


def of_marked(function: Function, operands: Sequence[Any], mask: Sequence[bool]) -> Function:
    """`function` of only the operands that `mask` marks."""
    return lambda *chosen: function(*merged(mask, chosen, operands))


# Through `jit`, calls of one shape are traced once.
_inlined = jax.jit(
    lambda method, self, *operands: method(self, *operands), static_argnums=(0, 1), inline=True
)
trace = _inlined.trace
