"""Which dtype and precision a computation runs in."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from funcnn.core.forms import Encoded

# Set only while a method of an autocast module runs. `jax.jit` keys its caches on a user context,
# so a jitted function is traced again under another dtype.
autocast_dtype = jax.make_user_context(None)
# Set while a model runs that has no half-precision array and no `autocast` around it.
_in_wide_model = jax.make_user_context(False)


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


def weighted_input(x: ArrayLike, weight: Any) -> Array:
    """The input of a norm or a PReLU, whose dtype is the result's.

    A float32 model widens a float16 one, in which the weight's gradient would underflow. A half-precision model
    with float32 norms stays narrow, as in PyTorch.
    """
    array = floating(x)
    widen = weight is not None and _in_wide_model.value and autocast_dtype.value is None
    return array.astype(jnp.float32) if widen and array.dtype == jnp.float16 else array


@contextmanager
def model_precision(arrays: Any, autocast: DTypeLike | None) -> Iterator[None]:
    """The context of a model's call.

    It raises the precision of the model's own `x @ w` too. JAX has one setting for all dtypes, so a model with
    half-precision products leaves it alone.
    """
    # What an encoded leaf is stored in says nothing about the dtype that the model computes in.
    leaves = jax.tree.leaves(arrays, is_leaf=lambda x: isinstance(x, Encoded))
    half = any(not isinstance(x, Encoded) and x.dtype in (jnp.float16, jnp.bfloat16) for x in leaves)
    wide = autocast is None and not half
    precision = jax.default_matmul_precision(product_precision(jnp.float32)) if wide else nullcontext()
    with autocast_dtype(autocast), _in_wide_model(wide), precision:
        yield


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The dtype that sums of `dtype` accumulate in: float32, or float64 for float64."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)
