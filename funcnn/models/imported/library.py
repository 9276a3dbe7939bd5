"""What funcnn asks of the library that holds a model's code."""

from collections.abc import Mapping
from typing import Any

from funcnn.checkpoint.export import Tensor
from funcnn.core.extras import require
from funcnn.models.config import Config


class Library:
    """The defaults suit a library whose checkpoints have its modules' keys. `module` is a PyTorch module."""

    # The classes of the layers that its gradient checkpointing recomputes.
    blocks: tuple[type, ...] = ()

    def configure(
        self, config: Config, changes: Mapping[str, Any], architecture: str | None, num_labels: int | None
    ) -> Config:
        """The configuration with what the user has asked for."""
        raise NotImplementedError

    def construct(self, config: Config) -> Any:
        """The PyTorch module."""
        raise NotImplementedError

    def is_head(self, module: Any, key: str) -> bool:
        """Whether a key, of the module or of a checkpoint for it, is outside the body that all heads share."""
        raise NotImplementedError

    def is_stale(self, module: Any, key: str) -> bool:
        """Whether the library knows that the module has no use for this key of a checkpoint."""
        return False

    def is_optional(self, module: Any, key: str) -> bool:
        """Whether published checkpoints often lack this key."""
        return False

    def saved_as(self, config: Config, module: Any, tensors: Mapping[str, Any]) -> Config:
        """The configuration of the model that the tensors were saved from."""
        return config

    def renamed(self, module: Any, key: str) -> str:
        """The module's name for a key of a checkpoint."""
        return key

    def from_file(self, module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's tensors under the module's keys, still unread."""
        return dict(tensors)

    def to_file(self, module: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `from_file`."""
        return tensors

    def in_float32(self, module: Any, dtype: Any) -> list[str]:
        """Regular expressions for the parameters that are not to be kept in `dtype`."""
        return []


def in_transformers(model_type: str) -> bool:
    """Whether transformers has a type of model. Raises if transformers is absent."""
    purpose = f"funcnn has no {model_type!r} model of its own with this head, and importing one"
    try:
        transformers = require("transformers", purpose)
        require("torch", purpose)
    except ImportError as error:
        error.add_note("If the model is a funcnn class of your own, pass that as `architecture=`.")
        raise
    return model_type in transformers.CONFIG_MAPPING


def library_of(config: Config) -> Library:
    """The library that wrote a configuration."""
    if config.get("model_type"):
        from funcnn.models.imported.transformers_models import Transformers

        return Transformers()
    require("timm", f"funcnn has no {config.architecture!r} of its own, and importing one")
    from funcnn.models.imported.timm_models import Timm

    return Timm()
