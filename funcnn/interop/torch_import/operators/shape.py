"""Views, joining and splitting, and padding."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from funcnn import functional as F
from funcnn.interop.torch_import.registry import aten, rewrite, rule


@rule(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach)
def reshaped(x: Array, *_: Any, out: jax.ShapeDtypeStruct) -> Array:
    return x.reshape(out.shape)


@rule(aten.expand)
def expand(x: Array, size: Any, *, implicit: bool = False, out: jax.ShapeDtypeStruct) -> Array:
    return jnp.broadcast_to(x, out.shape)


rule(aten.view.dtype)(lambda x, dtype: x.view(dtype))
rule(aten.permute)(jnp.transpose)
rule(aten.t)(lambda x: x.T)
rule(aten.transpose.int)(lambda x, a, b: jnp.swapaxes(x, a, b) if x.ndim else x)
rule(aten.diagonal.default)(jnp.diagonal)
rule(aten.select.int)(lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim, keepdims=False))
rule(aten.unbind.int)(lambda x, dim: jnp.unstack(x, axis=dim))
rule(aten.as_strided)(lambda *_: NotImplemented)  # `views` computes it from the whole memory
rule(aten.flip)(lambda x, dims: jnp.flip(x, dims) if x.ndim else x)
rule(aten.roll)(lambda x, shifts, dims: jnp.roll(x, shifts, dims or None))
rule(aten.repeat)(jnp.tile)
rule(aten.stack, promote=True)(lambda arrays, dim: jnp.stack(arrays, dim))
rule(aten.pixel_shuffle)(F.pixel_shuffle)
rule(aten.pixel_unshuffle)(F.pixel_unshuffle)
rule(aten.channel_shuffle)(F.channel_shuffle)
rule(aten.pad)(F.pad)
rule(aten.constant_pad_nd)(lambda x, pad, value: F.pad(x, pad, value=value))


@rule(aten.slice.Tensor)
def sliced(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@rule(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def split(x: Array, sizes: Any, dim: int, *, out: list[jax.ShapeDtypeStruct]) -> Any:
    return lax.split(x, [part.shape[dim] for part in out], dim % x.ndim)


@rule(aten.unfold)
def unfold(x: Array, dim: int, size: int, step: int, *, out: jax.ShapeDtypeStruct) -> Array:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim %= x.ndim
    windows = jnp.arange(out.shape[dim])[:, None] * step + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, dim, mode="clip"), dim + 1, -1)


@rule(aten.cat, promote=True)
def cat(arrays: list[Array], dim: int) -> Array:
    # PyTorch passes over empty vectors, whatever the rank of the others.
    kept = [array for array in arrays if array.shape != (0,)]
    return jnp.concatenate(kept, dim) if kept else arrays[0]


@rule(aten.repeat_interleave.self_int)
def repeat_interleave(x: Array, repeats: int, dim: int | None, output_size: int | None = None) -> Array:
    return jnp.repeat(x, repeats, dim)


@rewrite(aten.narrow.Tensor)
def narrow_from_tensor(x: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    return x.index_select(dim, torch.where(start < 0, start + x.shape[dim], start) + torch.arange(length))


@rewrite(aten.combinations)
def combinations(x: Tensor, count: int, with_replacement: bool) -> Any:
    """PyTorch selects them with a mask, which only the length decides."""
    if x.ndim != 1 or count < 1:
        return NotImplemented
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return x[torch.tensor(list(choose(range(len(x)), count)), dtype=torch.int64).reshape(-1, count)]
