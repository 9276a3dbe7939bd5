"""Linear systems, inverses, determinants and functions of matrices."""

from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import torch
from jax import Array, ShapeDtypeStruct, lax
from torch import Tensor

from funcnn.interop.torch_import.cells import with_gradient_of
from funcnn.interop.torch_import.errors import refusal
from funcnn.interop.torch_import.operators.bridge import refuse_values
from funcnn.interop.torch_import.operators.factoring import adjoint, lu_factor, mirrored
from funcnn.interop.torch_import.registry import aten, rewrite, rule
from funcnn.interop.torch_import.tensor import array_of


@rewrite(aten._linalg_check_errors)
def check_errors(info: Tensor, name: str, is_matrix: bool = False) -> None:
    codes = array_of(info)
    message = f"{name} got a matrix that is singular, or not positive definite, at row {{}}."
    refuse_values(codes, codes != 0, ValueError, message)


def _triangular(a: Array, b: Array, **options: bool) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return lax.linalg.triangular_solve(
        *(jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)), **options
    )


@rule(aten.linalg_solve_triangular)
def solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return _triangular(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@rule(aten.triangular_solve)
def triangular_solve(b: Array, a: Array, upper: bool, transpose: bool, unit: bool, *, out: Any) -> Any:
    x = _triangular(a, b, left_side=True, lower=not upper, transpose_a=transpose, unit_diagonal=unit)
    return x, jnp.broadcast_to(a, out[1].shape)


@rule(aten.cholesky_solve)
def cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    lower = adjoint(factor) if upper else factor
    x = solve_triangular(adjoint(lower), solve_triangular(lower, b, upper=False), upper=True)
    # PyTorch also gives a gradient to the triangle that it does not read.
    lower = with_gradient_of(lower, jnp.tril(lower))
    return with_gradient_of(jnp.linalg.solve(lower @ adjoint(lower), jnp.broadcast_to(b, x.shape)), x)


@rule(aten.cholesky_inverse)
def cholesky_inverse(factor: Array, upper: bool) -> Array:
    return cholesky_solve(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@rewrite(aten.linalg_lu_solve.default)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mH, adjoint=not adjoint).mH
    p, lower, upper = torch.lu_unpack(lu, pivots)
    solve = torch.linalg.solve_triangular
    if adjoint:
        return p @ solve(lower.mH, solve(upper.mH, b, upper=False), upper=True)
    return solve(upper, solve(lower, p.mT @ b, upper=False), upper=True)


@rule(aten._linalg_solve_ex)
def solve(a: Array, b: Array, left: bool = True, check_errors: bool = False, *, out: Any) -> Any:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b[..., None] if is_vector else b
    x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    return x.reshape(out[0].shape), *lu_factor(lax.stop_gradient(a), check_errors=check_errors)


@rule(aten.linalg_inv_ex)
def inverse(a: Array, check_errors: bool = False) -> Any:
    return jnp.linalg.inv(a), lu_factor(lax.stop_gradient(a), check_errors=check_errors)[2]


rule(aten._linalg_det)(lambda a: (jnp.linalg.det(a) if a.size else jnp.ones(a.shape[:-2]), *lu_factor(a)[:2]))
rule(aten._linalg_slogdet)(lambda a: (*jnp.linalg.slogdet(a), *lu_factor(a)[:2]))


@rule(aten.linalg_matrix_exp)
def matrix_exp(a: Array) -> Array:
    return jax.scipy.linalg.expm(a, max_squarings=32) if a.size else a


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    a: Array, *, atol: Any = None, rtol: Any = None, hermitian: bool = False, out: ShapeDtypeStruct
) -> Array:
    if not a.size:
        return jnp.zeros(out.shape, out.dtype)
    atol = jnp.asarray(0.0 if atol is None else atol)
    rtol = jnp.where(atol > 0, 0, jnp.finfo(a.dtype).eps * max(a.shape[-2:])) if rtol is None else rtol
    given, a = a, with_gradient_of(a, mirrored(a, upper=False)) if hermitian else a
    largest = jnp.linalg.svd(lax.stop_gradient(a), compute_uv=False)[..., 0]
    inverse = jnp.linalg.pinv(a, jnp.maximum(rtol, atol / jnp.where(largest == 0, 1, largest)))
    if not hermitian:
        return inverse
    # PyTorch's gradient also reads the triangle that its result ignores.
    p, ignored = lax.stop_gradient((inverse, given - a))
    ph, ah = p.mT.conj(), a.mT.conj()
    return with_gradient_of(inverse - p @ ph @ ah @ ignored @ p - p @ ignored @ ah @ ph @ p, inverse)


@rewrite(aten.linalg_lstsq.default)
def lstsq(a: Tensor, b: Tensor, rcond: float | None, driver: str | None = None) -> Any:
    if driver not in (None, "gelsy"):
        raise refusal(f"lstsq has no translation with the driver {driver!r}.", "Use the default driver.")
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = torch.linalg.pinv(a, rtol=rcond) @ (b[..., None] if is_vector else b)
    nothing = torch.zeros(0, dtype=a.dtype.to_real())
    return x[..., 0] if is_vector else x, nothing, torch.linalg.matrix_rank(a.detach(), rtol=rcond), nothing
