"""The reader of configurations: read-only, hashable, type-checked, and aware of which options were used."""

import copy
import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any, TypeVar

T = TypeVar("T")
Override = Callable[["Config", Mapping[str, Any]], "Config"]


class Config(Mapping[str, Any]):
    """The contents of a `config.json`, as `config["n_layer"]` or `config.n_layer`.

    Args:
        values: What the JSON file holds.
        files: The tokenizer and generation files that came with it, by name. `save_pretrained` writes them
            back. They do not count when configurations are compared.
        source: The Hub id or folder that it came from.
    """

    files: dict[str, bytes]
    source: str | None

    def __init__(
        self, values: Mapping[str, Any], files: Mapping[str, bytes] | None = None, source: str | None = None
    ) -> None:
        text = json.dumps(dict(values))
        values = json.loads(text)
        identity = json.dumps(values, sort_keys=True)
        vars(self).update(_values=values, _identity=identity, files=dict(files or {}), source=source)
        # Copies share the record of what has been read, and so does every `Options` read from them.
        vars(self).update(_aliases={}, _used=set(), _override=None)

    def __getitem__(self, name: str) -> Any:
        name = self._aliases.get(name, name)
        self._used.add(name)
        return copy.deepcopy(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    # A module looks through all its attributes' items, which must not count as reading each option.
    def items(self) -> ItemsView[str, Any]:
        return copy.deepcopy(self._values).items()

    def values(self) -> ValuesView[Any]:
        return copy.deepcopy(self._values).values()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"config.json has no option {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Config is read-only; use config.with_({name}=...) for a changed copy.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Config({self.get('model_type') or self.get('architecture')!r})"

    def with_(self, **changes: Any) -> "Config":
        """A copy with options set. In a model's configuration they win over their other spellings."""
        if self._override is None:
            return self._copy(self._values | self._canonical(changes))
        return self._override(self.overriding(None), changes).overriding(self._override)

    def overriding(self, override: Override | None) -> "Config":
        """A copy that leaves its changes to `override`, which knows the options that depend on each other."""
        return self._copy(self._values, _override=override)

    def without(self, *names: str) -> "Config":
        """A copy with options removed."""
        gone = self._canonical(dict.fromkeys(names))
        return self._copy({name: value for name, value in self._values.items() if name not in gone})

    def with_files(self, files: Mapping[str, bytes]) -> "Config":
        """A copy with these files added or replaced."""
        return self._copy(self._values, files=self.files | dict(files))

    def aliased(self, aliases: Mapping[str, str]) -> "Config":
        """A copy in which each key of `aliases` is another name of an option. It has read nothing yet."""
        named = self._copy({}, _aliases=dict(aliases), _used=set())
        return named._copy(named._canonical(self._values))

    def unread(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that nothing has read from this configuration or a copy of it."""
        return [name for name in names if self._aliases.get(name, name) not in self._used]

    def _canonical(self, values: Mapping[str, Any]) -> dict[str, Any]:
        # As in transformers, an alias wins over the option's own name.
        own = {name: value for name, value in values.items() if name not in self._aliases}
        return own | {self._aliases[name]: value for name, value in values.items() if name not in own}

    def _copy(self, values: Mapping[str, Any], **changes: Any) -> "Config":
        config = Config(values, self.files, self.source)
        vars(config).update(
            {"_aliases": self._aliases, "_used": self._used, "_override": self._override} | changes
        )
        return config

    def read(self, options: type[T], where: str = "config.json") -> T:
        """Fills a dataclass of options. Absent ones keep their default, and a value of the wrong type raises.

        A plain `int` is a size, so it must be 1 or more, or the field's `metadata["least"]`.
        """
        kinds = typing.get_type_hints(options)
        found = {}
        for field in dataclasses.fields(options):  # type: ignore[arg-type]
            if field.name in self._values:
                name, least = f"{field.name} in {where}", field.metadata.get("least", 1)
                value = copy.deepcopy(self._values[field.name])
                found[field.name] = _checked(value, kinds[field.name], name, least)
            elif field.default is dataclasses.MISSING:
                raise ValueError(f"expected {where} to set {field.name}, but it does not.")
        result = options(**found)
        if isinstance(result, Tracked):
            vars(result)["_used"] = self._used
        else:
            self._used.update(kinds)
        return result

    def require(self, *, where: str = "config.json", **implemented: Any) -> None:
        """Raises if one of these options is set to anything but the value that the model implements."""
        for name, value in implemented.items():
            found = self.get(name)
            if found is not None and found != value and (found or value):
                raise NotImplementedError(
                    f"{where} sets {name} to {found!r:.200}, which changes the maths and is not implemented. "
                    f"Only {json.dumps(value)} is."
                )

    @property
    def num_labels(self) -> int:
        """The number of classes of a classification head."""
        labels = self.read(_Labels)
        return labels.num_labels if "num_labels" in self or not labels.id2label else len(labels.id2label)


class Tracked:
    """The base of a dataclass of options, each of which counts as read only when something looks at it."""

    def __getattribute__(self, name: str) -> Any:
        used = object.__getattribute__(self, "__dict__").get("_used")
        if used is not None and name in type(self).__dataclass_fields__:  # type: ignore[attr-defined]
            used.add(name)
        return object.__getattribute__(self, name)


@dataclasses.dataclass(frozen=True)
class _Labels:
    id2label: dict | None = None
    num_labels: int = 2


_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
    types.NoneType: "null",
}


def _checked(value: Any, kind: Any, name: str, least: int) -> Any:
    allowed = typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    if type(value) in (int, float):
        if float in allowed and math.isfinite(value):
            return float(value)
        if int in allowed and value % 1 == 0:
            if allowed == (int,) and value < least:
                raise ValueError(f"expected {name} to be {least} or more, got {value}.")
            return int(value)
    elif type(value) in allowed:
        return value
    expected = " or ".join(_KINDS[one] for one in allowed)
    raise ValueError(f"expected {name} to be {expected}, got {json.dumps(value)}.")
