"""The learning rates that a step reports."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from funcnn.core.paths import Tree
from funcnn.optim.schedules.base import whole_cycles
from funcnn.optim.state import OptimizerState
from funcnn.optim.transform import Rule, listening
from funcnn.train.shares import Optimizers, shares_of


class _Metered(optax.GradientTransformationExtraArgs):
    """An optimizer that notes the rule of the first `fn.optim` optimizer inside it, as its update is traced.

    The rate is computed again from that rule, because wrappers pass no arguments down, or update inside a branch.
    """

    noted: tuple[Rule, int] | None = None  # with the position of its state

    @classmethod
    def of(cls, opt: optax.GradientTransformation) -> "_Metered":
        def update(grads: Any, opt_state: Any, params: Any = None, **extra: Any) -> Any:
            heard: list[tuple[Rule, int] | None] = []
            with whole_cycles(), listening(lambda *found: heard.append(_located(opt_state, *found))):
                result = optax.with_extra_args_support(opt).update(grads, opt_state, params, **extra)
            if heard:  # An update under `jax.jit` is not traced a second time.
                own.noted = heard[0]
            return result

        own = cls(opt.init, update)
        return own

    def rate(self, before: Any, after: Any) -> Any:
        """The rate of the update from one state to the other, or None if it is not known."""
        if self.noted is not None:
            rule, position = self.noted
            return rule.rate(_nodes(before, OptimizerState)[position])
        injected = [
            node.hyperparams[name]
            for node in _nodes(after, optax.InjectStatefulHyperparamsState)
            for name in node.hyperparams.keys() & {"lr", "learning_rate"}
        ]
        return injected[0] if len(injected) == 1 else None


def _located(opt_state: Any, rule: Rule, state: OptimizerState) -> tuple[Rule, int] | None:
    """`rule` and the position of its state in `opt_state`, if its rate can be computed outside the present trace."""
    # Under `inject_hyperparams` a rule holds traced values.
    held = jax.make_jaxpr(lambda state: rule.rate(state))(state._replace(moments={})).consts
    if any(isinstance(value, jax.core.Tracer) for value in held):
        return None
    states = _nodes(opt_state, OptimizerState)
    same = [index for index, one in enumerate(states) if one.step is state.step]
    # A branch gets copies of the states.
    alike = [index for index, one in enumerate(states) if type(one) is type(state)]
    return next(((rule, index) for index in same + alike), None)


def _nodes(tree: Any, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in leaves if isinstance(node, kind)]


def metered(opt: Optimizers) -> Optimizers:
    """The same optimizers, such that `rates` can read them once their updates have been traced."""
    if isinstance(opt, Mapping):
        return {globs: _Metered.of(one) for globs, one in opt.items()}
    return _Metered.of(opt)


def rates(opt: Optimizers, learned: Tree, grads: Tree, before: Any, after: Any) -> dict[str, Array]:
    """`{"lr": rate}` if one optimizer has gradients, and otherwise `"lr/<glob>"` for each."""
    shares = [share for share in shares_of(opt, learned) if jax.tree.leaves(share.of(grads))]
    found = {}
    for share in shares:
        if (rate := share.opt.rate(share.state_in(before), share.state_in(after))) is not None:
            found["lr" if len(shares) == 1 else f"lr/{share.key}"] = jnp.asarray(rate, jnp.result_type(float))
    return found
