"""Experts on a mesh.

Each device runs its own experts on the tokens of all devices along the experts' axis, and the sums go back to the
tokens' devices. How many tokens an expert gets is not known beforehand, so an exchange of only those would need as much
room. Without such an axis, each device runs all experts on its own tokens. XLA splits the features within an expert.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from funcnn.core.placement import mesh_of
from funcnn.core.precision import accumulator
from funcnn.core.split import Roles, Split, axes_in, current_split
from funcnn.ops.routing import Expert, Routes, count_of, routed
from funcnn.ops.wide import standing_for


class _Places(NamedTuple):
    """The placement of the tokens, and the axis over which the experts are dealt out."""

    mesh: Any
    tokens: PartitionSpec
    axis: str | None

    @property
    def manual(self) -> set[str]:
        return {*axes_in(self.tokens), *axes_in(self.axis)}

    @property
    def shared(self) -> int | None:
        """The tokens' dimension that the experts' axis splits too."""
        return next((dim for dim, entry in enumerate(self.tokens) if self.axis in axes_in(entry)), None)

    def entered(self, array: Array, narrow: Array, *, gathers: bool = False) -> Array:
        """An operand as each device's own. It travels as `narrow`, and the devices sum its gradient in float32."""

        def own(array: Array) -> Array:
            if gathers and self.shared is not None:
                array = lax.all_gather(array, self.axis, axis=self.shared, tiled=True)
            missing = self.manual - jax.typeof(array).manual_axis_type.varying
            return lax.pcast(array, tuple(sorted(missing)), to="varying")

        if not jnp.issubdtype(array.dtype, jnp.floating) or narrow.dtype == accumulator(array.dtype):
            return own(array)
        return standing_for(own(narrow), own(array.astype(accumulator(array.dtype))))

    def summed(self, y: Array) -> Array:
        if self.axis is None:
            return y
        wide = y.astype(accumulator(y.dtype))
        if self.shared is None:
            return lax.psum(wide, self.axis).astype(y.dtype)
        return lax.psum_scatter(wide, self.axis, scatter_dimension=self.shared, tiled=True).astype(y.dtype)


def through_experts(expert: Expert, x: Array, routes: Routes, learned: Any, fixed: Any, narrow: Any) -> Array:
    """`routed` for tokens of any shape, wherever they and the experts are.

    If the experts read all their operands in one dtype, that is `narrow`.
    """
    split, count = current_split(), count_of(learned, fixed)
    if split is None and not jax.sharding.get_abstract_mesh().manual_axes:
        mesh = max(map(mesh_of, jax.tree.leaves((x, learned, fixed))), key=lambda mesh: mesh.size)
        split = Split.on(mesh, Roles()) if mesh.size > 1 else None
    if split is not None:
        tokens = PartitionSpec(*tuple(split.even_spec(x.shape))[: x.ndim - 1])
        axis = split.expert if split.expert and count % split.mesh.shape[split.expert] == 0 else None
        if (places := _Places(split.mesh, tokens, axis)).manual:
            return _on_mesh(expert, places, narrow, x, routes, learned, fixed)
    return _on_device(expert, count, x, routes, learned, fixed)


def _on_device(expert: Expert, among: int, x: Array, routes: Routes, *weights: Any) -> Array:
    rows, routes = jax.tree.map(lambda array: lax.collapse(array[None], 0, x.ndim), (x, routes))
    return routed(rows, routes, *weights, expert=expert, among=among).reshape(x.shape)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _on_mesh(
    expert: Expert, places: _Places, narrow: Any, x: Array, routes: Routes, learned: Any, fixed: Any
) -> Array:
    count, tokens, experts = count_of(learned, fixed), places.tokens, PartitionSpec(places.axis)

    def both(tree: Any) -> tuple[Any, Any]:
        return tree, jax.tree.map(
            lambda array: lax.stop_gradient(array).astype(array.dtype if narrow is None else narrow), tree
        )

    def each(x: Any, routes: Routes, numbers: Array, learned: Any, fixed: Any) -> Array:
        routes = jax.tree.map(partial(places.entered, gathers=True), routes, routes)
        routes = routes._replace(chosen=routes.chosen - numbers[0])
        weights = jax.tree.map(places.entered, *learned), fixed
        return places.summed(_on_device(expert, count, places.entered(*x, gathers=True), routes, *weights))

    specs = tokens, tokens, experts, experts, experts
    run = jax.shard_map(each, mesh=places.mesh, in_specs=specs, out_specs=tokens, axis_names=places.manual)
    return run(both(x), routes, jnp.arange(count), both(learned), fixed)
