"""Gradients, sums and updates of trees that hold `ScalingTensor`s. Plain leaves behave as in JAX and optax."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from funcnn.fp8.rounding import E4M3, checksum, scramble
from funcnn.fp8.tensor import ScalingTensor, dequantize, encode, is_scaled


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Watched(ScalingTensor):
    """A tensor that hands the gradient of its decoded array to `probe`.

    The uses of a tied weight then add up in the probe's dtype; cotangents of `value` and `scale` could not be added.
    """

    probe: Array

    def dequantize(self) -> Array:
        return _watch(super().dequantize(), self.probe)


@jax.custom_jvp
def _watch(array: Array, probe: Array) -> Array:
    # The probe's values are never read, so a compiled program does not allocate them.
    return array


_watch.defjvps(None, lambda tangent, *_: tangent.astype(jnp.float32))


def _probe(leaf: Any) -> Any:
    if not is_scaled(leaf):
        return leaf
    # A Scan's backward loop holds the gradient of every layer before any is rounded to e4m3.
    return jnp.zeros_like(leaf.value, jnp.bfloat16 if leaf.scale.ndim else jnp.float32)


def _watched(leaf: Any, probe: Array) -> Any:
    return _Watched(leaf.value, leaf.scale, probe) if is_scaled(leaf) else probe


def _gradient(leaf: Any, grad: Array) -> Any:
    return encode(grad, E4M3, leaf.scale.ndim) if is_scaled(leaf) else grad


def probes_of(params: Any) -> Any:
    """What to differentiate with respect to, in place of a tree that may hold `ScalingTensor`s."""
    return jax.tree.map(_probe, params, is_leaf=is_scaled)


def with_probes(params: Any, probes: Any) -> Any:
    """`params`, such that their gradients go to `probes`."""
    return jax.tree.map(_watched, params, probes, is_leaf=is_scaled)


def gradients_of(params: Any, by_probes: Any) -> Any:
    """The gradients of `params`, from those of their probes."""
    return jax.tree.map(_gradient, params, by_probes, is_leaf=is_scaled)


def value_and_grad(function: Callable[..., Any], has_aux: bool = False) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad` for a first argument that may hold `ScalingTensor`s.

    The gradient of each is an e4m3 `ScalingTensor` of the same shape.

    Args:
        function: `(params, *args, **kwargs) -> loss`.
        has_aux: Whether it returns `(loss, aux)`.
    """

    @functools.wraps(function)
    def differentiated(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def of_probes(probes: Any) -> Any:
            return function(with_probes(params, probes), *args, **kwargs)

        output, grads = jax.value_and_grad(of_probes, has_aux=has_aux)(probes_of(params))
        return output, gradients_of(params, grads)

    return differentiated


def seed_for(path: Any, word: ArrayLike) -> Array:
    """A seed for the stochastic rounding of the leaf at a key path."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return scramble(jnp.asarray(word).astype(jnp.uint32)) + jnp.uint32(zlib.crc32(name.encode()))


def _add(tree: Any, changes: Any, step: ArrayLike | None) -> Any:
    def add(path: Any, leaf: Any, change: Any) -> Any:
        if change is None:
            return leaf
        if jnp.shape(change) != (shape := leaf.shape if is_scaled(leaf) else jnp.shape(leaf)):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(f"{name}: expected shape {shape}, got {jnp.shape(change)}.")
        if not is_scaled(leaf):
            return optax.apply_updates(leaf, change)
        total = leaf.dequantize() + jnp.asarray(change, jnp.float32)
        return encode(
            total, leaf.dtype, leaf.scale.ndim, seed_for(path, checksum(total) if step is None else step)
        )

    return jax.tree.map_with_path(add, tree, changes, is_leaf=is_scaled)


def accumulate(total: Any, grads: Any) -> Any:
    """`total + grads`, leaf by leaf, in the dtypes of `total`.

    Sums are rounded stochastically, so a small term is not lost, but each e4m3 sum adds a few percent of
    noise. For more than a few terms, start from a float16 `ScalingTensor` or a float32 array.
    """
    return _add(total, dequantize(grads), None)


def apply_updates(params: Any, updates: Any, step: ArrayLike | None = None) -> Any:
    """`optax.apply_updates` for parameters that may hold `ScalingTensor`s.

    Each gets a new scale and is rounded stochastically, so updates smaller than the gap between two of its
    values still move it by the right amount on average.

    Args:
        params: The parameters.
        updates: Plain arrays to add. None leaves a parameter as it is.
        step: An integer that differs from call to call and seeds the rounding. Without it the values do,
            which costs one more pass over them.
    """
    if any(map(is_scaled, jax.tree.leaves(updates, is_leaf=is_scaled))):
        raise TypeError(
            "expected plain arrays as updates, got a ScalingTensor. An optax transform treats its value and "
            "scale as two parameters: give it fn.fp8.dequantize(grads) and fn.fp8.dequantize(params)."
        )
    return _add(params, updates, step)
