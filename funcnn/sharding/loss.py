"""The cross entropy of logits that are split by vocabulary."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

import funcnn.functional as F
from funcnn.core.explicit import on_auto_axes
from funcnn.sharding.meshes import auto_twin, axis_size


@partial(on_auto_axes, like_input=True)
def vocab_parallel_cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    *,
    mesh: Mesh | None = None,
    axis: str = "model",
    vocab_size: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """`F.cross_entropy` over the last dimension. Devices exchange a few numbers a token, not the logits.

    Args:
        logits: `(..., vocabulary)`, from a head that is tied to a `VocabParallelEmbedding` or has the style
            `"vocab"`.
        target: Token ids, `(...)`.
        mesh: With it, the logits are held split over `axis`, wherever they came from.
        axis: The mesh axis that splits the vocabulary.
        vocab_size: The number of real tokens, if the logits end in padding. A head's never do.
        ignore_index: As for `F.cross_entropy`.
        reduction: As for `F.cross_entropy`. `"none"` gives the target's shape.
        label_smoothing: As for `F.cross_entropy`, over the real tokens.
    """
    scores = jnp.asarray(logits)
    ids = target if isinstance(target, Array) else np.asarray(target)
    if not scores.ndim or ids.shape != scores.shape[:-1]:
        raise ValueError(
            f"expected logits of shape (..., vocabulary) and a target of shape (...), got {scores.shape} and "
            f"{ids.shape}. Put the vocabulary last."
        )
    if vocab_size is not None and not 0 < vocab_size <= scores.shape[-1]:
        raise ValueError(f"expected a vocab_size from 1 to the logits' {scores.shape[-1]}, got {vocab_size}.")
    rows = scores.reshape(-1, scores.shape[-1])[:, :vocab_size]
    if mesh is not None:
        axis_size(auto_twin(mesh), axis, "vocab_parallel_cross_entropy")
        spec = PartitionSpec(PartitionSpec.UNCONSTRAINED, axis)
        rows = jax.lax.with_sharding_constraint(rows, NamedSharding(auto_twin(mesh), spec))
    losses = F.cross_entropy(
        rows, ids.reshape(-1), ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    return losses.reshape(ids.shape) if reduction == "none" else losses
