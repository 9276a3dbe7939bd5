"""Static key-value caches: of one attention layer, and of the layers of a `Scan`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Keys and values with room for `length` tokens, so that every decoding step has the same shapes.

    `KVCache(length)` is empty. The first `append` gives it its shapes, dtype and placement. `KVCache(length,
    window=n)` keeps only the last `n` tokens, and each new one takes the place of the oldest.

    Attributes:
        keys: `(batch, heads, room, width)`.
        values: `(batch, heads, room, width)`.
        mask: `(batch, 1, 1, room)`, true at the places that hold a token that is not padding.
        filled: The number of tokens so far, padding included.
        counts: `(batch,)`, that number without the padding: the next token's position.
    """

    length: int = dataclasses.field(metadata={"static": True})
    keys: Array | None = None
    values: Array | None = None
    mask: Array | None = None
    filled: Array | int = 0
    counts: Array | int = 0
    window: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def room(self) -> int:
        """The number of places."""
        return min(self.length, self.window or self.length)

    def append(self, keys: Array, values: Array, mask: Array | None = None) -> "KVCache":
        """A cache that also holds these tokens. The caller keeps their total within `length`.

        Args:
            keys: `(batch, heads, tokens, width)`.
            values: `(batch, heads, tokens, width)`.
            mask: `(batch, 1, 1, tokens)`, false at padding.
        """
        return dataclasses.replace(
            self.advanced(len(keys), keys.shape[-2], mask),
            keys=self._write(self.keys, keys, axis=keys.ndim - 2),
            values=self._write(self.values, values, axis=values.ndim - 2),
        )

    def advanced(self, batch: int, tokens: int, mask: Array | None) -> "KVCache":
        """`append`, without the keys and values."""
        if not isinstance(self.filled, jax.core.Tracer) and self.filled + tokens > self.length:
            raise ValueError(
                f"expected at most {self.length} tokens in the cache, got {self.filled + tokens}."
            )
        if self.window is not None and self.window < 1:
            raise ValueError(f"expected a window of 1 or more, or None, got {self.window}.")
        if self.room < self.length and self.mask is not None and tokens > 1:
            raise ValueError(f"after its first tokens, a window's cache takes one at a time, got {tokens}.")
        if mask is None:
            mask = jnp.ones((batch, 1, 1, tokens), bool)
        return dataclasses.replace(
            self,
            mask=self._write(self.mask, mask, axis=3),
            filled=jnp.asarray(self.filled + tokens, jnp.int32),
            counts=self.counts + mask.sum(axis=(1, 2, 3), dtype=jnp.int32),
        )

    def _write(self, old: Array | None, new: Array, axis: int) -> Array:
        if old is not None:
            return written(old, new, self.filled % self.room, axis)
        if (tokens := new.shape[axis]) > self.room:
            last = jax.lax.slice_in_dim(new, tokens - self.room, tokens, axis=axis)
            return jnp.roll(last, tokens % self.room, axis)
        return jnp.pad(new, [(0, self.room - tokens if i == axis else 0) for i in range(new.ndim)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackedCache:
    """The caches of a `Scan`'s layers. Its loop carries them all, and a layer writes only its new token, in place.

    Attributes:
        stacks: One for each size of room, with keys and values of `(batch, heads, layers, room, width)`.
        kinds: Which of those each layer is in.
        layer: The one that is running.
    """

    stacks: tuple[KVCache, ...]
    kinds: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    layer: Array | None = None

    @classmethod
    def of(
        cls, length: int, windows: Sequence[int | None], keys: Array, values: Array, mask: Array | None
    ) -> "StackedCache":
        """The caches of a prompt whose keys and values are `(layers, batch, heads, tokens, width)`."""
        rooms = [min(length, window or length) for window in windows]
        sizes, stacks = sorted(set(rooms)), []
        for size in sizes:
            layers = jnp.array([index for index, room in enumerate(rooms) if room == size])
            parts = (jnp.moveaxis(x[layers] if len(sizes) > 1 else x, 0, 2) for x in (keys, values))
            stacks.append(KVCache(length, window=size).append(next(parts), next(parts), mask))
        return cls(tuple(stacks), tuple(map(sizes.index, rooms)))

    @property
    def counts(self) -> Array | int:
        return self.stacks[0].counts

    def advanced(self, batch: int, mask: Array | None) -> "StackedCache":
        """These caches, with a place for one more token, which each layer then fills."""
        return dataclasses.replace(self, stacks=tuple(one.advanced(batch, 1, mask) for one in self.stacks))

    def with_token(self, keys: Array, values: Array) -> "StackedCache":
        """With the running layer's keys and values, `(batch, heads, 1, width)`, in that place."""
        kind, depth = self._place()

        def write(old: Array, new: Array, at: Array) -> Array:
            return old.at[at[0], at[1]].set(new[0].astype(old.dtype), mode="drop")

        def filled(index: int, one: Any) -> KVCache:
            # In the other stacks the layer is out of range, so nothing is written. See `written` for the `vmap`.
            at = jnp.stack([jnp.where(kind == index, depth, len(self.kinds)), (one.filled - 1) % one.room])
            at, each = jnp.broadcast_to(at, (*keys.shape[:2], 2)), jax.vmap(jax.vmap(write))
            return dataclasses.replace(
                one, keys=each(one.keys, keys, at), values=each(one.values, values, at)
            )

        return dataclasses.replace(self, stacks=tuple(filled(*pair) for pair in enumerate(self.stacks)))

    def read(self, reader: Callable[[Array, Array, Array], Array]) -> Array:
        """`reader` of the running layer's keys, values and mask."""
        kind, depth = self._place()

        def branch(one: Any) -> Array:
            keys, values = (jax.lax.dynamic_index_in_dim(x, depth, 2, False) for x in (one.keys, one.values))
            return reader(keys, values, one.mask)

        return jax.lax.switch(kind, [functools.partial(branch, one) for one in self.stacks])

    def _place(self) -> tuple[Array, Array]:
        """The running layer's stack, and its index there."""
        depths = [self.kinds[:index].count(kind) for index, kind in enumerate(self.kinds)]
        return jnp.array(self.kinds)[self.layer], jnp.array(depths)[self.layer]


def written(old: Array, new: Array, start: Array | int, axis: int) -> Array:
    """`old`, which is `(batch, heads, ...)`, with `new` from `start` on along `axis`."""
    # XLA:CPU repeats a plain dynamic_update_slice in each reader, on copies of the whole cache. With a
    # start for each head it is a scatter, which runs once and in place.
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=axis - 2)
    return jax.vmap(jax.vmap(write))(old, new, jnp.full(old.shape[:2], start))
