"""The rule on ids: out of range, they raise. While they are traced they give NaN, and a step raises later."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from funcnn.core.checks import check_values


def checked_ids(ids: ArrayLike, count: int, name: str = "ids", ignore_index: int | None = None) -> Array:
    """Returns `ids` as an array of at least 32 bits, and checks that each is in `[0, count)`.

    The caller gives NaN for traced ids that are out of range.
    """
    array = integer_array(ids, name)
    with jax.ensure_compile_time_eval():
        outside = (array < 0) | (array >= count)
        if ignore_index is not None:
            outside = outside & (array != ignore_index)
    ignored = "" if ignore_index is None else f" or equal to ignore_index ({ignore_index})"
    check_values(array, outside, IndexError, f"expected {name} in [0, {count}){ignored}, got {{}}.")
    return jnp.asarray(array)


def check_range(values: Any, low: int, high: int, name: str, error: type[IndexError | ValueError]) -> Any:
    """Checks that each of `values` is from `low` to `high`. Returns which are not, for the caller to give NaN."""
    with jax.ensure_compile_time_eval():
        outside = (values < low) | (values > high)
    check_values(values, outside, error, f"expected {name} from {low} to {high}, got {{}}.")
    return outside


def integer_array(values: Any, name: str) -> Any:
    """`as_given(values)` with at least 32 bits. Raises unless they are integers."""
    array = as_given(values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"expected integer {name}, got {array.dtype}. Convert them with .astype(jnp.int32).")
    with jax.ensure_compile_time_eval():
        return array.astype(np.int32) if array.dtype.itemsize < 4 else array


def as_given(values: Any) -> Any:
    """An array to check. Host data stays with NumPy, since JAX's 32 bits could wrap an id into range."""
    if isinstance(values, Array):
        return values
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    return jnp.asarray(values) if is_traced else np.asarray(values)
