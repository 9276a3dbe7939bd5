"""Real checkpoints that no family of ours covers, from the Hugging Face Hub."""

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.models.tiny import assert_near, on_hub, torch, transformers

pytestmark = pytest.mark.hub

_MASK = np.array([[1] * 8, [1] * 5 + [0] * 3])
IMAGE = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 56, 56), np.float32)}
TEXT = {"input_ids": np.where(_MASK, np.arange(2000, 2016).reshape(2, 8), 1), "attention_mask": _MASK}


@pytest.mark.parametrize(
    ("name", "inputs"), [("facebook/dinov2-small", IMAGE), ("sentence-transformers/all-mpnet-base-v2", TEXT)]
)
def test_an_encoder_matches_transformers(name, inputs):
    with torch.no_grad():
        reference = transformers.AutoModel.from_pretrained(on_hub(name))
        want = reference(**{key: torch.tensor(value) for key, value in inputs.items()})
    model, params, state = fn.models.from_pretrained(name)
    got = jax.jit(model.apply)(params, state=state, **inputs)
    assert_near(got.last_hidden_state, want.last_hidden_state)
    assert_near(got.pooler_output, want.pooler_output)


def test_whisper_writes_what_transformers_does_and_its_export_too(tmp_path):
    model, params, _ = fn.models.from_pretrained(on_hub("openai/whisper-tiny"), config={"language": "en"})
    fn.models.save_pretrained(tmp_path, model, params)
    times = np.arange(32_000) / 16_000
    sound = np.sin(2 * np.pi * 440 * times * (1 + times))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path)
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    want = reference.generate(features, max_new_tokens=6, return_dict_in_generate=True).sequences
    assert want.shape[1] > 5
    np.testing.assert_array_equal(fn.models.generate(model, params, features.numpy(), 6), want)
    original = fn.checkpoint.read("openai/whisper-tiny")
    for key, value in reference.model.state_dict(prefix="model.").items():
        np.testing.assert_array_equal(value, original[key])
