"""The cross entropy of a projection's logits, which exist only a few rows at a time."""

import dataclasses
import math
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from funcnn.core.precision import accumulator
from funcnn.ops._steps import merged
from funcnn.ops.chunks import map_rows, sum_rows
from funcnn.ops.dispatch import kernel
from funcnn.ops.linear import linear
from funcnn.ops.loss import cross_entropies
from funcnn.ops.wide import narrowed_linear, standing_for

# A chunk has about this many logits, unless too few rows would make its products slow.
_CHUNK_LOGITS = 2**22
_CHUNK_ROWS = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection:
    """`x @ matrix.T + bias`, in the dtype of `x`.

    Attributes:
        values: The matrix in that dtype, which is what a mesh gathers and each chunk reads.
        wide: The matrix in at least float32. It is never read: the chunks' and devices' gradients add up in it.
    """

    values: Array
    wide: Array
    bias: Array | None

    @classmethod
    def of(cls, matrix: Array, bias: Array | None, dtype: DTypeLike) -> "Projection":
        wide = accumulator(dtype)
        return cls(
            lax.stop_gradient(matrix).astype(dtype),
            matrix.astype(wide),
            None if bias is None else bias.astype(wide),
        )

    def __call__(self, x: Array) -> Array:
        values, wide = (lax.collapse(matrix, 0, -1) for matrix in (self.values, self.wide))
        bias = None if self.bias is None else self.bias.ravel()
        if x.dtype == jnp.bfloat16:  # A GPU then adds each chunk's gradient to the sum within its product.
            logits = narrowed_linear(x, wide, bias, values)
        else:
            logits = linear(x, standing_for(values, wide), bias)
        return logits.reshape(*x.shape[:-1], *self.values.shape[:-1])


@kernel
def together(arrays: list[Array]) -> list[Array]:
    """The arrays. A form may finish all their gradients before any is used."""
    return arrays


@jax.custom_jvp
def _trained_together(arrays: list[Array]) -> list[Array]:
    """`together` for the arrays that have a gradient. A frozen matrix must not gain one."""
    return arrays


@partial(_trained_together.defjvp, symbolic_zeros=True)
def _trained_together_jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
    moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents[0]]
    arrays, slopes = (list(compress(side[0], moving)) for side in (primals, tangents))
    _, slopes = jax.jvp(together, (arrays,), (slopes,))
    return _trained_together(*primals), merged(moving, slopes, tangents[0])


@partial(jax.jit, static_argnames=("logits", "ignore_index", "smoothing", "summed", "split"))
def projected_cross_entropies(
    project: Any,
    rows: Any,
    target: Array,
    weights: Array | None,
    *,
    logits: tuple[int, ...],
    ignore_index: int,
    smoothing: float,
    summed: bool,
    split: NamedSharding | None,
) -> Array:
    """The `cross_entropies` of `project(rows)`, or their sum.

    Args:
        project: A tree of arrays that can be called, such as a `Projection`.
        rows: A tree of arrays with an entry for each row.
        target: As for `cross_entropies`.
        weights: As for `cross_entropies`.
        logits: The shape of one row's logits. Classes that `project` gives beyond it are padding.
        ignore_index: As for `cross_entropies`.
        smoothing: As for `cross_entropies`.
        summed: Whether to add the losses up.
        split: How the rows are placed on a mesh.
    """

    def losses(shared: Any, chunk: tuple[Any, Array]) -> Array:
        (project, weights), (rows, target) = shared, chunk
        x = project(rows)
        x = x.astype(accumulator(x.dtype))
        if x.shape[-1] > logits[-1]:
            # A slice would shift a split vocabulary between its devices.
            x = jnp.where(jnp.arange(x.shape[-1]) < logits[-1], x, -jnp.inf)
        return cross_entropies(x, target, weights, ignore_index, smoothing)

    def on_device(shared: Any, rows: Any) -> Array:
        count, features = jax.tree.leaves(rows)[0].shape
        if count < 2:
            return losses(shared, rows).sum() if summed else losses(shared, rows)
        chunks = _chunk_count(count, features, math.prod(logits))
        return (sum_rows if summed else map_rows)(losses, shared, rows, chunks)

    shared, rows, x = (project, weights), (rows, target), jax.tree.leaves(rows)[0]
    if x.ndim == 1:
        return losses(shared, rows).sum() if summed else losses(shared, rows)
    ways = (
        1 if split is None else math.prod(split.mesh.shape[axis] for axis in jax.tree.leaves(split.spec[0]))
    )
    if split is None or len(x) < ways:
        return on_device(shared, rows)

    def held(x: Array) -> Array:
        spec = PartitionSpec(split.spec[0], *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return lax.with_sharding_constraint(x, split.update(spec=spec))

    arrays, tree = jax.tree.flatten((shared, rows))
    shared, rows = jax.tree.unflatten(tree, _trained_together(arrays))
    # With a copy of the matrix for each device's rows, it is gathered before the loop and its gradient is summed
    # after it. The other dimensions are left to XLA, so a vocabulary that another axis splits stays split.
    even = len(x) - len(x) % ways
    copies = jax.tree.map(lambda x: held(jnp.broadcast_to(x, (ways, *x.shape))), shared)
    parts = jax.tree.map(lambda x: held(x[:even].reshape(ways, even // ways, *x.shape[1:])), rows)
    results = [jax.vmap(on_device)(copies, parts)]
    if even < len(x):
        results.append(on_device(shared, jax.tree.map(lambda x: x[even:], rows))[None])
    return (
        jnp.concatenate(results).sum()
        if summed
        else jnp.concatenate([lax.collapse(r, 0, 2) for r in results])
    )


def _chunk_count(rows: int, features: int, width: int) -> int:
    """A power of two, which usually divides the rows. Even a small batch is split, in up to 8.

    Each chunk reads and writes the matrix's gradient, so a wide model takes logits of half that size.
    """
    most = max(_CHUNK_ROWS, features / 2, _CHUNK_LOGITS / max(width, 1))
    return 2 ** math.ceil(math.log2(max(rows / most, min(8, rows / 64), 2)))
