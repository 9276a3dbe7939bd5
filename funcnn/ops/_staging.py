"""The one primitive behind `dispatch`. It carries a step through JAX's transforms, and lowers a platform's form."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import Recompute
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from funcnn.ops._steps import (
    Call,
    Function,
    Gradient,
    Keep,
    Kept,
    Mask,
    Tangent,
    Value,
    alone,
    inexact,
    merged,
    of_marked,
    trace,
)


def stage(call: Call, operands: Sequence[Any]) -> Any:
    """The result of a call that has a form."""
    return _value(call, *operands) if call.bilinear else _staged(call, *operands)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _staged(call: Call, *operands: Any) -> Any:
    return _value(call, *operands) if any(form.forward for form in call.forms) else call.plain(*operands)


def _value(call: Call, *operands: Any) -> Any:
    traced = trace(Call.plain, call, *operands)
    if traced.jaxpr.effects:  # JAX must see a callback to keep it, and to keep it in order.
        return call.plain(*operands)
    return traced.out_tree.unflatten(_bind(Value(call), operands, traced.jaxpr.out_avals))


@partial(_staged.defjvp, symbolic_zeros=True)
def _staged_jvp(call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    moving = tuple(
        not isinstance(t, SymbolicZero) and inexact(x) for x, t in zip(primals, tangents, strict=True)
    )
    call = call._replace(forms=tuple(form for form in call.forms if form.backward))
    traced = trace(Call.plain, call, *primals)
    types = traced.jaxpr.out_avals
    kept = [Kept(call, moving, form).layout(primals).types for form in (None, *call.forms)]
    keep = Keep(call, moving, tuple(kept))
    if any(form.forward or form.keep for form in call.forms):
        results = _bind(keep, primals, [*types, *(t for saved in kept for t in saved)])
    else:
        results = keep.on(None, *primals)  # Left in the open, for a checkpoint's policy to see.
    values, saved = results[: len(types)], results[len(types) :]
    floats = tuple(map(inexact, types))
    operands = *primals, *saved, *compress(tangents, moving)
    slopes = _bind(Tangent(call, keep), operands, [t.to_tangent_aval() for t in compress(types, floats)])
    zeros = [SymbolicZero(t.to_tangent_aval()) for t in types]
    return traced.out_tree.unflatten(values), traced.out_tree.unflatten(merged(floats, slopes, zeros))


def _on(target: tuple[Any, str | None], *operands: Any) -> list[Any]:
    return target[0].on(target[1], *operands)


def _bind(step: Any, operands: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    # JAX lowers a `custom_partitioning`, such as cuDNN's, only if it has found one among the parameters.
    platforms = [
        form.platform for form in step.call.forms if not form.exportable and not isinstance(step, Tangent)
    ]
    shown = tuple(trace(_on, (step, platform), *operands).jaxpr for platform in platforms)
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

    def checked(*operands: Any) -> list[Any]:
        results = step.on(platform, *operands)
        got, expected = ([(x.shape, x.dtype) for x in each] for each in (results, types))
        if got != expected:
            raise TypeError(f"expected a {platform} form to give the plain function's {expected}, got {got}.")
        return list(compress(results, used))

    def pruned(*operands: Any) -> list[Any]:
        traced = jax.make_jaxpr(checked)(*operands)
        jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * sum(used), instantiate=True)
        return jax.core.eval_jaxpr(jaxpr, traced.consts, *operands)

    # Inside `shard_map` the context counts no devices, and the code is that of one.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    with alone(devices == 1), jax.enable_x64(step.call.x64):
        # Pruning traces a step twice, and a form that gives just its results has nothing to prune.
        whole = type(step) is Value and step.form(platform) is not None and all(used)
        return mlir.lower_fun(checked if whole else pruned)(context, *operands)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    bind, moving = partial(_primitive.bind, **params), [not isinstance(t, ad.Zero) for t in tangents]
    if params["step"].call.bilinear:
        pairs = compress([(tangents[0], primals[1]), (primals[0], tangents[1])], moving)
        return bind(*primals), [reduce(ad.add_jaxvals, (bind(*pair)[0] for pair in pairs))]
    function = of_marked(partial(_plain, **params), primals, moving)
    _, slopes = jax.jvp(function, tuple(compress(primals, moving)), tuple(compress(tangents, moving)))
    return bind(*primals), slopes


def _transpose(
    cotangents: Sequence[Any], *operands: Any, step: Any, types: Any, used: Mask, **_: Any
) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    if rules := step.call.bilinear:
        index, cotangent = linear.index(True), ad.instantiate_zeros(cotangents[0])
        gradient = step.call.under(rules.transpose, index, cotangent, operands[1 - index])
        return merged(linear, [gradient], [None, None])
    filled = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
    if not isinstance(step, Tangent):
        function = of_marked(partial(_plain, step=step, used=used), filled, linear)
        _, pullback = jax.vjp(function, *compress(filled, linear))
        return merged(linear, pullback(list(map(ad.instantiate_zeros, cotangents))), [None] * len(operands))
    primals, saved, tangents = step.keep.split(filled)
    cotangents = merged(used, cotangents, [ad.Zero(t) for t in types])
    given = tuple(not isinstance(g, ad.Zero) for g in cotangents)
    if not any(given):
        return [None] * len(operands)
    arrays = *primals, *saved, *compress(cotangents, given)
    gradients = _bind(Gradient(step.call, step.keep, given), arrays, list(map(jax.typeof, tangents)))
    return [g if wanted else None for g, wanted in zip([*primals, *saved, *gradients], linear, strict=True)]


def _batch(operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    step, used = params["step"], params["used"]
    if rules := step.call.bilinear:
        result, dim = step.call.under(rules.batch, operands, dims)
        return [result], [dim]
    results = jax.vmap(partial(_plain, **params), tuple(dims))(*operands)
    if isinstance(step, Keep) and (saved := sum(used[len(used) - sum(map(len, step.saved)) :])):
        # A mapped gradient is the plain one, and this is pruned. One row's pullback, called alone, does read it.
        results[-saved:] = _row_by_row(*map(lax.stop_gradient, operands), dims=tuple(dims), **params)[-saved:]
    return results, [0] * len(results)


@partial(jax.jit, static_argnames=("dims", "step", "types", "used", "shown"))
def _row_by_row(*operands: Any, dims: Any, **params: Any) -> list[Any]:
    return jax.vmap(sequential_vmap(partial(_primitive.bind, **params)), dims)(*operands)


def _prune(needed: list[bool], *arguments: Any) -> tuple[list[bool], Any]:
    equation = arguments[-1]  # Some versions of JAX pass one more argument before it.
    used = tuple(merged(equation.params["used"], needed, equation.params["used"]))
    pruned = equation.replace(
        outvars=list(compress(equation.outvars, needed)), params=equation.params | {"used": used}
    )
    return [any(needed)] * len(equation.invars), pruned if any(needed) else None


def _checkpoint(policy: Function, unknown: Sequence[bool], present: Sequence[bool], equation: Any) -> Any:
    """A checkpoint keeps the results if its policy would keep any step of the plain function."""
    step, count = equation.params["step"], len(equation.outvars)
    if not any(unknown) and isinstance(step, Value):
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
