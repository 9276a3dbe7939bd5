"""Which dtype and precision a computation runs in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

# Set only while a method of an autocast module runs. `jax.jit` keys its caches on a user context,
# so a jitted function is traced again under another dtype.
autocast_dtype = jax.make_user_context(None)


def floating(x: ArrayLike, name: str = "input") -> Array:
    """Returns `x` as an array, and raises unless it is floating point."""
    array = jnp.asarray(x)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"expected a floating-point {name}, got {array.dtype}. Convert it with .astype(jnp.float32)."
        )
    return array


def product_operands(**operands: ArrayLike) -> list[Array]:
    """The operands of a matmul or convolution in the dtype that it computes in: `autocast`'s, or their common one."""
    arrays = [floating(x, name) for name, x in operands.items()]
    dtype = jnp.result_type(*arrays) if autocast_dtype.value is None else autocast_dtype.value
    return [x.astype(dtype) for x in arrays]


def product_precision(dtype: DTypeLike) -> str:
    """The `precision` of a product of `dtype` operands. Left alone, a GPU or TPU rounds float32 to fewer bits."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if jnp.finfo(dtype).bits < 32 and chosen in (None, "highest"):
        return "default"
    return chosen or "highest"


def bare_products(params: Any, autocast: DTypeLike | None) -> AbstractContextManager[Any]:
    """The precision of a model's own `x @ w`. JAX has one setting for all dtypes, so only a wide model raises it."""
    half = autocast is not None or any(
        x.dtype in (jnp.float16, jnp.bfloat16) for x in jax.tree.leaves(params)
    )
    return nullcontext() if half else jax.default_matmul_precision(product_precision(jnp.float32))


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The dtype that sums of `dtype` accumulate in: float32, or float64 for float64."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)
