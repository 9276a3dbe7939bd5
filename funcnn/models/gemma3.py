"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and rotary options for each type of layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from funcnn.core import Module
from funcnn.models import gemma2
from funcnn.models.config import Config
from funcnn.models.llama import FULL, SLIDING
from funcnn.models.rope import Rotary, with_rope_changes

ROPE = ("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq")


@dataclasses.dataclass(frozen=True)
class Options(gemma2.Options):
    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    sliding_window_pattern: int = 6

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def head_norm(self) -> Module | None:
        return self.norm(self.head_width)

    def rotaries(self, config: Config) -> list[Rotary]:
        config.require(partial_rotary_factor=1.0)
        kinds = {
            kind: Rotary(Config({"rope_parameters": section}), self.head_width, self.max_position_embeddings)
            for kind, section in _sections(config).items()
        }
        return [kinds[self.layer_type(index)] for index in range(self.num_hidden_layers)]


@dataclasses.dataclass(frozen=True)
class _Rope:
    """The last three are the older spelling, whose scaling and base are those of the layers with full attention."""

    rope_parameters: dict | None = None
    rope_scaling: dict | None = None
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4


def _by_type(sections: Mapping[str, Any] | None, where: str) -> dict[str, dict[str, Any]]:
    sections = {kind: section for kind, section in (sections or {}).items() if section is not None}
    if not all(kind in (FULL, SLIDING) and isinstance(section, dict) for kind, section in sections.items()):
        raise ValueError(
            f"expected rope_parameters in {where} to hold options under {FULL} and {SLIDING}, got {sections}."
        )
    return sections


def _sections(config: Config) -> dict[str, dict[str, Any]]:
    c = config.read(_Rope)
    given = _by_type(c.rope_parameters, "config.json")
    return {
        FULL: {"rope_theta": c.rope_theta} | given.get(FULL, {}) | (c.rope_scaling or {}),
        SLIDING: {"rope_theta": c.rope_local_base_freq} | given.get(SLIDING, {}),
    }


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """`with_rope_changes` for each type of layer. A configuration in the older spelling keeps it, if it can."""
    if changes.keys().isdisjoint(ROPE):
        return config.with_(**changes)
    given = _by_type(Config(changes).read(_Rope, "config=").rope_parameters, "config=")
    older = {
        FULL: {name: changes[name] for name in ("rope_scaling", "rope_theta") if name in changes},
        SLIDING: {"rope_theta": changes["rope_local_base_freq"]} if "rope_local_base_freq" in changes else {},
    }
    sections = {}
    for kind, old in _sections(config).items():
        replaced = kind in given or changes.get("rope_parameters", {}) is None
        own = older[kind] | ({"rope_parameters": given.get(kind)} if replaced else {})
        sections[kind] = with_rope_changes(Config({"rope_parameters": old}), own).rope_parameters
    config = config.with_(**changes)
    if "rope_parameters" in config:
        return config.without(*ROPE).with_(rope_parameters=sections)
    theta, local = (sections[kind].pop("rope_theta") for kind in (FULL, SLIDING))
    return config.with_(rope_theta=theta, rope_local_base_freq=local, rope_scaling=sections[FULL] or None)


class Gemma3TextModel(gemma2.Gemma2Model):
    options_class = Options

    def __init__(self, config: Config) -> None:
        # transformers' Gemma 3 has the option, and leaves its scores as they are.
        config.require(attn_logit_softcapping=None)
        super().__init__(config)


class Gemma3ForCausalLM(gemma2.Gemma2ForCausalLM):
    body_class = Gemma3TextModel


FAMILY = dataclasses.replace(
    gemma2.FAMILY,
    architectures={"Gemma3ForCausalLM": Gemma3ForCausalLM, "Gemma3TextModel": Gemma3TextModel},
    override=with_changes,
)
