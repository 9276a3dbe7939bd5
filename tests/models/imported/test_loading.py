"""`from_pretrained`, `from_config` and `save_pretrained` for models that transformers builds."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import funcnn as fn
from funcnn.core.node import walk
from funcnn.core.paths import tree_name
from funcnn.models import from_config, from_pretrained, save_pretrained
from tests.models.imported.samples import assert_same, inputs_for, make
from tests.models.tiny import assert_near, plan, reopen, torch, transformers

VIT = "ViTForImageClassification"


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def configure(folder, **options):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def assert_same_weights(reference, model, params, state):
    got, want = fn.checkpoint.state_dict(model, params, state), reference.state_dict()
    assert got.keys() == want.keys()
    for key, value in want.items():
        np.testing.assert_array_equal(got[key], value, key)


@pytest.mark.parametrize(
    "architecture",
    [
        VIT,  # renamed keys
        "OlmoeForCausalLM",  # fused experts
        "BartForConditionalGeneration",  # ties, and a buffer
        "Wav2Vec2ForCTC",  # weight norm
        "BertForNextSentencePrediction",  # a head that our family lacks
    ],
)
def test_a_model_loads_gives_one_array_and_goes_back_as_transformers_wrote_it(architecture, tmp_path):
    reference = make(architecture, tmp_path / "in")
    model, params, state = from_pretrained(tmp_path / "in")
    assert_same(reference, model, params, state)
    result = jax.eval_shape(model.apply, params, state=state, **inputs_for(reference))
    assert isinstance(result, jax.ShapeDtypeStruct)

    save_pretrained(tmp_path / "out", model, params, state)
    assert_same_weights(reopen(tmp_path / "out", architecture), model, params, state)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert before.keys() == after.keys()


def test_several_results_keep_their_names(tmp_path):
    inputs = inputs_for(make(VIT, tmp_path))
    model, params, _ = from_pretrained(tmp_path)
    assert list(jax.eval_shape(model.apply, params, **inputs, labels=np.array([0, 1]))) == ["loss", "logits"]


def test_old_names_for_norms_and_weight_norm_load(tmp_path):
    reference = make("Wav2Vec2Model", tmp_path)
    names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}

    def old(key):
        return next((key.replace(new, name) for new, name in names.items() if new in key), key)

    rewrite(tmp_path, lambda tensors: {f"wav2vec2.{old(key)}": value for key, value in tensors.items()})
    assert_same_weights(reference, *from_pretrained(tmp_path))

    reference = make("RobertaModel", tmp_path)
    stale = {"embeddings.position_ids": np.arange(3)}
    rewrite(tmp_path, lambda old: {k.replace("Norm.weight", "Norm.gamma"): v for k, v in old.items()} | stale)
    assert_same_weights(reference, *from_pretrained(tmp_path))


def test_a_body_saved_beside_the_configuration_of_a_head_loads_as_the_body(tmp_path):
    reference = make("RobertaModel", tmp_path)
    configure(tmp_path, architectures=["RobertaForMaskedLM"])
    assert_same_weights(reference, *from_pretrained(tmp_path))


def test_a_head_can_be_taken_off_and_a_missing_pooler_is_reported(tmp_path):
    reference = make("RobertaForMaskedLM", tmp_path)
    with pytest.warns(UserWarning, match="pooler.dense.weight.*start untrained"):
        _, params, _ = from_pretrained(tmp_path, architecture="RobertaModel")
    table = reference.roberta.embeddings.word_embeddings.weight.detach()
    np.testing.assert_array_equal(params["embeddings"]["word_embeddings"]["weight"], table)


@pytest.mark.parametrize("source", ["ViTModel", VIT])
def test_a_new_head_has_the_originals_distribution_and_follows_the_key(source, tmp_path, capfd):
    make(source, tmp_path, initializer_range=0.5)
    before = torch.get_rng_state()
    model, params, _ = from_pretrained(tmp_path, num_labels=200)
    assert model.torch_class.__name__ == VIT and model.config.num_labels == 200
    head = params["classifier"]
    assert head["weight"].shape == (200, 16) and abs(head["weight"].std() - 0.5) < 0.03
    assert not head["bias"].any() and torch.equal(before, torch.get_rng_state())

    sharding = fn.sharding.Plan(fn.sharding.mesh(data=2), rules={"classifier.weight": jax.P("data")})
    again = from_pretrained(tmp_path, num_labels=200, sharding=sharding)[1]["classifier"]
    other = from_pretrained(tmp_path, num_labels=200, rng=jax.random.key(1))[1]["classifier"]
    np.testing.assert_array_equal(again["weight"], head["weight"])
    assert again["weight"].addressable_shards[0].data.shape == (100, 16)
    assert "SPMD" not in capfd.readouterr().err
    assert not np.allclose(other["weight"], head["weight"])


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("Wav2Vec2Model", {"hidden_size": 64}), ("MambaModel", {"hidden_size": 64})],
)
def test_from_config_draws_the_originals_initial_values(architecture, options):
    reference = make(architecture, noise=0, **options)
    model = from_config(reference.config.to_diff_dict())
    drawn = fn.checkpoint.state_dict(model, model.init(jax.random.key(0)), model.init_state())
    for key, want in reference.state_dict().items():
        error = 5 * float(want.std()) * (2 / want.numel()) ** 0.5 + 1e-6
        assert abs(drawn[key].mean() - float(want.mean())) <= error, key
        assert abs(drawn[key].std(ddof=1) - float(want.std())) <= error, key


@pytest.mark.parametrize("options", [{}, {"num_labels": 3}])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != "vit.layernorm.bias"}, "vit.layernorm.bias"),
        (lambda t: t | {"vit.encoder.layer.1.output.dense.bias": np.ones(2)}, "layer.1.output"),
        (lambda t: t | {"vit.layernorm.bias": np.ones(2, np.float32)}, "vit.layernorm.bias"),
        (lambda t: {f"other.{k}": v for k, v in t.items()}, "vit.embeddings"),
    ],
)
def test_a_missing_unexpected_or_misshapen_weight_raises(change, message, options, tmp_path):
    make(VIT, tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, **options)


def test_a_missing_head_or_expert_raises_unless_it_is_ignored(tmp_path):
    make(VIT, tmp_path)
    rewrite(tmp_path, lambda t: {k: v for k, v in t.items() if "classifier" not in k})
    with pytest.raises(ValueError, match=r"classifier\.weight"):
        from_pretrained(tmp_path)
    assert "classifier" in from_pretrained(tmp_path, ignore="classifier.*")[1]

    make("OlmoeModel", tmp_path)
    rewrite(tmp_path, lambda t: {k: v for k, v in t.items() if "experts.2.gate_proj" not in k})
    with pytest.raises(ValueError, match="gate_up_proj"):
        from_pretrained(tmp_path)


def test_the_dtype_is_float32_unless_one_is_asked_for(tmp_path):
    reference = make("OlmoeForCausalLM").bfloat16()
    reference.save_pretrained(tmp_path)
    assert {leaf.dtype for leaf in jax.tree.leaves(from_pretrained(tmp_path)[1])} == {jnp.dtype("float32")}
    model, params, state = from_pretrained(tmp_path, dtype=jnp.bfloat16)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {jnp.dtype("bfloat16")}
    assert_same(reference.float(), model, params, state, tolerance=3e-2)
    save_pretrained(tmp_path, model, params, state)
    assert reopen(tmp_path, "OlmoeForCausalLM").dtype == torch.bfloat16


def test_overrides_reach_the_model_and_its_export(tmp_path):
    make("GraniteForCausalLM", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    changes = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "hidden_act": "relu", "top_k": 7}
    model, params, state = from_pretrained(tmp_path, config=changes)
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    assert_same(make("GraniteForCausalLM", rope_parameters=rope, hidden_act="relu"), model, params, state)
    save_pretrained(tmp_path / "out", model, params, state)
    again = reopen(tmp_path / "out", "GraniteForCausalLM")
    assert (again.config.rope_parameters, again.generation_config.top_k) == (rope, 7)


def test_a_configuration_changes_by_either_name_of_an_option(tmp_path):
    make("BartModel", tmp_path)
    config = from_pretrained(tmp_path)[0].config
    assert config.hidden_size == config.d_model == 16
    for name in ("hidden_size", "d_model"):
        assert from_config(config.with_(**{name: 32})).shared.weight.shape[1] == 32


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"config": {"hidden_dropout_prb": 0.1}}, ValueError, "not read. Did you mean 'hidden_dropout_prob'"),
        ({"config": {"sliding_window": 4}}, ValueError, "sliding_window, which"),
        ({"config": {"top_k": 4}}, ValueError, "top_k, which"),
        ({"config": {"dtype": "float16"}}, ValueError, "Pass dtype="),
        ({"config": {"attn_implementation": "someone/kernel"}}, ValueError, "attn_implementation, which"),
        ({"config": {"auto_map": {"AutoModel": "own.Model"}}}, NotImplementedError, "never run"),
        ({"config": {"quantization_config": {"bits": 4}}}, NotImplementedError, "quantization_config"),
        ({"architecture": "RobertaModel"}, ValueError, "Pass one of ViTModel"),
        ({"architecture": "pipeline"}, ValueError, "unknown architecture"),
        ({"architecture": "ViTModel", "num_labels": 3}, ValueError, f"classifier such as {VIT}"),
        ({"scan": True}, NotImplementedError, f"this {VIT} is not one"),
        ({"num_labels": 0}, ValueError, "1 or more"),
    ],
)
def test_an_option_that_cannot_be_honoured_raises(options, error, message, tmp_path):
    make(VIT, tmp_path)
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path, **options)


def test_no_code_that_the_folder_holds_or_names_is_run(tmp_path):
    reference = make(VIT, tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    configure(tmp_path, auto_map={"AutoModel": "own.Model"}, attn_implementation="paged|flash_attention_2")
    assert_same(reference, *from_pretrained(tmp_path, config={"auto_map": None}))


@pytest.mark.parametrize(
    ("config", "package"), [({"model_type": "vit"}, "transformers"), ({"architecture": "seresnet50"}, "timm")]
)
def test_an_absent_library_is_named(config, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"`{package}` extra"):
        from_config(config)


def test_the_module_is_built_without_its_weights():
    model = from_config({"model_type": "granite", "num_hidden_layers": 3, "hidden_size": 2**14})
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) > 4e9


@pytest.mark.parametrize("architecture", ["GraniteForCausalLM", "OlmoeForCausalLM"])
def test_a_model_axis_follows_the_models_own_plan(architecture, tmp_path):
    reference = make(architecture, tmp_path, tie_word_embeddings=architecture.startswith("Granite"))
    model, params, state = from_pretrained(tmp_path, sharding=plan(data=2, model=2))
    parts = jax.tree.map(lambda leaf: leaf.addressable_shards[0].data.shape, params["model"])
    block = parts["layers"]["0"]
    assert (block["self_attn"]["q_proj"]["weight"], block["self_attn"]["o_proj"]["weight"]) == (
        (8, 16),
        (16, 8),
    )
    assert parts["embed_tokens"]["weight"] == (64, 16)
    assert "experts" not in block["mlp"] or block["mlp"]["experts"]["down_proj"] == (2, 16, 24)
    assert_same(reference, model, params, state)
    save_pretrained(tmp_path / "out", model, params, state)
    assert_same_weights(reference, *from_pretrained(tmp_path / "out"))


def test_remat_keeps_the_gradients_and_the_export(tmp_path):
    reference = make("GraniteForCausalLM", tmp_path)
    ids = inputs_for(reference)["input_ids"]
    model, params, state = from_pretrained(tmp_path, remat=True, sharding=plan(model=2))
    assert isinstance(model.model.layers[0], fn.Remat)
    got = jax.jit(jax.grad(lambda params: model.apply(params, ids, labels=ids, state=state).loss))(params)
    reference(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    for key, value in fn.checkpoint.state_dict(model, got, state).items():
        assert_near(value, reference.get_parameter(key).grad)
    save_pretrained(tmp_path / "out", model, params, state)
    assert_same_weights(reference, *from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize(
    ("config", "blocks"),
    [
        (
            {"model_type": "bart", "encoder_layers": 1, "decoder_layers": 1},
            "encoder.layers.0 decoder.layers.0",
        ),
        # transformers has no checkpointing for this one.
        ({"model_type": "mpnet", "num_hidden_layers": 2}, "encoder.layer.0 encoder.layer.1"),
    ],
)
def test_remat_finds_the_blocks(config, blocks):
    model = from_config(config, remat=True)
    assert [tree_name(path) for path, layer in walk(model) if isinstance(layer, fn.Remat)] == blocks.split()


def test_a_model_without_a_plan_warns_of_the_idle_axis(tmp_path):
    make("Wav2Vec2Model", tmp_path)
    with pytest.warns(UserWarning, match="nothing is split.*Wav2Vec2Model has no tensor-parallel plan"):
        from_pretrained(tmp_path, sharding=plan(model=2))


def test_a_changed_model_is_not_exported_and_a_rewritten_one_is(tmp_path):
    reference = make(VIT, tmp_path / "in")
    model, params, _ = from_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match="would build another model"):
        save_pretrained(tmp_path / "out", fn.replace(model, lambda _: fn.ReLU(), "*.activation_fn"), params)
    rewritten = fn.autocast(fn.freeze(fn.replace(model, fn.Remat, "vit.layers.0"), "vit.*"), jnp.bfloat16)
    save_pretrained(tmp_path / "out", rewritten, params)
    assert_same_weights(reference, *from_pretrained(tmp_path / "out"))


def adapted_model(model, params, where):
    model = fn.lora(model, where, rank=2)
    params = model.init(jax.random.key(0), reuse=params)
    moved = lambda path, leaf: leaf + 0.1 * jnp.arange(2) if "lora_B" in str(path) else leaf  # noqa: E731
    return model, jax.tree.map_with_path(moved, params)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [(VIT, {"num_labels": 3}), ("GraniteForCausalLM", {}), ("WhisperForConditionalGeneration", {})],
)
def test_an_adapter_is_the_same_model_here_in_peft_and_merged(architecture, options, tmp_path):
    peft = pytest.importorskip("peft")
    inputs = inputs_for(make(architecture, tmp_path / "base"))
    base, base_params, state = from_pretrained(tmp_path / "base", **options)
    model, params = adapted_model(base, base_params, "*.v_proj")
    fn.models.save_adapter(tmp_path / "adapter", model, params, state)
    kind = getattr(transformers, architecture)
    theirs = kind.from_pretrained(tmp_path / "base", ignore_mismatched_sizes=True, **options)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter").eval()
    theirs.save_pretrained(tmp_path / "peft")
    assert_same(theirs, *fn.models.load_adapter(tmp_path / "peft", base, base_params, state), inputs)
    assert_same(theirs, model, params, state, inputs)
    save_pretrained(tmp_path / "merged", model, params, state)
    assert_same(reopen(tmp_path / "merged", architecture), model, params, state, inputs)


def test_an_adapter_loads_beside_its_base_and_under_older_layer_names(tmp_path):
    make(VIT, tmp_path)
    model, params = adapted_model(*from_pretrained(tmp_path)[:2], "*.q_proj")
    fn.models.save_adapter(tmp_path, model, params)
    path = tmp_path / "adapter_model.safetensors"
    old = "encoder.layer.0.attention.attention.query"
    save_file({k.replace("layers.0.attention.q_proj", old): v for k, v in load_file(path).items()}, path)
    assert all(old in key for key in load_file(path))
    jax.tree.map(np.testing.assert_array_equal, from_pretrained(tmp_path)[1], params)


def test_an_adapter_on_a_tied_head_is_exported_untied(tmp_path):
    make("Olmo3ForCausalLM", tmp_path / "base", tie_word_embeddings=True)
    model, params, state = from_pretrained(tmp_path / "base")
    model, params = adapted_model(model, params, "lm_head")
    save_pretrained(tmp_path / "out", model, params, state)
    assert_same(reopen(tmp_path / "out", "Olmo3ForCausalLM"), model, params, state)
