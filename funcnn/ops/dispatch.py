"""The seam between an operation's plain function and its faster forms.

The plain function defines the result. It also supplies every case that the forms decline, forward mode, higher
derivatives and `vmap`. The platform is known only when a program is lowered, so `_staging` puts the choice off
until then.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax

from funcnn.ops._staging import stage
from funcnn.ops._steps import Bilinear, Call, Form, Function, on_one_device

__all__ = ["KERNELS", "Bilinear", "Kernel", "differentiated", "kernel", "on_one_device", "reference_kernels"]

KERNELS: list["Kernel"] = []

_plain_only = jax.make_user_context(False)


def reference_kernels() -> AbstractContextManager[Any]:
    """A context in which every operation is its plain `lax` function, on every platform.

    Use it to rule out a faster form as the cause of a difference. A jitted function is traced again under it.
    """
    return _plain_only(True)


class Kernel:
    """An operation, `reference(*arrays, **settings)`, and its faster forms.

    Positional arguments and the result are arrays, None or trees of them. Keyword arguments are static and
    hashable. Neither the reference nor a form may close over a traced array.
    """

    def __init__(self, reference: Function) -> None:
        functools.update_wrapper(self, reference)
        self.reference = reference
        self.forms: list[Form] = []
        self.bilinear: Bilinear | None = None
        KERNELS.append(self)

    def register(
        self,
        platform: str,
        *,
        forward: Function | None = None,
        keep: Function | None = None,
        backward: Function | None = None,
        when: Callable[..., bool] | None = None,
        exportable: bool = True,
        essential: bool = False,
    ) -> None:
        """Adds a form. Its functions take the operation's arguments, and no transform is applied to them.

        Args:
            platform: `"cpu"`, `"cuda"` or `"tpu"`.
            forward: Gives the result.
            keep: Takes the place of `forward` before a `backward`, and gives `(result, saved)`.
            backward: `backward(saved, cotangent, *arrays, **settings)` gives a tuple with a gradient for each
                positional argument, or None for zeros. Those that nothing needs are dropped. Without `keep`,
                `saved` is None. Without `backward`, the form does not run under differentiation.
            when: Whether the form takes these shapes, dtypes and settings. A platform's first such form runs.
            exportable: False for a form that calls a library, as `jax.export` cannot serialise that.
            essential: True where XLA compiles the plain function wrongly. `reference_kernels` leaves it on.
        """
        self.forms.append(Form(platform, forward, keep, backward, when, exportable, essential))

    def chosen(self, *arrays: Any, **settings: Any) -> tuple[Form, ...]:
        """The forms that take this call, at most one for each platform."""
        forms: dict[str, Form] = {}
        for form in self.forms:
            allowed = form.platform not in forms and (form.essential or not _plain_only.value)
            if allowed and form.takes(arrays, settings):
                forms[form.platform] = form
        return tuple(forms.values())

    def __call__(self, *arrays: Any, **settings: Any) -> Any:
        operands, tree = jax.tree.flatten(arrays)
        forms = self.chosen(*arrays, **settings)
        # Only JAX's own operations have rules for shardings that are part of a type.
        explicit = any(jax.typeof(x).sharding.mesh.explicit_axes for x in operands)
        if explicit or not forms:
            return self.reference(*arrays, **settings)
        context = jax.default_matmul_precision.value, jax.enable_x64.value
        call = Call(self.reference, forms, tree, tuple(settings.items()), *context, self.bilinear)
        return stage(call, _alike(operands))


def kernel(reference: Function) -> Kernel:
    """Makes a plain function an operation that faster forms can register with."""
    return Kernel(reference)


def differentiated(forward: Function) -> dict[str, Any]:
    """The arguments of `register` for a form whose gradient JAX derives from `forward`."""

    def keep(*arrays: Any, **settings: Any) -> Any:
        return jax.vjp(functools.partial(forward, **settings), *arrays)

    return {"forward": forward, "keep": keep, "backward": lambda pullback, g, *_, **__: pullback(g)}


def _alike(operands: list[Any]) -> list[Any]:
    """Inside `shard_map`, the operands varying over the same axes, so that JAX sums a shared one's gradient."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(sorted(frozenset().union(*varying) - own)) for own in varying]
    return [
        lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(operands, missing, strict=True)
    ]
