"""The outcome of a batch, computed one microbatch at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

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
from funcnn.train.traces import Trace

T = TypeVar("T")
Weight = Callable[[Any], Any]


def accumulated(
    passes: Passes, state: Tree, rng: Any, batch: Any, count: int, weight: Weight | None
) -> Outcome:
    """What `passes.whole` gives, with the memory of one of `count` microbatches."""
    probes = probes_of(passes.learned)

    def traced(groups: list[Any]) -> tuple[list[Any], list[Trace]]:
        firsts = [jax.tree.map(lambda leaf: leaf[0], group) for group in groups]
        is_whole = sum(map(_count, groups)) == 1
        return groups, [] if is_whole else [
            Trace(passes.forward, (probes, state), rng, each) for each in firsts
        ]

    groups, traces = _with_groups(traced, batch, count, passes.split)
    shares = _shares(weight, groups)
    if not traces:
        grads, metrics, state = passes.whole(state, rng, batch)
        grads, loss = _unless(shares[0] == 0, (grads, metrics["loss"]))
        return Outcome(grads, metrics | {"loss": loss}, state)

    whole = jax.tree.map(lambda leaf, group: leaf if jnp.ndim(leaf) else group[0], batch, groups[0])
    reductions = Reductions(
        traces, Trace(passes.forward, (probes, state), rng, whole), whole, shares, weight is not None
    )

    def look(carry: None, group: int, index: Array, *inputs: Any) -> Any:
        parts, rest = reductions.parts(group, probes, *inputs, effects=False)
        return carry, parts, rest

    # What each part counts for in the loss can depend on the other microbatches. Mostly it depends on their labels
    # alone, and the compiler then drops the model from this first loop.
    _, ahead, _, _ = in_turn(passes.model, look, None, state, rng, groups)
    # The slopes may pass through float16 too, so they need the loss scale.
    scale = 1 if passes.scale is None else passes.scale
    slopes = jax.grad(lambda parts: scale * reductions.finish(parts)["loss"], allow_int=True)(ahead)

    def add(total: Tree, *inputs: Any) -> Any:
        total, rest = by_layers(
            lambda total: added(total, *inputs), total, scaled_stacks(passes.model, total)
        )
        return total, *rest

    def added(total: Tree, group: int, index: Array, *inputs: Any) -> Any:
        def objective(probes: Tree) -> tuple[Array, Any]:
            parts, rest = reductions.parts(group, probes, *inputs)
            terms = ((widen(parts[i]) * slopes[group][i][index]).sum() / scale for i in reductions.in_loss)
            return sum(terms, jnp.zeros(())), (parts, rest)

        grads, (parts, rest) = passes.backward(objective)
        if weight is not None:
            grads = _unless(shares[sum(map(_count, groups[:group])) + index] == 0, grads)
        return fp8.accumulate(total, grads), (parts, rest)

    zeros = placement.placed(jax.tree.map(_empty_sum, passes.learned, is_leaf=is_scaled), passes.places)
    total, parts, state, failed = in_turn(passes.model, add, zeros, state, rng, groups)
    return Outcome(fp8.dequantize(total), spoiled_if(failed, reductions.finish(parts)), state)


def on_each(function: Callable[[Any], Any], batch: Any, count: int) -> Any:
    """Runs `function` on each of the microbatches that `accumulated` makes."""
    return _with_groups(lambda groups: [jax.lax.map(function, group) for group in groups], batch, count, None)


def _with_groups(function: Callable[[list[Any]], T], batch: Any, count: int, over: Split | None) -> T:
    """`function` of `count` microbatches, or of fewer if the model refuses a single row, as batch norm does."""
    sizes = {jnp.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)}
    if len(sizes) != 1:
        raise ValueError(
            f"accumulate={count} needs every array of the batch to have the same first dimension, got shapes "
            f"{jax.tree.map(jnp.shape, batch)}."
        )
    (rows,) = sizes
    try:
        return function(_groups(batch, rows, max(min(count, rows), 1), over))
    except ValueError:
        if not 1 < rows < 2 * count:
            raise
    return function(_groups(batch, rows, rows // 2, over))


def _groups(batch: Any, rows: int, count: int, over: Split | None) -> list[Any]:
    """Consecutive microbatches, cut as `torch.tensor_split` cuts. Those of one size are stacked into a group.

    Each gets every scalar.
    """

    def stack(start: int, parts: int, size: int, leaf: Array) -> Array:
        if jnp.ndim(leaf) == 0:
            return jnp.broadcast_to(leaf, (parts,))
        stacked = leaf[start : start + parts * size].reshape(parts, size, *leaf.shape[1:])
        spec = over and over.fitted(batch)._replace(size=size).spec(stacked.shape[1:])
        if over is None or spec is None:
            return stacked
        # Otherwise each microbatch would sit on a few of the devices.
        return jax.lax.with_sharding_constraint(stacked, NamedSharding(over.mesh, PartitionSpec(None, *spec)))

    size, longer = divmod(rows, count)
    spans = (0, longer, size + 1), (longer * (size + 1), count - longer, size)
    return [jax.tree.map(partial(stack, *span), batch) for span in spans if span[1]]


def _count(group: Any) -> int:
    return len(jax.tree.leaves(group)[0])


def in_turn(
    model: Module, one: Callable[..., Any], carry: Any, state: Tree, rng: Any, groups: list[Any]
) -> tuple[Any, list[Any], Tree, Array]:
    """Runs `one(carry, group, index, state, rng, microbatch) -> (carry, output, (state, failed))` on each microbatch.

    Returns the last carry, each group's stacked outputs, the last buffers, and whether any failed.
    """
    merges = {s.name: s.leaf.merge for s in slots(model).values() if not s.is_param and s.leaf.merge}
    first = {name: value for name, value in flatten(state).items() if name in merges}

    def body(group: int, carried: tuple[Any, Tree], item: tuple[Array, Any]) -> Any:
        before, (index, micro) = flatten(carried[1]), item
        number = sum(map(_count, groups[:group])) + index
        key = None if rng is None else jax.random.fold_in(rng, number)
        carry, output, (written, failed) = one(carried[0], group, index, nest(before | first), key, micro)
        after = flatten(written)
        for name in first:
            after[name] = jnp.where(number == 0, after[name], merges[name](before[name], after[name]))
        return (carry, nest(after)), (output, failed)

    outputs, failures = [], []
    for group, microbatches in enumerate(groups):
        items = jnp.arange(_count(microbatches)), microbatches
        (carry, state), (output, failed) = jax.lax.scan(partial(body, group), (carry, state), items)
        outputs.append(output)
        failures.append(failed)
    return carry, outputs, state, jnp.concatenate(failures).any()


def _shares(weight: Weight | None, groups: list[Any]) -> Array:
    """The fraction of the whole batch's mean that each microbatch stands for."""

    def rows(micro: Any) -> int:
        return next(len(leaf) for leaf in jax.tree.leaves(micro) if leaf.ndim)

    count = jax.vmap(lambda micro: jnp.asarray((weight or rows)(micro), jnp.float32))
    counts = jnp.concatenate([count(group) for group in groups])
    if counts.ndim != 1:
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
