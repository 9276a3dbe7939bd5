"""`Param` and `Buffer`: declarations of the arrays that a model needs."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from funcnn.core.forms import Encoded, Encoding, Layout, Shape
from funcnn.core.paths import suggestion
from funcnn.core.placement import Portable
from funcnn.core.spellings import OF_LEAVES
from funcnn.core.structure import fingerprint

Initializer = Callable[[Array, Shape, Any], Array]

if TYPE_CHECKING:
    # In `forward` a declaration reads as its array, so a type checker must allow `x * self.weight`.
    from typing import Any as _Base
else:
    _Base = object


class Leaf(_Base):
    """What `Param` and `Buffer` share. `placement` applies to the laid-out dimensions of one layer."""

    shape: Shape
    init: Initializer
    dtype: jnp.dtype
    placement: NamedSharding | None
    layout: Layout | None
    encoding: Encoding | None

    def __init__(self, shape: Sequence[int], init: Initializer, dtype: DTypeLike | None, **rest: Any) -> None:
        forms = {"placement": None, "layout": None, "encoding": None}
        self._set({"shape": shape, "init": init, "dtype": dtype, **rest, **forms})

    def _set(self, fields: dict[str, Any]) -> None:
        kind, shape, dtype = type(self).__name__, fields["shape"], fields["dtype"]
        try:
            fields["shape"] = tuple(map(operator.index, shape))
        except TypeError:
            came = f"an array of shape {shape.shape}" if hasattr(shape, "shape") else repr(shape)
            raise TypeError(f"{kind} takes a shape, as in {kind}((3, 4), init), got {came}.") from None
        if any(size < 0 for size in fields["shape"]):
            raise ValueError(f"{kind} needs sizes of 0 or more, got shape {fields['shape']}.")
        if not callable(fields["init"]):
            raise TypeError(
                f"{kind} needs an initialiser (rng, shape, dtype), such as fn.init.zeros, "
                f"got {type(fields['init']).__name__}."
            )
        if inspect.isfunction(maker := fields["init"]) and maker.__module__ == "funcnn.init":
            raise TypeError(
                f"fn.init.{maker.__name__} makes an initialiser. Call it: fn.init.{maker.__name__}(...)."
            )
        fields["dtype"] = jnp.dtype(jnp.float32 if dtype is None else dtype)
        self.__dict__.update(fields)

    def with_(self, **changes: Any) -> Self:
        """A new declaration, not tied to this one, with some fields changed."""
        for name in changes.keys() - vars(self).keys():
            raise AttributeError(f"{type(self).__name__} has no {name!r}.{suggestion(name, vars(self))}")
        copy = object.__new__(type(self))
        copy._set(vars(self) | changes)
        return copy

    def _store(self, logical: Array) -> Any:
        """One layer's logical array in its stored form."""
        array = logical if self.layout is None else self.layout.pack(logical)
        return array if self.encoding is None else self.encoding.encode(array)

    def _load(self, stored: Any) -> Array:
        """One layer's stored leaf as its logical array."""
        array = stored.dequantize() if isinstance(stored, Encoded) else stored
        return array if self.layout is None else self.layout.unpack(array, self.shape)

    def __setattr__(self, name: str, value: Any) -> None:
        fix = f"Use .with_({name}=...) for a copy." if name in vars(self) else OF_LEAVES.get(name, "")
        raise FrozenInstanceError(f"a {type(self).__name__} is frozen. {fix}")

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **kwargs: Any) -> Self:
            if len(args) == 1 and "init" not in kwargs:
                raise TypeError(
                    f"{cls.__name__} takes a shape and an initialiser, not values: write "
                    f"fn.{cls.__name__}((3, 4), fn.init.ones), or give any function (rng, shape, dtype) -> array."
                )
            if "requires_grad" in kwargs:
                raise TypeError(
                    f"{cls.__name__} takes no requires_grad. Write fn.Param(..., trainable=False)."
                )
            return super().__new__(cls)

        def __getattr__(self, name: str) -> Any:
            fix = OF_LEAVES.get(name, "")
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {fix}".strip())

    def __copy__(self) -> Self:
        return self.with_()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"placement": self.placement and Portable(self.placement)}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and fingerprint(vars(other)) == fingerprint(vars(self))

    def __hash__(self) -> int:
        return hash(fingerprint(vars(self)))

    def __repr__(self) -> str:
        frozen = "" if vars(self).get("trainable", True) else ", trainable=False"
        return f"{type(self).__name__}({self.shape}, {self.dtype}{frozen})"


class Param(Leaf):
    """Declares a learned array, kept in `params`. In `forward` the attribute reads as the array.

    Args:
        shape: The shape that `forward` and a state dict see.
        init: A function `(rng, shape, dtype) -> array`, such as those of `funcnn.init`.
        dtype: The dtype that `init` makes. None means float32.
        trainable: If False the array gets no gradient, and `train_step` leaves it as it is.
        metadata: Anything of your own. Rewrites keep it.
    """

    trainable: bool
    metadata: Mapping[str, Any] | None

    def __init__(
        self,
        shape: Sequence[int],
        init: Initializer,
        dtype: DTypeLike | None = jnp.float32,
        trainable: bool = True,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(shape, init, dtype, trainable=trainable, metadata=metadata)


class Buffer(Leaf):
    """Declares an array that is not learned, kept in `state` and written by `update_buffers`.

    Args:
        shape: The shape that `forward` and a state dict see.
        init: A function `(rng, shape, dtype) -> array`. Its key depends on the buffer's path alone.
        dtype: The dtype that `init` makes. None means float32.
        persistent: If False the buffer stays out of state dicts.
    """

    persistent: bool
    # With a `merge`, every read in a step sees the step's first value, and the writes are merged.
    merge: Callable[[Array, Array], Array] | None

    def __init__(
        self,
        shape: Sequence[int],
        init: Initializer,
        dtype: DTypeLike | None = jnp.float32,
        persistent: bool = True,
    ) -> None:
        super().__init__(shape, init, dtype, persistent=persistent, merge=None)


@dataclass(frozen=True)
class Parametrized:
    """Stands where a `Param` stood. In `forward` it reads as what the module's `parametrizations[name]` computes."""

    name: str
    shape: Shape
    dtype: jnp.dtype
    layout = encoding = None

    def _load(self, stored: Array) -> Array:
        return stored

    def refuse(self, action: str) -> NoReturn:
        raise ValueError(
            f"cannot {action} {self.name}: fn.weight_norm or fn.spectral_norm computes it, and it is no parameter. "
            "Do that before normalising the layer, or after fn.remove_parametrizations."
        )

    def with_(self, **changes: Any) -> NoReturn:
        self.refuse(f"change the {' and '.join(changes) or 'declaration'} of")

    def __repr__(self) -> str:
        return f"Parametrized({self.shape})"
