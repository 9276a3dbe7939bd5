"""`TrainState`: everything that a training step reads and writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from funcnn import fp8
from funcnn.core import Module
from funcnn.core.explicit import auto_context, explicit_mesh, to_auto
from funcnn.core.forms import Encoded
from funcnn.core.initialize import check_key
from funcnn.core.paths import Tree, flatten, nest
from funcnn.core.placement import snapshot
from funcnn.core.scope import gather
from funcnn.core.slots import slots
from funcnn.train import placement
from funcnn.train.scaling import new_scaler
from funcnn.train.view import View


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """A training run, as a pytree. Make one with `create`, and a changed copy with `dataclasses.replace`.

    Attributes:
        params: The model's parameters.
        state: The model's buffers.
        opt_state: The optimizer's state.
        step: How many steps have run, skipped ones included.
        rng: The run's key, or None. It never changes: each step folds `step` into it.
        scaler: The state of `loss_scale="dynamic"`.
    """

    params: Tree
    state: Tree
    opt_state: Any
    step: Array
    rng: Array | None
    scaler: dict[str, Any] = field(default_factory=new_scaler)

    @classmethod
    def create(
        cls,
        params: Mapping[str, Any],
        opt: optax.GradientTransformation,
        *,
        state: Mapping[str, Any] | None = None,
        rng: Array | None = None,
        model: Module | None = None,
    ) -> "TrainState":
        """Starts a run at step 0, with its own copy of every array, because a step donates them.

        Moments take their parameter's placement, and other leaves are replicated on the same devices.
        Abstract parameters (`jax.ShapeDtypeStruct`) give an abstract run, to lower a step or restore into.

        Args:
            params: The parameters.
            opt: Any optax optimizer.
            state: The buffers, if the model has any.
            rng: A key, if the model draws random numbers.
            model: If given, its frozen parameters get no moments, and an optimizer that reads the shapes of
                weights, such as Muon, gets those of a `Scan` or a parallel model layer by layer.
        """
        check_optimizer(opt)
        if not isinstance(params, Mapping):
            raise TypeError(f"params must be the dict that model.init returns, got {type(params).__name__}.")
        if rng is not None and not isinstance(rng, jax.ShapeDtypeStruct):
            check_key(rng)
        everywhere = placement.home((params, state))
        run = cls(dict(params), dict(state or {}), None, np.array(0, np.int32), rng)  # type: ignore[arg-type]
        abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params))
        run = placement.settle(_abstract(run) if abstract else snapshot(run), everywhere)

        def learned(params: Tree) -> Tree:
            return fp8.dequantize(params if model is None else trainable(model, params))

        view = View() if model is None else View.of(model, opt, jax.eval_shape(learned, run.params))

        def start(run: TrainState) -> TrainState:
            params = to_auto(run.params, mesh := explicit_mesh(run.params))
            with auto_context(mesh):
                opt_state = opt.init(view.seen(learned(params)))
            # `jnp.array` copies. It also fixes a weak type, which would change in the first step.
            return jax.tree.map(
                lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), replace(run, opt_state=opt_state)
            )

        if everywhere is None:
            return jax.eval_shape(start, run) if abstract else jax.jit(start)(run)
        shapes = jax.eval_shape(start, run)
        moments = placement.like_params(
            shapes.opt_state, view.seen(_values(_abstract(run.params))), everywhere
        )
        places = replace(jax.tree.map(placement.sharding_of, run), opt_state=moments)
        if abstract:
            return jax.tree.map(lambda leaf, place: leaf.update(sharding=place), shapes, places)
        return jax.jit(start, out_shardings=places)(run)


def _abstract(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement.sharding_of(x)), tree
    )


def _values(params: Tree) -> Tree:
    """`params`, with the array of values in place of each encoded leaf."""
    return nest(
        {name: jax.tree.leaves(x)[0] if isinstance(x, Encoded) else x for name, x in flatten(params).items()}
    )


def check_optimizer(opt: Any) -> None:
    """Raises unless `opt` is an optax optimizer."""
    if not (hasattr(opt, "init") and hasattr(opt, "update")) or isinstance(opt, Module):
        raise TypeError(f"expected an optimizer, such as fn.optim.adamw(1e-3), got {type(opt).__name__}.")


def trainable(model: Module, params: Mapping[str, Any]) -> Tree:
    """`params` with None in place of each frozen or integer leaf."""
    values = gather(model, params, "params")
    for slot in slots(model).values():
        if slot.is_param and not (slot.leaf.trainable and jnp.issubdtype(slot.leaf.dtype, jnp.inexact)):
            values[slot.name] = None
    return nest(values)
