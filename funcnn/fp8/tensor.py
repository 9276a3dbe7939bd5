"""`ScalingTensor`: an array kept as narrow values and a float32 scale."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from funcnn.core.forms import Encoded, Encoding, Shape
from funcnn.core.precision import floating
from funcnn.fp8.rounding import E4M3, E5M2, largest, narrow, scale_for, uniform_noise

# These have float32's range, so their scale is 1.
_UNSCALED = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32))
WEIGHT_DTYPES = (jnp.dtype(jnp.float16), *_UNSCALED)
VALUE_DTYPES = (E4M3, E5M2, *WEIGHT_DTYPES)


class ScaledValues(Encoded):
    """Narrow values and their scales, which describe themselves as an array does."""

    value: Array
    scale: Array

    @property
    def shape(self) -> Shape:
        """The shape of the array that it stands for."""
        return tuple(self.value.shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of `value`."""
        return self.value.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of `value` and `scale`."""
        return sum(part.size * part.dtype.itemsize for part in (self.value, self.scale))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScalingTensor(ScaledValues):
    """A pytree that stands for the float32 array `value * scale`. `quantize` makes one.

    Attributes:
        value: A float8, float16, bfloat16 or float32 array.
        scale: A float32 power of two. Under `Scan` there is one for each layer, so its shape is the
            leading part of `value`'s.
    """

    value: Array
    scale: Array

    def dequantize(self) -> Array:
        """The float32 array that it stands for."""
        if self.scale.dtype != jnp.float32:
            raise TypeError(
                f"expected a float32 scale in a ScalingTensor, got {self.scale.dtype}. To cast parameters, "
                "use model.init(key, reuse=params, dtype=...), which leaves scales alone."
            )
        if self.scale.shape != self.shape[: self.scale.ndim]:
            raise ValueError(
                f"expected a scalar scale, or one for each leading slice of shape {self.shape}, "
                f"got shape {self.scale.shape}."
            )
        return _decode(self.value, self.scale)


def _spread(scale: Array, ndim: int) -> Array:
    return scale.reshape(scale.shape + (1,) * (ndim - scale.ndim))


@jax.custom_jvp
@jax.jit
def _decode(value: Array, scale: Array) -> Array:
    return jnp.asarray(value).astype(jnp.float32) * _spread(scale, value.ndim)


def _refuse_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents):
        raise TypeError(
            "jax.grad cannot differentiate a ScalingTensor: it would train the scale. "
            "Use fn.fp8.value_and_grad or fn.train_step."
        )
    array = _decode(*primals)
    return array, jnp.zeros_like(array)


_decode.defjvp(_refuse_derivative, symbolic_zeros=True)


def check_dtype(name: str, dtype: DTypeLike, allowed: tuple[jnp.dtype, ...] = VALUE_DTYPES) -> jnp.dtype:
    """Returns `dtype`, and raises unless it is allowed."""
    if dtype is None or jnp.dtype(dtype) not in allowed:
        came = dtype if dtype is None else jnp.dtype(dtype)
        raise ValueError(f"expected {name} to be one of {', '.join(map(str, allowed))}, got {came}.")
    return jnp.dtype(dtype)


@partial(jax.jit, static_argnames=("dtype", "stacked", "floor"))
def encode(
    array: Array, dtype: DTypeLike, stacked: int = 0, seed: Array | None = None, floor: float = 0.0
) -> ScalingTensor:
    """`array` as a `ScalingTensor`.

    Args:
        array: The values.
        dtype: The dtype to keep them in.
        stacked: How many leading dimensions have a scale for each slice.
        seed: A uint32 for stochastic rounding. None rounds to the nearest value.
        floor: A positive element is raised to this share of the largest that has its scale.
    """
    array = array.astype(jnp.float32)
    amax = largest(array, tuple(range(stacked, array.ndim)))
    scale = jnp.ones_like(amax) if dtype in _UNSCALED else scale_for(amax, dtype)
    if floor:
        array = jnp.where(array > 0, jnp.maximum(array, _spread(floor * amax, array.ndim)), array)
    noise = None if seed is None or dtype == jnp.float32 else uniform_noise(array.shape, seed)
    return ScalingTensor(narrow(array, _spread(scale, array.ndim), dtype, noise), scale)


def resolution(dtype: DTypeLike) -> float:
    """The share of a tensor's largest element below which others may round to zero."""
    info = jnp.finfo(dtype)
    return 0.0 if dtype in _UNSCALED else 2 * float(info.smallest_subnormal) / float(info.max)


def quantize(array: ArrayLike | ScalingTensor, dtype: DTypeLike = jnp.float8_e4m3fn) -> ScalingTensor:
    """Rounds an array to the nearest values of `dtype`, scaled so that its largest element just fits.

    Args:
        array: A floating-point array. An infinite or NaN element never comes back finite.
        dtype: float8_e4m3fn, float8_e5m2, float16, bfloat16 or float32.
    """
    return encode(floating(dequantize(array), "array"), check_dtype("dtype", dtype))


def is_scaled(leaf: Any) -> bool:
    """The `is_leaf` of a tree that may hold `ScalingTensor`s."""
    return isinstance(leaf, ScalingTensor)


def dequantize(tree: Any) -> Any:
    """A tree with each `ScalingTensor` or `BlockScaledTensor` as the array that it stands for. Other leaves stay."""

    def is_encoded(leaf: Any) -> bool:
        return isinstance(leaf, Encoded)

    return jax.tree.map(
        lambda leaf: leaf.dequantize() if is_encoded(leaf) else leaf, tree, is_leaf=is_encoded
    )


@dataclass(frozen=True)
class Scaled(Encoding):
    """The stored form of a low-memory weight."""

    dtype: jnp.dtype

    def encode(self, array: Array) -> ScalingTensor:
        return quantize(array, self.dtype)
