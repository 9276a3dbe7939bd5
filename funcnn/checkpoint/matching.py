"""Which tensor of a state dict fills which leaf of a model. No values are read here."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from funcnn.checkpoint.report import Report
from funcnn.core import Module
from funcnn.core.forms import Shape
from funcnn.core.node import walk
from funcnn.core.paths import flatten, layer_names, matches
from funcnn.core.slots import Slot, entries

Rename = Callable[[str], str | None] | Mapping[str, str | None] | None
Ignore = str | Iterable[str] | None

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
# The suffixes of `torch.nn.utils.weight_norm` and `spectral_norm`, and the leaves that they can mean today.
_OLD_NORMS = {"g": ["original0"], "v": ["original1", "0._v"], "orig": ["original"], "u": ["0._u"]}


class Match(NamedTuple):
    """`tensors` has, for each slot and layer, its copies by key: several where a weight is tied."""

    tensors: dict[Slot, dict[Shape, dict[str, Any]]]
    report: Report


def is_counter(key: str) -> bool:
    """Whether this is batch norm's count, which old files lack or store with shape (1,)."""
    return key.rpartition(".")[2] == "num_batches_tracked"


def saved_entries(model: Module) -> list[tuple[str, Slot, Shape]]:
    """The (key, slot, layer) of everything that a state dict holds, in PyTorch's order."""
    if not isinstance(model, Module):
        raise TypeError(f"expected a funcnn Module as the model, got {type(model).__name__}.")
    return [entry for entry in entries(model) if entry[1].is_param or entry[1].leaf.persistent]


def _compile(pattern: str, replacement: str | None) -> tuple[re.Pattern[str], str | None]:
    if replacement is not None and "*" in replacement:
        if replacement.count("*") > pattern.count("*"):
            raise ValueError(f"rename: {replacement!r} has more stars than {pattern!r}.")
        first, *rest = replacement.split("*")
        pattern = f"^{'(.*)'.join(map(re.escape, pattern.split('*')))}$"
        replacement = first + "".join(rf"\g<{group}>{text}" for group, text in enumerate(rest, 1))
    try:
        return re.compile(pattern), replacement
    except re.error as error:
        raise ValueError(
            f"rename: {pattern!r} is not a regular expression ({error}). "
            "A glob needs its star on both sides, as in {'*.kernel': '*.weight'}."
        ) from None


def renamer(rename: Rename) -> Callable[[str], str | None]:
    """`rename` as a function of a key. Where it gives None, the key is dropped."""
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename takes a function or a mapping of patterns, got {type(rename).__name__}.")
    rules = [_compile(pattern, replacement) for pattern, replacement in (rename or {}).items()]

    def apply(key: str) -> str | None:
        for pattern, replacement in rules:
            if replacement is not None:
                key = pattern.sub(replacement, key)
            elif pattern.search(key):
                return None
        return key

    return apply


def _unwrapped(key: str) -> Iterator[str]:
    """`key`, then `key` without each prefix that DataParallel and torch.compile add."""
    yield key
    plain = re.sub(r"(?<![^.])_orig_mod\.", "", key)
    if plain != key:
        yield plain
    while plain.startswith("module."):
        plain = plain.removeprefix("module.")
        yield plain


def _spellings(key: str) -> Iterator[str]:
    """`key`, then what it may be called today."""
    yield key
    parent, dot, name = key.rpartition(".")
    yield parent + dot + _OLD_NAMES.get(name, name)
    weight, _, suffix = name.rpartition("_")
    for leaf in _OLD_NORMS.get(suffix, ()):
        yield f"{parent}{dot}parametrizations.{weight}.{leaf}"


def _translate(
    keys: Iterable[str], expected: Mapping[str, Any], rename: Rename, ignored: Callable[[str], bool]
) -> tuple[dict[str, str], list[str]]:
    """The state dict's key for each of the model's that it has, and the names of the keys left over."""
    change = renamer(rename)
    claims: dict[str, list[tuple[int, str]]] = {}
    unexpected = []
    for key in keys:
        for rank, form in enumerate(_unwrapped(key)):
            name = None if ignored(form) else change(form)
            if name is None or ignored(name):
                break
            if (modern := next((n for n in _spellings(name) if n in expected), None)) is not None:
                claims.setdefault(modern, []).append((2 * rank + (modern != name), key))
                break
        else:
            unexpected.append(name)
    found = {}
    for name, claimants in claims.items():
        (rank, key), *others = sorted(claimants)
        if others and others[0][0] == rank:
            raise ValueError(f"{key!r} and {others[0][1]!r} both become {name!r}. Rename or ignore one.")
        if not ignored(name):
            found[name] = key
            unexpected += [other for _, other in others]
    return found, unexpected  # type: ignore[return-value]


def match(model: Module, tensors: Mapping[str, Any], rename: Rename, ignore: Ignore) -> Match:
    expected = {key: (slot, layer) for key, slot, layer in saved_entries(model)}
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"expected a state dict, a mapping from keys to arrays, got {type(tensors).__name__}. "
            "For a file use `load`; for a PyTorch module pass `module.state_dict()`."
        )
    tensors = flatten(tensors)
    globs = [ignore] if isinstance(ignore, str) else list(ignore or ())

    def ignored(key: str) -> bool:
        return any(matches(key, glob) for glob in globs)

    found, unexpected = _translate(tensors, expected, rename, ignored)
    if any(map(is_counter, unexpected)):
        layers = {name for path, _ in walk(model) for name in layer_names(path)}
        unexpected = [key for key in unexpected if not (is_counter(key) and key.rpartition(".")[0] in layers)]

    filled: dict[Slot, dict[Shape, dict[str, Any]]] = {}
    mismatched = {}
    for key, (slot, layer) in expected.items():
        if key in found:
            tensor = tensors[found[key]]
            tensor = tensor if hasattr(tensor, "shape") else np.asarray(tensor)
            filled.setdefault(slot, {}).setdefault(layer, {})[key] = tensor
            shape = tuple(tensor.shape)
            if shape != slot.leaf.shape and not (is_counter(key) and (shape, slot.leaf.shape) == ((1,), ())):
                mismatched[key] = slot.leaf.shape, shape
    missing = [
        key
        for key, (slot, layer) in expected.items()
        if layer not in filled.get(slot, ()) and key == slot.keys(layer)[0]
        if not is_counter(key) and not any(map(ignored, slot.keys(layer)))
    ]
    return Match(filled, Report(missing, unexpected, mismatched))
