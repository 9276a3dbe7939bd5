"""Each family against transformers, on small random configurations."""

import json

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.models.t5 import distance_buckets
from tests.models import tiny
from tests.models.tiny import torch, transformers

MAIN = [
    ("GPT2LMHeadModel", {}),
    ("LlamaForCausalLM", {"tie_word_embeddings": True, "pad_token_id": 0}),
    ("Qwen2ForCausalLM", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    (
        "T5ForConditionalGeneration",
        {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
    ),
    ("BertForMaskedLM", {}),
]
VARIANTS = [
    ("GPT2Model", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 20, "activation_function": "relu"}),
    ("GPT2LMHeadModel", {"scale_attn_weights": False, "tie_word_embeddings": False, "n_layer": 1}),
    ("GPT2ForSequenceClassification", {"pad_token_id": 0, "num_labels": 3, "n_layer": 1}),
    ("LlamaModel", {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "num_key_value_heads": 1}),
    ("LlamaForSequenceClassification", {"pad_token_id": 0, "num_hidden_layers": 1}),
    ("MistralForCausalLM", {"sliding_window": 4}),
    ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}),
    ("T5Model", {"feed_forward_proj": "gated-silu", "num_layers": 1}),
    ("T5EncoderModel", {"num_layers": 1}),
    ("T5ForSequenceClassification", {"num_labels": 3, "num_layers": 1}),
    ("BertModel", {"hidden_act": "gelu_new", "num_hidden_layers": 1}),
    ("BertForMaskedLM", {"tie_word_embeddings": False, "num_hidden_layers": 1}),
    ("BertForPreTraining", {"num_hidden_layers": 1}),
    ("BertForSequenceClassification", {"num_labels": 3, "num_hidden_layers": 1}),
    ("BertForTokenClassification", {"num_labels": 5, "num_hidden_layers": 1}),
    ("BertForQuestionAnswering", {"num_hidden_layers": 1}),
]


def names(rows):
    return [name for name, _ in rows]


@pytest.mark.parametrize(("architecture", "options"), MAIN + VARIANTS, ids=names(MAIN + VARIANTS))
def test_outputs_and_keys_match_and_transformers_reopens_the_export(architecture, options, tmp_path):
    reference, model, params = tiny.pair(architecture, tmp_path / "in", **options)
    assert list(fn.checkpoint.state_dict(model, params)) == list(reference.state_dict())
    tiny.assert_same_outputs(reference, model, params)

    fn.models.save_pretrained(tmp_path / "out", model, params)
    inputs = tiny.batch(reference)
    again = tiny.torch_outputs(tiny.reopen(tmp_path / "out", architecture), inputs)
    assert all(map(torch.equal, again, tiny.torch_outputs(reference, inputs)))


@pytest.mark.parametrize("meshed", [False, True], ids=["one device", "2x2"])
@pytest.mark.parametrize(("architecture", "options"), MAIN, ids=names(MAIN))
def test_logits_and_gradients_match(architecture, options, meshed, tmp_path):
    reference = tiny.make(architecture, tmp_path, **options)
    plan = tiny.plan(data=2, model=2) if meshed else None
    model, params, _ = fn.models.from_pretrained(tmp_path, sharding=plan)
    inputs = tiny.batch(reference)
    (want,) = tiny.torch_outputs(reference, inputs)
    cotangent = np.random.default_rng(1).standard_normal(want.shape, np.float32)
    want.backward(torch.tensor(cotangent))

    @jax.jit
    def run(params, inputs):
        logits, pull = jax.vjp(lambda params: model.apply(params, **inputs), params)
        return logits, pull(cotangent)[0]

    logits, grads = run(params, plan.shard_batch(inputs) if meshed else inputs)
    tiny.assert_near(logits, want)
    grads = fn.checkpoint.state_dict(model, grads)
    largest = max(float(parameter.grad.norm()) for parameter in reference.parameters())
    for name, parameter in reference.named_parameters():
        # A key's bias has no gradient in exact arithmetic, which leaves only rounding to compare.
        error = np.linalg.norm(np.asarray(grads[name]) - parameter.grad.numpy())
        assert error <= 1e-4 * float(parameter.grad.norm()) + 1e-6 * largest, name
    if meshed:
        local = sum(leaf.addressable_shards[0].data.size for leaf in jax.tree.leaves(params))
        assert local < 0.7 * sum(leaf.size for leaf in jax.tree.leaves(params))


ORIGINAL = {"original_max_position_embeddings": 8}
FACTORS = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 5.0, 9.0]}
ROPES = [
    ({"type": "linear", "factor": 4.0}, 64),
    ({"rope_type": "dynamic", "factor": 3.0}, 8),
    ({"rope_type": "dynamic", "factor": 3.0}, 64),
    ({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.2, "high_freq_factor": 1.0, **ORIGINAL}, 64),
    ({"rope_type": "yarn", "factor": 8.0, **ORIGINAL}, 64),
    ({"rope_type": "yarn", "factor": 4.0, "beta_fast": 2, "beta_slow": 0.1, "truncate": False}, 16),
    ({"rope_type": "yarn", "factor": 8.0, "mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL}, 64),
    ({"rope_type": "longrope", **FACTORS, **ORIGINAL}, 64),
    ({"rope_type": "longrope", **FACTORS, "original_max_position_embeddings": 32}, 64),
]


@pytest.mark.parametrize(("scaling", "length"), ROPES)
def test_rope_scaling_in_the_older_spelling_matches(scaling, length, tmp_path):
    tiny.make("LlamaModel", tmp_path, num_hidden_layers=1, max_position_embeddings=length)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps({**config, "rope_scaling": scaling, "rope_theta": 50}))
    model, params, _ = fn.models.from_pretrained(tmp_path)
    tiny.assert_same_outputs(tiny.reopen(tmp_path, "LlamaModel"), model, params)


@pytest.mark.parametrize("count", [4, 8, 16, 32, 64])
@pytest.mark.parametrize("farthest", [64, 100, 128, 256, 512])
def test_t5_puts_every_distance_in_transformers_bucket(count, farthest):
    bucket = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    want = bucket(-torch.arange(farthest + 1), False, count, farthest)
    np.testing.assert_array_equal(distance_buckets(count, farthest), want)


def test_t5_keeps_a_separate_head_that_the_configuration_calls_tied(tmp_path):
    reference = tiny.make("T5ForConditionalGeneration", num_layers=1, tie_word_embeddings=False)
    reference.lm_head.weight = torch.nn.Parameter(torch.randn_like(reference.lm_head.weight))
    reference.save_pretrained(tmp_path / "in")
    model, params, _ = fn.models.from_pretrained(tmp_path / "in")
    fn.models.save_pretrained(tmp_path / "out", model, params)
    for one in (reference, tiny.reopen(tmp_path / "out", "T5ForConditionalGeneration")):
        tiny.assert_same_outputs(one, model, params)


def test_t5_shifts_labels_as_transformers_does(tmp_path):
    reference, model, _ = tiny.pair("T5ForConditionalGeneration", tmp_path, decoder_start_token_id=5)
    labels = np.array([[4, 7, 1, -100, -100], [9, 8, 7, 6, 1]])
    want = reference.prepare_decoder_input_ids_from_labels(torch.tensor(labels))
    np.testing.assert_array_equal(model.shift_right(labels), want)


def test_bert_pools_as_transformers_does(tmp_path):
    reference, model, params = tiny.pair("BertModel", tmp_path, num_hidden_layers=1)
    want = reference(torch.tensor([[5, 6, 7]]))
    got = model.apply(params, want.last_hidden_state.detach().numpy(), method="pool")
    tiny.assert_near(got, want.pooler_output)


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "BertModel"])
def test_given_positions_are_used(architecture, tmp_path):
    reference, model, params = tiny.pair(architecture, tmp_path, num_hidden_layers=1)
    inputs = tiny.batch(reference)
    inputs["position_ids"] = inputs["attention_mask"].cumsum(1) * 2
    tiny.assert_same_outputs(reference, model, params, inputs)


@pytest.mark.parametrize("padded", [False, True], ids=["no mask", "mask"])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("GPT2LMHeadModel", {"n_positions": 8}),
        ("LlamaForCausalLM", {}),
        ("MistralModel", {"sliding_window": 3}),
        (
            "Qwen2Model",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 4},
        ),
    ],
    ids=["gpt2", "llama", "window", "dynamic rope"],
)
def test_each_packed_document_is_computed_as_if_alone(architecture, options, padded, tmp_path):
    _, model, params = tiny.pair(architecture, tmp_path, num_hidden_layers=1, **options)
    ids = np.random.default_rng(0).integers(3, tiny.VOCABULARY, (2, 12))
    rows = [[range(0, 4), range(4, 10), range(10, 12)], [range(0, 1), range(1, 5), range(5, 12)]]
    if padded:
        rows = [[range(2, 6), range(6, 12)], [range(0, 4), range(5, 11)]]
    positions, mask = np.ones_like(ids), np.zeros_like(ids)
    for row, documents in enumerate(rows):
        for places in documents:
            positions[row, places], mask[row, places] = range(len(places)), 1
    (got,) = tiny.outputs(
        model,
        params,
        {"input_ids": ids, "position_ids": positions, "attention_mask": mask if padded else None},
    )
    for row, documents in enumerate(rows):
        for places in documents:
            # transformers remembers a dynamic embedding's longest input.
            alone = tiny.torch_outputs(
                tiny.reopen(tmp_path, architecture), {"input_ids": ids[[row]][:, places]}
            )
            tiny.assert_near(np.asarray(got)[row, places], alone[0][0])


@pytest.mark.parametrize(("positions", "message"), [([[0, 1]], "shape"), ([[0, 1, 64]], "below 64")])
def test_positions_that_do_not_fit_raise(positions, message):
    model = fn.models.from_config({"model_type": "llama", **tiny.SMALL["llama"]})
    params = jax.eval_shape(model.init, jax.random.key(0))
    with pytest.raises(ValueError, match=f"position_ids .*{message}"):
        jax.eval_shape(
            lambda p: model.apply(p, np.ones((1, 3), int), position_ids=np.array(positions)), params
        )


@pytest.mark.parametrize(("kind", "gain"), [("relu", 300), ("gated-gelu", 40)])
def test_t5_computes_in_float16_though_its_layers_exceed_that_range(kind, gain, tmp_path):
    reference = tiny.make("T5ForConditionalGeneration", num_layers=1, feed_forward_proj=kind)
    for name, parameter in reference.named_parameters():
        parameter.data = (parameter * (gain if "DenseReluDense" in name else 1)).half().float()
    reference.save_pretrained(tmp_path)
    model, params, _ = fn.models.from_pretrained(tmp_path, dtype=np.float16)
    wide = jax.tree.map(lambda leaf: leaf.astype(np.float32), params)
    for one, values in [(model, params), (fn.autocast(model, np.float16), wide)]:
        assert jax.eval_shape(one.apply, values, **tiny.batch(reference)).dtype == np.float16
        tiny.assert_same_outputs(reference, one, values, tolerance=3e-3)
