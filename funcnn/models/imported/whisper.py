"""The tokens with which Whisper's decoder starts: the language, the task, and that it writes no times."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from jax import Array


def opening(
    module: Any, options: Mapping[str, Any], start: np.ndarray, logits_after: Callable[[np.ndarray], Array]
) -> np.ndarray:
    """What transformers would put first, given the generation configuration's `options`."""
    if options.get("return_timestamps"):
        raise NotImplementedError(
            "generate does not implement return_timestamps, which this checkpoint sets."
        )

    def detect_language(**_: Any) -> np.ndarray:
        languages = np.array(list(options["lang_to_id"].values()))
        return languages[np.asarray(logits_after(start))[:, languages].argmax(-1)]

    model = SimpleNamespace(detect_language=detect_language, device=torch.device("cpu"))
    settings = SimpleNamespace(**{"return_timestamps": False, **options})
    tokens = type(module)._retrieve_init_tokens(model, None, len(start), settings, module.config, None, {})
    return tokens.numpy().astype(np.int32)
