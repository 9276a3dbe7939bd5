"""What a mixture of experts computes: its choices, their balance, and its experts' outputs on a mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from funcnn.core.placement import mesh_of
from funcnn.core.precision import accumulator, floating
from funcnn.core.split import Roles, Split, axes_in, current_split
from funcnn.ops.routing import Expert, Routes, count_of, largest, routed


def check_top_k(top_k: int, experts: int) -> None:
    """Raises unless a token can choose `top_k` of so many experts."""
    if isinstance(top_k, bool) or not hasattr(top_k, "__index__") or not 1 <= top_k <= experts:
        raise ValueError(f"expected a top_k from 1 to the {experts} experts, got {top_k!r}.")


def _choices(logits: Array, top_k: int) -> tuple[Array, Array, Array]:
    """The probabilities, the chosen experts, and those as `(..., top_k, experts)` flags."""
    probabilities = jax.nn.softmax(logits.astype(accumulator(logits.dtype)))
    chosen = largest(probabilities, top_k)
    return probabilities, chosen, jax.nn.one_hot(chosen, logits.shape[-1], dtype=bool)


def top_routes(logits: Array, top_k: int, normalize: bool) -> Routes:
    """Each token's most probable experts, whose shares are their probabilities, or those scaled to a sum of 1."""
    probabilities, chosen, flags = _choices(logits, top_k)
    shares = jnp.where(flags, probabilities[..., None, :], 0).sum(-1)
    return Routes(chosen, shares / shares.sum(-1, keepdims=True) if normalize else shares)


def load_balancing_loss(
    router_logits: Sequence[ArrayLike], top_k: int, attention_mask: ArrayLike | None = None
) -> Array:
    """The Switch Transformer's penalty on uneven routing, as transformers computes it. Even routing gives `top_k`.

    It is `experts * sum(f * p)`, where `f` is the fraction of tokens that chose an expert, and `p` is its mean
    probability. Both are taken over all layers together.

    Args:
        router_logits: One `(..., experts)` array for each layer, as `fn.with_router_logits` gives them.
        top_k: How many experts a token chooses.
        attention_mask: `(...)`, zero at the padding, which does not count.
    """
    if not isinstance(router_logits, Sequence):
        raise TypeError(
            f"expected a list with each layer's router logits, got {type(router_logits).__name__}."
        )
    shapes = {jnp.shape(layer) for layer in router_logits}
    if len(shapes) != 1 or () in shapes:
        raise ValueError(
            f"expected router logits of one shape (..., experts), got {sorted(shapes) or 'none'}."
        )
    ((*tokens, experts),) = shapes
    check_top_k(top_k, experts)
    real = jnp.ones(tokens, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
    if real.shape != tuple(tokens):
        raise ValueError(
            f"expected an attention_mask of shape {tuple(tokens)}, one flag a token, got {real.shape}."
        )
    logits = jnp.stack([floating(layer, "router_logits") for layer in router_logits])
    probabilities, _, flags = _choices(jnp.where(real[..., None], logits, 0), top_k)
    count = len(logits) * jnp.maximum(real.sum(dtype=probabilities.dtype), 1)
    fractions, means = (
        jnp.where(real[..., None], each, 0).sum(tuple(range(logits.ndim - 1))) / count
        for each in (flags.sum(-2, probabilities.dtype), probabilities)
    )
    return experts * (fractions * means).sum()


def through_experts(expert: Expert, x: Array, routes: Routes, learned: Any, fixed: Any) -> Array:
    """`routed` for tokens of any shape, wherever they and the experts are."""
    split, count = current_split(), count_of(learned, fixed)
    if split is None and not jax.sharding.get_abstract_mesh().manual_axes:
        mesh = max(map(mesh_of, jax.tree.leaves((x, learned, fixed))), key=lambda mesh: mesh.size)
        split = Split.on(mesh, Roles()) if mesh.size > 1 else None
    if split is not None:
        tokens = PartitionSpec(*tuple(split.even_spec(x.shape))[: x.ndim - 1])
        axis = split.expert if split.expert and count % split.mesh.shape[split.expert] == 0 else None
        if axis or axes_in(tokens):
            return _on_mesh(expert, split.mesh, tokens, axis, x, routes, learned, fixed)
    return _on_device(expert, count, x, routes, learned, fixed)


def _on_device(expert: Expert, among: int, x: Array, routes: Routes, *weights: Any) -> Array:
    rows, routes = jax.tree.map(lambda array: lax.collapse(array[None], 0, x.ndim), (x, routes))
    return routed(rows, routes, *weights, expert=expert, among=among).reshape(x.shape)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _on_mesh(
    expert: Expert,
    mesh: Any,
    tokens: PartitionSpec,
    axis: str | None,
    x: Array,
    routes: Routes,
    *weights: Any,
) -> Array:
    """Each device runs its own experts, on the tokens of all devices along `axis`. XLA splits an expert's features."""
    count, own = count_of(weights), PartitionSpec(axis)
    shared = next((dim for dim, entry in enumerate(tokens) if axis in axes_in(entry)), None)

    manual = {*axes_in(tokens), *axes_in(own)}

    def entered(array: Array, gathers: bool) -> Array:
        """An operand as each device's own. It is wide on the way, so the devices sum its gradient in float32."""
        wide = array.astype(accumulator(array.dtype)) if array.dtype in (jnp.bfloat16, jnp.float16) else array
        if gathers and shared is not None:
            wide = lax.all_gather(wide, axis, axis=shared, tiled=True)
        missing = tuple(sorted(manual - jax.typeof(wide).manual_axis_type.varying))
        return lax.pcast(wide, missing, to="varying").astype(array.dtype)

    def each(x: Array, routes: Routes, numbers: Array, learned: Any, fixed: Any) -> Array:
        x, routes = jax.tree.map(functools.partial(entered, gathers=True), (x, routes))
        learned = jax.tree.map(functools.partial(entered, gathers=False), learned)
        y = _on_device(expert, count, x, routes._replace(chosen=routes.chosen - numbers[0]), learned, fixed)
        part = y.astype(accumulator(y.dtype))
        if shared is not None:
            return lax.psum_scatter(part, axis, scatter_dimension=shared, tiled=True).astype(y.dtype)
        return y if axis is None else lax.psum(part, axis).astype(y.dtype)

    specs = {"in_specs": (tokens, tokens, own, own, own), "out_specs": tokens}
    return jax.shard_map(each, mesh=mesh, axis_names=manual, **specs)(x, routes, jnp.arange(count), *weights)
