"""`Module`: a description that `apply` binds to arrays for the length of one call."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import MethodType
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from funcnn.core import initialize
from funcnn.core.adoption import adopt
from funcnn.core.explicit import auto_context, explicit_mesh, retyped, to_auto, typed_like
from funcnn.core.forms import Shape
from funcnn.core.leaves import Buffer, Leaf, Parametrized
from funcnn.core.node import Node, altered, children, own_leaves, roles_of, walk
from funcnn.core.paths import Path, Tree, listing, nest, suggestion
from funcnn.core.placement import copied, placing_gradient
from funcnn.core.precision import autocast_dtype, model_precision
from funcnn.core.scope import Frame, Keys, Scope, gather
from funcnn.core.slots import Placer, Slot, entries, slots
from funcnn.core.spellings import OF_MODULES, explaining_tensor_code
from funcnn.core.split import inferred, keep_batch_split, splitting
from funcnn.core.unused import Report, marking_unused

M = TypeVar("M", bound="Module")
Method = str | Callable[..., Any]


class Module(Node):
    """The base class of layers and models. It holds no arrays, and is frozen when `__init__` returns.

    Assign `Param`s, `Buffer`s and other modules in `__init__`, and write `forward`. There, a `Param` or
    `Buffer` reads as its array and a child module is callable.
    """

    if TYPE_CHECKING:
        forward: Callable[..., Any]
    else:

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            """The computation. Subclasses define it; `apply` and calling a child run it."""
            raise NotImplementedError(f"{type(self).__name__} defines no forward method.")

        def __getattribute__(self, name: str) -> Any:
            try:
                value = object.__getattribute__(self, name)
            except AttributeError:
                if fix := OF_MODULES.get(name):
                    raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {fix}") from None
                raise
            scope = object.__getattribute__(self, "__dict__").get("_fn_scope")
            if scope is None:
                return value
            if isinstance(value, Leaf):
                return value._load(scope.read(value))
            if isinstance(value, Parametrized):
                return self.parametrizations[name]()
            if isinstance(value, Module):
                # Bound once, so that `layer is self.layers[-1]` means what it does in PyTorch.
                cache = vars(self).setdefault("_fn_cache", {})
                if name not in cache:
                    cache[name] = bind(value, scope, self._fn_segments(name))
                return cache[name]
            if isinstance(value, MethodType) and scope.autocast is not None:
                return _under_autocast(value, scope.autocast)
            return value

    def init(
        self,
        rng: Array,
        *,
        sharding: Placer | Sharding | None = None,
        dtype: DTypeLike | None = None,
        reuse: Mapping[str, Any] | None = None,
    ) -> Tree:
        """Makes `params`. A leaf's values depend only on `rng` and its path.

        Args:
            rng: A JAX random key.
            sharding: A `Plan`, or one sharding for every leaf. Each device makes only its own part.
            dtype: The dtype of every floating-point parameter, in place of the declared ones.
            reuse: Parameters to keep, converted to the form that this model stores. An unused one raises.
        """
        return initialize.init_params(self, rng, sharding, dtype, reuse)

    def init_state(self, *, sharding: Placer | Sharding | None = None) -> Tree:
        """Makes `state`: the buffers, or `{}`."""
        return initialize.init_state(self, sharding)

    def apply(
        self,
        params: Mapping[str, Any],
        /,
        *args: Any,
        state: Mapping[str, Any] | None = None,
        train: bool = False,
        rng: Array | None = None,
        method: Method = "forward",
        **kwargs: Any,
    ) -> Any:
        """Runs the model and returns its output. Raises if a buffer update would be lost.

        Args:
            params: The parameters.
            *args: Passed on to the method.
            state: The buffers, if the model has any.
            train: The value of `self.training`.
            rng: The key that `self.next_rng()` derives from.
            method: A method's name, or a function `(bound_model, *args, **kwargs)`.
            **kwargs: Passed on to the method.
        """
        output, written = run(self, params, state, train, rng, method, args, kwargs)
        if written:
            raise ValueError(
                f"apply would lose the update of {listing(written, 3)}. Call apply_with_state, which returns "
                "the new state, or keep those layers from training with fn.eval_mode."
            )
        return output

    def apply_with_state(
        self,
        params: Mapping[str, Any],
        state: Mapping[str, Any],
        /,
        *args: Any,
        train: bool = False,
        rng: Array | None = None,
        method: Method = "forward",
        **kwargs: Any,
    ) -> tuple[Any, Tree]:
        """As `apply`, and returns `(output, new_state)`."""
        before = gather(self, state, "state")
        output, written = run(self, params, before, train, rng, method, args, kwargs)
        return output, nest(before | written)

    @property
    def training(self) -> bool:
        """Whether this call trains: `train=True`, and no `eval_mode` around this module."""
        return scope_of(self).training

    def next_rng(self) -> Array:
        """A fresh key, from the call's `rng`, this module's path and how many it has drawn."""
        return scope_of(self).next_key()

    def with_rng(self, key: Array) -> Self:
        """This bound module, drawing its keys from `key`. Use it under a JAX transform inside `forward`."""
        initialize.check_key(key, "key")
        return altered(self, {"_fn_scope": replace(scope_of(self), keys=Keys(key))})

    def named_parameters(self) -> Iterator[tuple[str, Array]]:
        """A bound module's parameters, such as for a penalty in a loss, under their state-dict keys within it.

        A tied one comes once, each layer of a `Scan` comes by itself, and a frozen one passes no gradient.
        """
        # A slice of a bound container is not bound itself, but its members are.
        scope = next((scope_of(part) for _, part in walk(self) if "_fn_scope" in vars(part)), None)
        if scope is None:
            raise RuntimeError(
                f"this {type(self).__name__} holds no arrays: model.init(key) makes them, and an optimizer takes "
                "none. parameters() works on the bound model that a loss gets, and inside forward."
            )
        first: dict[tuple[Slot, Shape], str] = {}
        for key, slot, layer in entries(self):
            if slot.is_param:
                first.setdefault((slot, layer), key)
        return ((key, slot.logical(scope.read(slot.leaf), layer)) for (slot, layer), key in first.items())

    def parameters(self) -> Iterator[Array]:
        """The arrays of `named_parameters`."""
        return (array for _, array in Module.named_parameters(self))

    def update_buffers(self, **values: ArrayLike) -> None:
        """Sets this module's buffers for the rest of the call and in the new state. They keep their dtypes."""
        scope = scope_of(self)
        buffers = {name: leaf for name, leaf in own_leaves(self) if isinstance(leaf, Buffer)}
        for name, value in values.items():
            if name not in buffers:
                raise ValueError(f"{type(self).__name__} has no Buffer {name!r}.{suggestion(name, buffers)}")
            leaf = buffers[name]
            if jnp.shape(value) != leaf.shape:
                raise ValueError(
                    f"expected shape {leaf.shape} for the buffer {name!r}, got {jnp.shape(value)}."
                )
            array = jax.lax.stop_gradient(jnp.asarray(value, scope.read(leaf).dtype))
            scope.write(scope.slot(leaf), leaf._store(array))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scope = vars(self).get("_fn_scope")
        if scope is None and _lacks_arrays(self):
            raise _unbound(self)
        if scope is not None and own_leaves(self):
            args = tuple(map(keep_batch_split, args))
        where = _dotted(scope.path if scope else ())
        try:
            with jax.named_scope(where) if where else contextlib.nullcontext():
                output = self.forward(*args, **kwargs)
            if scope is not None and self._fn_mode.captured:
                scope.capture(scope.path, output)
        except Exception as error:
            _locate(error, where or type(self).__name__)
            raise
        return output

    def _fn_entry(self, method: str) -> Callable[..., Any]:
        """What `apply` calls for a method's name. Raises if `apply` would swallow one of its arguments."""
        kind, function = type(self).__name__, getattr(self, method, None)
        if not callable(function):
            raise AttributeError(f"{kind} has no method {method!r}.{suggestion(method, dir(self))}")
        for name in inspect.signature(function).parameters.keys() & {"state", "train", "rng", "method"}:
            call = "model" if method == "forward" else f"model.{method}"
            raise TypeError(
                f"{kind}.{method} declares `{name}`, which apply keeps for itself. Rename it, or "
                f"pass a function: method=lambda model, *args: {call}(*args, {name}=...)."
            )
        return self if method == "forward" else function

    def _fn_adopt(self, name: str, value: Any) -> Any:
        return adopt(f"{type(self).__name__}.{name}", value)


def bind(module: M, scope: Scope, segments: Path = ()) -> M:
    """A copy of `module` that sees the arrays of `scope`. One that is already bound stays as it is."""
    if "_fn_scope" in vars(module):
        return module
    return altered(module, {"_fn_scope": scope.enter(segments, module._fn_mode)})


def scope_of(module: Module) -> Scope:
    """The scope of a bound module."""
    if "_fn_scope" not in vars(module):
        raise _unbound(module)
    return vars(module)["_fn_scope"]


def stored(module: Module, name: str) -> Any:
    """A bound module's leaf in its stored form, for a layer that computes on that form directly."""
    leaf = vars(module)[name]
    if isinstance(leaf, Parametrized):
        return module.parametrizations[name]()  # type: ignore[attr-defined]
    return scope_of(module).read(leaf)


def run(
    model: Module,
    params: Mapping[str, Any],
    state: Mapping[str, Any] | None,
    train: bool,
    rng: Array | None,
    method: Method,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    on_use: Report | None = None,
) -> tuple[Any, dict[str, Array]]:
    """Binds a model and calls it. Returns the output, and the buffers that it wrote by name."""
    if not isinstance(train, bool | np.bool_):
        raise TypeError(
            f"train must be True or False, got {type(train).__name__}. "
            'Under jax.jit, pass static_argnames="train".'
        )
    if rng is not None:
        initialize.check_key(rng)
    weights, buffers = gather(model, params, "params"), {} if state is None else gather(model, state, "state")
    inputs = (args, kwargs or {})
    split = inferred(inputs, roles_of(model))

    def call(weights: Any, buffers: Any, rng: Any, inputs: Any) -> tuple[Any, dict[str, Array]]:
        values = marking_unused({name: placing_gradient(leaf) for name, leaf in weights.items()}, on_use)
        frame = Frame(slots(model), values | buffers)
        unbound = altered(model, {})
        vars(unbound).pop("_fn_scope", None)
        bound = bind(unbound, Scope(frame, Keys(rng), bool(train)))
        with (
            model_precision(frame.values, model._fn_mode.autocast),
            splitting(split),
            explaining_tensor_code(),
        ):
            entry = functools.partial(method, bound) if callable(method) else bound._fn_entry(method)
            output = entry(*map(copied, inputs[0]), **{name: copied(x) for name, x in inputs[1].items()})
        return output, frame.effects.written

    given = (weights, buffers, rng, inputs)
    if (mesh := explicit_mesh(given)) is None:
        return call(*given)
    given = to_auto(given, mesh)
    with auto_context(mesh):
        output, written = call(*given)
    output = jax.tree.map(
        lambda x: retyped(x, mesh, split and split.even_spec(getattr(x, "shape", ()))), output
    )
    return output, typed_like(written, {name: buffers[name] for name in written})


def _under_autocast(method: Callable[..., Any], dtype: DTypeLike) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with autocast_dtype(dtype):
            return method(*args, **kwargs)

    return wrapped


def _lacks_arrays(module: Module) -> bool:
    if "_fn_scope" in vars(module):
        return False
    return bool(own_leaves(module)) or any(_lacks_arrays(child) for _, child in children(module))


def _unbound(module: Module) -> RuntimeError:
    return RuntimeError(
        f"this {type(module).__name__} is not bound to a call. Run it with model.apply(params, ...); "
        "inside forward, use only modules that __init__ assigned to self."
    )


def _dotted(path: Path) -> str:
    return ".".join(part if isinstance(part, str) else "*" for part in path)


def _locate(error: Exception, where: str) -> None:
    """Puts the path of the innermost layer in front of an error's message."""
    if hasattr(error, "_fn_located"):
        return
    with contextlib.suppress(AttributeError):
        error._fn_located = True  # type: ignore[attr-defined]
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(f"Raised in the layer {where}.")
