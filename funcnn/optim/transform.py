"""Turns an update rule for one leaf into an optax transformation of a tree, with parameter groups."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from funcnn.core.forms import Encoded
from funcnn.core.paths import listing, matches
from funcnn.core.precision import accumulator
from funcnn.core.unused import is_no_gradient
from funcnn.optim.schedules.base import Schedule, whole_cycles
from funcnn.optim.schedules.plateau import Plateau, ReduceOnPlateau
from funcnn.optim.state import OptimizerState, PlateauState, value_at
from funcnn.optim.stored import Form, forms_of, stored_as

Rate = float | Array | Callable[[Array], Any]
Groups = Mapping[str, Mapping[str, Any]]
Moments = dict[str, Array]
# (the leaf's position, gradient, moments, parameter) -> (update, new moments)
LeafStep = Callable[[int, Array, Moments, Array], tuple[Array, Moments]]

# Names the operations of these optimizers in a program. Each treats every element alike, or asks `forms_of` what
# a leaf holds, so none needs a stack taken apart.
KNOWS_FORMS = "funcnn.optim"

# The hyperparameters that take a schedule, in any rule that has them.
_SCHEDULED = ("lr", "lr_scale", "weight_decay", "momentum", "betas", "alpha")


def in_use(value: Any) -> bool:
    """Whether a hyperparameter may be non-zero, as a schedule or an array may."""
    return isinstance(value, Array) or value != 0


def check_range(name: str, value: Any, below: float = float("inf")) -> None:
    """Raises unless a hyperparameter lies in `[0, below)`. Arrays may be traced, so they pass, as do schedules."""
    if isinstance(value, Array) and value.ndim == 0:
        return
    if callable(value) and name.partition("[")[0] in _SCHEDULED:
        return
    if not isinstance(value, Real):
        hint = " An optimizer takes no parameters; pass them to its init." if name == "lr" else ""
        raise TypeError(f"expected a number for {name}, got {type(value).__name__}.{hint}")
    if not 0 <= float(value) < below:
        raise ValueError(f"expected 0 <= {name} < {below}, got {value}.")


class Leaf(NamedTuple):
    """What a rule gets of one parameter, in float32 or wider. `param` is None if `update` was given none."""

    position: int
    name: str
    form: Form
    grad: Array
    moments: Moments
    param: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule(ABC):
    """The hyperparameters of one group of parameters, and the update that they define.

    `step` is called on the result of `now`, so it meets a scalar array where the user gave a schedule.
    """

    lr: Rate
    weight_decay: Any
    maximize: bool
    lr_scale: Rate = 1.0

    def __post_init__(self) -> None:
        check_range("lr", self.lr)
        check_range("lr_scale", self.lr_scale)
        check_range("weight_decay", self.weight_decay)

    def rate(self, state: OptimizerState) -> Any:
        """The learning rate of the update that starts from `state`."""
        now: Any = self.now(state)
        return now.lr * now.lr_scale

    def now(self, state: OptimizerState) -> Self:
        """This rule with the value of each schedule, for the update that starts from `state`."""
        names = [name for name in _SCHEDULED if hasattr(self, name)]
        with whole_cycles():
            return replace(self, **{name: value_at(name, getattr(self, name), state) for name in names})

    @abstractmethod
    def buffers(self) -> list[str]:
        """The names of the moments that leaves keep."""

    def buffers_for(self, form: Form) -> list[str]:
        """Those of `buffers` that a leaf of this form keeps."""
        return self.buffers()

    def initial(self, buffer: str, zeros: Array, form: Form) -> Array:
        """A moment before the first step, from zeros with its parameter's shape and placement."""
        return zeros

    def forms(self, names: list[str], leaves: list[Any], certain: bool) -> list[Any]:
        """What each leaf holds."""
        return forms_of(names, leaves, certain=certain)

    @abstractmethod
    def step(self, steps: Array, lr: Any, leaves: list[Leaf]) -> list[tuple[Array, Moments]]:
        """The update and new moments of each leaf. `steps[leaf.position]` counts its earlier ones."""

    def decayed(self, grad: Array, param: Array) -> Array:
        """The gradient with the L2 penalty added."""
        return grad + self.weight_decay * param if in_use(self.weight_decay) else grad

    def shrunk(self, update: Array, lr: Any, param: Array) -> Array:
        """The update with decoupled weight decay added."""
        return update - lr * self.weight_decay * param if in_use(self.weight_decay) else update


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Rule):
    """A rule that treats every element alike, and so need not know how a leaf is stored."""

    def forms(self, names: list[str], leaves: list[Any], certain: bool) -> list[Any]:
        return [Form(getattr(leaf, "shape", ())) for leaf in leaves]

    @abstractmethod
    def at(self, steps: Array, lr: Any) -> LeafStep:
        """The update of a leaf. `steps` counts each leaf's earlier ones, and what follows from it is computed here."""

    def step(self, steps: Array, lr: Any, leaves: list[Leaf]) -> list[tuple[Array, Moments]]:
        one = self.at(steps, lr)
        return [one(leaf.position, leaf.grad, leaf.moments, leaf.param) for leaf in leaves]


def _cycled(rule: Rule) -> Rule:
    """`rule` with the momentum that the schedule of its rate prescribes, if that does, as `OneCycleLR` does."""
    cycle = rule.lr.momentum if isinstance(rule.lr, Schedule) else None
    if cycle is None:
        return rule
    name = "betas" if hasattr(rule, "betas") else "momentum"
    if not hasattr(rule, name):
        raise ValueError(
            "this optimizer has no momentum or betas to cycle. Give the schedule cycle_momentum=False."
        )
    own, *others = getattr(rule, name) if name == "betas" else [getattr(rule, name)]
    if callable(own):
        raise ValueError(
            f"both the schedule of lr and that of {name} set the momentum. Give the first cycle_momentum=False."
        )
    changes: dict[str, Any] = {name: (cycle, *others) if others else cycle}
    return replace(rule, **changes)


class _Grouping:
    """Finds each leaf's rule. Every glob that matches contributes; on a conflict the first wins."""

    def __init__(self, default: Rule, groups: Groups | None) -> None:
        groups = {} if groups is None else groups
        if not isinstance(groups, Mapping) or not all(
            isinstance(glob, str) and isinstance(overrides, Mapping) for glob, overrides in groups.items()
        ):
            raise TypeError(
                f'expected groups such as {{"*.bias": {{"weight_decay": 0.0}}}}, got {groups!r:.200}.'
            )
        self.groups = {glob: dict(overrides) for glob, overrides in groups.items()}
        self.default = default
        self.rules: dict[tuple[str, ...], Rule] = {(): _cycled(default)}
        known = [field.name for field in fields(default)]
        for glob, overrides in self.groups.items():
            if unknown := [name for name in overrides if name not in known]:
                raise ValueError(f"group {glob!r} sets {unknown}; expected some of {known}.")
            _check_follows_schedule(glob, default.lr, overrides.get("lr"))
            try:
                self.rules[glob,] = _cycled(replace(default, **overrides))
            except (TypeError, ValueError) as error:
                raise type(error)(f"group {glob!r}: {error}") from None
        values = [getattr(rule, name, None) for rule in self.rules.values() for name in _SCHEDULED]
        self.watches = {value._watch for value in values if isinstance(value, ReduceOnPlateau)}
        if len(self.watches) > 1:
            raise ValueError(
                "an optimizer's groups reach a plateau together, so their reduce_lr_on_plateau may differ only in lr, "
                "factor, min_lr and eps. Otherwise give each group an optimizer of its own."
            )

    def assign(self, names: list[str]) -> list[Rule]:
        found = [tuple(glob for glob in self.groups if matches(name, glob)) for name in names]
        for glob in self.groups:
            check_matches(f"group {glob!r}", glob, names)
        for globs in set(found) - self.rules.keys():
            overrides = {name: value for glob in reversed(globs) for name, value in self.groups[glob].items()}
            self.rules[globs] = _cycled(replace(self.default, **overrides))
        return [self.rules[globs] for globs in found]

    def plainest(self, rules: list[Rule]) -> Rule:
        """The one of `rules` that the fewest globs make, and of those the last."""
        order, used = list(self.groups), set(rules)
        found = [globs for globs, rule in self.rules.items() if rule in used]
        return self.rules[
            max(found, key=lambda globs: (-len(globs), list(map(order.index, globs))), default=())
        ]


def check_matches(label: str, glob: str, names: list[str]) -> None:
    """Raises unless `glob` matches one of the parameters `names`."""
    if not any(matches(name, glob) for name in names):
        raise ValueError(
            f"{label} matches no parameter. The paths include {listing(names)}. "
            "A tied weight has only its first path, and the layers of a Scan have no index."
        )


def _check_follows_schedule(glob: str, default: Rate, own: Rate | None) -> None:
    # `optax.inject_hyperparams` turns a schedule into a traced array.
    fixed = isinstance(own, Real | Array) and not isinstance(own, jax.core.Tracer) and float(own) != 0
    if (callable(default) or isinstance(default, jax.core.Tracer)) and fixed:
        raise ValueError(
            f'group {glob!r} sets "lr": {own}, which would not follow the schedule of the other parameters. Give '
            f'it "lr_scale", a multiple of their rate, or "lr": optax.constant_schedule({own}) to keep it fixed.'
        )


def flatten_named(tree: Any) -> tuple[list[str], list[Any], Any]:
    """Dotted paths, leaves and structure. An encoded array, and the None of a frozen one, are leaves."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is None or isinstance(x, Encoded))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs]
    return names, [leaf for _, leaf in pairs], structure


def _decoded(leaf: Any) -> Any:
    return leaf.dequantize() if isinstance(leaf, Encoded) else leaf


def zeros_like(param: Array, dtype: DTypeLike) -> Array:
    """Zeros with the shape and sharding of `param`."""
    if isinstance(param, jax.core.Tracer):
        # Under jit a constant is replicated. Zeros computed from the parameter take its sharding.
        return (jnp.abs(param) < 0).astype(dtype)
    return jnp.zeros_like(param, dtype)


def _zero_moment(name: str, param: Array) -> Array:
    dtype = jnp.result_type(param)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name}: expected a floating-point parameter, got {dtype}. Make it a Buffer.")
    return zeros_like(param, accumulator(dtype))


# A listener changes nothing in what is traced, so it is no part of jit's cache key.
_listener: ContextVar[Callable[[Rule, OptimizerState], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Rule, OptimizerState], None]) -> Iterator[None]:
    """Inside it, each update calls `listener` with the rule whose rate is to be reported, and its state."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def transformation(default: Rule, groups: Groups | None) -> optax.GradientTransformation:
    """The optimizer that applies `default`, as `groups` changes it, to every leaf."""
    grouping = _Grouping(default, groups)

    @jax.named_scope(KNOWS_FORMS)
    def init(params: Any) -> OptimizerState:
        names, leaves, structure = flatten_named(params)
        rules, forms = grouping.assign(names), default.forms(names, leaves, certain=False)
        columns: dict[str, list[Array | None]] = {
            buffer: [None] * len(leaves) for rule in dict.fromkeys(rules) for buffer in rule.buffers()
        }
        with stored_as(None):  # so that JAX reuses what it has traced for other models
            for index, (name, leaf, rule, form) in enumerate(zip(names, leaves, rules, forms, strict=True)):
                for buffer in () if leaf is None else rule.buffers_for(form):
                    columns[buffer][index] = rule.initial(buffer, _zero_moment(name, _decoded(leaf)), form)
        moments = {buffer: structure.unflatten(column) for buffer, column in columns.items()}
        state = OptimizerState(jnp.zeros((), jnp.int32), moments, jnp.zeros(len(leaves), jnp.int32))
        return PlateauState(*state, Plateau.start()) if grouping.watches else state

    @jax.named_scope(KNOWS_FORMS)
    def update(
        grads: Any,
        state: OptimizerState,
        params: Any = None,
        *,
        unused: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> tuple[Any, OptimizerState]:
        """`unused` says by name which leaves have no gradient. Without it, finding them takes a pass over each."""
        names, leaves, structure = flatten_named(grads)
        weights = [None] * len(leaves) if params is None else structure.flatten_up_to(params)
        columns = {buffer: structure.flatten_up_to(tree) for buffer, tree in state.moments.items()}
        rules, forms = grouping.assign(names), default.forms(names, leaves, certain=True)
        if listener := _listener.get():
            moving = [rule for rule, grad in zip(rules, leaves, strict=True) if grad is not None]
            listener(grouping.plainest(moving), state)
        updates: list[Array | None] = [None] * len(leaves)
        idle: list[Any] = [True] * len(leaves)
        with stored_as(None):
            grads, members = list(map(_decoded, leaves)), defaultdict(list)
            for index, (name, grad, rule, form) in enumerate(zip(names, grads, rules, forms, strict=True)):
                if grad is None:
                    continue
                before: dict[str, Any] = {
                    key: columns[key][index] if key in columns else None for key in rule.buffers_for(form)
                }
                leaf = _widened(rule, Leaf(index, name, form, grad, before, _decoded(weights[index])))
                idle[index] = is_no_gradient(grad) if unused is None else unused.get(name, False)
                if idle[index] is True:
                    updates[index] = jnp.zeros_like(grad)
                else:
                    members[rule].append(leaf)
            for rule, own in members.items():
                now = rule.now(state)
                results = now.step(state.step - state.missed, now.rate(state), own)
                for leaf, result in zip(own, results, strict=True):
                    index = leaf.position
                    updates[index], after = _narrowed(result, grads[index], leaf.moments, idle[index])
                    for buffer, moment in after.items():
                        columns[buffer][index] = moment
        trees = {buffer: structure.unflatten(column) for buffer, column in columns.items()}
        missed = state.missed + jnp.array(idle, jnp.int32)
        state = state._replace(step=optax.safe_increment(state.step), moments=trees, missed=missed)
        return structure.unflatten(updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _widened(rule: Rule, leaf: Leaf) -> Leaf:
    """Checks a leaf, and brings it to float32 or wider."""
    _, name, _, grad, moments, param = leaf
    if missing := [buffer for buffer, moment in moments.items() if moment is None]:
        raise ValueError(
            f"{name}: got a gradient, but the optimizer's state holds no {missing[0]} for it. "
            "After unfreezing a parameter or changing the optimizer, create the state again."
        )
    if param is None and in_use(rule.weight_decay):
        raise ValueError(f"{name}: weight decay needs the parameters. Call update(grads, state, params).")
    if param is not None and jnp.shape(param) != jnp.shape(grad):
        raise ValueError(f"{name}: expected a gradient of shape {jnp.shape(param)}, got {jnp.shape(grad)}.")
    wide = jnp.asarray(grad, accumulator(jnp.result_type(grad)))
    param = None if param is None else jnp.asarray(param, wide.dtype)
    return leaf._replace(grad=-wide if rule.maximize else wide, param=param)


def _narrowed(
    result: tuple[Array, Moments], grad: Array, before: Moments, idle: Any
) -> tuple[Array, Moments]:
    """A leaf's step, unless it is idle. The update has the gradient's dtype, as optax's wrappers expect."""
    update, new = result
    result = update.astype(jnp.result_type(grad)), {key: new[key].astype(before[key].dtype) for key in new}
    if idle is False:
        return result
    return jax.tree.map(partial(jnp.where, idle), (jnp.zeros_like(grad), before), result)
