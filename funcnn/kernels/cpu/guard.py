"""A guarded update as a branch.

Under a select, XLA:CPU derives each weight's new moments a second time from the old ones, and so copies those: a
third more scratch memory for a large model. A GPU would have to stop for a branch, and a CPU does not.
"""

from jax import Array, lax

from funcnn.ops.guard import Update, updated_if


def _branch(condition: Array, old: list[Array], inputs: list[Array], *, update: Update) -> list[Array]:
    return lax.cond(condition, lambda: update(inputs), lambda: old)


updated_if.register("cpu", forward=_branch)
