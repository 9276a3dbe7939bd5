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

from funcnn.ops._staging import Call, Form, Function, on_one_device, stage

__all__ = ["KERNELS", "Kernel", "differentiated", "kernel", "on_one_device", "reference_kernels"]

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
        """
        self.forms.append(Form(platform, forward, keep, backward, when, exportable))

    def chosen(self, *arrays: Any, **settings: Any) -> tuple[Form, ...]:
        """The forms that take this call, at most one for each platform."""
        # Only JAX's own operations have rules for shardings that are part of a type.
        explicit = any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(arrays))
        if _plain_only.value or explicit:
            return ()
        forms: dict[str, Form] = {}
        for form in self.forms:
            if form.platform not in forms and (form.when is None or form.when(*arrays, **settings)):
                forms[form.platform] = form
        return tuple(forms.values())

    def __call__(self, *arrays: Any, **settings: Any) -> Any:
        forms = self.chosen(*arrays, **settings)
        if not forms:
            return self.reference(*arrays, **settings)
        operands, tree = jax.tree.flatten(arrays)
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        return stage(Call(self.reference, forms, tree, tuple(settings.items()), precision), _alike(operands))


def kernel(reference: Function) -> Kernel:
    """Makes a plain function an operation that faster forms can register with."""
    return Kernel(reference)


def differentiated(forward: Function) -> dict[str, Function]:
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
