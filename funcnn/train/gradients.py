"""The loss, metrics, gradients and new buffers of one batch."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from funcnn.core import Module, module
from funcnn.core.paths import Tree, flatten, nest
from funcnn.core.split import Split
from funcnn.fp8.arithmetic import gradients_of, probes_of, with_probes
from funcnn.fp8.tensor import dequantize
from funcnn.train import placement
from funcnn.train.objective import Loss, Metrics, measured, spoiled_if, widen


class Outcome(NamedTuple):
    """What a batch gives. `grads` is float32 or wider, with None for frozen leaves; `metrics` includes the loss."""

    grads: Tree
    metrics: Metrics
    state: Tree


def overlay(params: Tree, learned: Tree) -> Tree:
    """`params`, with the leaves of `learned` that are not None."""
    return nest(flatten(params) | {name: leaf for name, leaf in flatten(learned).items() if leaf is not None})


@dataclass
class Passes:
    """The forward and backward passes of one step, while it is traced.

    Attributes:
        learned: `params`, with None for each frozen leaf.
        scale: What the backward pass multiplies the loss by, if anything.
        places: The sharding of each parameter, on a mesh.
        split: How the batch is split, if it is.
        used: The names of the parameters that the backward passes so far have reached.
    """

    model: Module
    loss: Loss
    params: Tree
    learned: Tree
    scale: Any
    places: Any
    split: Split | None
    used: set[str] = field(default_factory=set)

    def forward(self, probes: Tree, state: Tree, rng: Any, batch: Any) -> tuple[Metrics, tuple[Tree, Array]]:
        """The metrics, the new buffers and whether a check failed, as a function of `probes_of(learned)`."""
        params = overlay(self.params, with_probes(self.learned, probes))
        with placement.within(self.split, batch):
            (metrics, failed), written = module.run(
                self.model,
                params,
                state,
                True,
                rng,
                partial(measured, self.loss),
                (batch,),
                on_use=self.used.add,
            )
        return metrics, (nest(flatten(state) | written), failed)

    def backward(self, function: Any) -> tuple[Tree, Any]:
        """The gradients and the second result of `function(probes) -> (scalar, anything)`."""

        def scaled(probes: Tree) -> tuple[Array, Any]:
            value, rest = function(probes)
            return value if self.scale is None else value * self.scale, rest

        def unscaled(grad: Array) -> Array:
            return widen(grad) if self.scale is None else widen(grad) / self.scale

        grads, rest = jax.grad(scaled, has_aux=True)(probes_of(self.learned))
        # A low-memory gradient is held, and summed over devices, as FP8. XLA can fuse the decoding into each use.
        grads = dequantize(placement.placed(gradients_of(self.learned, grads), self.places))
        return jax.tree.map(unscaled, grads), rest

    def whole(self, state: Tree, rng: Any, batch: Any) -> Outcome:
        """One forward and backward pass."""

        def objective(probes: Tree) -> tuple[Array, Any]:
            metrics, rest = self.forward(probes, state, rng, batch)
            return metrics["loss"], (metrics, *rest)

        grads, (metrics, after, failed) = self.backward(objective)
        return Outcome(grads, spoiled_if(failed, metrics), after)
