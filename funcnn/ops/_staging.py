"""The one primitive behind `dispatch`. It carries a call through JAX's transforms, and picks a form when lowered.

A call is a `_Value`. Differentiation splits it into a `_Keep` and a `_Tangent`, and transposition turns the latter
into a `_Gradient`. Any further transform of these sees the plain function.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Recompute
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

Function = Callable[..., Any]
Mask = tuple[bool, ...]

_alone = jax.make_user_context(True)


def on_one_device() -> bool:
    """In a form, whether XLA leaves the program whole. If not, any axis may turn out to be sharded.

    The types of what `keep` saves must not depend on it.
    """
    return _alone.value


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
    """What is static in a call. The precision is the setting in force then, which lowering must restore."""

    reference: Function
    forms: tuple[Form, ...]
    inputs: Any
    settings: tuple[tuple[str, Any], ...]
    precision: str | None
    bilinear: Bilinear | None

    def under(self, function: Function, *arguments: Any) -> Any:
        with jax.default_matmul_precision(self.precision):
            return function(*arguments, **dict(self.settings))

    def run(self, function: Function, operands: Sequence[Any], *first: Any) -> Any:
        return self.under(function, *first, *self.inputs.unflatten(operands))

    def plain(self, *operands: Any) -> Any:
        return self.run(self.reference, operands)


def stage(call: Call, operands: Sequence[Any]) -> Any:
    """The result of a call that has a form."""
    return _value(call, *operands) if call.bilinear else _staged(call, *operands)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _staged(call: Call, *operands: Any) -> Any:
    return _value(call, *operands) if any(form.forward for form in call.forms) else call.plain(*operands)


def _value(call: Call, *operands: Any) -> Any:
    traced = _trace(Call.plain, call, *operands)
    return traced.out_tree.unflatten(_bind(_Value(call), operands, traced.jaxpr.out_avals))


@partial(_staged.defjvp, symbolic_zeros=True)
def _staged_jvp(call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    moving = tuple(
        not isinstance(t, SymbolicZero) and _inexact(x) for x, t in zip(primals, tangents, strict=True)
    )
    call = call._replace(forms=tuple(form for form in call.forms if form.backward))
    traced = _trace(Call.plain, call, *primals)
    types = traced.jaxpr.out_avals
    kept = [_Kept(call, moving, form).layout(primals).types for form in (None, *call.forms)]
    keep = _Keep(call, moving, tuple(kept))
    if any(form.forward or form.keep for form in call.forms):
        results = _bind(keep, primals, [*types, *(t for saved in kept for t in saved)])
    else:
        results = keep.on(None, *primals)  # Left in the open, for a checkpoint's policy to see.
    values, saved = results[: len(types)], results[len(types) :]
    floats = tuple(map(_inexact, types))
    operands = *primals, *saved, *compress(tangents, moving)
    slopes = _bind(_Tangent(call, keep), operands, [t.to_tangent_aval() for t in compress(types, floats)])
    zeros = [SymbolicZero(t.to_tangent_aval()) for t in types]
    return traced.out_tree.unflatten(values), traced.out_tree.unflatten(_merged(floats, slopes, zeros))


class _Layout(NamedTuple):
    """What one form saves: a tree whose leaves are operands, by their index, or new arrays, marked None."""

    tree: Any
    sources: list[int | None]
    types: tuple[Any, ...]


class _Kept(NamedTuple):
    """The forward pass before a gradient, in one form or, for None, in the plain function."""

    call: Call
    moving: Mask
    form: Form | None

    def run(self, *operands: Any) -> tuple[Any, Any]:
        call, form = self.call, self.form
        if form is None:
            return jax.vjp(_of(call.plain, operands, self.moving), *compress(operands, self.moving))
        if form.keep is None:
            return call.run(form.forward or call.reference, operands), None
        return call.run(form.keep, operands)

    def layout(self, operands: Sequence[Any]) -> _Layout:
        if self.form is not None and self.form.keep is None:
            return _Layout(jax.tree.structure(None), [], ())
        traced = _trace(_Kept.run, self, *operands)
        (result, tree), jaxpr = traced.out_tree.children(), traced.jaxpr.jaxpr
        index, saved = {id(v): i for i, v in enumerate(jaxpr.invars)}, jaxpr.outvars[result.num_leaves :]
        return _Layout(
            tree, [index.get(id(v)) for v in saved], tuple(v.aval for v in saved if id(v) not in index)
        )


@dataclass(frozen=True)
class _Value:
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
class _Keep(_Value):
    """From the operands to the results and what each form saves. All but one form save zeros that nothing reads."""

    moving: Mask
    saved: tuple[tuple[Any, ...], ...]

    def plain(self, *operands: Any) -> list[Any]:
        return [*super().plain(*operands), *map(ad.zeros_like_aval, sum(self.saved, ()))]

    def on(self, platform: str | None, *operands: Any) -> list[Any]:
        kept = _Kept(self.call, self.moving, self.form(platform))
        result, saved = _inlined(_Kept.run, kept, *operands)
        new = [source is None for source in kept.layout(operands).sources]
        own, types = self.own(platform), sum(self.saved, ())
        others = [None if mine else ad.zeros_like_aval(t) for mine, t in zip(own, types, strict=True)]
        return [*jax.tree.leaves(result), *_merged(own, list(compress(jax.tree.leaves(saved), new)), others)]

    def own(self, platform: str | None) -> Mask:
        """Which of the saved arrays are those of the platform's form."""
        pairs = zip((None, *self.call.forms), self.saved, strict=True)
        return tuple(form is self.form(platform) for form, types in pairs for _ in types)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """A derivative's operands, as the call's own, the saved arrays, and the linear ones."""
        first, second = len(self.moving), len(self.moving) + sum(map(len, self.saved))
        return operands[:first], operands[first:second], operands[second:]


@dataclass(frozen=True)
class _Tangent:
    """From the operands, the saved arrays and the tangents of the moving operands to those of the results."""

    call: Call
    keep: _Keep

    def plain(self, *operands: Any) -> list[Any]:
        (primals, _, tangents), moving = self.keep.split(operands), self.keep.moving
        function = _of(self.call.plain, primals, moving)
        slopes = jax.jvp(function, tuple(compress(primals, moving)), tuple(tangents))[1]
        return list(filter(_inexact, jax.tree.leaves(slopes)))

    def on(self, platform: str | None, *operands: Any) -> list[Any]:
        return self.plain(*operands)


@dataclass(frozen=True)
class _Gradient:
    """The transpose of `_Tangent`. It takes the cotangents that are `given`, and the others are zero."""

    call: Call
    keep: _Keep
    given: Mask

    def plain(self, *operands: Any) -> list[Any]:
        primals, _, cotangents = self.keep.split(operands)
        _, pullback = _Kept(self.call, self.keep.moving, None).run(*primals)
        return list(pullback(self._cotangent(primals, cotangents)))

    def on(self, platform: str | None, *operands: Any) -> list[Any]:
        keep, form = self.keep, self.keep.form(platform)
        primals, everyones, cotangents = keep.split(operands)
        layout, new = (
            _Kept(self.call, keep.moving, form).layout(primals),
            compress(everyones, keep.own(platform)),
        )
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
        traced = _trace(Call.plain, self.call, *primals)
        types, given, rest = traced.jaxpr.out_avals, iter(self.given), iter(cotangents)
        return traced.out_tree.unflatten(
            next(rest) if _inexact(t) and next(given) else ad.zeros_like_aval(t.to_tangent_aval())
            for t in types
        )


def _inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _merged(mask: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `chosen` in the places that `mask` marks."""
    rest = iter(chosen)
    return [next(rest) if marked else other for marked, other in zip(mask, others, strict=True)]


def _of(function: Function, operands: Sequence[Any], mask: Sequence[bool]) -> Function:
    """`function` of only the operands that `mask` marks."""
    return lambda *chosen: function(*_merged(mask, chosen, operands))


# Through `jit`, calls of one shape are traced once.
_inlined = jax.jit(
    lambda method, self, *operands: method(self, *operands), static_argnums=(0, 1), inline=True
)
_trace = _inlined.trace


def _on(target: tuple[Any, str | None], *operands: Any) -> list[Any]:
    return target[0].on(target[1], *operands)


def _bind(step: Any, operands: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    # JAX lowers a `custom_partitioning`, such as cuDNN's, only if it has found one among the parameters.
    platforms = [
        form.platform for form in step.call.forms if not form.exportable and not isinstance(step, _Tangent)
    ]
    shown = tuple(_trace(_on, (step, platform), *operands).jaxpr for platform in platforms)
    return _primitive.bind(*operands, step=step, types=tuple(types), used=(True,) * len(types), shown=shown)


def _plain(*operands: Any, step: Any, used: Mask, **_: Any) -> list[Any]:
    return list(compress(step.plain(*operands), used))


@partial(jax.jit, static_argnames=("step", "types", "used", "shown"))
def _compiled(*operands: Any, **params: Any) -> list[Any]:
    return _primitive.bind(*operands, **params)


def _run(*operands: Any, **params: Any) -> list[Any]:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _lower(
    platform: str | None, context: Any, *operands: Any, step: Any, types: Any, used: Mask, **_: Any
) -> Any:
    if context.module_context.lowering_parameters.for_export:
        platform = next(
            (f.platform for f in step.call.forms if f.platform == platform and f.exportable), None
        )

    def live(*operands: Any) -> list[Any]:
        traced = jax.make_jaxpr(partial(step.on, platform))(*operands)
        got, expected = ([(t.shape, t.dtype) for t in each] for each in (traced.out_avals, types))
        if got != expected:
            raise TypeError(
                f"expected a {platform} form to give {expected}, as the plain function does, got {got}."
            )
        jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, used, instantiate=True)
        return jax.core.eval_jaxpr(jaxpr, traced.consts, *operands)

    # Inside `shard_map` the context counts no devices, and the code is that of one.
    with _alone(getattr(context.module_context.axis_context, "num_devices", 1) == 1):
        return mlir.lower_fun(live)(context, *operands)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    bind, moving = partial(_primitive.bind, **params), [not isinstance(t, ad.Zero) for t in tangents]
    if params["step"].call.bilinear:
        pairs = compress([(tangents[0], primals[1]), (primals[0], tangents[1])], moving)
        return bind(*primals), [reduce(ad.add_jaxvals, (bind(*pair)[0] for pair in pairs))]
    function = _of(partial(_plain, **params), primals, moving)
    return bind(*primals), jax.jvp(
        function, tuple(compress(primals, moving)), tuple(compress(tangents, moving))
    )[1]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, step: Any, types: Any, used: Mask, **_: Any
) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    if rules := step.call.bilinear:
        index, cotangent = linear.index(True), ad.instantiate_zeros(cotangents[0])
        gradient = step.call.under(rules.transpose, index, cotangent, operands[1 - index])
        return _merged(linear, [gradient], [None, None])
    filled = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
    if not isinstance(step, _Tangent):
        function = _of(partial(_plain, step=step, used=used), filled, linear)
        gradients = jax.vjp(function, *compress(filled, linear))[1](
            list(map(ad.instantiate_zeros, cotangents))
        )
        return _merged(linear, gradients, [None] * len(operands))
    primals, saved, tangents = step.keep.split(filled)
    cotangents = _merged(used, cotangents, [ad.Zero(t) for t in types])
    given = tuple(not isinstance(g, ad.Zero) for g in cotangents)
    if not any(given):
        return [None] * len(operands)
    arrays = *primals, *saved, *compress(cotangents, given)
    gradients = _bind(_Gradient(step.call, step.keep, given), arrays, list(map(jax.typeof, tangents)))
    return [g if wanted else None for g, wanted in zip([*primals, *saved, *gradients], linear, strict=True)]


def _batch(operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    call = params["step"].call
    if call.bilinear:
        result, dim = call.under(call.bilinear.batch, operands, dims)
        return [result], [dim]
    results = jax.vmap(partial(_plain, **params), tuple(dims))(*operands)
    return results, [0] * len(results)


def _prune(needed: list[bool], *arguments: Any) -> tuple[list[bool], Any]:
    equation = arguments[-1]  # Some versions of JAX pass one more argument before it.
    used = tuple(_merged(equation.params["used"], needed, equation.params["used"]))
    pruned = equation.replace(
        outvars=list(compress(equation.outvars, needed)), params=equation.params | {"used": used}
    )
    return [any(needed)] * len(equation.invars), pruned if any(needed) else None


def _checkpoint(policy: Function, unknown: list[bool], present: list[bool], equation: Any) -> Any:
    """A checkpoint keeps the results if its policy would keep any step of the plain function."""
    step, count = equation.params["step"], len(equation.outvars)
    if not any(unknown) and isinstance(step, _Value):
        traced = jax.make_jaxpr(step.call.plain)(*(v.aval for v in equation.invars))
        for inner in _equations(traced.jaxpr):
            verdict = policy(inner.primitive, *(v.aval for v in inner.invars), **inner.params)
            if verdict and verdict is not Recompute:
                return equation, None, [False] * count, [False] * count, []
    needed = [
        v for v, there in zip(equation.invars, present, strict=True) if isinstance(v, core.Var) and not there
    ]
    return None if any(unknown) else equation, equation, [any(unknown)] * count, [True] * count, needed


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


_primitive = core.Primitive("funcnn_kernel")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *operands, types, used, **_: list(compress(types, used)))
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _prune
partial_eval.partial_eval_jaxpr_custom_rules[_primitive] = _checkpoint
for _platform in (None, "cpu", "cuda", "tpu"):
    mlir.register_lowering(_primitive, partial(_lower, _platform), platform=_platform)
