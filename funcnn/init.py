"""Initialisers with `torch.nn.init`'s distributions, for weights laid out as `(out, in, ...)`.

Each is a function `(rng, shape, dtype) -> array` that compares by value and pickles.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from funcnn.core.forms import Shape
from funcnn.core.leaves import Initializer, Leaf
from funcnn.core.precision import accumulator
from funcnn.core.spellings import NEW_INIT

__all__ = [
    "calculate_gain",
    "constant",
    "fan_in_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_P = ParamSpec("_P")
_Kind = Literal["uniform", "normal", "truncated"]

# Compiling a generator costs more than running it, so small leaves share these few flat sizes.
_SHARED_SIZES = (2**15, 2**19, 2**22)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sample(kind: _Kind, shape: Shape, dtype: DTypeLike, rng: Array, numbers: Array) -> Array:
    # Constants would be folded into the generator's own, and round differently under an outer jit.
    scale, shift, low, high = jax.lax.optimization_barrier(numbers)
    if kind == "truncated":
        unit = jax.random.truncated_normal(rng, low, high, shape, numbers.dtype)
    else:
        unit = getattr(jax.random, kind)(rng, shape, numbers.dtype)
    return (unit * scale + shift).astype(dtype)


@dataclass(frozen=True)
class _Random:
    kind: _Kind
    scale: float
    shift: float
    low: float = 0.0
    high: float = 0.0

    def __call__(self, rng: Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(
                f"a {self.kind} initialiser makes floating-point values, not {jnp.dtype(dtype)}."
            )
        numbers = np.array([self.scale, self.shift, self.low, self.high], accumulator(dtype))
        size = math.prod(shape)
        if size > _SHARED_SIZES[-1] or not _draws_by_position(rng):
            return _sample(self.kind, tuple(shape), jnp.dtype(dtype), rng, numbers)
        shared = next(limit for limit in _SHARED_SIZES if size <= limit)
        flat = _sample(self.kind, (shared,), jnp.dtype(dtype), rng, numbers)
        if isinstance(flat, jax.core.Tracer):
            return flat[:size].reshape(shape)
        return jax.device_put(np.asarray(flat)[:size].reshape(shape).copy())


def _draws_by_position(rng: Array) -> bool:
    """Whether `rng` is concrete, and a longer draw from it starts with the values of a shorter one."""
    if isinstance(rng, jax.core.Tracer) or not jax.threefry_partitionable.value:
        return False
    return "threefry" in str(jax.random.key_impl(rng))


@dataclass(frozen=True)
class _Constant:
    value: float

    def __call__(self, rng: Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
        if isinstance(rng, jax.core.Tracer):
            return jnp.full(shape, self.value, dtype)
        return jax.device_put(np.full(shape, self.value, dtype))  # `jnp.full` compiles once a shape


@dataclass(frozen=True)
class _ByFan:
    kind: _Kind
    gain: float
    mode: str

    def __call__(self, rng: Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
        if len(shape) < 2:
            raise ValueError(f"fan-in and fan-out need a shape (out, in, ...), got {shape}.")
        channels = {"fan_out": shape[0], "fan_in": shape[1], "fan_avg": (shape[0] + shape[1]) / 2}[self.mode]
        std = self.gain / math.sqrt(channels * math.prod(shape[2:]) or 1)
        bound = math.sqrt(3) * std
        return (normal(0.0, std) if self.kind == "normal" else uniform(-bound, bound))(rng, shape, dtype)


@dataclass(frozen=True)
class _Orthogonal:
    gain: float

    def __call__(self, rng: Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
        if len(shape) < 2:
            raise ValueError(f"an orthogonal matrix needs a shape (out, in, ...), got {shape}.")
        draw = jax.nn.initializers.orthogonal(self.gain, column_axis=0)
        return draw(rng, shape, accumulator(dtype)).astype(dtype)


def _maker(function: Callable[_P, Initializer]) -> Callable[_P, Initializer]:
    """Refuses PyTorch's way of calling an initialiser, on the weight, which here would change nothing."""

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> Initializer:
        first: Any = args[0] if args else 0
        if isinstance(first, Leaf) or (function.__name__ != "constant" and np.ndim(first)):
            raise TypeError(
                f"fn.init.{function.__name__} takes no weight: it makes an initialiser and changes nothing. Write "
                f"{NEW_INIT.format(f'{function.__name__}(...)')}."
            )
        return function(*args, **kwargs)

    return checked


@_maker
def constant(value: float) -> Initializer:
    """Every element is `value`."""
    return _Constant(value)


zeros: Initializer = constant(0)
"""Every element is 0."""

ones: Initializer = constant(1)
"""Every element is 1."""


@_maker
def uniform(a: float = 0.0, b: float = 1.0) -> Initializer:
    """Uniform between `a` and `b`."""
    if a > b:
        raise ValueError(f"expected a <= b, got a={a} and b={b}.")
    return _Random("uniform", float(b - a), float(a))


@_maker
def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """Normal, with this mean and standard deviation."""
    if std < 0:
        raise ValueError(f"expected std >= 0, got {std}.")
    return _Random("normal", float(std), float(mean))


@_maker
def trunc_normal(mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Initializer:
    """Normal, cut off below the value `a` and above the value `b`."""
    if std <= 0 or a >= b:
        raise ValueError(f"expected std > 0 and a < b, got std={std}, a={a} and b={b}.")
    low, high = (a - mean) / std, (b - mean) / std
    # In float32 one draw in 2**23 lands on the lower bound itself, which std=0.02 puts 100 deviations out.
    return _Random("truncated", float(std), float(mean), max(low, min(high, 0) - 6), high)


@_maker
def fan_in_uniform(fan_in: int) -> Initializer:
    """Uniform within `1 / sqrt(fan_in)` of zero: PyTorch's default for linear and convolution layers."""
    bound = 1 / math.sqrt(fan_in) if fan_in > 0 else 0.0
    return uniform(-bound, bound)


@_maker
def kaiming_uniform(a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Initializer:
    """He's uniform distribution. `a` is the slope of a leaky ReLU, and `mode` is "fan_in" or "fan_out"."""
    return _kaiming("uniform", a, mode, nonlinearity)


@_maker
def kaiming_normal(a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Initializer:
    """He's normal distribution. `a` is the slope of a leaky ReLU, and `mode` is "fan_in" or "fan_out"."""
    return _kaiming("normal", a, mode, nonlinearity)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The `gain` that suits a nonlinearity. `param` is the slope of a leaky ReLU, by default 0.01."""
    slope = 0.01 if param is None else param
    gains = {"leaky_relu": math.sqrt(2 / (1 + slope**2)), "relu": math.sqrt(2), "tanh": 5 / 3, "selu": 3 / 4}
    convolutions = [f"conv{family}{rank}d" for family in ("", "_transpose") for rank in (1, 2, 3)]
    gains |= dict.fromkeys(["linear", "sigmoid", *convolutions], 1.0)
    if nonlinearity not in gains:
        raise ValueError(f"expected a nonlinearity among {', '.join(gains)}, got {nonlinearity!r}.")
    return gains[nonlinearity]


def _kaiming(kind: _Kind, slope: float, mode: str, nonlinearity: str) -> Initializer:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"expected mode 'fan_in' or 'fan_out', got {mode!r}.")
    return _ByFan(kind, calculate_gain(nonlinearity, slope), mode)


@_maker
def xavier_uniform(gain: float = 1.0) -> Initializer:
    """Glorot's uniform distribution."""
    return _ByFan("uniform", gain, "fan_avg")


@_maker
def xavier_normal(gain: float = 1.0) -> Initializer:
    """Glorot's normal distribution."""
    return _ByFan("normal", gain, "fan_avg")


@_maker
def orthogonal(gain: float = 1.0) -> Initializer:
    """Orthonormal rows or columns, times `gain`, with the trailing dimensions flattened."""
    return _Orthogonal(gain)
