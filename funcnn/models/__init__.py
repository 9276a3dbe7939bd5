"""Pretrained language models, BERT and ResNet: loading, generating, and saving for transformers and timm."""

from funcnn.models.adapters import load_adapter, save_adapter
from funcnn.models.cache import KVCache
from funcnn.models.config import Config
from funcnn.models.export import save_pretrained
from funcnn.models.generation import Stop, generate
from funcnn.models.pretrained import from_pretrained
from funcnn.models.registry import from_config
from funcnn.models.vocabulary import resize_vocabulary

__all__ = [
    "Config",
    "KVCache",
    "Stop",
    "from_config",
    "from_pretrained",
    "generate",
    "load_adapter",
    "resize_vocabulary",
    "save_adapter",
    "save_pretrained",
]
