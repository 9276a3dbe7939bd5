"""`BlockScaledTensor`: a frozen weight as published FP8 checkpoints hold it, with a scale for each block."""

from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from funcnn.core.forms import Encoding, Shape
from funcnn.fp8.rounding import E4M3, largest, narrow, scale_for, uniform_noise
from funcnn.fp8.tensor import ScaledValues


def grid_of(shape: Shape, block: Shape) -> Shape:
    """How many blocks cover each of the last two dimensions. The last block of each may be cut short."""
    return (*shape[:-2], *(-(-size // width) for size, width in zip(shape[-2:], block, strict=True)))


def _per_element(scale: Array, block: Shape, shape: Shape) -> Array:
    return scale.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BlockScaledTensor(ScaledValues):
    """A pytree that stands for a matrix, or a stack of them: each block of `value` times its `scale`.

    Attributes:
        value: A float8_e4m3fn array.
        scale: Float32, one for each block. A checkpoint calls it `weight_scale_inv`.
        encoding: The size of a block, and the dtype that the matrix is computed in.
    """

    value: Array
    scale: Array
    encoding: "BlockScaled" = field(metadata={"static": True})

    def dequantize(self) -> Array:
        """The array that it stands for."""
        if self.scale.dtype != jnp.float32:
            raise TypeError(
                f"expected float32 scales in a BlockScaledTensor, got {self.scale.dtype}. To compute in another "
                "dtype, pass dtype= to from_pretrained."
            )
        return _decoded(self)


@jax.jit
def _decoded(tensor: BlockScaledTensor) -> Array:
    scale = _per_element(tensor.scale, tensor.encoding.block, tensor.shape)
    return (tensor.value.astype(jnp.float32) * scale).astype(tensor.encoding.dtype)


@dataclass(frozen=True)
class BlockScaled(Encoding):
    """The stored form of such a weight. With `powers_of_two` its scales are those, which is called ue8m0."""

    block: Shape = (128, 128)
    powers_of_two: bool = False
    dtype: jnp.dtype = field(default=jnp.dtype(jnp.float32))

    is_coarse: ClassVar[bool] = True

    def holds(self, value: object) -> bool:
        return isinstance(value, BlockScaledTensor) and value.encoding == self

    def encode(self, array: Array) -> BlockScaledTensor:
        if array.ndim != 2:
            raise ValueError(
                f"a weight that is kept in FP8 must stay a matrix, got shape {array.shape}. To split a fused "
                "layer by its parts, load the model without keep_fp8."
            )
        return BlockScaledTensor(self.values(array), self.scales(array), self)

    @partial(jax.jit, static_argnums=0)
    def scales(self, array: Array) -> Array:
        """The scales that bring each block's largest magnitude to e4m3's."""
        *stack, rows, columns = grid_of(array.shape, self.block)
        extra = [(0, -size % width) for size, width in zip(array.shape[-2:], self.block, strict=True)]
        padded = jnp.pad(array, [(0, 0)] * len(stack) + extra)
        amax = largest(padded.reshape(*stack, rows, self.block[0], columns, self.block[1]), (-3, -1))
        exact = jnp.maximum(amax / float(jnp.finfo(E4M3).max), jnp.finfo(jnp.float32).tiny)
        return jnp.where(amax > 0, scale_for(amax, E4M3) if self.powers_of_two else exact, 1)

    @partial(jax.jit, static_argnums=0)
    def values(self, array: Array, seed: Array | None = None) -> Array:
        """The array over its `scales`, rounded to the nearest values, or stochastically given a uint32 seed."""
        noise = None if seed is None else uniform_noise(array.shape, seed)
        return narrow(array, _per_element(self.scales(array), self.block, array.shape), E4M3, noise)
