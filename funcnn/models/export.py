"""From a model and its arrays to a folder for transformers or timm."""

from jax.typing import DTypeLike

from funcnn.checkpoint.export import plan_tensors, write_weights
from funcnn.checkpoint.files import Address, json_bytes, locate
from funcnn.core import Module
from funcnn.core.paths import Tree
from funcnn.layers.lora import adapters_of, merge_lora, origins
from funcnn.models import imported, resnet
from funcnn.models.companions import CONFIG, changes_to, record_of
from funcnn.models.config import Config
from funcnn.models.description import differences, named, with_own_output
from funcnn.models.export_dtype import in_dtype, main_dtype
from funcnn.models.fp8_loading import OPTION
from funcnn.models.generation_config import GENERATION_CONFIG, generation_options
from funcnn.models.registry import family_of


def save_pretrained(
    folder: Address,
    model: Module,
    params: Tree,
    state: Tree | None = None,
    *,
    dtype: DTypeLike | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes a folder that transformers or timm opens, and `from_pretrained` too.

    It holds the weights, `config.json`, the generation configuration and the source's tokenizer files. LoRA
    adapters are merged into the weights. The folder changes all at once: edits to its tokenizer files stay, and
    another model's files go. With several processes, all of them must call this.

    Args:
        folder: Where to write: a path, or an `s3://` or `gs://` URL. It is made if need be.
        model: A model that keeps its `Config` as `config`, in any form: tensor-parallel, FP8 or with adapters.
        params: Its parameters.
        state: Its buffers.
        dtype: The dtype of the parameters in the files; by default their own. `jnp.float8_e4m3fn` writes the
            blocks' linear layers as block-scaled FP8.
        max_shard_size: Past this size the weights are written as shards with an index.

    Raises:
        ValueError: The model's layers were changed, so that its configuration would build another.
    """
    config = getattr(model, "config", None)
    if not isinstance(config, Config):
        raise TypeError(
            f"save_pretrained needs the model's Config, and {type(model).__name__} keeps none. Set "
            "self.config = config in __init__, or write the weights alone with fn.checkpoint.save."
        )
    source = next((at.source.folder for prefix, _, at in origins(model) if at.source and not prefix), None)
    if adapters_of(model):
        model, params = merge_lora(model, params)
    config, model, params = with_own_output(named(config, model), model, params)
    config, family = config.without("transformers_weights"), family_of(config)
    root = imported.root_of(model)
    if found := differences(config, model):
        more = f"\n  and {len(found) - 5} more" if len(found) > 5 else ""
        raise ValueError(
            "the model's configuration would build another model, so nothing was saved:\n  "
            + "\n  ".join(found[:5])
            + f"{more}\nExport these parameters with a model whose configuration has the change, such as "
            "fn.models.from_config(model.config.with_(activation_function='relu')), or write them alone with "
            "fn.checkpoint.save."
        )

    if root is None:
        tensors = family.to_file(plan_tensors(model, params, state, family.file_key, aliases=False), source)
    else:
        tensors = imported.exported(root, model, params, state)
    tensors, quantization = in_dtype(model, tensors, dtype)
    if family is not resnet.TIMM and (root is None or "model_type" in config):
        # transformers casts the weights to the dtype that the configuration names.
        config = config.without("torch_dtype").with_(dtype=main_dtype(params, dtype))
    if root is None:
        config = family.file_config(config)
    if quantization:
        config = config.with_(**{OPTION: quantization})

    def describes(edited: Config) -> bool:
        try:
            edited = family.complete(edited) if root is None else edited
            fits = named(edited, model) == edited and not differences(edited, model)
        except (ValueError, NotImplementedError):
            return False
        return fits and all(edited.get(name) == config.get(name) for name in ("dtype", "model_type", OPTION))

    files = _files(config, generates=hasattr(model, "prefill"))
    write_weights(
        locate(folder) / "model.safetensors",
        tensors,
        max_shard_size,
        companions=lambda folder: changes_to(folder, config, files, describes),
        rivals=["pytorch_model.bin"],
        metadata=record_of(files),
    )


def _files(config: Config, generates: bool) -> dict[str, bytes]:
    files = config.files | {CONFIG: json_bytes(dict(config))}
    if not generates:
        files.pop(GENERATION_CONFIG, None)
    elif GENERATION_CONFIG not in files:
        options = {name: value for name, value in generation_options(config).items() if value is not None}
        files[GENERATION_CONFIG] = json_bytes(options)
    return files
