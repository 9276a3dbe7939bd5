"""A library's module without its weights, and the initial values of one of them.

The constructor runs on the CPU, so buffers get their values. Each parameter moves to the meta device as it is
registered, before anything fills it.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import DTypeLike
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from funcnn.core import Module
from funcnn.core.rewrite import swap_leaves
from funcnn.core.slots import slots
from funcnn.interop.torch_import.convert import model_of
from funcnn.interop.torch_import.dtypes import to_numpy
from funcnn.models.config import Config
from funcnn.models.imported.library import library_of

# The libraries patch PyTorch's functions while they build a module.
_BUILDING = threading.RLock()


@functools.lru_cache(maxsize=8)
def skeleton(config: Config) -> Any:
    """The module with its parameters on the meta device. It is shared, so do not change it."""
    return _constructed(config, 0, lambda _: False)


def declared(config: Config) -> Module:
    """The imported module, whose parameters start as its constructor would make them."""
    model = model_of(skeleton(config))
    parameters = [slot for slot in slots(model).values() if slot.is_param]
    return swap_leaves(model, {id(s.leaf): s.leaf.with_(init=_Original(config, s.name)) for s in parameters})


@dataclass(frozen=True)
class _Original:
    """The initialiser of one parameter: it builds the module again, with memory for that one alone."""

    config: Config
    name: str
    on_host = True

    def __call__(self, rng: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        seed = jax.random.bits(rng, (2,), jnp.uint32)
        result = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
        draw = functools.partial(self._draw, result.dtype)
        if isinstance(seed, jax.core.Tracer):
            return jax.pure_callback(draw, result, seed, vmap_method="sequential")
        return draw(seed)

    def _draw(self, dtype: np.dtype, words: Any) -> np.ndarray:
        seed = int.from_bytes(np.asarray(words).tobytes(), "little")
        number = getattr(skeleton(self.config).get_parameter(self.name), "registered_as", None)
        try:
            value = _constructed(self.config, seed, lambda n: n == number).get_parameter(self.name)
        except RuntimeError:
            value = None
        if value is None or value.is_meta:  # It is computed from other parameters, as weight norm's are.
            value = _constructed(self.config, seed, lambda _: True).get_parameter(self.name)
        return to_numpy(value).astype(dtype)


def _constructed(config: Config, seed: int, keeps: Callable[[int], bool]) -> Any:
    """The module, with values only in the parameters that `keeps` chooses by their order."""
    library, thread, numbers = library_of(config), threading.get_ident(), itertools.count()

    def registered(module: Any, name: str, parameter: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        if not hasattr(parameter, "registered_as"):
            parameter.registered_as = next(numbers)
            if not keeps(parameter.registered_as):
                empty = torch.empty_like(parameter, device="meta")
                parameter.replacement = torch.nn.Parameter(empty, parameter.requires_grad)
                parameter.replacement.registered_as = parameter.registered_as
        return getattr(parameter, "replacement", None)

    with (
        _BUILDING,
        register_module_parameter_registration_hook(registered),
        torch.device("cpu"),
        _Seeded(seed),
    ):
        return library.construct(config).float().eval()


class _Seeded(TorchDispatchMode):
    """Draws from a generator of its own, since PyTorch's is the user's, and shared between threads."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace in op.tags and torch.Tag.inplace_view not in op.tags and args[0].is_meta:
            return args[0]
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            return op.overloadpacket(*args, **kwargs | {"generator": self.generator})
        return op(*args, **kwargs)
