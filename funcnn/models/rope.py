"""Rotary position embeddings, with the ways of stretching them that configurations name."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn import functional as F
from funcnn.models.config import Config
from funcnn.models.tokens import Tokens
from funcnn.models.varying import Varying

# The options without which each kind of scaling is not defined.
_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
}
_BY_LENGTH = ("dynamic", "longrope")
_ORIGINAL = "original_max_position_embeddings"
# The other options that each kind reads.
_ALLOWS = {
    "llama3": (_ORIGINAL,),
    "yarn": (
        _ORIGINAL,
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "longrope": (_ORIGINAL, "factor", "attention_factor"),
}


@dataclasses.dataclass(frozen=True)
class _Sections:
    rope_parameters: dict | None = None
    rope_scaling: dict | None = None

    @property
    def section(self) -> dict[str, Any]:
        """The options that are set. As in transformers, the older spelling wins as a whole."""
        values = self.rope_scaling or self.rope_parameters or {}
        return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class _Options:
    original_max_position_embeddings: int
    factor: float
    rope_type: str = "default"
    rope_theta: float = 10000.0
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: list | None = None
    long_factor: list | None = None


@dataclasses.dataclass(frozen=True)
class Stretch:
    """One layer's frequencies, as its kind of scaling has changed them.

    Attributes:
        max_length: The longest input that the stretched embedding is meant for.
    """

    kind: str
    factor: float
    scale: float
    trained_length: int
    max_length: int
    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...] | None

    def at(self, length: Array | None) -> Array:
        """The frequencies for an input of this length, which only two kinds need."""
        frequencies = jnp.asarray(self.frequencies)
        if length is None or self.kind not in _BY_LENGTH:
            return frequencies
        if self.kind == "longrope":
            return jnp.where(length > self.trained_length, jnp.asarray(self.long_frequencies), frequencies)
        # The slowest pair is slowed by the whole stretch, and the fastest not at all.
        stretch = 1 + self.factor * jnp.maximum(length / self.trained_length - 1, 0)
        return frequencies / stretch ** jnp.linspace(0, 1, len(frequencies))


class Rotary(Varying):
    """Rotates queries or keys of `(batch, heads, length, width)` by their positions."""

    varying = ("stretch",)

    def __init__(self, config: Config, width: int, max_positions: int) -> None:
        c = _read(config, max_positions)
        plain, kind = F.rotary_frequencies(width, c.rope_theta), c.rope_type
        trained = max_positions if kind == "dynamic" else c.original_max_position_embeddings
        stretched = int(trained * c.factor) if kind in ("linear", "dynamic", "yarn") else 0
        self.stretch: Any = Stretch(
            kind=kind,
            factor=c.factor,
            scale=_attention_factor(c),
            trained_length=trained,
            max_length=max(max_positions, stretched),
            frequencies=tuple((plain / _slowdown(c, plain)).tolist()),
            long_frequencies=tuple((plain / c.long_factor).tolist()) if kind == "longrope" else None,
        )

    def forward(self, x: Array, tokens: Tokens) -> Array:
        positions = tokens.positions
        if all(stretch.kind not in _BY_LENGTH for stretch in jax.tree.leaves(self.stretch)):
            return self._rotate(x, positions, None)
        if tokens.documents is None:
            return self._rotate(x, positions, jnp.max(positions) + 1)
        # These kinds depend on the input's length, so a packed document needs frequencies of its own.
        positions = jnp.broadcast_to(positions, tokens.documents.shape)
        lengths = jnp.where(tokens.documents.any(), tokens.lengths(), jnp.max(positions) + 1)

        def token(x: Array, position: Array, length: Array) -> Array:
            return self._rotate(x[:, None], position[None], length)[:, 0]

        return jax.vmap(jax.vmap(token, (1, 0, 0), 1))(x, positions, lengths)

    def _rotate(self, x: Array, positions: Array, length: Array | None) -> Array:
        if not isinstance(self.stretch, tuple):
            return F.rotary_embedding(x, positions, self.stretch.at(length), scale=self.stretch.scale)
        distinct = list(dict.fromkeys(self.stretch))
        own = self._of_layer(tuple(map(distinct.index, self.stretch)))
        frequencies = jnp.stack([stretch.at(length) for stretch in distinct])[own]
        scale: Any = jnp.asarray([stretch.scale for stretch in distinct])[own]
        return F.rotary_embedding(x, positions, frequencies, scale=scale)


def with_rope_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with a user's changes, whose rotary options may be in the other spelling than its own.

    A new section replaces the old one, but the base stays unless the changes name another.
    """
    given = Config(changes).read(_Sections, "config=").section
    replaces = bool(changes.keys() & {"rope_scaling", "rope_parameters"})
    if not replaces and "rope_theta" not in changes:
        return config.with_(**changes)
    kind = str(_kind(given))
    known = {"rope_type", "type", "rope_theta", "partial_rotary_factor", *_NEEDS.get(kind, given)}
    if unread := sorted(given.keys() - known - set(_ALLOWS.get(kind, ()))):
        raise ValueError(
            f"config= sets {' and '.join(unread)}, which RoPE of the rope_type {kind!r} does not read. "
            "Give the whole section, with its rope_type."
        )
    old = config.read(_Sections).section
    section = given if replaces else old
    bases = (source.get("rope_theta") for source in (given, changes, old, config))
    theta = next((base for base in bases if base is not None), _Options.rope_theta)
    spelled: dict[str, Any]
    if "rope_parameters" in config:
        spelled = {"rope_parameters": section | {"rope_type": _kind(section), "rope_theta": theta}}
    else:
        section.pop("rope_theta", None)
        spelled = {"rope_theta": theta, "rope_scaling": section or None}
    return config.with_(**changes).without("rope_parameters", "rope_scaling", "rope_theta").with_(**spelled)


def with_default_theta(config: Config, theta: float) -> Config:
    """`config` with a family's own base, unless it names one."""
    named = "rope_theta" in config or "rope_theta" in config.read(_Sections).section
    return config if named else config.with_(rope_theta=theta)


def _kind(section: Mapping[str, Any]) -> Any:
    return section.get("rope_type", section.get("type", "default"))


def _read(config: Config, max_positions: int) -> _Options:
    """The options, from `rope_parameters` or from the older `rope_scaling` and `rope_theta`."""
    values = config.read(_Sections).section
    if any(isinstance(value, dict) for value in values.values()):
        raise NotImplementedError("rotary options for each type of layer are not implemented in this family.")
    for options in (config, Config(values)):
        options.require(partial_rotary_factor=1.0, rope_interleaved=False, mrope_section=None)

    kind = values["rope_type"] = _kind(values)
    if not isinstance(kind, str) or kind not in _NEEDS:
        raise NotImplementedError(
            f"RoPE scaling {kind!r} is not implemented. These are: {', '.join(_NEEDS)}."
        )
    if missing := [name for name in _NEEDS[kind] if name not in values]:
        raise ValueError(f"expected config.json to set {' and '.join(missing)} for RoPE scaling {kind!r}.")

    values.setdefault("rope_theta", config.get("rope_theta", 10000.0))
    outer = config.get(_ORIGINAL) if kind in _ALLOWS else None
    values[_ORIGINAL] = outer or values.get(_ORIGINAL) or max_positions
    c = Config({"factor": 1.0, **values}).read(_Options)
    if "factor" not in values:
        c = dataclasses.replace(c, factor=max_positions / c.original_max_position_embeddings)
    if c.factor <= 0:
        raise ValueError(f"expected a positive RoPE factor in config.json, got {c.factor}.")
    return c


def _slowdown(c: _Options, plain: np.ndarray) -> np.ndarray | float:
    """By how much each frequency is divided."""
    turns = plain * c.original_max_position_embeddings / (2 * math.pi)
    match c.rope_type:
        case "linear":
            return c.factor
        case "longrope":
            return np.asarray(c.short_factor, float)
        case "llama3":
            kept = np.interp(turns, [c.low_freq_factor, c.high_freq_factor], [0, 1])
        case "yarn":
            # The (fractional) pairs that turn beta_fast and beta_slow times in the original length.
            first, last = np.log(turns[0] / [c.beta_fast, c.beta_slow]) * len(plain) / math.log(c.rope_theta)
            if c.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * len(plain) - 1)
            kept = 1 - np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
        case _:
            return 1.0
    return 1 / (kept + (1 - kept) / c.factor)


def _attention_factor(c: _Options) -> float:
    if c.rope_type not in ("yarn", "longrope"):
        return 1.0
    if c.attention_factor is not None:
        return c.attention_factor
    growth = math.log(max(c.factor, 1))
    if c.rope_type == "longrope":
        return math.sqrt(1 + growth / math.log(c.original_max_position_embeddings))
    if c.mscale and c.mscale_all_dim:
        return (1 + 0.1 * c.mscale * growth) / (1 + 0.1 * c.mscale_all_dim * growth)
    return 1 + 0.1 * growth
