"""Applying an optimizer to the parameters that train."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import GetAttrKey

from funcnn import fp8
from funcnn.core import Module
from funcnn.core.paths import Tree, flatten, listing, nest
from funcnn.core.slots import slots
from funcnn.core.unused import no_gradient
from funcnn.train.gradients import overlay
from funcnn.train.objective import widen
from funcnn.train.placement import owner
from funcnn.train.shares import Optimizers, Share, joined, shares_of
from funcnn.train.state import TrainState
from funcnn.train.view import View

# Where `optax.MultiSteps` and `optax.apply_every` keep the gradients of earlier steps, which must still be applied.
_ACCUMULATORS = {GetAttrKey("acc_grads"), GetAttrKey("grad_acc")}
_START_AGAIN = "Start with TrainState.create(run.params, opt, state=run.state, model=model)."


def global_norm(grads: Tree, join_below: int = 0) -> Array:
    """The length of all gradients as one vector.

    Leaves with fewer than `join_below` elements are summed together. On a CPU each would compile kernels of its
    own, but joining sharded leaves would gather them.
    """
    leaves = [grad.squeeze() for grad in jax.tree.leaves(grads)]
    small = [leaf.ravel() for leaf in leaves if leaf.size < join_below]
    # XLA would store a plain square, to share it with the optimizer's second moment.
    total = jnp.abs(sum(jnp.sum(leaf * -leaf) for leaf in leaves if leaf.size >= join_below))
    if small:
        joined = jnp.concatenate(small)
        total += jnp.vdot(joined, joined, precision="highest")
    return jnp.sqrt(total)


def clipped(grads: Tree, norm: Array, limit: float) -> Tree:
    """`grads`, whose length is `norm`, as `torch.nn.utils.clip_grad_norm_` leaves them."""
    factor = jnp.minimum(limit / (norm + 1e-6), 1)
    return jax.tree.map(lambda grad: grad * factor.astype(grad.dtype), grads)


def update(
    model: Module,
    opt: Optimizers,
    run: TrainState,
    learned: Tree,
    grads: Tree,
    used: Collection[str],
    loss: Array,
    places: Any,
) -> tuple[Tree, Any]:
    """The new parameters and optimizer state. Leaves that are not in `used` stay as they are, with their moments.

    `learned` has None for frozen leaves, and `grads` also for those that this step leaves to another. An optimizer
    that gets no gradient at all does not count the step.
    """
    shares, params, states = shares_of(opt, learned), run.params, {}
    keys = [share.key for share in shares]
    if keys != [None] and (not isinstance(run.opt_state, Mapping) or run.opt_state.keys() != set(keys)):
        raise ValueError(f"the run's opt_state was not made for optimizers of {keys}. {_START_AGAIN}")
    for share in shares:
        states[share.key] = share.state_in(run.opt_state)
        if jax.tree.leaves(own := share.of(grads)):
            moved, states[share.key] = _update_share(
                model, share, run, share.of(learned), own, used, loss, places
            )
            params = overlay(params, moved)
    return params, joined(states)


def _update_share(
    model: Module,
    share: Share,
    run: TrainState,
    learned: Tree,
    grads: Tree,
    used: Collection[str],
    loss: Array,
    places: Any,
) -> tuple[Tree, Any]:
    """One optimizer's new `learned` and its new state. It computes in float32 or wider."""
    before = share.state_in(run.opt_state)
    view, known = _known_to(model, share.opt, before, share.of(run.params), learned, places)
    weights, slopes = flatten(jax.tree.map(widen, known)), flatten(grads)
    names = {key: name for name in weights for key in view.names(name)}
    idle: dict[str, Any] = {name: True for name in weights if name not in used}
    for path, waiting in jax.tree.leaves_with_path(before):
        name = names.get(owner(path, names) or "", "")
        if name in idle and slopes[name] is not None and _ACCUMULATORS.intersection(path):
            idle[name] &= ~waiting.any()
    for name, rests in idle.items():
        # With zeros for both, a leaf adds nothing to a norm that the optimizer takes over all of them.
        slopes[name] = jax.tree.map(no_gradient, weights[name])
        weights[name] = jax.tree.map(partial(jnp.where, rests, 0), weights[name])
    seen, unused = view.seen(nest(weights)), {key: idle[name] for key, name in names.items() if name in idle}
    updates, opt_state = view.told(share.opt).update(
        view.seen(nest(slopes)), before, seen, value=loss, unused=unused
    )

    def kept(path: Any, new: Any, old: Array) -> Array:
        # Float32 gradients would widen the half-precision moments of optax's own optimizers.
        new, name = jnp.asarray(new, old.dtype), owner(path, names)
        return jnp.where(unused[name], old, new) if name in unused else new

    changes = flatten(view.stored(updates))
    for name, rests in idle.items():
        changes[name] = None if rests is True else jnp.where(rests, 0, changes[name])
    moved = fp8.apply_updates(learned, nest(changes), run.step)
    return moved, jax.tree.map_with_path(kept, opt_state, before)


def _known_to(
    model: Module, opt: optax.GradientTransformation, opt_state: Any, stored: Tree, learned: Tree, places: Any
) -> tuple[View, Tree]:
    """How the optimizer sees the parameters, and the decoded ones that its state was made for."""
    some, every = fp8.dequantize(learned), fp8.dequantize(stored)
    view = View.of(model, opt, some, places)
    for params in some, every:
        if _outline(jax.eval_shape(partial(view.start, opt), params)) == _outline(opt_state):
            return view, params
    cause = "the run's opt_state was made for another optimizer, or other frozen parameters."
    formed = [slot.name for slot in slots(model).values() if slot.is_param and slot.shape != slot.leaf.shape]
    if formed and _outline(jax.eval_shape(partial(View().start, opt), every)) == _outline(opt_state):
        cause = (
            "this optimizer's step depends on the shape or the norm of each weight, but the run's opt_state was made "
            f"without the model, for {listing(formed, 3)} as Scan or parallelize stores them."
        )
    raise ValueError(f"{cause} {_START_AGAIN}")


def _outline(tree: Any) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
