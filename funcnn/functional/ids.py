"""The rule on ids: out of range, they raise. While they are traced they give NaN, and a step raises later."""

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
    # Host data is checked before JAX narrows it to 32 bits, which could wrap an id into range.
    array = ids if isinstance(ids, Array) else np.asarray(ids)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"expected integer {name}, got {array.dtype}. Convert them with .astype(jnp.int32).")
    with jax.ensure_compile_time_eval():
        if array.dtype.itemsize < 4:
            array = array.astype(np.int32)
        outside = (array < 0) | (array >= count)
        if ignore_index is not None:
            outside = outside & (array != ignore_index)
    ignored = "" if ignore_index is None else f" or equal to ignore_index ({ignore_index})"
    check_values(array, outside, IndexError, f"expected {name} in [0, {count}){ignored}, got {{}}.")
    return jnp.asarray(array)
