"""The three transforms that `torch.fft` and `stft` are made of."""

import math

import jax.numpy as jnp
from jax import Array

from funcnn.interop.torch_import.registry import aten, rule


def _scaled(y: Array, shape: tuple[int, ...], dims: list[int], normalization: int) -> Array:
    """Divided by 1, by the root of the signal's size, or by that size."""
    return y / math.prod(shape[dim] for dim in dims) ** (normalization / 2) if normalization else y


@rule(aten._fft_c2c)
def complex_to_complex(x: Array, dims: list[int], normalization: int, forward: bool) -> Array:
    y = jnp.fft.fftn(x, axes=dims) if forward else jnp.fft.ifftn(x, axes=dims, norm="forward")
    return _scaled(y, x.shape, dims, normalization)


@rule(aten._fft_r2c)
def real_to_complex(x: Array, dims: list[int], normalization: int, onesided: bool) -> Array:
    return _scaled((jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dims), x.shape, dims, normalization)


@rule(aten._fft_c2r)
def complex_to_real(x: Array, dims: list[int], normalization: int, length: int) -> Array:
    y = jnp.fft.irfft(complex_to_complex(x, dims[:-1], 0, False), length, dims[-1], norm="forward")
    return _scaled(y, y.shape, dims, normalization)
