"""A configuration, and a change to one, means what it means in transformers."""

import json
import pickle

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.models import from_config, from_pretrained, save_pretrained
from tests.models import tiny
from tests.models.tiny import torch, transformers

LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    ("changes", "meaning"),
    [
        ({"rope_scaling": LINEAR}, {**LINEAR, "rope_theta": 1e6}),
        ({"rope_parameters": LINEAR}, {**LINEAR, "rope_theta": 1e6}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 50}, {**LINEAR, "rope_theta": 50}),
        ({"rope_parameters": {**PLAIN, "rope_theta": 50}}, {**PLAIN, "rope_theta": 50}),
        ({"rope_theta": 50}, {**YARN, "rope_theta": 50}),
        ({"rope_scaling": None}, {**PLAIN, "rope_theta": 1e6}),
    ],
)
def test_rotary_overrides_in_either_spelling_keep_what_they_do_not_name(spelling, changes, meaning, tmp_path):
    tiny.make("LlamaModel", tmp_path, num_hidden_layers=1, rope_parameters={**YARN, "rope_theta": 1e6})
    if spelling == "rope_scaling":
        config = json.loads((tmp_path / "config.json").read_text())
        del config["rope_parameters"]
        (tmp_path / "config.json").write_text(json.dumps({**config, "rope_scaling": YARN, "rope_theta": 1e6}))
    model, params, _ = from_pretrained(tmp_path, config=changes)
    save_pretrained(tmp_path / "out", model, params)
    exported = transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters
    assert {name: value for name, value in exported.items() if name != "type"} == meaning
    if spelling == "rope_parameters":
        tiny.assert_same_outputs(tiny.reopen(tmp_path / "out", "LlamaModel"), model, params)
    assert model.layers == from_config({**model.config, "rope_scaling": meaning}).layers
    assert model == from_config(from_pretrained(tmp_path)[0].config.with_(**changes))


@pytest.mark.parametrize(
    "config",
    [
        {
            "model_type": "gpt2",
            "hidden_size": 16,
            "num_attention_heads": 4,
            "num_hidden_layers": 1,
            "n_layer": 3,
        },
        {"model_type": "gpt2", "n_embd": 12, "n_layer": 1, "max_position_embeddings": 20},
        {
            "model_type": "t5",
            "hidden_size": 8,
            "num_attention_heads": 2,
            "head_dim": 4,
            "num_hidden_layers": 1,
            "d_ff": 8,
        },
        {"model_type": "bert", **tiny.SMALL["bert"], "num_labels": 3, "id2label": {"0": "a", "1": "b"}},
    ],
    ids=lambda config: config["model_type"],
)
def test_other_names_of_options_build_the_model_that_transformers_builds(config, tmp_path):
    config = {**config, "vocab_size": tiny.VOCABULARY, "initializer_range": 0.5}
    kind = (
        transformers.AutoModel if "num_labels" not in config else transformers.AutoModelForTokenClassification
    )
    reference = kind.from_config(transformers.AutoConfig.for_model(**config)).eval()
    model = from_config(config, architecture=type(reference).__name__)
    params, _ = fn.checkpoint.load_state_dict(model, reference.state_dict())
    tiny.assert_same_outputs(reference, model, params)
    assert model.config.get("num_attention_heads", 12) == reference.config.num_attention_heads


@pytest.mark.parametrize(
    ("architecture", "changes", "meaning"),
    [
        ("GPT2Model", {"num_attention_heads": 2}, {"n_head": 2}),
        ("T5EncoderModel", {"feed_forward_proj": "silu"}, {"feed_forward_proj": "silu"}),
        ("GPT2Model", {"n_head": 2, "use_cache": True, "id2label": {"0": "a"}}, {"n_head": 2}),
    ],
)
def test_an_override_changes_the_model_and_its_export(architecture, changes, meaning, tmp_path):
    tiny.make(architecture, tmp_path, num_hidden_layers=1)
    model, params, _ = from_pretrained(tmp_path, config=changes)
    save_pretrained(tmp_path / "out", model, params)
    meant = tiny.make(architecture, num_hidden_layers=1, **meaning)
    for reference in (meant, tiny.reopen(tmp_path / "out", architecture)):
        tiny.assert_same_outputs(reference, model, params)
    assert model == from_config(
        pickle.loads(pickle.dumps(from_pretrained(tmp_path)[0].config)).with_(**changes)
    )


def test_a_new_head_keeps_the_names_that_it_is_given(tmp_path):
    tiny.make("GPT2Model", tmp_path, n_layer=1)
    names = {"label2id": {"a": 0}, "problem_type": "regression", "label_names": ["a"]}
    config = from_pretrained(tmp_path, num_labels=1, config=names)[0].config
    assert {name: config[name] for name in names} == names


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("GPT2Model", {"attn_pdorp": 0.0}, "attn_pdorp.*Did you mean 'attn_pdrop'"),
        ("GPT2Model", {"rope_theta": 50.0}, "rope_theta"),
        ("GPT2Model", {"torch_dtype": "bfloat16"}, "Pass dtype="),
        ("GPT2LMHeadModel", {"num_labels": 3}, "num_labels"),
        ("BertModel", {"top_k": 3}, "top_k"),
        ("LlamaModel", {"sliding_window": 3}, "sliding_window"),
        ("MistralModel", {"attention_bias": True}, "attention_bias"),
        ("Qwen2Model", {"max_window_layers": 1}, "max_window_layers"),
        ("LlamaModel", {"rope_scaling": {"factor": 2.0}}, "factor.*'default' does not read"),
        ("LlamaModel", {"rope_scaling": {**LINEAR, "beta_fast": 2}}, "beta_fast"),
    ],
)
def test_an_override_that_nothing_reads_raises(architecture, changes, message, tmp_path):
    tiny.make(architecture, tmp_path)
    with pytest.raises(ValueError, match=f"config= sets .*{message}"):
        from_pretrained(tmp_path, config=changes)


WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.05}
RESNET = {
    "depths": [1, 1, 1, 1],
    "layer_type": "basic",
    "hidden_sizes": [64, 128, 256, 512],
    "num_labels": 99,
}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("GPT2LMHeadModel", {"n_embd": 64, "tie_word_embeddings": False}),
        ("LlamaForCausalLM", {**WIDE, "pad_token_id": 3, "attention_bias": True}),
        ("Qwen2ForSequenceClassification", {**WIDE, "num_labels": 9}),
        ("BertForPreTraining", {**WIDE, "tie_word_embeddings": False}),
        ("BertForSequenceClassification", {**WIDE, "pad_token_id": 5}),
        ("T5ForSequenceClassification", {"d_model": 64, "initializer_factor": 0.5, "num_labels": 9}),
        ("ResNetForImageClassification", RESNET),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fresh_weights_have_transformers_distributions(architecture, options, tmp_path):
    kind = getattr(transformers, architecture)
    config = kind.config_class(
        **{**tiny.SMALL.get(kind.config_class.model_type, {}), "vocab_size": 67, **options}
    )
    torch.manual_seed(0)
    kind(config).save_pretrained(tmp_path)
    _, theirs, _ = from_pretrained(tmp_path)
    ours = from_config(config.to_dict(), architecture=architecture).init(jax.random.key(0))
    for (path, got), want in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        name, room = jax.tree_util.keystr(path), 5 * want.std() / want.size**0.5
        assert abs(got.std() - want.std()) <= room and abs(got.mean() - want.mean()) <= 1.5 * room, name
        np.testing.assert_array_equal(got.any(-1), want.any(-1), name)


def test_a_fresh_timm_resnet_starts_each_block_as_the_identity():
    block = from_config({"architecture": "resnet10"}).layer1[0].init(jax.random.key(0))
    assert not block["bn2"]["weight"].any() and block["bn1"]["weight"].all()
    assert np.std(block["conv1"]["weight"]) == pytest.approx((2 / (64 * 9)) ** 0.5, rel=0.02)


def test_a_mesh_axis_that_nothing_uses_is_reported(tmp_path, recwarn):
    tiny.make("GPT2Model", tmp_path, n_layer=1)
    mesh = fn.sharding.mesh(data=2, tp=2)
    for options in ({"fsdp": "tp"}, {"batch_axis": ("data", "tp")}, {"rules": {"wpe.weight": jax.P("tp")}}):
        from_pretrained(tmp_path, sharding=fn.sharding.Plan(mesh, **options))
    assert not [warning for warning in recwarn if "mesh axis" in str(warning.message)]
    with pytest.warns(UserWarning, match="nothing is split over the mesh axis 'tp'"):
        from_pretrained(tmp_path, sharding=fn.sharding.Plan(mesh))
