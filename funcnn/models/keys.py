"""From the keys of a checkpoint on the Hub to those of a model."""

import re
from collections.abc import Callable, Collection, Sequence

from funcnn.core.paths import matches
from funcnn.models.family import Family

_WRAPPED = re.compile(r"^(module\.|_orig_mod\.)+")


def matching(names: Collection[str], globs: Sequence[str]) -> list[str]:
    """The names that one of the globs matches."""
    return [name for name in names if any(matches(name, glob) for glob in globs)]


def renamer(family: Family, keys: Collection[str]) -> Callable[[str], str | None]:
    """From a checkpoint's key to the model's, whichever of the two has a head. None drops the key."""
    prefix = f"{family.prefix}."
    translated = {family.file_key(key): key for key in keys}
    in_body = {key.split(".")[1] for key in keys if key.startswith(prefix)}
    spare = [glob for glob in family.spare if not matching(keys, [glob])]

    def rename(key: str) -> str | None:
        if key in translated:
            return translated[key]
        key = _WRAPPED.sub("", key)
        if not in_body:
            key = key.removeprefix(prefix)
        elif key.split(".")[0] in in_body:
            key = prefix + key
        return None if matching([key], spare) else translated.get(key, key)

    return rename
