"""`generate` for imported models."""

import jax
import numpy as np
import pytest

from funcnn.models import from_pretrained, generate
from tests.models.imported.samples import inputs_for, make
from tests.models.tiny import VOCABULARY, plan, torch

MASK = np.arange(6) >= np.array([[0], [3], [5]])
IDS = np.random.default_rng(0).integers(4, VOCABULARY, MASK.shape) * MASK
WHISPER = {
    "lang_to_id": {f"<|{code}|>": 50 + index for index, code in enumerate(["en", "de", "fr", "it"])},
    "task_to_id": {"transcribe": 60, "translate": 61},
    "no_timestamps_token_id": 66,
    "is_multilingual": True,
    "_from_model_config": False,
}


def greedy(reference, inputs, **options):
    options = {name: torch.tensor(v) if isinstance(v, np.ndarray) else v for name, v in options.items()}
    output = reference.generate(
        torch.tensor(inputs), max_new_tokens=10, return_dict_in_generate=True, **options
    )
    return output.sequences.numpy()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("GraniteForCausalLM", {"model": 2}),
        ("Olmo3ForCausalLM", {"remat": True}),  # a sliding window
        (
            "GPTNeoForCausalLM",
            {},
        ),  # a window that counts from the last key, and positions that the text fills
        ("MambaForCausalLM", {}),  # a recurrent state
        ("BartForConditionalGeneration", {}),
        ("M2M100ForConditionalGeneration", {}),  # a table of sinusoids that would grow
    ],
)
def test_greedy_tokens_equal_transformers_with_left_padding(architecture, options, tmp_path):
    reference = make(architecture, tmp_path, noise=0.5)
    options = {"sharding": plan(**options)} if "model" in options else options
    model, params, state = from_pretrained(tmp_path, **options)
    want = greedy(reference, IDS, attention_mask=MASK.astype(int))
    assert len(np.unique(want[:, -8:])) > 3
    np.testing.assert_array_equal(generate(model, params, IDS, 10, attention_mask=MASK, state=state), want)


@pytest.mark.parametrize(
    ("architecture", "meshed"), [("BartForConditionalGeneration", False), ("MambaForCausalLM", True)]
)
def test_beams_equal_transformers(architecture, meshed, tmp_path):
    reference = make(architecture, noise=0.5)
    options = {"num_beams": 3, "no_repeat_ngram_size": 2, "length_penalty": 2.0, "pad_token_id": 3}
    vars(reference.generation_config).update(options, _from_model_config=False)
    reference.save_pretrained(tmp_path)
    model, params, state = from_pretrained(tmp_path, sharding=plan(data=2) if meshed else None)
    want = greedy(reference, IDS, attention_mask=MASK.astype(int))
    np.testing.assert_array_equal(generate(model, params, IDS, 10, attention_mask=MASK, state=state), want)


def test_a_windows_cache_holds_only_the_window(tmp_path):
    make("Olmo3ForCausalLM", tmp_path)
    model, params, state = from_pretrained(tmp_path)
    _, cache = jax.eval_shape(lambda: model.apply(params, IDS, MASK, 50, state=state, method="prefill"))
    assert sorted(leaf.shape[2] for leaf in jax.tree.leaves(cache) if leaf.ndim == 4) == [3, 3, 50, 50]


@pytest.mark.parametrize("options", [{}, {"language": "german", "task": "translate"}])
def test_whisper_opens_with_the_language_that_is_set_or_detected(options, tmp_path):
    reference = make("WhisperForConditionalGeneration", noise=0.5)
    vars(reference.generation_config).update(WHISPER)
    reference.save_pretrained(tmp_path)
    features = inputs_for(reference)["input_features"]
    model, params, _ = from_pretrained(tmp_path, config=options)
    np.testing.assert_array_equal(
        generate(model, params, features, 10), greedy(reference, features, **options)
    )
    with pytest.raises(TypeError, match="floating-point features"):
        generate(model, params, IDS)
    with pytest.raises(ValueError, match="longer than the 24"):
        generate(model, params, features, 23)


def test_the_decoders_first_tokens_can_be_given(tmp_path):
    reference = make("BartForConditionalGeneration", tmp_path, noise=0.5)
    model, params, state = from_pretrained(tmp_path)
    want = greedy(reference, IDS[:1], decoder_input_ids=np.array([[3, 9, 8]]))
    got = generate(model, params, IDS[:1], 10, decoder_input_ids=[[3, 9, 8]], state=state)
    np.testing.assert_array_equal(got, want)


def test_a_model_that_cannot_generate_so_raises(tmp_path):
    make("GraniteForCausalLM", tmp_path)
    model, params, state = from_pretrained(tmp_path)
    with pytest.raises(TypeError, match="decoder_input_ids is for"):
        generate(model, params, IDS, decoder_input_ids=[[3]], state=state)
    model, params, state = from_pretrained(tmp_path, architecture="GraniteModel")
    with pytest.raises(TypeError, match="Load a language model"):
        generate(model, params, IDS, state=state)
    make("GPTNeoForCausalLM", tmp_path)
    model, params, state = from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no padding inside"):
        generate(model, params, [[5, 6, 7]], 2, attention_mask=[[1, 0, 1]], state=state)
