"""Small random transformers models, and the comparisons that the tests share."""

import functools

import jax
import numpy as np
import pytest

import funcnn as fn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()

VOCABULARY = 67
_TOKENS = {"vocab_size": VOCABULARY, "eos_token_id": 1, "bos_token_id": 2}
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SIZES, "hidden_size": 32, "num_key_value_heads": 2, "max_position_embeddings": 64}
_GEMMA = {**_LLAMA, "head_dim": 6, "query_pre_attn_scalar": 5, "sliding_window": 3, "num_hidden_layers": 3}
SMALL = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 6},
    "mixtral": {**_LLAMA, "num_local_experts": 4},
    "qwen3_moe": {**_LLAMA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 2},
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bert": {**_SIZES, "max_position_embeddings": 64},
}


def make(architecture, folder=None, **options):
    """A transformers model in evaluation mode, with no weight left at zero or one, saved to `folder`."""
    kind = getattr(transformers, architecture)
    config = kind.config_class(**{**_TOKENS, **SMALL[kind.config_class.model_type], **options})
    torch.manual_seed(0)
    reference = kind(config).eval()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    if folder is not None:
        reference.save_pretrained(folder)
    return reference


def pair(architecture, folder, **options):
    """The reference, and funcnn's model and parameters loaded from its folder."""
    reference = make(architecture, folder, **options)
    model, params, _ = fn.models.from_pretrained(folder)
    return reference, model, params


def batch(model=None, length=12, vocabulary=VOCABULARY):
    """Four rows: two full, one padded on the right and one on the left."""
    rng = np.random.default_rng(0)
    mask = np.ones((4, length), np.int64)
    mask[1, -4:] = mask[2, :3] = 0
    ids = rng.integers(3, vocabulary, mask.shape)
    ids[np.arange(4), [-1, -5, -1, -1]] = 1
    inputs = {"input_ids": ids * mask, "attention_mask": mask}
    kind = type(model).__name__
    if kind in ("T5Model", "T5ForConditionalGeneration"):
        inputs["decoder_input_ids"] = rng.integers(0, vocabulary, mask.shape)
    if kind.startswith("Bert"):
        inputs["token_type_ids"] = rng.integers(0, 2, mask.shape)
    return inputs


def torch_outputs(reference, inputs):
    """The logits or hidden states, as a list."""
    result = reference(**{name: torch.tensor(value) for name, value in inputs.items()})
    return [value for name, value in result.items() if name.endswith("logits")] or [result.last_hidden_state]


def outputs(model, params, inputs):
    return jax.tree.leaves(jax.jit(model.apply)(params, **inputs))


def assert_near(got, want, tolerance=1e-4, name=""):
    """Equal within `tolerance` in norm."""
    got, want = np.asarray(got, float), np.asarray(want.detach() if torch.is_tensor(want) else want, float)
    assert got.shape == want.shape, name
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want), name


def assert_same_outputs(reference, model, params, inputs=None, tolerance=1e-4):
    inputs = inputs or batch(reference)
    with torch.no_grad():
        expected = torch_outputs(reference, inputs)
    for got, want in zip(outputs(model, params, inputs), expected, strict=True):
        assert_near(got, want, tolerance)


def reopen(folder, architecture):
    """transformers' model from a folder that funcnn wrote, which must hold exactly its keys."""
    reference, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return reference.eval()


def plan(**axes):
    return fn.sharding.Plan(fn.sharding.mesh(**axes))


@functools.cache
def on_hub(name):
    """The name of a Hub model, once its configuration has been fetched. Skips the test if it cannot be."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"cannot get {name} from the Hugging Face Hub: {error}")
    return name
