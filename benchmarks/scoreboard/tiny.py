"""A tiny random model of any transformers architecture, with inputs, made by guessing from names."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MOST_PARAMETERS = 6_000_000
BATCH, LENGTH, VOCABULARY = 2, 12, 96

LAYERS = r"(num|n)_(\w+_)?(layers?|blocks)|\w*(coder|hidden)_layers|depth"
# Fields that make one layer differ from the next.
VARYING = (
    r".*(dense|_period|_every|pattern|_interval|_freq|layer_indices|_layer_ids|block_types|attention_types).*"
)
# The first pattern that matches a field's name gives its largest value.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(num|n)_(\w+_)?(key_value|kv)_heads|.*(num|n)_(\w+_)?heads?|.*attention_heads": 2,
    r".*(head_dim|head_size)|d_head|d_kv|kv_channels|dim_head": 16,
    r".*experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r".*(num|n)_(local_|routed_)?experts": 4,
    r"num_groups": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r".*(intermediate|ffn|mlp|inner|feedforward|ff)_?(hidden_)?(size|dim)\w*|d_ff|dff|d_inner|n_inner|dim_ff": 48,
    r".*(hidden|embed|embedding|projection|proj|emb|model)_(size|dims?)|d_model|n_embd|dim|d_embed|.*_width": 32,
    r".*lora_rank|.*(state_size|d_state)|.*chunk_size|num_conv_pos_embeddings": 8,
    r"num_conv_pos_embedding_groups": 2,
    r"rotary_dim|num_queries": 8,
    r"max_source_positions|max_target_positions": 24,
    r"max_position_embeddings|n_positions": 512,
    r"sliding_window|local_attention": 8,
    r"window_size": 2,
    r"max_length": 48,
}
# Fields whose default is None, and that need a value.
UNSET = {"attn_layer_indices": [1], "num_key_value_heads": 2, "pad_token_id": 0} | {
    "num_experts_per_tok": 2,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
}
# In place of a backbone from timm.
BACKBONE = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [32] * 4,
    "depths": [1] * 4,
    "layer_type": "basic",
}
LISTS = {
    r"hidden_sizes|conv_dim|embed_dims?": 32,
    r"depths?|layers_per_block|block_sizes|stage_num_blocks": 1,
    r"num_(attention_)?heads": 2,
}

# What no name gives away.
EFFICIENTNET = {"width_coefficient": 0.025, "depth_coefficient": 0.2, "hidden_dim": 32, "image_size": 64}
FIELDS = {
    "efficientnet": EFFICIENTNET,
    "align_vision_model": EFFICIENTNET,
    "mamba2": {"num_heads": 4},
    "rwkv": {"use_cache": False},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "pvt": {"num_encoder_blocks": 4},
    "hiera": {"num_heads": [1, 2, 2, 2], "embed_dim": 8, "image_size": [64, 64]},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 1},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba2": {
        "n_mamba_heads": 2,
        "mamba_headdim": 32,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "mimi": {"num_filters": 4, "codebook_size": 16, "upsample_groups": 32, "num_quantizers": 2},
    "mobilebert": {"intra_bottleneck_size": 32, "true_hidden_size": 32, "num_feedforward_networks": 2},
    "encodec": {"num_filters": 4, "codebook_size": 16, "codebook_dim": 32, "upsampling_ratios": [8, 5]},
    "esm": {"vocab_size": VOCABULARY, "mask_token_id": 2},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 64},
    "sam_vision_model": {"output_channels": 32, "num_pos_feats": 16, "window_size": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}

ROTARY_SECTIONS = {"glm4v_moe_text": [2, 1, 1]} | dict.fromkeys(
    ("qwen2_vl_text", "qwen2_5_vl_text", "glm4v_text", "glm_ocr_text", "glm_image_text", "paddleocr_vl_text"),
    (2, 3, 3),
)


def build(model_type, head=None, shallow=False, **changes):
    """`(module, inputs)` for the first guess that runs in PyTorch. Raises the first failure if none does.

    With `shallow`, a stack whose layers are all alike gets one and not two.
    """
    name = head or MODEL_MAPPING_NAMES[model_type]
    cls = getattr(transformers, name if isinstance(name, str) else name[0])
    failures = []
    keeps = [(), ("head",), ("layer", "depth", "image"), ("hidden_sizes", "heads", "head_dim", "vocab")]
    for keep, depth in [((), 1)] * shallow + [(keep, 2) for keep in keeps]:
        try:
            default = transformers.CONFIG_MAPPING[model_type]()
            config = type(default)(**shrunk(default, keep, depth) | changes)
            with torch.device("meta"):
                count = sum(p.numel() for p in cls(config).parameters())
            if count > MOST_PARAMETERS:
                raise ValueError(f"{count:,} parameters")
            torch.manual_seed(0)
            module = perturbed(cls(config).float().eval())
        except Exception as error:
            failures.append(error)
            continue
        for inputs in guesses(module):
            try:
                with torch.no_grad():
                    copy.deepcopy(module)(**copy.deepcopy(inputs))
                return module, inputs
            except Exception as error:
                failures.append(error)
    raise failures[0] if failures else ValueError("no input is known")


def shrunk(config, keep, depth):
    """The fields to change. Those whose names hold a word of `keep` stay."""
    changes = {}
    fields = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    lists = {
        name: value for name, value in fields.items() if isinstance(value, list) and len(value) == layers
    }
    if any(re.fullmatch(VARYING, name) for name in fields) or any(
        v != v[:1] * layers for v in lists.values()
    ):
        depth = 2
    for name, value in fields.items():
        if getattr(value, "model_type", None) == "timm_backbone":
            changes[name] = BACKBONE | {"out_indices": list(value.out_indices)}
        elif isinstance(value, transformers.PreTrainedConfig):
            stated = {"model_type": value.model_type} if value.model_type else {}
            with contextlib.suppress(Exception):
                stated = type(value)(**shrunk(value, keep, depth)).to_dict() | stated
            changes[name] = stated
        elif any(word in name for word in keep) or isinstance(value, bool):
            continue
        elif isinstance(value, int) and re.fullmatch(r".*_(token_id|token_index|index)", name):
            changes[name] = value if value < VOCABULARY else VOCABULARY - 1 - len(name) % 7
        elif isinstance(value, int) and re.fullmatch(LAYERS, name):
            changes[name] = min(value, depth)
        elif isinstance(value, int) and (size := _largest(SIZES, name)):
            changes[name] = min(value, size)
        elif isinstance(value, list | tuple) and (size := _largest(LISTS, name)):
            changes[name] = [min(item, size) for item in value]
    changes |= {name: value for name, value in UNSET.items() if fields.get(name, 0) is None}
    if layers and layers > depth and "layer" not in keep:
        for name, value in lists.items():
            other = next((item for item in value if item != value[0]), value[0])
            changes.setdefault(name, [value[0], other][:depth])
    if isinstance(fields.get("image_size"), int) and isinstance(fields.get("patch_size"), int):
        changes["image_size"] = min(config.image_size, config.patch_size * (16 if "depths" in fields else 4))
    elif isinstance(fields.get("image_size"), int) and "image" not in keep:
        changes["image_size"] = min(config.image_size, 64)
    if {"conv_dim", "conv_kernel", "conv_stride"} <= fields.keys():
        changes |= {"conv_dim": [32, 32], "conv_kernel": [10, 8], "conv_stride": [10, 8]}
    if config.model_type in ROTARY_SECTIONS:
        changes["rope_parameters"] = config.rope_parameters | {
            "mrope_section": ROTARY_SECTIONS[config.model_type]
        }
    return changes | FIELDS.get(config.model_type, {})


def _largest(table, name):
    return next((size for pattern, size in table.items() if re.fullmatch(pattern, name)), None)


def perturbed(module):
    """Moves parameters off the zeros and ones that they start at, where a mistake would not show."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.is_floating_point():
                parameter.add_(0.03 * torch.randn_like(parameter))
    return module


def guesses(module):
    """Sets of inputs, the fullest first."""
    names = inspect.signature(module.forward).parameters
    config = module.config

    def setting(part, *fields, default):
        holders = (getattr(config, part, None), config)
        values = (getattr(holder, field, None) for holder in holders for field in fields)
        return next((value for value in values if value), default)

    ids = torch.randint(3, VOCABULARY - 8, (BATCH, LENGTH))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])).long()
    size = setting("vision_config", "image_size", default=64)
    size = [min(side, 224) for side in (size if isinstance(size, list | tuple) else (size, size))][-2:]
    channels = setting("vision_config", "num_channels", default=3)
    bins = setting("audio_config", "num_mel_bins", "feature_size", "input_feat_per_channel", default=80)
    frames = setting("vision_config", "num_frames", default=2)
    text = {"input_ids": ids, "attention_mask": mask}
    boxes = {"bbox": torch.randint(0, 50, (BATCH, LENGTH, 4)).sort().values}
    others = [
        {"pixel_values": torch.randn(BATCH, channels, *size)},
        {"pixel_values": torch.randn(BATCH, frames, channels, *size)},
        {"input_values": torch.randn(BATCH, 4000)},
        {"input_values": torch.randn(BATCH, 1, 4000)},
        {"input_values": torch.randn(BATCH, setting("", "max_length", default=48), bins)},
        {"input_features": torch.randn(BATCH, bins, 48)},
        {"input_features": torch.randn(BATCH, 48, bins)},
        {"input_features": torch.randn(BATCH, 48, 2 * bins)},
        {"past_values": torch.randn(BATCH, setting("", "context_length", default=32), 1)},
        {"inputs": torch.randn(BATCH, LENGTH, 32)},
    ]
    decoder = {"decoder_input_ids": ids[:, :7]}
    if "noise" in names and hasattr(config, "mask_ratio") and isinstance(config.patch_size, int):
        others[0]["noise"] = torch.rand(
            BATCH, (size[0] // config.patch_size) * (size[1] // config.patch_size)
        )
    for inputs in [*(text | other for other in others), text | boxes, text, {"input_ids": ids}, *others]:
        if inputs.keys() <= names.keys():
            yield inputs | (decoder if "decoder_input_ids" in names else {})
