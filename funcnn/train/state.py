"""`TrainState`: everything that a training step reads and writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

from funcnn import fp8
from funcnn.core import Module
from funcnn.core.explicit import auto_context, explicit_mesh, to_auto
from funcnn.core.forms import Encoded
from funcnn.core.initialize import check_key
from funcnn.core.paths import Tree, flatten, nest
from funcnn.core.placement import check_alive, snapshot
from funcnn.core.scope import gather
from funcnn.core.slots import slots
from funcnn.train import placement
from funcnn.train.average import Average, Decay, check_decay
from funcnn.train.scaling import new_scaler
from funcnn.train.shares import Optimizers, check_optimizers, joined, shares_of
from funcnn.train.view import View


@dataclass(frozen=True)
class TrainState:
    """A training run, as a pytree. Make one with `create`, and a changed copy with `dataclasses.replace`.

    Attributes:
        params: The model's parameters.
        state: The model's buffers.
        opt_state: The optimizer's state, or `{glob: state}` for several.
        step: How many steps have run, skipped ones included.
        rng: The run's key, or None. It never changes: each step folds `step` into it.
        scaler: The state of `loss_scale="dynamic"`.
        average: What `ema` is read from, or None.
    """

    params: Tree
    state: Tree
    opt_state: Any
    step: Array
    rng: Array | None
    scaler: dict[str, Any] = field(default_factory=new_scaler)
    average: Average | None = None

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # As a pytree, a run that was donated still serves as a pattern, such as `like` in `Manager.restore`.
            value = object.__getattribute__(self, name)
            if name in _FIELDS:
                check_alive(value, f"run.{name}")
            return value

    @classmethod
    def create(
        cls,
        params: Mapping[str, Any],
        opt: Optimizers,
        *,
        state: Mapping[str, Any] | None = None,
        rng: Array | None = None,
        model: Module | None = None,
        ema: Decay | None = None,
    ) -> "TrainState":
        """Starts a run at step 0, with its own copy of every array, because a step donates them.

        Moments and averages take their parameter's placement, and other leaves are replicated on the same devices.
        Abstract parameters (`jax.ShapeDtypeStruct`) give an abstract run, to lower a step or restore into.

        Args:
            params: The parameters.
            opt: Any optax optimizer, or `{glob: optimizer}`. Each parameter then goes to the first glob that
                matches its path in `params`. A key may also be a tuple of globs.
            state: The buffers, if the model has any.
            rng: A key, if the model draws random numbers.
            model: If given, its frozen parameters get no moments or average, and an optimizer that reads the shapes of
                weights, such as Muon, learns which of them are stacked, fused or padded.
            ema: The decay of a moving average of the parameters, such as 0.999, which `run.ema` gives. It may
                be a function of how many values the average has taken in.
        """
        check_optimizers(opt)
        if ema is not None:
            check_decay(ema)
            ema = ema if callable(ema) else float(ema)
        if not isinstance(params, Mapping):
            raise TypeError(f"params must be the dict that model.init returns, got {type(params).__name__}.")
        if rng is not None and not isinstance(rng, jax.ShapeDtypeStruct):
            check_key(rng)
        check_alive((params, state, rng), "an array of params, state or rng")
        everywhere = placement.home((params, state))
        run = cls(dict(params), dict(state or {}), None, np.array(0, np.int32), rng)  # type: ignore[arg-type]
        abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params))
        run = placement.settle(_abstract(run) if abstract else snapshot(run), everywhere)

        def learned(params: Tree) -> Tree:
            return params if model is None else trainable(model, params)

        decoded = jax.eval_shape(lambda params: fp8.dequantize(learned(params)), run.params)
        views = [
            (share, View() if model is None else View.of(model, share.opt, share.of(decoded)))
            for share in shares_of(opt, decoded)
        ]

        def start(run: TrainState) -> TrainState:
            params = to_auto(run.params, mesh := explicit_mesh(run.params))
            with auto_context(mesh):
                weights = fp8.dequantize(learned(params))
                opt_state = joined({s.key: view.start(s.opt, s.of(weights)) for s, view in views})
                average = None if ema is None else Average.of(learned(params), ema)
            # `jnp.array` copies. It also fixes a weak type, which would change in the first step.
            return jax.tree.map(
                lambda leaf: jnp.array(leaf, jnp.result_type(leaf)),
                replace(run, opt_state=opt_state, average=average),
            )

        if everywhere is None:
            return jax.eval_shape(start, run) if abstract else jax.jit(start)(run)
        shapes = jax.eval_shape(start, run)
        values = _values(_abstract(run.params))
        moments = {
            s.key: placement.like_params(s.state_in(shapes.opt_state), view.seen(s.of(values)), everywhere)
            for s, view in views
        }
        places = replace(
            jax.tree.map(placement.sharding_of, run),
            opt_state=joined(moments),
            average=placement.like_params(shapes.average, values, everywhere),
        )
        if abstract:
            return jax.tree.map(lambda leaf, place: leaf.update(sharding=place), shapes, places)
        return jax.jit(start, out_shardings=places)(run)

    @property
    def ema(self) -> Tree:
        """The averaged parameters, with the tree, dtypes and placement of `params`. They go with `state`."""
        if self.average is None:
            raise AttributeError("this run keeps no average. Pass ema=0.999 to TrainState.create.")
        return self.average.as_params(self.params)

    def with_ema(self) -> "TrainState":
        """This run with `ema` as its `params`, to evaluate. It shares its arrays with this one."""
        return replace(self, params=self.ema, average=None)

    def _fn_as_saved(self, has: Callable[[str], bool]) -> tuple["TrainState", Callable[[Any], "TrainState"]]:
        """This run as a checkpoint holds it that `has` some fields, and what makes the restored one like this."""
        *rest, average = (vars(self)[name] for name in _FIELDS)
        if average is None and has("average"):
            raise ValueError(
                "this step holds averaged weights, and the run given as `like` has no place for them. Create it "
                "with ema=, of any decay. To go on without them, take dataclasses.replace(run, average=None) then."
            )
        if average is None or has("average"):
            return self, lambda run: run
        return TrainState(*rest), lambda run: replace(run, average=average.restarted(run.params))


_FIELDS = tuple(field.name for field in fields(TrainState))


def _children(run: TrainState) -> tuple[list[Any], tuple[str, ...]]:
    """A run without an average has no such child, so its checkpoints do not name one."""
    values = vars(run)
    names = _FIELDS[:-1] if values.get("average") is None else _FIELDS
    return [values[name] for name in names], names


def _keyed_children(run: TrainState) -> tuple[list[Any], tuple[str, ...]]:
    children, names = _children(run)
    return list(zip(map(GetAttrKey, names), children, strict=True)), names


jax.tree_util.register_pytree_with_keys(
    TrainState, _keyed_children, lambda _, children: TrainState(*children), _children
)


def _abstract(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement.sharding_of(x)), tree
    )


def _values(params: Tree) -> Tree:
    """`params`, with the array of values in place of each encoded leaf."""
    return nest(
        {name: jax.tree.leaves(x)[0] if isinstance(x, Encoded) else x for name, x in flatten(params).items()}
    )


def trainable(model: Module, params: Mapping[str, Any]) -> Tree:
    """`params` with None in place of each frozen or integer leaf."""
    values = gather(model, params, "params")
    for slot in slots(model).values():
        if slot.is_param and not (slot.leaf.trainable and jnp.issubdtype(slot.leaf.dtype, jnp.inexact)):
            values[slot.name] = None
    return nest(values)
