"""Weight norm and spectral norm, under the keys of `torch.nn.utils.parametrizations`."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from funcnn import init
from funcnn.core import Buffer, Module, ModuleDict, Param
from funcnn.core.explicit import on_auto_axes
from funcnn.core.forms import Shape
from funcnn.core.initialize import Derived
from funcnn.core.leaves import Leaf, Parametrized
from funcnn.core.node import altered, attributes, children, own_leaves, seal, walk
from funcnn.core.paths import Path, Tree, listing, nest, tree_name
from funcnn.core.precision import accumulator
from funcnn.core.rewrite import rebuild
from funcnn.core.scope import gather
from funcnn.core.slots import slots
from funcnn.layers.conv import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from funcnn.layers.scan import Remat

__all__ = ["remove_parametrizations", "spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)

# How many power iterations PyTorch runs when it wraps a layer.
_FIRST_ITERATIONS = 15


class ParametrizationList(Module):
    """The leaves that stand for one weight, and under "0", "1" and so on the steps that make it of them."""

    def __init__(self, step: Module, **originals: Leaf) -> None:
        vars(self).update(originals | {"0": step})

    def forward(self) -> Array:
        values = [getattr(self, name) for name, _ in own_leaves(self)]
        for name, _ in children(self):
            # Not a call, which would split the weight as it splits a batch.
            values = [getattr(self, name).forward(*values)]
        return values[0]


def _norm_except(v: Array, dim: int | None) -> Array:
    squares = jnp.square(v.astype(accumulator(v.dtype)))
    if dim is None:
        return jnp.sqrt(squares.sum())
    return jnp.sqrt(squares.sum([axis for axis in range(v.ndim) if axis != dim], keepdims=True))


@dataclass(frozen=True)
class _NormOf(Derived):
    """The magnitudes with which a weight-normalised layer equals the plain one."""

    direction: Leaf
    dim: int | None
    sibling = "original1"

    def of(self, value: Array) -> Array:
        return _norm_except(value, self.dim).astype(value.dtype)

    def __call__(self, rng: Array, shape: Shape, dtype: DTypeLike) -> Array:
        return self.of(jnp.asarray(self.direction.init(rng, self.direction.shape, dtype)))


class WeightNorm(Module):
    """`g * v / |v|`, with the norm over every dimension but `dim`."""

    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def forward(self, g: Array, v: Array) -> Array:
        return (v * (g / _norm_except(v, self.dim))).astype(v.dtype)


def _unit(x: Array, eps: float) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x), eps)


def _random_unit(rng: Array, shape: Shape, dtype: DTypeLike) -> Array:
    return _unit(init.normal()(rng, shape, dtype), 0.0)


@partial(jax.jit, static_argnames=("steps", "eps"))
def _power_iteration(matrix: Array, u: Array, v: Array, steps: int, eps: float) -> tuple[Array, Array]:
    """The vectors after `steps` iterations. A `u` of zeros first gets those that PyTorch starts with."""

    def iterate(_: Any, vectors: tuple[Array, Array]) -> tuple[Array, Array]:
        u = _unit(jnp.matmul(matrix, vectors[1], precision="highest"), eps)
        return u, _unit(jnp.matmul(u, matrix, precision="highest"), eps)

    count = jnp.where(u.any(), steps, steps + _FIRST_ITERATIONS)
    # Under `shard_map` the vectors must vary over the same axes as the matrix.
    start = (jnp.zeros_like(x) + own.astype(x.dtype) for x, own in ((matrix[:, 0], u), (matrix[0], v)))
    return lax.fori_loop(0, count, iterate, tuple(start))


class SpectralNorm(Module):
    """`weight / sigma`, where `_u` and `_v` estimate the singular vectors of the largest singular value `sigma`.

    `init_state` does not see the weight, so it leaves `_u` zero, and a read that finds it so makes the estimate.
    """

    def __init__(self, shape: Shape, dtype: DTypeLike, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if len(shape) > 1:
            self._u = Buffer((shape[dim],), init.zeros, accumulator(dtype))
            self._v = Buffer((math.prod(shape[:dim] + shape[dim + 1 :]),), _random_unit, accumulator(dtype))

    def _matrix(self, weight: Array) -> Array:
        return lax.collapse(jnp.moveaxis(weight, self.dim, 0), 1).astype(accumulator(weight.dtype))

    def _vectors(self, matrix: Array, steps: int) -> tuple[Array, Array]:
        return _power_iteration(*lax.stop_gradient((matrix, self._u, self._v)), steps, self.eps)

    def forward(self, weight: Array) -> Array:
        if weight.ndim == 1:
            return _unit(weight.astype(accumulator(weight.dtype)), self.eps).astype(weight.dtype)
        matrix = self._matrix(weight)
        u, v = self._vectors(matrix, self.n_power_iterations if self.training else 0)
        if self.training:
            self.update_buffers(_u=u, _v=v)
        sigma = jnp.sum(u * jnp.matmul(matrix, v, precision="highest"))
        return (weight / sigma).astype(weight.dtype)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """A copy of a layer whose weight is `g * v / |v|`, so that its magnitude and direction train apart.

    `g` is `parametrizations.weight.original0` and starts as the norm of `v`, which is `original1`.

    Args:
        module: The layer, which does not change.
        name: The parameter to normalise.
        dim: Each index of this dimension has a norm of its own. None, or -1 as in PyTorch, takes one norm of all.
    """
    if isinstance(module, Remat):
        return altered(module, {"module": weight_norm(module.module, name, dim)})
    leaf = _weight_of(module, name, "weight_norm")
    if isinstance(leaf, Parametrized):
        raise ValueError(f"{name} is already normalised, and weight_norm can only come first.")
    axis = None if dim is None or dim == -1 else _axis(dim, leaf.shape, name)
    shape = () if axis is None else tuple(size if i == axis else 1 for i, size in enumerate(leaf.shape))
    g = leaf.with_(shape=shape, init=_NormOf(leaf, axis), placement=None, layout=None)
    return _parametrized(module, name, ParametrizationList(WeightNorm(axis), original0=g, original1=leaf))


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """A copy of a layer whose weight is divided by its largest singular value.

    The weight is `parametrizations.weight.original`. The power method's vectors are buffers, which every read of
    the weight in training updates. A weight of one dimension is divided by its norm, and has no buffers.

    Args:
        module: The layer, which does not change.
        name: The parameter to normalise.
        n_power_iterations: The iterations at each read in training.
        eps: The least norm that a vector is divided by.
        dim: The dimension of the outputs: by default 0, or 1 for a transposed convolution.
    """
    if isinstance(module, Remat):
        return altered(module, {"module": spectral_norm(module.module, name, n_power_iterations, eps, dim)})
    leaf = _weight_of(module, name, "spectral_norm")
    if operator.index(n_power_iterations) < 1:
        raise ValueError(f"expected n_power_iterations of 1 or more, got {n_power_iterations}.")
    if dim is None:
        dim = int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))
    step = SpectralNorm(leaf.shape, leaf.dtype, n_power_iterations, _axis(dim, leaf.shape, name), eps)
    if isinstance(leaf, Parametrized):
        steps = vars(module)["parametrizations"][name]
        return _parametrized(module, name, altered(steps, {str(len(children(steps))): step}))
    return _parametrized(module, name, ParametrizationList(step, original=leaf))


def _weight_of(module: Module, name: str, user: str) -> Any:
    if not isinstance(module, Module):
        raise TypeError(
            f"{user} takes a funcnn layer, got {type(module).__module__}.{type(module).__name__}."
        )
    if hasattr(type(module), "torch_class"):
        raise TypeError(f"this layer runs PyTorch's code. Apply PyTorch's {user} to it before the import.")
    known = {key: x for key, x in attributes(module).items() if isinstance(x, Param | Parametrized)}
    if name not in known:
        fix = (
            f"Pass name=, one of {listing(known)}."
            if known
            else f"Apply {user} to the layer inside it, before fn.lora or fn.Scan, or through fn.replace."
        )
        raise ValueError(f"this {type(module).__name__} has no parameter {name!r} of its own. {fix}")
    if known[name].encoding is not None:
        raise ValueError(f"{name} is stored in FP8, which {user} cannot normalise. Keep it in a wider dtype.")
    return known[name]


def _axis(dim: int, shape: Shape, name: str) -> int:
    if not -len(shape) <= operator.index(dim) < len(shape):
        raise IndexError(f"dim={dim} is out of range for {name}, of shape {shape}.")
    return dim % len(shape)


def _parametrized(module: M, name: str, steps: ParametrizationList) -> M:
    old = vars(module)[name]
    table = ModuleDict({**vars(module).get("parametrizations", {}), name: steps})
    seal(table)
    return altered(module, {name: Parametrized(name, old.shape, old.dtype), "parametrizations": table})


def _lists(model: Module) -> Iterator[tuple[Path, ParametrizationList]]:
    return ((path, module) for path, module in walk(model) if isinstance(module, ParametrizationList))


def _in_each_layer(
    function: Callable[[Any], Any], model: Module, steps: ParametrizationList, values: Mapping[str, Any]
) -> Any:
    """`function` of the bound `steps`, a part of `model`, for each of the layers that a `Scan` stacks."""
    table, own = slots(model), slots(steps)
    if missing := [table[key].name for key in own if table[key].name not in values]:
        raise ValueError(f"the buffers {listing(missing, 2)} are needed. Pass the state too.")
    params, state = (
        nest({slot.name: values[table[key].name] for key, slot in own.items() if slot.is_param == wanted})
        for wanted in (True, False)
    )
    each = table[next(iter(own))].per_layer(
        lambda trees: steps.apply(trees[0], state=trees[1], method=function)
    )
    return on_auto_axes(each)((params, state))


def _estimates(steps: Any) -> dict[str, Array]:
    values, found = [getattr(steps, name) for name, _ in own_leaves(steps)], {}
    for name, _ in children(steps):
        if own_leaves(step := getattr(steps, name)):
            found[f"{name}._u"], found[f"{name}._v"] = step._vectors(step._matrix(*values), 0)
        values = [step.forward(*values)]
    return found


def with_estimates(model: Module, values: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of `params` and `state` by name, with the vectors of the spectral norms that have not yet trained."""
    table, result = slots(model), dict(values)
    for _, steps in _lists(model):
        names = {slot.name: table[key].name for key, slot in slots(steps).items() if not slot.is_param}
        if names and all(name in values for name in names.values()):
            for own, vector in _in_each_layer(_estimates, model, steps, values).items():
                result[names[own]] = vector.astype(values[names[own]].dtype)
    return result


def remove_parametrizations(
    model: Module, params: Mapping[str, Any], state: Mapping[str, Any] | None = None
) -> tuple[Any, Tree, Tree]:
    """`(model, params, state)` with every weight norm and spectral norm folded into a plain weight.

    The outputs are those of evaluation, and the keys are the plain layers'.
    """
    values = gather(model, params, "params") | ({} if state is None else gather(model, state, "state"))
    if not (lists := list(_lists(model))):
        raise ValueError(f"this {type(model).__name__} has no fn.weight_norm or fn.spectral_norm to remove.")
    values = {tree_name(path): values.get(slot.name) for slot in slots(model).values() for path in slot.paths}
    given = {name: value for name, value in values.items() if value is not None}
    for path, steps in lists:
        stored = _in_each_layer(lambda bound: _plain(bound)._store(bound()), model, steps, given)
        given[tree_name((*path[:-2], path[-1]))] = stored

    def without(_: Module, module: Module) -> Module:
        names = [name for name, value in attributes(module).items() if isinstance(value, Parametrized)]
        if names:
            module = altered(module, {name: _plain(vars(module)["parametrizations"][name]) for name in names})
            del vars(module)["parametrizations"]
        return module

    plain = rebuild(model, without)
    kept = [slot for slot in slots(plain).values() if slot.name in given]
    trees = [nest({s.name: given[s.name] for s in kept if s.is_param == wanted}) for wanted in (True, False)]
    return plain, trees[0], trees[1]


def _plain(steps: ParametrizationList) -> Leaf:
    """A declaration of the weight that `steps` makes, tied to no other."""
    return own_leaves(steps)[-1][1].with_()
