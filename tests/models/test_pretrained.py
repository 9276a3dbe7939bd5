"""Loading and saving: new heads, the Hub's older keys, own classes, and what is refused."""

import json
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import funcnn as fn
from funcnn.models import from_config, from_pretrained, save_pretrained
from tests.models import tiny

ONE_LAYER = {"num_hidden_layers": 1}


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def assert_same_trees(got, want):
    assert jax.tree.all(jax.tree.map(np.array_equal, got, want))


@pytest.mark.parametrize(
    ("source", "options", "target"),
    [
        ("BertForMaskedLM", {}, "BertForSequenceClassification"),
        ("BertModel", {"architecture": "BertForTokenClassification"}, "BertForTokenClassification"),
        ("BertForTokenClassification", {}, "BertForTokenClassification"),
        ("GPT2LMHeadModel", {}, "GPT2ForSequenceClassification"),
        ("Qwen2ForCausalLM", {}, "Qwen2ForSequenceClassification"),
        ("T5ForConditionalGeneration", {}, "T5ForSequenceClassification"),
    ],
)
def test_a_new_head_sits_on_the_pretrained_body(source, options, target, tmp_path):
    body = tiny.make(source, tmp_path / "in", pad_token_id=0, **ONE_LAYER).base_model.state_dict()
    model, params, _ = from_pretrained(tmp_path / "in", num_labels=5, **options)
    save_pretrained(tmp_path / "out", model, params)
    reference = tiny.reopen(tmp_path / "out", target)
    assert (reference.config.num_labels, reference.config.architectures) == (5, [target])
    assert not (tmp_path / "out" / "generation_config.json").exists()
    tiny.assert_same_outputs(reference, model, params)
    kept = reference.base_model.state_dict()
    assert all(tiny.torch.equal(kept[key], body[key]) for key in kept if "pooler" not in key)


def old_gpt2(tensors):
    stale = {"h.0.attn.bias": np.ones((1, 1, 64, 64), np.float32), "h.0.attn.masked_bias": np.array(-1e4)}
    return {key.removeprefix("transformer."): value for key, value in tensors.items()} | stale


def old_bert(tensors):
    stale = {"bert.embeddings.position_ids": np.arange(64)[None], "cls.seq_relationship.bias": np.ones(2)}
    renamed = [key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for key in tensors]
    return dict(zip(renamed, tensors.values(), strict=True)) | stale


def old_llama(tensors):
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4)
    return {f"_orig_mod.{key}": value for key, value in tensors.items()}


def old_t5(tensors):
    stale = {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": np.ones((32, 4))}
    return tensors | stale | {"lm_head.weight": tensors["shared.weight"]}


@pytest.mark.parametrize(
    ("architecture", "change"),
    [
        ("GPT2LMHeadModel", old_gpt2),
        ("BertForMaskedLM", old_bert),
        ("LlamaForCausalLM", old_llama),
        ("T5ForConditionalGeneration", old_t5),
    ],
)
def test_older_keys_load_the_same_weights(architecture, change, tmp_path):
    _, _, params = tiny.pair(architecture, tmp_path)
    rewrite(tmp_path, change)
    assert_same_trees(from_pretrained(tmp_path)[1], params)


def test_a_body_loads_from_a_checkpoint_with_a_head(tmp_path):
    _, _, params = tiny.pair("T5ForConditionalGeneration", tmp_path / "t5")
    assert_same_trees(
        from_pretrained(tmp_path / "t5", architecture="T5EncoderModel")[1]["encoder"], params["encoder"]
    )
    _, _, params = tiny.pair("BertForMaskedLM", tmp_path / "bert")
    with pytest.warns(UserWarning, match=r"lacks 'pooler\.dense\.weight'"):
        loaded = from_pretrained(tmp_path / "bert", config={"architectures": ["BertModel"]})[1]
    assert_same_trees(loaded["encoder"], params["bert"]["encoder"])


@pytest.mark.parametrize(("layers", "message"), [(1, "(?i)unexpected"), (3, "(?i)missing")])
def test_weights_that_do_not_fit_the_configuration_raise(layers, message, tmp_path):
    tiny.make("T5ForConditionalGeneration", tmp_path)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, config={"num_decoder_layers": layers}, num_labels=2)


def test_the_export_keeps_its_dtype_and_the_files_of_a_source_that_is_gone(tmp_path):
    source, out = tmp_path / "in", tmp_path / "my model.v2"
    tiny.make("LlamaForCausalLM", **ONE_LAYER).bfloat16().save_pretrained(source)
    files = {"tokenizer.json": '{"é": 1}', "merges.txt": "a b\n", "chat_template.jinja": "{{ x }}"}
    for name, text in files.items():
        (source / name).write_text(text, "utf-8")
    (source / "generation_config.json").unlink()
    loaded = {dtype: from_pretrained(source, dtype=dtype) for dtype in (None, jnp.bfloat16)}
    shutil.rmtree(source)
    for dtype, (model, params, _) in loaded.items():
        save_pretrained(out, pickle.loads(pickle.dumps(model)), params, max_shard_size="8KB")
        reference = tiny.reopen(out, "LlamaForCausalLM")
        assert reference.dtype == (tiny.torch.bfloat16 if dtype else tiny.torch.float32)
        assert jax.eval_shape(model.apply, params, np.ones((1, 3), int)).dtype == (dtype or jnp.float32)
        tiny.assert_near(
            *tiny.outputs(model, params, tiny.batch()),
            *tiny.torch_outputs(reference.float(), tiny.batch()),
            0.03,
        )
    assert {name: (out / name).read_text("utf-8") for name in files} == files
    assert json.loads((out / "generation_config.json").read_text()) == {"bos_token_id": 2, "eos_token_id": 1}


def test_gpt2_in_fp8_exports_plain_weights_in_its_own_layout(tmp_path):
    reference, model, params = tiny.pair("GPT2LMHeadModel", tmp_path / "in", n_layer=1)
    lean = fn.fp8.convert_to_float8_training(
        model, lambda _, name: name != "lm_head", weight_dtype=jnp.float16
    )
    params = lean.init(jax.random.key(0), reuse=params)
    tiny.assert_same_outputs(reference, lean, params, tolerance=0.1)
    save_pretrained(tmp_path / "out", lean, params)
    exported = tiny.reopen(tmp_path / "out", "GPT2LMHeadModel")
    tiny.assert_near(
        tiny.torch_outputs(exported, tiny.batch())[0].detach(),
        *tiny.torch_outputs(reference, tiny.batch()),
        2e-3,
    )


@pytest.mark.parametrize("architecture", ["GPT2Model", "LlamaModel", "BertModel"])
def test_a_tensor_parallel_block_costs_two_all_reduces(architecture, tmp_path):
    tiny.make(architecture, tmp_path)
    model, params, _ = from_pretrained(tmp_path, sharding=tiny.plan(model=2))
    text = jax.jit(model.apply).lower(params, np.ones((2, 8), int)).compile().as_text()
    assert text.count(" all-reduce(") == 1 + 2 * 2
    assert not any(name in text for name in ("all-gather", "collective-permute", "all-to-all"))


class Mine(fn.Module):
    parallel_rules = {"proj": "column"}  # noqa: RUF012

    def __init__(self, config):
        self.config = config
        self.proj = fn.Linear(config.width, 4)
        self.extra = fn.Linear(4, 1)

    def forward(self, x):
        return self.extra(self.proj(x))


def test_a_users_class_loads_shards_and_saves(tmp_path):
    tensors = {
        "proj.weight": np.arange(12, dtype=np.float32).reshape(4, 3),
        "proj.bias": np.ones(4, np.float32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "mine", "width": 3}', "utf-16")
    with pytest.raises(ValueError, match=r"unknown model family 'mine'.*gpt2, llama, mistral, .*, t5, bert"):
        from_pretrained(tmp_path)
    model, params, _ = from_pretrained(
        tmp_path, architecture=Mine, ignore="extra.*", sharding=tiny.plan(model=2)
    )
    assert params["proj"]["weight"].addressable_shards[0].data.shape == (2, 3)
    np.testing.assert_array_equal(params["proj"]["weight"], tensors["proj.weight"])
    save_pretrained(tmp_path, model, params)
    assert_same_trees(from_pretrained(tmp_path, architecture=Mine)[1], params)


@pytest.mark.parametrize(
    ("family", "options", "error", "message"),
    [
        ("gpt2", {"add_cross_attention": True}, NotImplementedError, "add_cross_attention"),
        ("gpt2", {"activation_function": "xielu"}, NotImplementedError, "'xielu' is not implemented"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, NotImplementedError, "pruned_heads"),
        ("gpt2", {"n_embd": "16"}, ValueError, 'n_embd in config.json to be a whole number, got "16"'),
        ("gpt2", {"n_layer": 0}, ValueError, "n_layer in config.json to be 1 or more"),
        ("gpt2", {"n_head": 5}, ValueError, "divides the width 16"),
        ("gpt2", {"architectures": ["GPT2ForDancing"]}, ValueError, "Pass one of .*GPT2LMHeadModel"),
        ("llama", {"quantization_config": {"bits": 4}}, NotImplementedError, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, NotImplementedError, "code of its own"),
        ("llama", {"rope_scaling": {"type": "novel"}}, NotImplementedError, "'novel' is not implemented"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 8}}, ValueError, "low_freq_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, NotImplementedError, "partial_rotary"),
        ("llama", {"rope_interleaved": True}, NotImplementedError, "rope_interleaved"),
        ("llama", {"is_causal": False}, NotImplementedError, "is_causal"),
        ("llama", {"num_key_value_heads": 3}, ValueError, "divide the 4 query heads"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, NotImplementedError, "layer_types"),
        ("bert", {"position_embedding_type": "relative_key"}, NotImplementedError, "position_embedding_type"),
        ("bert", {"is_decoder": True}, NotImplementedError, "is_decoder"),
        ("t5", {"feed_forward_proj": "odd-relu"}, NotImplementedError, "odd-relu"),
    ],
)
def test_a_configuration_that_cannot_be_honoured_raises(family, options, error, message):
    with pytest.raises(error, match=message):
        from_config({"model_type": family, **tiny.SMALL[family], **options})


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize(
    ("shape", "mask", "message"),
    [
        ((1, 65), None, "at most 64 tokens"),
        ((5,), None, r"input_ids\[None\]"),
        ((1, 5), (5,), "attention_mask"),
    ],
)
def test_input_of_the_wrong_length_or_shape_raises(family, shape, mask, message):
    model = from_config({"model_type": family, **tiny.SMALL[family]})
    params = jax.eval_shape(model.init, jax.random.key(0))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(model.apply, params, np.ones(shape, int), attention_mask=mask and np.ones(mask))


def test_a_source_that_is_no_model_folder_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(ValueError, match=r"config\.json.*not valid JSON"):
        from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"hidden_size": 16}')
    with pytest.raises(ValueError, match=r'no model_type.*config=\{"model_type"'):
        from_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="Pass its folder"):
        from_pretrained(tmp_path / "config.json")
    with pytest.raises(TypeError, match=r"self\.config = config"):
        save_pretrained(tmp_path, fn.Identity(), {})


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_dropout_runs_only_while_training(family):
    model = from_config({"model_type": family, **tiny.SMALL[family], "vocab_size": 9})
    params, ids = jax.eval_shape(model.init, jax.random.key(0)), np.ones((1, 4), int)

    def draws(train):
        program = jax.make_jaxpr(lambda p: model.apply(p, ids, train=train, rng=jax.random.key(0)))(params)
        return "random_fold_in" in str(program)

    assert draws(True) and not draws(False)
