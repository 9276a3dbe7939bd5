"""The learning rates that a step reports."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from funcnn.core.paths import Tree
from funcnn.optim.transform import OptimizerState, Rule, listening
from funcnn.train.shares import Optimizers, shares_of


class _Metered(optax.GradientTransformationExtraArgs):
    """An optimizer that notes the rule of the `fn.optim` optimizer inside it, as its update is traced.

    The rate is computed again from that rule, because wrappers pass no arguments down, or update inside a branch.
    """

    rule: Rule | None = None

    @classmethod
    def of(cls, opt: optax.GradientTransformation) -> "_Metered":
        def note(rule: Rule, state: OptimizerState) -> None:
            # Under `inject_hyperparams` a rule holds values that exist only in this trace.
            held = jax.make_jaxpr(lambda state: rule.rate(state))(state._replace(moments={})).consts
            own.rule = None if any(isinstance(value, jax.core.Tracer) for value in held) else rule

        def update(*args: Any, **extra: Any) -> Any:
            with listening(note):
                return optax.with_extra_args_support(opt).update(*args, **extra)

        own = cls(opt.init, update)
        return own

    def rate(self, before: Any, after: Any) -> Any:
        """The rate of the update from one state to the other, or None if there is not just one to tell."""
        ours = _nodes(before, OptimizerState)
        if self.rule is not None and len(ours) == 1:
            return self.rule.rate(ours[0])
        injected = [
            node.hyperparams[name]
            for node in _nodes(after, optax.InjectStatefulHyperparamsState)
            for name in node.hyperparams.keys() & {"lr", "learning_rate"}
        ]
        return injected[0] if len(injected) == 1 else None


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
