"""Settings that differ between the layers of a `Scan`, which otherwise share one description."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from funcnn.core import Module
from funcnn.core.module import scope_of
from funcnn.core.node import altered


class Varying(Module):
    """A module whose settings named in `varying` can be tuples under a `Scan`, with an entry for each layer."""

    varying: ClassVar[tuple[str, ...]]

    def _of_layer(self, setting: Any) -> Array:
        values = jnp.asarray(setting)
        return values[scope_of(self).layer[-1]] if isinstance(setting, tuple) else values

    def joined(self, layers: Sequence[Self]) -> Self:
        """The one module of a `Scan` that stands for these."""
        settings = {name: tuple(getattr(layer, name) for layer in layers) for name in self.varying}
        return altered(self, {name: values for name, values in settings.items() if len(set(values)) > 1})

    def at(self, index: int) -> Self:
        """The inverse of `joined`: the module of one layer."""
        settings = {name: getattr(self, name) for name in self.varying}
        return altered(self, {name: one[index] for name, one in settings.items() if isinstance(one, tuple)})
