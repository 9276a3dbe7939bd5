"""The families that share Llama's decoder and change its blocks, against transformers."""

import json
import shutil
import sys

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import funcnn as fn
from funcnn.models import from_config, from_pretrained, save_pretrained
from tests.models import tiny
from tests.models.test_loss import KEY, loss_of_each_document, packed_batch, plan
from tests.models.tiny import assert_near, torch, transformers

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
SPLIT = {"context": 2, "context_axis": "context"}
FAMILIES = {
    "Qwen3ForCausalLM": (
        {"attention_bias": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
        {"data": 2, "model": 2, "fsdp": "data"},
    ),
    "Gemma2ForCausalLM": ({}, {"model": 2, **SPLIT}),
    "Gemma3ForCausalLM": (
        {"rope_scaling": YARN, "rope_theta": 300.0, "rope_local_base_freq": 20.0},
        {"data": 2, "fsdp": ("data", "context"), **SPLIT},
    ),
    "MixtralForCausalLM": ({"sliding_window": 4}, {"expert": 2, "model": 2}),
    "Qwen3MoeForCausalLM": ({"use_sliding_window": True, "sliding_window": 4}, {"expert": 2, **SPLIT}),
}


def stored(folder):
    return load_file(folder / "model.safetensors")


def assert_moved_by_gradient(reference, after):
    for name, weight in reference.named_parameters():
        assert_near((weight - after.get_parameter(name)).detach(), weight.grad, 2e-4, name)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_packed_step_on_a_mesh_matches_transformers_and_reopens_there(architecture, tmp_path):
    options, axes = FAMILIES[architecture]
    reference, batch, where = (
        tiny.make(architecture, tmp_path / "in", **options),
        packed_batch(),
        plan(**axes),
    )
    want = loss_of_each_document(reference, batch)
    want.backward()

    model, params, _ = from_pretrained(tmp_path / "in", sharding=where, scan=True, remat=True)
    step = fn.train_step(model, lambda model, b: model.loss(**b), optax.sgd(1.0))
    run, metrics = step(fn.TrainState.create(params, optax.sgd(1.0), rng=KEY), where.shard_batch(batch))
    assert_near(metrics["loss"], want, 1e-5)

    save_pretrained(tmp_path / "out", model, run.params)
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "in").keys()
    assert_moved_by_gradient(reference, tiny.reopen(tmp_path / "out", architecture))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_logits_and_greedy_tokens_match_without_pytorch(architecture, tmp_path, monkeypatch):
    reference = tiny.make(architecture, tmp_path, **FAMILIES[architecture][0], tie_word_embeddings=False)
    with monkeypatch.context() as patch:
        for package in ("torch", "transformers"):
            patch.setitem(sys.modules, package, None)
        model, params, _ = from_pretrained(tmp_path, scan=architecture != "Gemma2ForCausalLM")
    inputs = tiny.batch()
    # What the padding itself gives depends on which of its attentions transformers uses.
    real = inputs["attention_mask"] == 1
    assert_near(tiny.outputs(model, params, inputs)[0][real], tiny.torch_outputs(reference, inputs)[0][real])

    ids, mask = (array[[0, 2], :7] for array in inputs.values())
    options = {"max_new_tokens": 6, "eos_token_id": -1, "pad_token_id": 0}
    want = reference.generate(torch.tensor(ids), attention_mask=torch.tensor(mask), **options)
    got = fn.models.generate(model, params, ids, 6, attention_mask=mask, eos_token_id=())
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_the_defaults_are_transformers(architecture):
    full = getattr(transformers, architecture).config_class().to_dict()
    bare, spelled = from_config({"model_type": full["model_type"]}), from_config(full)
    assert (bare.model.layers, bare.model.norm) == (spelled.model.layers, spelled.model.norm)
    assert (bare.softcap, bare.max_length) == (spelled.softcap, spelled.max_length)
    assert bare.model.embed_tokens == spelled.model.embed_tokens
    assert (bare.lm_head.weight is bare.model.embed_tokens.weight) == full["tie_word_embeddings"]
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert bare.config.get(name) == full[name]


@pytest.mark.parametrize(
    ("architecture", "options", "accumulate"),
    [
        ("MixtralForCausalLM", {}, 2),
        ("Qwen3MoeForCausalLM", {"mlp_only_layers": [0], "norm_topk_prob": True}, 1),
    ],
)
def test_the_balancing_loss_is_added_as_in_transformers(architecture, options, accumulate, tmp_path):
    reference = tiny.make(architecture, tmp_path, router_aux_loss_coef=0.5, **options)
    batch = tiny.batch()
    batch["labels"] = np.where(
        batch["attention_mask"].cumsum(1) * batch["attention_mask"] > 1, batch["input_ids"], -100
    )
    want = reference(
        **{name: torch.tensor(value) for name, value in batch.items()}, output_router_logits=True
    )
    want.loss.backward()

    stack = {} if options else {"scan": True, "remat": True}
    model, params, _ = from_pretrained(tmp_path, config={"output_router_logits": True}, **stack)

    def loss(model, b):
        if accumulate > 1:
            return model.loss(**b)
        return model.loss(**b, reduction="sum") / (b["labels"] != -100).sum()

    step = fn.train_step(model, loss, optax.sgd(1.0), accumulate=accumulate)
    run, metrics = step(fn.TrainState.create(params, optax.sgd(1.0), rng=KEY), batch)
    assert_near(metrics["loss"], want.loss, 1e-5)
    save_pretrained(tmp_path / "out", model, run.params)
    assert_moved_by_gradient(reference, tiny.reopen(tmp_path / "out", architecture))


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "Qwen3MoeModel"])
def test_fused_experts_load_as_the_hubs_keys_do(architecture, tmp_path):
    reference = tiny.make(architecture, tmp_path / "apart")
    reference.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(key.endswith("gate_up_proj") for key in stored(tmp_path / "fused"))
    model, params, _ = from_pretrained(tmp_path / "fused", sharding=plan(expert=2, model=2), scan=True)
    got, want = fn.checkpoint.state_dict(model, params), stored(tmp_path / "apart")
    assert got.keys() == want.keys()
    assert all(np.array_equal(got[key], want[key]) for key in want)


def with_moved_adapters(model, params):
    def moved(path, leaf):
        return (
            leaf + 0.3 * np.sin(np.arange(leaf.size)).reshape(leaf.shape) if "lora_B" in str(path) else leaf
        )

    return jax.tree.map_with_path(moved, jax.jit(lambda params: model.init(KEY, reuse=params))(params))


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "Qwen3MoeForCausalLM"])
def test_an_adapter_on_the_experts_is_the_same_model_in_peft_and_merged(architecture, tmp_path):
    peft = pytest.importorskip("peft")
    reference, inputs = tiny.make(architecture, tmp_path / "base", num_hidden_layers=1), tiny.batch()
    base, params, _ = from_pretrained(tmp_path / "base", scan=True)
    model = fn.lora(base, lambda layer, name: isinstance(layer, fn.Linear) and ".layers." in name, 2, 3)
    params = with_moved_adapters(model, params)
    fn.models.save_adapter(tmp_path / "adapter", model, params)
    save_pretrained(tmp_path / "merged", model, params)
    assert from_pretrained(tmp_path / "adapter", scan=True)[0] == model
    adapted = peft.PeftModel.from_pretrained(reference, tmp_path / "adapter").eval()
    merged = tiny.reopen(tmp_path / "merged", architecture)
    (got,) = tiny.outputs(model, params, inputs)
    for theirs in (adapted, merged):
        assert_near(got, tiny.torch_outputs(theirs, inputs)[0])


def test_experts_with_alphas_that_peft_would_mix_up_are_not_saved(tmp_path):
    base = from_config({"model_type": "qwen3_moe", "vocab_size": 8, **tiny.SMALL["qwen3_moe"]}, scan=True)
    model = fn.lora(fn.lora(base, "*.down_proj", 2, 1), ["*.gate_proj", "*.up_proj"], 2, 8)
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(model.init, KEY))
    with pytest.raises(ValueError, match="one alpha"):
        fn.models.save_adapter(tmp_path / "adapter", model, params)
    assert not (tmp_path / "adapter").exists()


OLDER = {"rope_scaling": LINEAR, "rope_theta": 300.0, "rope_local_base_freq": 20.0}


@pytest.mark.parametrize("spelling", ["older", "newer"])
@pytest.mark.parametrize(
    ("changes", "meaning"),
    [
        ({}, {}),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN}),
        (
            {"rope_scaling": None, "rope_local_base_freq": 9},
            {"rope_scaling": None, "rope_local_base_freq": 9},
        ),
        ({"rope_parameters": {"full_attention": YARN}}, {"rope_scaling": YARN}),
        ({"rope_theta": 70}, {"rope_theta": 70}),
    ],
)
def test_gemma3s_rotary_overrides_keep_what_they_do_not_name(spelling, changes, meaning, tmp_path):
    def described(**options):
        return transformers.Gemma3TextConfig(**tiny.SMALL["gemma3_text"], **options).to_dict()

    written = described(**OLDER)
    if spelling == "older":
        written = {name: written[name] for name in written if name != "rope_parameters"} | OLDER
    model = from_config(from_config(written).config.with_(**changes))
    assert model.model.layers == from_config(described(**OLDER | meaning)).model.layers
    read_back = transformers.Gemma3TextConfig.from_dict(dict(model.config)).to_dict()
    assert model.model.layers == from_config(read_back).model.layers


@pytest.mark.parametrize(
    ("architecture", "changes", "error", "message"),
    [
        ("Qwen3Model", {"mlp_bias": True}, ValueError, "mlp_bias, which this Qwen3Model does not read"),
        ("Qwen3Model", {"sliding_window": 4}, ValueError, "sliding_window, which"),
        ("Qwen3Model", {"window": 4}, ValueError, "window, which"),
        ("MixtralForCausalLM", {"router_aux_loss_coef": 0.1}, ValueError, "router_aux_loss_coef, which"),
        ("Qwen3MoeModel", {"num_experts_per_tok": 5}, ValueError, "5"),
        ("Gemma2Model", {"hidden_act": "relu"}, ValueError, "hidden_act, which"),
        ("Gemma2Model", {"final_logit_softcapping": 3.0}, ValueError, "final_logit_softcapping, which"),
        ("Gemma2Model", {"attn_logit_softcapping": 0}, ValueError, "positive or null"),
        ("Gemma3TextModel", {"attn_logit_softcapping": 5.0}, NotImplementedError, "attn_logit_softcapping"),
        ("Gemma3TextModel", {"rope_parameters": LINEAR}, ValueError, "under full_attention"),
        ("Gemma3TextModel", {"sliding_window_pattern": 3}, ValueError, "sliding_window_pattern, which"),
    ],
)
def test_an_option_that_would_do_nothing_raises(architecture, changes, error, message, tmp_path):
    tiny.make(architecture, tmp_path)
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path, config=changes)


@pytest.mark.parametrize(
    ("architecture", "options", "expected"),
    [
        ("Qwen3ForCausalLM", {"num_labels": 3}, "Qwen3ForSequenceClassification"),
        ("Gemma2ForTokenClassification", {"sharding": {"model": 2}}, "Gemma2ForTokenClassification"),
        ("Gemma3TextModel", {"config": {"use_bidirectional_attention": True}}, "Gemma3TextModel"),
    ],
)
def test_what_a_family_lacks_is_imported(architecture, options, expected, tmp_path):
    tiny.make(architecture, tmp_path, num_hidden_layers=1)
    options = {"sharding": plan(**options["sharding"])} if "sharding" in options else options
    assert from_pretrained(tmp_path, **options)[0].torch_class.__name__ == expected


MULTIMODAL = "Gemma3ForConditionalGeneration"


def multimodal(folder, **saving):
    text = {**tiny.SMALL["gemma3_text"], "vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2, **OLDER}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    reference = transformers.Gemma3ForConditionalGeneration(config).eval()
    for parameter in reference.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    reference.save_pretrained(folder, **saving)
    return reference


def test_gemma3s_text_model_takes_an_adapter_and_goes_back_beside_its_vision_tower(tmp_path):
    peft = pytest.importorskip("peft")
    reference, inputs = multimodal(tmp_path / "in"), tiny.batch()
    base, params, _ = from_pretrained(tmp_path / "in", scan=True)
    model = fn.lora(base, "*.v_proj", rank=2)
    params = with_moved_adapters(model, params)
    (got,) = tiny.outputs(model, params, inputs)

    fn.models.save_adapter(tmp_path / "adapter", model, params)
    save_pretrained(tmp_path / "out", model, params)
    before, after = stored(tmp_path / "in"), stored(tmp_path / "out")
    assert before.keys() == after.keys() and any("vision_tower" in key for key in after)
    changed = {key for key in before if not np.array_equal(before[key], after[key])}
    assert len(changed) == 2 and all("language_model" in key and "v_proj" in key for key in changed)
    adapted = peft.PeftModel.from_pretrained(reference, tmp_path / "adapter").eval()
    for theirs in (adapted, tiny.reopen(tmp_path / "out", MULTIMODAL)):
        assert_near(got, tiny.torch_outputs(theirs, inputs)[0])


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma3s_text_model_loads_from_either_layout_and_saves_over_its_source(prefix, tmp_path):
    reference = multimodal(tmp_path, save_original_format=False)
    if prefix == "language_model.model.":  # as on the Hub
        renamed = {
            key.replace("model.language_model.", prefix).removeprefix("model."): value
            for key, value in stored(tmp_path).items()
        }
        save_file(renamed, tmp_path / "model.safetensors", {"format": "pt"})
    assert any(key.startswith(prefix) for key in stored(tmp_path))
    model, params, _ = from_pretrained(
        tmp_path, architecture="Gemma3ForCausalLM", config={"sliding_window": 5}
    )
    for _ in range(2):
        save_pretrained(tmp_path, model, params)
    again = tiny.reopen(tmp_path, MULTIMODAL)
    assert again.config.text_config.sliding_window == 5
    assert all(map(torch.equal, again.state_dict().values(), reference.state_dict().values()))
    assert from_pretrained(tmp_path)[0].model.layers == model.model.layers


def test_gemma3_takes_an_adapter_with_the_keys_of_earlier_transformers(tmp_path):
    multimodal(tmp_path / "in")
    base, params, _ = from_pretrained(tmp_path / "in")
    model = fn.lora(base, "*.v_proj", rank=2)
    adapted = with_moved_adapters(model, params)
    fn.models.save_adapter(tmp_path, model, adapted)
    file = tmp_path / "adapter_model.safetensors"
    older = {
        key.replace("model.language_model.", "language_model.model."): value
        for key, value in load_file(file).items()
    }
    save_file(older, file)
    jax.tree.map(np.testing.assert_array_equal, fn.models.load_adapter(tmp_path, base, params)[1], adapted)

    vision = "base_model.model.vision_tower.vision_model.encoder.layers.0.self_attn.v_proj.lora_A.weight"
    save_file(older | {vision: np.ones((2, 8), np.float32)}, file)
    with pytest.raises(ValueError, match=f'architecture="{MULTIMODAL}"'):
        fn.models.load_adapter(tmp_path, base, params)


def test_gemma3s_vision_tower_leaves_fp8_with_the_text_model(tmp_path):
    multimodal(tmp_path)
    tensors = {key: torch.tensor(value) for key, value in stored(tmp_path).items()}
    key = next(key for key in tensors if key.endswith("fc1.weight"))
    tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.full((1, 1), 3.0)}
    pytest.importorskip("safetensors.torch").save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_pretrained(tmp_path / "out", *from_pretrained(tmp_path))
    np.testing.assert_array_equal(stored(tmp_path / "out")[key], 3 * tensors[key].float())


def test_gemma3s_vision_tower_is_never_dropped_or_skipped_quietly(tmp_path):
    reference = multimodal(tmp_path / "in")
    assert from_pretrained(tmp_path / "in", architecture=MULTIMODAL)[0].torch_class.__name__ == MULTIMODAL
    with pytest.raises(ValueError, match="takes its options directly"):
        from_pretrained(tmp_path / "in", config={"text_config": {"sliding_window": 5}})
    model, params, _ = from_pretrained(tmp_path / "in")
    with pytest.raises(TypeError, match=f'architecture="{MULTIMODAL}"'):
        model.apply(params, np.ones((1, 4), int), pixel_values=np.ones((1, 3, 8, 8)))

    shutil.rmtree(tmp_path / "in")
    with pytest.raises(ValueError, match=r"vision tower.*no longer has it"):
        save_pretrained(tmp_path / "out", model, params)
    assert not (tmp_path / "out").exists()
    alone = from_config(model.config.with_(model_type="gemma3_text"), architecture="Gemma3ForCausalLM")
    save_pretrained(tmp_path / "out", alone, params)
    inputs = tiny.batch()
    text = tiny.reopen(tmp_path / "out", "Gemma3ForCausalLM")
    assert_near(*(tiny.torch_outputs(one, inputs)[0].detach() for one in (text, reference)))
