"""The static key-value cache of one attention layer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Keys and values with room for `length` tokens, so that every decoding step has the same shapes.

    `KVCache(length)` is empty. The first `append` gives it its shapes, dtype and placement.

    Attributes:
        keys: `(batch, heads, length, width)`.
        values: `(batch, heads, length, width)`.
        mask: `(batch, 1, 1, length)`, true at the tokens so far that are not padding.
        filled: The number of places in use, padding included.
    """

    length: int = dataclasses.field(metadata={"static": True})
    keys: Array | None = None
    values: Array | None = None
    mask: Array | None = None
    filled: Array | int = 0

    def append(self, keys: Array, values: Array, mask: Array | None = None) -> "KVCache":
        """A cache that also holds these tokens. The caller keeps their total within `length`.

        Args:
            keys: `(batch, heads, tokens, width)`.
            values: `(batch, heads, tokens, width)`.
            mask: `(batch, 1, 1, tokens)`, false at padding.
        """
        batch, tokens = len(keys), keys.shape[-2]
        if not isinstance(self.filled, jax.core.Tracer) and self.filled + tokens > self.length:
            raise ValueError(
                f"expected at most {self.length} tokens in the cache, got {self.filled + tokens}."
            )
        if mask is None:
            mask = jnp.ones((batch, 1, 1, tokens), bool)
        return KVCache(
            self.length,
            self._write(self.keys, keys, axis=keys.ndim - 2),
            self._write(self.values, values, axis=values.ndim - 2),
            self._write(self.mask, mask, axis=3),
            jnp.asarray(self.filled + tokens, jnp.int32),
        )

    def _write(self, old: Array | None, new: Array, axis: int) -> Array:
        if old is None:
            room = [(0, self.length - size if i == axis else 0) for i, size in enumerate(new.shape)]
            return jnp.pad(new, room)
        return written(old, new, self.filled, axis)


def written(old: Array, new: Array, start: Array | int, axis: int) -> Array:
    """`old`, which is `(batch, heads, ...)`, with `new` from `start` on along `axis`."""
    # XLA:CPU repeats a plain dynamic_update_slice in each reader, on copies of the whole cache. With a
    # start for each head it is a scatter, which runs once and in place.
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=axis - 2)
    return jax.vmap(jax.vmap(write))(old, new, jnp.full(old.shape[:2], start))
