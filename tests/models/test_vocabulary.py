"""`resize_vocabulary`, against transformers' `resize_token_embeddings`."""

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.models import tiny

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        ("GPT2LMHeadModel", 70),
        ("LlamaForCausalLM", 50),
        ("BertForMaskedLM", 70),
        ("T5ForConditionalGeneration", 70),
        ("OlmoForCausalLM", 70),
    ],
)
def test_it_is_the_model_that_transformers_makes(architecture, size, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.SMALL, "olmo", tiny.SMALL["llama"])
    reference, model, params = tiny.pair(architecture, tmp_path)
    model, params = fn.models.resize_vocabulary(model, params, size, rng=KEY)
    reference.resize_token_embeddings(size)
    if architecture.startswith("Bert"):  # transformers leaves the new biases at zero if the weight is tied.
        bias = reference.cls.predictions.bias.data
        bias[tiny.VOCABULARY :] = bias[: tiny.VOCABULARY].mean()
    fn.models.save_pretrained(tmp_path / "out", model, params)
    for key, tensor in tiny.reopen(tmp_path / "out", architecture).state_dict().items():
        np.testing.assert_allclose(tensor, reference.state_dict()[key], atol=2e-4, err_msg=key)
    inputs = tiny.batch(reference, vocabulary=size)
    assert jax.eval_shape(model.apply, params, state=model.init_state(), **inputs).shape[-1] == size


def test_a_split_vocabulary_grows_past_its_padding_and_the_new_rows_train_under_lora(tmp_path):
    tiny.make("LlamaForCausalLM", tmp_path, tie_word_embeddings=True)
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, model=2), fsdp="data")
    options = {"sharding": plan, "scan": True, "remat": True}
    model, params, _ = fn.models.from_pretrained(tmp_path, **options)
    model, params = fn.models.resize_vocabulary(model, params, 131, rng=KEY)
    fn.models.save_pretrained(tmp_path / "out", model, params)
    loaded, expected, _ = fn.models.from_pretrained(tmp_path / "out", **options)
    assert model == loaded
    for got, want in zip(jax.tree.leaves(params), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got, want)
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)
    adapted = fn.lora(model, "*.q_proj", rank=2)
    assert adapted.model.embed_tokens.weight.trainable and not adapted.model.norm.weight.trainable
    with pytest.raises(ValueError, match=r"Resize it before fn\.lora"):
        fn.models.resize_vocabulary(adapted, params, 140, rng=KEY)
    for size, message in ((0, "1 or more"), (2, "lose the bos_token_id 2")):
        with pytest.raises(ValueError, match=message):
            fn.models.resize_vocabulary(model, params, size, rng=KEY)
