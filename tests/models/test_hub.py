"""One real checkpoint of each family, from the Hugging Face Hub."""

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.models import tiny
from tests.models.resnet_reference import resnet
from tests.models.tiny import torch, transformers

pytestmark = pytest.mark.hub

TEXTS = ["translate English to German: The house by the river is very old.", "Once upon a time"]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("HuggingFaceTB/SmolLM2-135M", "LlamaForCausalLM"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("google-bert/bert-base-uncased", "BertForMaskedLM"),
    ],
)
def test_a_language_model_matches_transformers_on_one_device_and_on_a_mesh(name, architecture, tmp_path):
    reference = getattr(transformers, architecture).from_pretrained(tiny.on_hub(name), dtype=torch.float32)
    plan = tiny.plan(data=2, model=2)
    model, params, _ = fn.models.from_pretrained(name, sharding=plan)
    fn.models.save_pretrained(tmp_path, model, params)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = dict(tokenizer(TEXTS, padding=True, return_tensors="np"))
    inputs = prompts | ({"decoder_input_ids": prompts["input_ids"][:, -4:]} if "T5" in architecture else {})
    with torch.no_grad():
        (want,) = tiny.torch_outputs(reference, inputs)
        assert torch.equal(*tiny.torch_outputs(tiny.reopen(tmp_path, architecture), inputs), want)
    (tmp_path / "model.safetensors").unlink()
    tiny.assert_near(*tiny.outputs(model, params, plan.shard_batch(inputs)), want)

    model, params, _ = fn.models.from_pretrained(name)
    tiny.assert_near(*tiny.outputs(model, params, inputs), want)
    if reference.can_generate():
        tensors = {key: torch.tensor(value) for key, value in prompts.items()}
        tokens = reference.generate(**tensors, max_new_tokens=12, do_sample=False)
        np.testing.assert_array_equal(fn.models.generate(model, params, **prompts, max_new_tokens=12), tokens)


def test_resnet18_matches_torch_on_one_device_and_on_a_mesh():
    name = tiny.on_hub("timm/resnet18.a1_in1k")
    reference = resnet([2, 2, 2, 2])
    reference.load_state_dict(
        {key: torch.tensor(np.asarray(t)) for key, t in fn.checkpoint.read(name).items()}
    )
    images = np.random.default_rng(0).standard_normal((2, 3, 64, 64), np.float32)
    for plan in (None, tiny.plan(data=2, model=2)):
        model, params, state = fn.models.from_pretrained(name, sharding=plan)
        logits = jax.jit(model.apply)(params, plan.shard_batch(images) if plan else images, state=state)
        tiny.assert_near(logits, reference(torch.tensor(images)))


def test_flan_t5_in_float16_is_near_float32():
    name = tiny.on_hub("google/flan-t5-small")
    prompts = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="np"))
    inputs = prompts | {"decoder_input_ids": prompts["input_ids"][:, :4]}
    model, params, _ = fn.models.from_pretrained(name, dtype=np.float16)
    reference = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    tiny.assert_same_outputs(reference, model, params, inputs, tolerance=1e-3)
