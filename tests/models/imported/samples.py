"""Small random transformers models that have no family in funcnn, and inputs for them."""

import jax
import numpy as np

from tests.models.tiny import VOCABULARY, assert_near, torch, transformers

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_BLOCK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {**_TOKENS, **_BLOCK, "num_key_value_heads": 2, "head_dim": 8}
_HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
_BOTH = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _HALF.items()}
_BOTH |= {**_TOKENS, "d_model": 16, "decoder_start_token_id": 3}
_IMAGES = {**_BLOCK, "image_size": 8, "patch_size": 4}
SMALL = {
    "vit": _IMAGES,
    "roberta": {**_TOKENS, **_BLOCK},
    "bert": {**_TOKENS, **_BLOCK},
    "granite": _DECODER,
    "olmoe": {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2},
    "olmo3": {
        **_DECODER,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 4,
        "tie_word_embeddings": False,
    },
    "gpt_neo": {**_TOKENS, "hidden_size": 16, "num_heads": 2, "num_layers": 1, "window_size": 4}
    | {"attention_types": [[["local"], 1]], "max_position_embeddings": 16, "tie_word_embeddings": False},
    "mamba": {**_TOKENS, "hidden_size": 8, "state_size": 4, "num_hidden_layers": 1},
    "bart": {**_BOTH, "max_position_embeddings": 24, "forced_eos_token_id": 1},
    "m2m_100": {**_BOTH, "d_model": 32, "max_position_embeddings": 24, "tie_word_embeddings": False},
    "whisper": {**_BOTH, "num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 24}
    | {"begin_suppress_tokens": [1]},
    "wav2vec2": {**_BLOCK, "conv_dim": [8], "conv_stride": [5], "conv_kernel": [10]}
    | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
}


def make(architecture, folder=None, noise=0.2, **options):
    """A transformers model in evaluation mode, with no weight left at zero or one, saved to `folder`."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    reference = kind(kind.config_class(**SMALL[kind.config_class.model_type] | options)).eval()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(noise * torch.randn_like(parameter))
    if folder is not None:
        reference.save_pretrained(folder)
    return reference


def inputs_for(reference):
    rng = np.random.default_rng(0)
    name = reference.main_input_name
    shapes = {"pixel_values": (2, 3, 8, 8), "input_values": (2, 80), "input_features": (2, 4, 12)}
    ids = rng.integers(4, VOCABULARY, (2, 6))
    inputs = {name: rng.normal(size=shapes[name]).astype(np.float32) if name in shapes else ids}
    return inputs | ({"decoder_input_ids": ids[:, :4]} if reference.config.is_encoder_decoder else {})


def result_of(reference, inputs):
    with torch.no_grad():
        return reference(**{name: torch.tensor(value) for name, value in inputs.items()})[0]


def assert_same(reference, model, params, state, inputs=None, tolerance=1e-4):
    """The first result equals transformers'."""
    inputs = inputs or inputs_for(reference)
    got = jax.tree.leaves(jax.jit(model.apply)(params, state=state, **inputs))[0]
    assert_near(got, result_of(reference, inputs), tolerance)
