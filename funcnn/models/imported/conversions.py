"""transformers' renamings and conversions of a checkpoint's tensors, without reading any until it is needed.

A tensor that is only renamed stays in its file. One that is fused or split is computed whole, one at a time.
"""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from funcnn.checkpoint.export import Tensor, to_host
from funcnn.interop.torch_import.dtypes import from_numpy, to_numpy

_WRAPPED = re.compile(r"^(module\.|_orig_mod\.)+")


@dataclass(eq=False)
class _Conversion:
    """One use of a converter. `sources` holds each input's key, the pattern that it matched, and the tensor."""

    module: Any
    converter: Any
    target: str
    sources: list[tuple[str, str, Any]] = field(default_factory=list)

    def run(self, read: Callable[[Any], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, tensor in self.sources:
            converter.add_tensor(self.target, key, pattern, read(tensor))
        try:
            made = converter.convert(self.target, model=self.module, config=self.module.config)
        except (RuntimeError, ValueError, KeyError) as error:
            keys = [key for key, _, _ in self.sources]
            raise ValueError(f"{self.target} cannot be made from the tensors {keys}: {error}") from error
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def results(self, compute: Callable[["_Conversion"], Any]) -> dict[str, Tensor]:
        dtype = np.result_type(*(tensor.dtype for _, _, tensor in self.sources))
        shapes = self.run(lambda tensor: torch.empty(tensor.shape, device="meta"))

        def make(key: str) -> np.ndarray:
            return to_numpy(compute(self)[key]).astype(dtype, copy=False)

        return {key: Tensor(tuple(t.shape), dtype, functools.partial(make, key)) for key, t in shapes.items()}


@dataclass(frozen=True)
class _Computed:
    """A converted tensor, which reads as one in a file does."""

    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], np.ndarray]

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.make()[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.make(), dtype)


class _Transforms:
    """Applies a list of transformers' transforms."""

    def __init__(self, module: Any, transforms: list[Any], read: Callable[[Any], np.ndarray]) -> None:
        self.module = module
        self.renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
        self.converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
        self.conversions: dict[str, _Conversion] = {}
        # The devices ask for their parts of one result in turn.
        self.compute = functools.lru_cache(1)(lambda one: one.run(lambda tensor: from_numpy(read(tensor))))

    def collect(self, target: str, key: str, pattern: str, tensor: Any) -> None:
        converter = next(one for one in self.converters if pattern in one.source_patterns)
        conversion = self.conversions.setdefault(target, _Conversion(self.module, converter, target))
        conversion.sources.append((key, pattern, tensor))

    def converted(self) -> list[tuple[str, Tensor]]:
        return [pair for one in self.conversions.values() for pair in one.results(self.compute).items()]


def renamed(module: Any, key: str) -> str:
    """The module's name for a key that no conversion changes."""
    transforms = _Transforms(module, get_model_conversion_mapping(module), np.asarray)
    return loading.apply_renamings(key, transforms.renamings)


def from_file(module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors under the module's keys. One that has no place keeps a key that the module lacks."""
    transforms = _Transforms(module, get_model_conversion_mapping(module), np.asarray)
    wanted = dict(module.named_buffers(remove_duplicate=False)) | module.state_dict()
    rename = functools.partial(
        loading.rename_source_key, base_model_prefix=module.base_model_prefix, meta_state_dict=wanted
    )
    found: list[tuple[str, Any]] = []
    for stored in sorted(tensors, key=loading.dot_natural_key):
        key = stored if stored in wanted else _WRAPPED.sub("", stored)
        target, pattern = rename(key, transforms.renamings, transforms.converters)
        if target not in wanted:
            target, pattern = rename(key, [], [])
        if pattern is None:
            found.append((target, tensors[stored]))
        else:
            transforms.collect(target, key, pattern, tensors[stored])
    return _unique([*found, *((key, _Computed(*tensor)) for key, tensor in transforms.converted())])


def to_file(module: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as the model's publishers store them, which is what other programs read."""
    forward = get_model_conversion_mapping(module, add_legacy=False)
    backward = [one.reverse_transform() for one in forward[::-1] if not isinstance(one, loading.PrefixChange)]
    transforms = _Transforms(module, backward, lambda tensor: to_host(tensor.make()))
    found = []
    for key in sorted(tensors, key=loading.dot_natural_key):
        target, pattern = loading.apply_converters(key, transforms.converters)
        if pattern is None:
            found.append((key, tensors[key]))
        else:
            transforms.collect(target, key, pattern, tensors[key])
    found += transforms.converted()
    stored = {loading.apply_renamings(key, transforms.renamings): tensor for key, tensor in found}
    # Not every transform has an exact reverse. transformers reads its modules' own keys too.
    return stored if _shapes(from_file(module, stored)) == _shapes(tensors) else tensors


def _shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for key, tensor in pairs:
        if tensors.setdefault(key, tensor) is not tensor:
            raise ValueError(f"the checkpoint holds {key} twice, under an old name and a new one.")
    return tensors
