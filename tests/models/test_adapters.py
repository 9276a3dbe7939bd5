"""Adapter files against peft, in both directions."""

import json
import shutil

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.core.slots import entries
from tests.models import tiny
from tests.models.tiny import torch, transformers

peft = pytest.importorskip("peft")


def trained(model, params, plan=None):
    """Parameters for an adapted model, with everything that trains moved off its start."""
    params, rng = model.init(jax.random.key(0), sharding=plan, reuse=params), np.random.default_rng(0)
    tensors, moved = fn.checkpoint.state_dict(model, params), {}
    for key, slot, _ in entries(model):
        if slot.is_param and slot.leaf.trainable:
            tensors[key] = moved.setdefault(slot, 0.2 * rng.standard_normal(slot.leaf.shape, np.float32))
    return fn.checkpoint.load_state_dict(model, tensors, sharding=plan, ignore=["*.running_*"])[0]


def training(model):
    return {slot.name for _, slot, _ in entries(model) if slot.is_param and slot.leaf.trainable}


def shaken(reference, config):
    """peft's model, as if it had been trained."""
    reference = peft.get_peft_model(reference, config).eval()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    return reference


def two_ranks(model):
    return fn.lora(fn.lora(model, "*.q_proj", rank=2, alpha=3), "*.0.mlp.*", rank=4, alpha=1)


@pytest.mark.parametrize(
    ("architecture", "adapt", "meshed"),
    [
        ("GPT2LMHeadModel", lambda model: fn.lora(model, ["*.c_attn", "*.c_proj"], rank=4, alpha=8), True),
        ("LlamaForCausalLM", two_ranks, False),
        ("T5ForConditionalGeneration", lambda model: fn.lora(model, ["*.q", "*.v"]), False),
        (
            "BertForSequenceClassification",
            lambda model: fn.lora(model, "*.query", trainable="classifier"),
            False,
        ),
        ("GPT2LMHeadModel", lambda model: fn.lora(model, ["lm_head", "*.c_fc"], trainable="*.bias"), True),
        ("GPT2LMHeadModel", lambda model: fn.lora(model, "*.c_fc", trainable="lm_head"), False),
        ("T5ForConditionalGeneration", lambda model: fn.lora(model, "lm_head"), False),
        ("BertForMaskedLM", lambda model: fn.lora(model, "*.decoder", trainable="*.LayerNorm"), False),
    ],
)
def test_peft_opens_the_adapters_and_transformers_the_merged_model(architecture, adapt, meshed, tmp_path):
    inputs = tiny.batch(tiny.make(architecture, tmp_path / "base"))
    plan = tiny.plan(data=2, model=2) if meshed else None
    base, base_params, _ = fn.models.from_pretrained(tmp_path / "base", sharding=plan)
    model = adapt(base)
    params = trained(model, base_params, plan)
    (got,) = tiny.outputs(model, params, inputs)

    fn.models.save_adapter(tmp_path / "adapter", model, params)
    fn.models.save_pretrained(tmp_path / "merged", model, params)
    stored = [key for key, slot, _ in entries(model) if slot.name in training(model)]
    assert len(fn.checkpoint.read(tmp_path / "adapter")) == len(stored)
    opened = peft.PeftModel.from_pretrained(
        tiny.reopen(tmp_path / "base", architecture), tmp_path / "adapter"
    )
    for reference in (opened, tiny.reopen(tmp_path / "merged", architecture)):
        tiny.assert_near(got, tiny.torch_outputs(reference, inputs)[0])

    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == base.config.source
    again, loaded = fn.models.load_adapter(tmp_path / "adapter", base, base_params, sharding=plan)
    assert again == model
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, params))


@pytest.fixture
def from_peft(tmp_path):
    reference, model, params = tiny.pair("LlamaForCausalLM", tmp_path / "base")
    options = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 3}}
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"], **options)
    reference = shaken(reference, config)
    reference.save_pretrained(tmp_path / "adapter")
    return reference, model, params, tmp_path / "adapter"


def test_adapters_that_peft_wrote_load(from_peft):
    reference, model, params, folder = from_peft
    tiny.assert_same_outputs(reference, *fn.models.load_adapter(folder, model, params))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("architecture", "options", "others"),
    [
        ("GPT2LMHeadModel", {"target_modules": ["c_fc", "lm_head"]}, []),
        ("BertForMaskedLM", {"target_modules": ["decoder"]}, []),
        ("T5ForConditionalGeneration", {"modules_to_save": ["lm_head"]}, ["lm_head.weight"]),
        (
            "GPT2LMHeadModel",
            {"modules_to_save": ["wte"], "target_modules": ["lm_head"]},
            ["transformer.wte.weight"],
        ),
        (
            "GPT2LMHeadModel",
            {"modules_to_save": ["wte", "lm_head"]},
            ["transformer.wte.weight", "lm_head.weight"],
        ),
        (
            "GPT2LMHeadModel",
            {"modules_to_save": ["wte"], "ensure_weight_tying": True},
            ["transformer.wte.weight"],
        ),
        (
            "GPT2LMHeadModel",
            {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
            ["transformer.wte.weight"],
        ),
        ("GPT2LMHeadModel", {"bias": "lora_only"}, ["transformer.h.0.attn.c_attn.bias"]),
    ],
)
def test_pefts_adapters_on_tied_weights_load_train_as_there_and_export(
    architecture, options, others, tmp_path
):
    reference, model, params = tiny.pair(architecture, tmp_path / "base", num_hidden_layers=1)
    reference = shaken(reference, peft.LoraConfig(r=2, **options))
    reference.save_pretrained(tmp_path / "adapter")
    model, params = fn.models.load_adapter(tmp_path / "adapter", model, params)
    inputs = tiny.batch(reference.get_base_model())
    (got,) = tiny.outputs(model, params, inputs)
    assert {name for name in training(model) if "lora_" not in name} == set(others)

    fn.models.save_adapter(tmp_path / "again", model, params)
    fn.models.save_pretrained(tmp_path / "merged", model, params)
    again = peft.PeftModel.from_pretrained(tiny.reopen(tmp_path / "base", architecture), tmp_path / "again")
    for one in (reference, again, tiny.reopen(tmp_path / "merged", architecture)):
        tiny.assert_near(got, tiny.torch_outputs(one, inputs)[0])
    reloaded, reloaded_params, _ = fn.models.from_pretrained(tmp_path / "again")
    assert reloaded == model
    assert jax.tree.all(jax.tree.map(np.array_equal, reloaded_params, params))


@pytest.mark.parametrize(
    "option",
    [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"use_novelty": True}],
)
def test_other_kinds_of_adapter_raise(from_peft, option):
    _, model, params, folder = from_peft
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | option))
    with pytest.raises(NotImplementedError, match=f"adapter_config.json sets {next(iter(option))}"):
        fn.models.load_adapter(folder, model, params)


def test_an_adapter_on_an_embedding_raises(tmp_path):
    reference, model, params = tiny.pair("GPT2Model", tmp_path, n_layer=1)
    shaken(reference, peft.LoraConfig(target_modules=["wpe"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(NotImplementedError, match="only for Linear layers"):
        fn.models.load_adapter(tmp_path / "adapter", model, params)


def network(nn, scale):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.logit_scale = scale
            self.fc = nn.Linear(4, 4)
            self.norm = nn.BatchNorm1d(4)
            self.attention = nn.MultiheadAttention(4, 2)

        def forward(self, x):
            x = self.norm(self.fc(x))
            return self.attention(x, x, x)[0] * self.logit_scale

    return Net()


def test_an_adapter_holds_all_that_training_changed(tmp_path):
    reference = network(torch.nn, torch.nn.Parameter(torch.ones(()))).eval()
    base = network(fn, fn.Param((), fn.init.ones))
    start = fn.checkpoint.load_state_dict(base, reference.state_dict())
    model = fn.lora(base, "*", rank=2, alpha=3, trainable=["logit_scale", "*.bias", "*.in_proj_bias"])
    x = np.random.default_rng(0).standard_normal((8, 4), np.float32) + 2
    params = trained(model, start[0])
    _, state = jax.jit(lambda: model.apply_with_state(params, start[1], x, train=True))()
    want = jax.jit(model.apply)(params, x, state=state)
    model = fn.freeze(model, "logit_scale")

    with pytest.raises(ValueError, match=r"norm\.running_mean.*Pass the state too"):
        fn.models.save_adapter(tmp_path, model, params)
    assert not list(tmp_path.iterdir())
    fn.models.save_adapter(tmp_path, model, params, state)
    with pytest.raises(ValueError, match="Pass the state too"):
        fn.models.load_adapter(tmp_path, base, start[0])
    _, *loaded = fn.models.load_adapter(tmp_path, base, *start)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, [params, state]))
    tiny.assert_near(want, peft.PeftModel.from_pretrained(reference, tmp_path)(torch.tensor(x)))

    fn.models.save_adapter(tmp_path, fn.eval_mode(model, "norm"), params)
    assert not any("running" in key for key in fn.checkpoint.read(tmp_path))


def test_what_the_base_checkpoint_lacks_trains_and_is_saved(tmp_path):
    tiny.make("BertForMaskedLM", tmp_path / "base", num_hidden_layers=1)
    base, params, _ = fn.models.from_pretrained(tmp_path / "base", num_labels=3)
    model = fn.lora(base, "*.query")
    new = {f"{layer}.{leaf}" for layer in ("bert.pooler.dense", "classifier") for leaf in ("weight", "bias")}
    assert {name for name in training(model) if "lora_" not in name} == new
    params = trained(model, params)
    fn.models.save_adapter(tmp_path / "adapter", model, params)

    reference = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    tiny.assert_same_outputs(peft.PeftModel.from_pretrained(reference, tmp_path / "adapter"), model, params)
    _, loaded, _ = fn.models.from_pretrained(tmp_path / "adapter", num_labels=3, rng=jax.random.key(1))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, params))

    wider = fn.lora(fn.models.from_pretrained(tmp_path / "base")[0].with_(cls=fn.Linear(16, 2)), "*.query")
    assert "cls.weight" in training(wider)


def test_an_adapter_holds_what_an_earlier_merge_changed(tmp_path):
    reference, base, params = tiny.pair("GPT2LMHeadModel", tmp_path / "base", n_layer=1)
    first = fn.lora(base, ["*.c_attn", "lm_head"], trainable="*.ln_f.bias")
    merged, start = fn.merge_lora(first, trained(first, params))
    model = fn.lora(merged, "*.c_attn")
    params = trained(model, start)
    fn.models.save_adapter(tmp_path / "adapter", model, params)
    tiny.assert_same_outputs(peft.PeftModel.from_pretrained(reference, tmp_path / "adapter"), model, params)
    again, loaded, _ = fn.models.from_pretrained(tmp_path / "adapter")
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, params))
    assert training(again) == training(model)

    model = fn.lora(merged, "lm_head")
    with pytest.raises(ValueError, match="cannot say that they now differ"):
        fn.models.save_adapter(tmp_path / "adapter", model, trained(model, start))


def test_an_adapter_holds_the_weights_that_changed_before_it_was_added(tmp_path):
    reference, base, params = tiny.pair(
        "BertForSequenceClassification", tmp_path / "base", num_hidden_layers=1
    )
    base = base.with_(classifier=fn.Linear(16, 2))
    params["classifier"] = base.classifier.init(jax.random.key(1))
    table = params["bert"]["embeddings"]["word_embeddings"]
    table["weight"] = table["weight"].at[1].add(np.arange(16))
    model = fn.lora(base, "*.query")
    params = trained(model, params)
    with pytest.warns(UserWarning, match="word_embeddings.weight.*classifier.bias.*differ from the base"):
        fn.models.save_adapter(tmp_path / "adapter", model, params)
    assert len(fn.checkpoint.read(tmp_path / "adapter")) == 2 + 3
    tiny.assert_same_outputs(peft.PeftModel.from_pretrained(reference, tmp_path / "adapter"), model, params)
    again, loaded, _ = fn.models.from_pretrained(tmp_path / "adapter")
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, params))
    assert training(again) == training(model)
    with pytest.raises(ValueError, match=r"not this adapter's base.*word_embeddings"):
        fn.models.save_adapter(tmp_path / "base", model, params)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", ["bfloat16", "FP8", "gone"])
def test_a_base_in_another_form_does_not_count_as_changed(form, tmp_path):
    tiny.make("GPT2LMHeadModel", tmp_path / "base", n_layer=1)
    dtype = "bfloat16" if form == "bfloat16" else None
    model, params, _ = fn.models.from_pretrained(tmp_path / "base", dtype=dtype)
    if form == "FP8":
        model = fn.fp8.convert_to_float8_training(model, "*.mlp", weight_dtype="float16")
    if form == "gone":
        shutil.rmtree(tmp_path / "base")
    model = fn.lora(model, "*.c_fc")
    fn.models.save_adapter(tmp_path / "adapter", model, model.init(jax.random.key(0), reuse=params))
    assert len(fn.checkpoint.read(tmp_path / "adapter")) == 2


def test_an_adapter_opens_on_the_base_that_it_was_trained_on(tmp_path):
    tiny.make("BertModel", tmp_path / "base", num_hidden_layers=1)
    base, params, _ = fn.models.from_pretrained(
        tmp_path / "base",
        num_labels=3,
        architecture="BertForTokenClassification",
        config={"hidden_act": "relu", "problem_type": "regression"},
    )
    model = fn.lora(base, "*.query")
    fn.models.save_adapter(tmp_path / "adapter", model, trained(model, params))
    again = fn.models.from_pretrained(tmp_path / "adapter")[0]
    assert again == model and again.config.problem_type == "regression"


def test_an_adapter_names_no_base_that_computes_something_else(tmp_path):
    _, base, params = tiny.pair("GPT2Model", tmp_path / "base", n_layer=1)
    described = fn.models.from_config(base.config.with_(activation_function="relu"))
    for changed in (described, fn.replace(base, lambda _: fn.ReLU(), "*.act")):
        model = fn.lora(changed, "*.c_fc")
        fn.models.save_adapter(tmp_path / "adapter", model, adapted := trained(model, params))
        with pytest.raises(FileNotFoundError, match="names no base"):
            fn.models.from_pretrained(tmp_path / "adapter")
        assert fn.models.load_adapter(tmp_path / "adapter", changed, params)[0] == model
    with pytest.raises(ValueError, match="layers were changed"):
        fn.models.save_adapter(tmp_path / "base", model, adapted)


def test_an_adapter_on_transformers_resnet_has_its_keys(tmp_path):
    config = transformers.ResNetConfig(depths=[1] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512])
    reference = transformers.ResNetForImageClassification(config)
    reference.save_pretrained(tmp_path / "base")
    base, start, state = fn.models.from_pretrained(tmp_path / "base")
    model = fn.lora(base, "fc", trainable="bn1")
    params, state["bn1"]["running_mean"] = trained(model, start), np.full(64, 0.5, np.float32)
    fn.models.save_adapter(tmp_path / "adapter", model, params, state)
    images = np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)
    want = peft.PeftModel.from_pretrained(reference, tmp_path / "adapter")(torch.tensor(images)).logits
    model, params, state = fn.models.from_pretrained(tmp_path / "adapter")
    tiny.assert_near(jax.jit(model.apply)(params, images, state=state), want)


def test_a_folder_with_weights_and_an_adapter_is_the_same_model_in_transformers(tmp_path):
    _, base, params = tiny.pair("GPT2LMHeadModel", tmp_path, n_layer=1)
    model = fn.lora(base, "*.c_attn", trainable=["*.ln_f", "*.c_fc.bias"])
    params = trained(model, params)
    (want,) = tiny.outputs(model, params, tiny.batch())

    def check():
        tiny.assert_near(*tiny.outputs(*fn.models.from_pretrained(tmp_path)[:2], tiny.batch()), want)
        reference = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).eval()
        tiny.assert_near(want, tiny.torch_outputs(reference, tiny.batch())[0])

    fn.models.save_adapter(tmp_path, model, params)
    check()
    with pytest.warns(UserWarning, match="adapter"):
        fn.models.save_pretrained(tmp_path, model, params)
    with pytest.raises(ValueError, match="not this adapter's base"):
        fn.models.save_adapter(tmp_path, model, params)
    check()
