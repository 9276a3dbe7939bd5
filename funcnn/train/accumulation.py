"""The outcome of a batch, computed one microbatch at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from funcnn import fp8
from funcnn.core import Module
from funcnn.core.paths import Tree, flatten, nest
from funcnn.core.slots import slots
from funcnn.core.split import Split
from funcnn.fp8.arithmetic import probes_of
from funcnn.fp8.tensor import is_scaled
from funcnn.train import placement
from funcnn.train.gradients import Outcome, Passes
from funcnn.train.layerwise import by_layers, scaled_stacks
from funcnn.train.objective import spoiled_if, widen
from funcnn.train.reductions import Reductions

Weight = Callable[[Any], Any]


def accumulated(
    passes: Passes, state: Tree, rng: Any, batch: Any, count: int, weight: Weight | None
) -> Outcome:
    """What `passes.whole` gives, with the memory of one of `count` microbatches."""
    microbatches = split(batch, count, passes.split)
    shares = _shares(weight, microbatches, count)
    if count == 1:
        grads, metrics, state = passes.whole(state, rng, batch)
        grads, loss = _unless(shares[0] == 0, (grads, metrics["loss"]))
        return Outcome(grads, metrics | {"loss": loss}, state)

    probes = probes_of(passes.learned)
    first = jax.tree.map(lambda leaf: leaf[0], microbatches)
    whole = jax.tree.map(lambda leaf, row: leaf if jnp.ndim(leaf) else row, batch, first)
    reductions = Reductions(passes.forward, (probes, state), rng, first, whole, shares, weight is not None)

    def look(carry: None, index: Array, *inputs: Any) -> Any:
        parts, rest = reductions.parts(probes, *inputs, effects=False)
        return carry, parts, rest

    # What each part counts for in the loss can depend on the other microbatches. Mostly it depends on their labels
    # alone, and the compiler then drops the model from this first loop.
    _, ahead, _, _ = in_turn(passes.model, look, None, state, rng, microbatches)
    # The slopes may pass through float16 too, so they need the loss scale.
    scale = 1 if passes.scale is None else passes.scale
    slopes = jax.grad(lambda parts: scale * reductions.finish(parts)["loss"], allow_int=True)(ahead)

    def add(total: Tree, *inputs: Any) -> Any:
        total, rest = by_layers(
            lambda total: added(total, *inputs), total, scaled_stacks(passes.model, total)
        )
        return total, *rest

    def added(total: Tree, index: Array, *inputs: Any) -> Any:
        def objective(probes: Tree) -> tuple[Array, Any]:
            parts, rest = reductions.parts(probes, *inputs)
            terms = ((widen(parts[i]) * slopes[i][index]).sum() / scale for i in reductions.in_loss)
            return sum(terms, jnp.zeros(())), (parts, rest)

        grads, (parts, rest) = passes.backward(objective)
        if weight is not None:
            grads = _unless(shares[index] == 0, grads)
        return fp8.accumulate(total, grads), (parts, rest)

    zeros = placement.placed(jax.tree.map(_empty_sum, passes.learned, is_leaf=is_scaled), passes.places)
    total, parts, state, failed = in_turn(passes.model, add, zeros, state, rng, microbatches)
    return Outcome(fp8.dequantize(total), spoiled_if(failed, reductions.finish(parts)), state)


def split(batch: Any, parts: int, over: Split | None) -> Any:
    """A batch as consecutive microbatches along a new first dimension. Each gets every scalar."""
    sizes = {jnp.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)}
    if len(sizes) != 1 or min(sizes) % parts:
        raise ValueError(
            f"accumulate={parts} needs every array of the batch to have the same first dimension, a multiple "
            f"of {parts}, got shapes {jax.tree.map(jnp.shape, batch)}."
        )

    def one(leaf: Array) -> Array:
        if jnp.ndim(leaf) == 0:
            return jnp.broadcast_to(leaf, (parts,))
        stacked = leaf.reshape(parts, leaf.shape[0] // parts, *leaf.shape[1:])
        spec = over and over.fitted(batch)._replace(size=stacked.shape[1]).spec(stacked.shape[1:])
        if over is None or spec is None:
            return stacked
        # Otherwise each microbatch would sit on a few of the devices.
        return jax.lax.with_sharding_constraint(stacked, NamedSharding(over.mesh, PartitionSpec(None, *spec)))

    return jax.tree.map(one, batch)


def in_turn(
    model: Module, one: Callable[..., Any], carry: Any, state: Tree, rng: Any, microbatches: Any
) -> tuple[Any, Any, Tree, Array]:
    """Runs `one(carry, index, state, rng, microbatch) -> (carry, output, (state, failed))` on each microbatch.

    Returns the last carry, the stacked outputs, the last buffers, and whether any failed.
    """
    merges = {s.name: s.leaf.merge for s in slots(model).values() if not s.is_param and s.leaf.merge}
    first = {name: value for name, value in flatten(state).items() if name in merges}

    def body(carried: tuple[Any, Tree], item: tuple[Array, Any]) -> Any:
        before, (index, micro) = flatten(carried[1]), item
        key = None if rng is None else jax.random.fold_in(rng, index)
        carry, output, (written, failed) = one(carried[0], index, nest(before | first), key, micro)
        after = flatten(written)
        for name in first:
            after[name] = jnp.where(index == 0, after[name], merges[name](before[name], after[name]))
        return (carry, nest(after)), (output, failed)

    indices = jnp.arange(len(jax.tree.leaves(microbatches)[0]))
    (carry, state), (outputs, failed) = jax.lax.scan(body, (carry, state), (indices, microbatches))
    return carry, outputs, state, failed.any()


def _shares(weight: Weight | None, microbatches: Any, parts: int) -> Array:
    """The fraction of the whole batch's mean that each microbatch stands for."""
    if weight is None:
        return jnp.full(parts, 1 / parts, jnp.float32)
    counts = jax.vmap(lambda micro: jnp.asarray(weight(micro), jnp.float32))(microbatches)
    if counts.shape != (parts,):
        raise ValueError(f"weight must return one number for a microbatch, got shape {counts.shape[1:]}.")
    return counts / jnp.where(counts.sum() == 0, 1, counts.sum())


def _unless(empty: Array, tree: Any) -> Any:
    """A microbatch with nothing to average has a NaN mean, which must count as zero."""
    return jax.tree.map(lambda leaf: jnp.where(empty, 0, leaf), tree)


def _empty_sum(leaf: Any) -> Any:
    """Zeros to add gradients to: float32 or wider, and scaled float16 for a `ScalingTensor`."""
    if is_scaled(leaf):
        return fp8.ScalingTensor(jnp.zeros_like(leaf.value, jnp.float16), jnp.ones_like(leaf.scale))
    return widen(jnp.zeros_like(leaf))
