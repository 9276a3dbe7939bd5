"""From a model and its arrays to a folder for transformers or timm."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from funcnn import checkpoint
from funcnn.checkpoint.files import atomic_write, local_path, make_folder, write_json
from funcnn.checkpoint.processes import together
from funcnn.core import Module
from funcnn.core.paths import Tree
from funcnn.layers.lora import adapters_of, merge_lora
from funcnn.models import resnet
from funcnn.models.config import Config
from funcnn.models.generation import GENERATION_CONFIG, generation_options
from funcnn.models.registry import family_of


def save_pretrained(
    folder: str | os.PathLike[str],
    model: Module,
    params: Tree,
    state: Tree | None = None,
    *,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes a folder that transformers or timm opens, and `from_pretrained` too.

    It holds the weights, `config.json`, the generation configuration and the source's tokenizer files. LoRA
    adapters are merged into the weights. With several processes, all of them must call this.

    Args:
        folder: Where to write. It is made if need be.
        model: A model that keeps its `Config` as `config`, in any form: tensor-parallel, FP8 or with adapters.
        params: Its parameters.
        state: Its buffers.
        max_shard_size: Past this size the weights are written as shards with an index.
    """
    config = getattr(model, "config", None)
    if not isinstance(config, Config):
        raise TypeError(
            f"save_pretrained needs the model's Config, and {type(model).__name__} keeps none. Set "
            "self.config = config in __init__, or write the weights alone with fn.checkpoint.save."
        )
    if adapters_of(model):
        model, params = merge_lora(model, params)
    folder, family = local_path(folder), family_of(config)
    if family is not resnet.TIMM:
        # transformers casts the weights to the dtype that the configuration names.
        config = config.without("torch_dtype").with_(dtype=_main_dtype(params))

    weights = folder / "model.safetensors"
    checkpoint.save(
        weights, model, params, state, family.file_key, max_shard_size=max_shard_size, aliases=False
    )
    with together("save_pretrained"):
        if jax.process_index() == 0:
            _write_companions(folder, config, generates=hasattr(model, "prefill"))
            write_json(folder / "config.json", dict(config), "configuration", indent=2)


def _main_dtype(params: Mapping[str, Any]) -> str:
    """The dtype that holds all the parameters exactly."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(params) if jnp.issubdtype(leaf.dtype, jnp.floating)}
    return str(dtypes.pop()) if len(dtypes) == 1 else "float32"


def _write_companions(folder: Path, config: Config, generates: bool) -> None:
    for name, content in config.files.items():
        if generates or name != GENERATION_CONFIG:
            make_folder((folder / name).parent)
            with atomic_write(folder / name) as file:
                file.write(content)
    if generates and GENERATION_CONFIG not in config.files:
        options = {name: value for name, value in generation_options(config).items() if value is not None}
        write_json(folder / GENERATION_CONFIG, options, "generation configuration", indent=2)
