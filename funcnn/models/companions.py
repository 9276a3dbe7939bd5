"""The files that travel with a model."""

from pathlib import Path

from funcnn.models.generation import GENERATION_CONFIG

# The files that travel with a model: its tokenizer, its image processor and how it generates.
COMPANIONS = (
    GENERATION_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
)


def read_companions(folder: Path) -> dict[str, bytes]:
    paths = [path for pattern in COMPANIONS for path in folder.glob(pattern) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
