"""Importing optional dependencies."""

import importlib
from typing import Any

_EXTRAS = {
    "torch": "torch",
    "flax": "flax",
    "huggingface_hub": "hub",
    "transformers": "transformers",
    "timm": "timm",
    "obstore": "buckets",
}


def require(module: str, purpose: str = "this") -> Any:
    """Imports a module of an extra, or raises an ImportError that says why it cannot."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if not isinstance(error, ModuleNotFoundError) or (error.name or package).partition(".")[0] != package:
            raise ImportError(
                f"{purpose} needs {package}, which is installed but fails to import: {error}. "
                f"Install versions of {package} and its dependencies that work together."
            ) from error
        raise ImportError(
            f"{purpose} needs {package}, from funcnn's `{_EXTRAS[package]}` extra. "
            f"Install it with: pip install {package}"
        ) from None
