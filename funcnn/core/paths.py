"""Dotted paths: naming, matching, hashing, and converting between nested and flat dicts."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Tree = dict[str, Any]


class Layers(NamedTuple):
    """The path segment that stands for every layer index of one `Scan`, or if `routed` for every expert."""

    size: int
    owner: int
    routed: bool = False


Path = tuple[str | Layers, ...]


def stack_of(path: Path) -> tuple[int, ...]:
    """The leading dimensions of a leaf at `path`: one for each `Scan` around it."""
    return tuple(part.size for part in path if isinstance(part, Layers))


def tree_name(path: Path) -> str:
    """The dotted name in `params` or `state`, where stacked layers have no index."""
    return ".".join(part for part in path if isinstance(part, str))


def layer_names(path: Path) -> list[str]:
    """The dotted names in a state dict, one for each stacked layer in row-major order."""
    choices = [[part] if isinstance(part, str) else map(str, range(part.size)) for part in path]
    return [".".join(parts) for parts in itertools.product(*choices)]


def matches(name: str, glob: str) -> bool:
    """Whether `glob` matches `name`. `*` crosses dots, and a leading `*.` also matches the top level."""
    return fnmatchcase(name, glob) or (glob.startswith("*.") and fnmatchcase(name, glob[2:]))


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names, or "" if none is near."""
    near = get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def listing(names: Iterable[str], limit: int = 6) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more


def path_hashes(path: Path, count: int = 0) -> np.ndarray:
    """Two stable 32-bit words for each layer at `path`, with shape `(*stack_of(path), 2)`."""
    digests = [hashlib.sha256(f"{name}#{count}".encode()).digest()[:8] for name in layer_names(path)]
    return np.frombuffer(b"".join(digests), "<u4").reshape(*stack_of(path), 2)


@jax.jit
def fold_hash(key: Array, words: ArrayLike) -> Array:
    """Derives a key from one row of `path_hashes`."""
    high, low = jax.numpy.asarray(words)
    return jax.random.fold_in(jax.random.fold_in(key, high), low)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict by dotted name. Anything that is not a mapping is a leaf."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    """The inverse of `flatten`."""
    tree: Tree = {}
    for name, value in flat.items():
        *parents, last = name.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree
