"""Factorisations of matrices."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.operators.bridge import refuse_values, through_jax
from funcnn.interop.torch_import.registry import aten, rewrite, rule


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def mirrored(a: Array, upper: bool) -> Array:
    """The Hermitian matrix that one triangle stands for. PyTorch's gradient is that of a symmetric input."""
    lower = jnp.tril(adjoint(a) if upper else a)
    return with_gradient_of((a + adjoint(a)) / 2, lower + adjoint(jnp.tril(lower, -1)))


def _first(failed: Array, check: bool, what: str) -> Array:
    """LAPACK's `info`: the first row that failed, counted from 1, or 0."""
    info = jnp.where(failed.any(-1), jnp.cumprod(~failed, -1).sum(-1) + 1, 0)
    if check:
        refuse_values(info, info != 0, ValueError, f"expected {what} matrix, but it fails at row {{}}.")
    return info


@rule(aten.linalg_cholesky, aten.cholesky)
def cholesky(a: Array, upper: bool = False) -> Array:
    lower = lax.linalg.cholesky(mirrored(a, upper), symmetrize_input=False)
    corner = lower[..., -1:, -1:].real
    refuse_values(
        corner, jnp.isnan(corner), ValueError, "expected a positive definite matrix: its factor is {}."
    )
    return adjoint(lower) if upper else lower


@rule(aten.linalg_cholesky_ex)
def cholesky_with_info(a: Array, upper: bool = False, check_errors: bool = False) -> Any:
    # JAX makes the whole factor NaN on failure, so the row that fails is found by elimination.
    def eliminate(rest: Array, k: Array) -> Any:
        column, pivot = rest[..., k, None], rest[..., k, k]
        return rest - column * adjoint(column) / pivot[..., None, None], ~(pivot.real > 0)

    if not a.size:
        return a, jnp.zeros(a.shape[:-2], int)
    a = mirrored(a, upper)
    failed = jnp.moveaxis(lax.scan(eliminate, lax.stop_gradient(a), jnp.arange(a.shape[-1]))[1], 0, -1)
    lower = lax.linalg.cholesky(a, symmetrize_input=False)
    return adjoint(lower) if upper else lower, _first(failed, check_errors, "a positive definite")


@rule(aten.linalg_lu_factor_ex)
def lu_factor(a: Array, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot:
        return NotImplemented
    if not a.size:
        return a, jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), int), jnp.zeros(a.shape[:-2], int)
    lu, pivots, _ = lax.linalg.lu(a)
    return lu, pivots + 1, _first(jnp.diagonal(lu, 0, -2, -1) == 0, check_errors, "an invertible")


@rule(aten.lu_unpack)
def lu_unpack(lu: Array, pivots: Array, wants_data: bool = True, wants_pivots: bool = True) -> Any:
    rows, rank, nothing = lu.shape[-2], min(lu.shape[-2:]), jnp.zeros(0)
    order = lax.linalg.lu_pivots_to_permutation(pivots.astype(jnp.int32) - 1, rows)
    p = jnp.arange(rows)[:, None] == order[..., None, :]
    lower, upper = (
        jnp.tril(lu[..., :rank], -1) + jnp.eye(rows, rank, dtype=lu.dtype),
        jnp.triu(lu[..., :rank, :]),
    )
    return p if wants_pivots else nothing, *((lower, upper) if wants_data else (nothing, nothing))


@rule(aten.linalg_lu)
def lu(a: Array, pivot: bool = True) -> Any:
    return lu_unpack(*lu_factor(a)[:2]) if pivot else NotImplemented


@rule(aten.linalg_qr)
def qr(a: Array, mode: str) -> Any:
    rows, columns = a.shape[-2:]
    if mode == "r":
        return jnp.zeros(0), qr(a, "reduced")[1]
    if rows >= columns:
        return jnp.linalg.qr(a, mode if rows > columns else "reduced")
    # JAX differentiates only a matrix that is not wide.
    q, r = jnp.linalg.qr(a[..., :rows])
    return q, jnp.concatenate([r, adjoint(q) @ a[..., rows:]], -1)


@rewrite(aten.lu_unpack.default)
def with_narrow_pivots(lu: Tensor, pivots: Tensor, *wanted: bool) -> Any:
    """PyTorch insists on int32, and sees an int32 array from outside as int64."""
    return NotImplemented if pivots.dtype == torch.int32 else aten.lu_unpack(lu, pivots.int(), *wanted)


def _reflectors(a: Array) -> Any:
    transposed, scales = jnp.linalg.qr(lax.stop_gradient(a), "raw")
    return transposed.mT, scales


rewrite(aten.geqrf.default)(partial(through_jax, _reflectors))


def _reflected(a: Array, scales: Array, x: Array, inverse: bool = False) -> Array:
    """`Q @ x` or its inverse, for the `Q` that `geqrf` describes. JAX's own product has no derivative."""

    def reflect(x: Array, reflector: Any) -> Any:
        vector, scale = reflector[0][..., None], reflector[1][..., None, None]
        return x - (scale.conj() if inverse else scale) * vector * (adjoint(vector) @ x), None

    count = scales.shape[-1]
    vectors = jnp.tril(a[..., :count], -1) + jnp.eye(a.shape[-2], count, dtype=a.dtype)
    return lax.scan(
        reflect, x, (jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(scales, -1, 0)), reverse=not inverse
    )[0]


@rule(aten.linalg_householder_product)
def householder_product(a: Array, scales: Array) -> Array:
    return _reflected(a, scales, jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape))


@rule(aten.ormqr)
def times_q(a: Array, scales: Array, x: Array, left: bool, transpose: bool) -> Array:
    return (
        _reflected(a, scales, x, transpose)
        if left
        else adjoint(_reflected(a, scales, adjoint(x), not transpose))
    )


@rule(aten._linalg_svd)
def svd(a: Array, full: bool, wants_vectors: bool, *, out: Any) -> Any:
    if not wants_vectors:
        return jnp.zeros(out[0].shape), jnp.linalg.svd(a, compute_uv=False), jnp.zeros(out[2].shape)
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    if not full or a.shape[-1] == a.shape[-2]:
        return u, s, vh

    # The further vectors are any that complete the basis, and have no gradient.
    def completed(vectors: Array) -> Array:
        rest = jnp.linalg.qr(lax.stop_gradient(vectors), "complete")[0][..., vectors.shape[-1] :]
        return jnp.concatenate([vectors, rest], -1)

    return completed(u), s, adjoint(completed(adjoint(vh)))


@rule(aten._linalg_eigh)
def eigh(a: Array, triangle: str, wants_vectors: bool) -> Any:
    values, vectors = jnp.linalg.eigh(mirrored(a, triangle.upper() == "U"), symmetrize_input=False)
    return values, vectors if wants_vectors else jnp.zeros(0)


rule(aten.linalg_eigvals, aten._linalg_eigvals)(jnp.linalg.eigvals)
