"""The compiled training and evaluation steps."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.core import Module
from funcnn.core.paths import flatten, nest
from funcnn.core.slots import slots
from funcnn.core.split import Split
from funcnn.fp8.rounding import scramble
from funcnn.ops.guard import updated_if
from funcnn.train import accumulation, placement, scaling
from funcnn.train.compiled import Evaluation, Step
from funcnn.train.faults import Faults
from funcnn.train.gradients import Passes
from funcnn.train.layerwise import by_layers, scaled_stacks
from funcnn.train.objective import Loss, Metrics, at_step, check_arguments, measured, spoiled_if
from funcnn.train.rates import metered, rates
from funcnn.train.shares import Globs, Optimizers, check_optimizers, chosen
from funcnn.train.state import TrainState, trainable
from funcnn.train.uneven import keeping_rows_split
from funcnn.train.update import clipped, global_norm, update


def train_step(
    model: Module,
    loss: Loss,
    opt: Optimizers,
    accumulate: int = 1,
    weight: Callable[[Any], Any] | None = None,
    loss_scale: Literal["dynamic"] | float | None = None,
    *,
    only: Globs | None = None,
    max_grad_norm: float | None = None,
) -> Step:
    """Makes `step(run, batch) -> (run, metrics)`. It is compiled, and donates the run that it is given.

    The metrics are `"loss"`, `"grad_norm"` (before any clipping), `"lr"` (the rate that an `fn.optim` optimizer
    used) and those of the loss function. With `loss_scale` they include `"loss_scale"` and `"skipped"`.
    `step.lower(run, batch)` and `step.trace` work as they do on a jitted function.

    A step whose loss or gradients are not finite changes no parameter, buffer, moment or average. If the cause was
    a bad value, such as a label out of range, one of the next four calls raises before it touches its run.

    Args:
        model: The model. Parameters that are frozen, or that the loss does not use, stay as they are.
        loss: `loss(bound_model, batch)`, which returns a scalar or `(scalar, {"name": metric})`.
            `loss(bound_model, batch, step)` also gets `run.step`.
        opt: The optimizer, or the `{glob: optimizer}`, that the run was created with.
        accumulate: Cuts the batch's first dimension into this many consecutive microbatches and runs them in
            turn. The loss, the metrics and the one update are those of the whole batch.
        weight: Makes the loss a weighted mean of the microbatches' losses. `weight(microbatch)` counts what
            the loss averaged over, such as unmasked tokens. A microbatch of weight 0 counts for nothing.
        loss_scale: `"dynamic"` or a number, to scale the loss for a float16 backward pass.
        only: A glob or list of globs of the parameters to train. The others get no gradient, and stay as they
            are with their moments and averages. An optimizer that has none of these does not count the step.
        max_grad_norm: Clips the length of all gradients together, whichever optimizers they go to.
    """
    _check(model, loss)
    check_optimizers(opt)
    opt = metered(opt)
    if not isinstance(accumulate, Integral) or accumulate < 1:
        raise ValueError(f"accumulate must be a whole number of 1 or more, got {accumulate!r}.")
    if loss_scale not in (None, "dynamic") and not _is_positive(loss_scale):
        raise ValueError(f'loss_scale must be None, "dynamic" or a positive number, got {loss_scale!r}.')
    if max_grad_norm is not None and not _is_positive(max_grad_norm):
        raise ValueError(f"max_grad_norm must be None or a positive number, got {max_grad_norm!r}.")
    names = [slot.name for slot in slots(model).values() if slot.is_param]
    mine = set(names) if only is None else chosen(only, names, "only=")

    def step(places: Any, split: Split | None, run: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        stacks = scaled_stacks(model, run)
        whole = partial(by_layers, partial(advance, places, split, batch, bool(stacks)), run, stacks)
        return keeping_rows_split(whole, split, batch, accumulate)

    def advance(
        places: Any, split: Split | None, batch: Any, looped: bool, run: TrainState
    ) -> tuple[TrainState, Metrics]:
        learned = trainable(model, run.params)
        moving = nest({name: leaf if name in mine else None for name, leaf in flatten(learned).items()})
        if not jax.tree.leaves(moving):
            which = "all" if only is None else f"all that match {only!r}"
            raise ValueError(f"this {type(model).__name__} has no parameter to train: {which} are frozen.")
        if run.average is not None:
            run.average.check(moving)
        scale = run.scaler["scale"] if loss_scale == "dynamic" else loss_scale
        passes = Passes(model, at_step(loss, run.step), run.params, moving, scale, places, split)
        if accumulate == 1 and weight is None:
            grads, metrics, state = passes.whole(run.state, _step_key(run), batch)
        else:
            grads, metrics, state = accumulation.accumulated(
                passes, run.state, _step_key(run), batch, accumulate, weight
            )
        metrics["grad_norm"] = global_norm(grads, join_below=4096 if places is None else 0)
        finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics["grad_norm"])

        def updated() -> Any:
            slopes = grads if max_grad_norm is None else clipped(grads, metrics["grad_norm"], max_grad_norm)
            params, opt_state = update(model, opt, run, learned, slopes, passes.used, metrics["loss"], places)
            return params, opt_state, state, run.average and run.average.after(params, mine)

        params, opt_state, state, average = _only_if(
            finite, updated, (run.params, run.opt_state, run.state, run.average), looped
        )
        after = replace(run, params=params, state=state, opt_state=opt_state, average=average)
        metrics = rates(opt, learned, grads, run.opt_state, opt_state) | metrics
        if scale is not None:
            metrics |= {"loss_scale": jnp.asarray(scale, jnp.float32), "skipped": ~finite}
        if loss_scale == "dynamic":
            after = replace(after, scaler=scaling.adjust(run.scaler, jnp.isfinite(metrics["grad_norm"])))
        return replace(after, step=run.step + 1), metrics

    def forward(run: TrainState, batch: Any) -> Any:
        one = partial(
            model.apply_with_state,
            run.params,
            run.state,
            train=True,
            rng=_step_key(run),
            method=at_step(loss, run.step),
        )
        return one(batch) if accumulate == 1 else accumulation.on_each(one, batch, accumulate)

    # A dynamic scale finds its level by overflowing now and then, which is no fault.
    dynamic = loss_scale == "dynamic"
    watched = ("loss",) if dynamic else ("loss", "grad_norm")
    consequence = "That step changed nothing, and this call did not use up its run."
    return Step(model, step, Faults(forward, watched, consequence, warn=not dynamic))


def eval_step(model: Module, loss: Loss) -> Evaluation:
    """Makes a compiled `evaluate(run, batch) -> metrics`, with `training` off. It leaves the run as it is.

    Random keys derive from the run and the batch's values: each batch gets its own, and a pass repeats exactly.
    A bad value, such as a label out of range, gives a NaN loss, and one of the next four calls raises.
    """
    _check(model, loss)

    def evaluate(split: Split | None, run: TrainState, batch: Any) -> Metrics:
        rng = None if run.rng is None else jax.random.fold_in(_step_key(run), _fingerprint(batch))
        with placement.within(split, batch):
            metrics, failed = model.apply(
                run.params, batch, state=run.state, rng=rng, method=partial(measured, at_step(loss, run.step))
            )
        return spoiled_if(failed, metrics)

    return Evaluation(
        model, evaluate, Faults(partial(evaluate, None), ("loss",), "Its loss was NaN.", warn=False)
    )


def _only_if(condition: Array, compute: Callable[[], Any], old: Any, looped: bool) -> Any:
    """`compute()` if `condition` holds, and otherwise `old`, a tree of the same arrays."""
    if looped:  # `by_layers` cannot look into a branch.
        return jax.tree.map(partial(jnp.where, condition), compute(), old)
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    new = partial(jax.core.eval_jaxpr, traced.jaxpr)
    leaves = updated_if(condition, jax.tree.leaves(old), list(traced.consts), update=new)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _fingerprint(batch: Any) -> Array:
    """A uint32 that changes with any value of the batch or its position, and not with the mesh."""
    total = jnp.uint32(0)
    for leaf in map(jnp.asarray, jax.tree.leaves(batch)):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        elif jnp.issubdtype(leaf.dtype, jnp.inexact):
            leaf = leaf.real.astype(jnp.float32).view(jnp.uint32)
        words = leaf.astype(jnp.uint32)
        for axis in range(words.ndim):
            words = scramble(words) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        total = scramble(total + 1) + scramble(words).sum(dtype=jnp.uint32)
    return total


def _step_key(run: TrainState) -> Any:
    return None if run.rng is None else jax.random.fold_in(run.rng, run.step)


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _check(model: Module, loss: Loss) -> None:
    slots(model)  # raises unless it is a well-formed model
    if not callable(loss) or isinstance(loss, Module):
        raise TypeError(f"loss must be a function (model, batch), got {type(loss).__name__}.")
    check_arguments(loss)
