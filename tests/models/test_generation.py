"""`generate` against transformers' greedy tokens, its beams and its sampling filters."""

import itertools
import json

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.models import generate
from funcnn.models.sampling import truncated
from tests.models import tiny
from tests.models.tiny import torch, transformers

PROMPTS = [[5, 9, 30, 41, 7, 7, 60], [11, 4], [8, 50, 21, 33]]
IDS = np.array([[0] * (7 - len(row)) + row for row in PROMPTS])
MASK = (IDS != 0).astype(int)
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 50.0}
ALTERNATING = {
    "use_sliding_window": True,
    "sliding_window": 4,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}


def expected(reference, count=14, **options):
    inputs = {"input_ids": torch.tensor(IDS), "attention_mask": torch.tensor(MASK)}
    return reference.generate(**inputs, max_new_tokens=count, do_sample=False, **options).numpy()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """PyTorch's threads would spend longer waiting for each other than on these tiny steps."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.pair("LlamaForCausalLM", tmp_path_factory.mktemp("llama"), pad_token_id=0)


@pytest.mark.parametrize(
    ("architecture", "options", "how"),
    [
        ("GPT2LMHeadModel", {"n_positions": 21, "tie_word_embeddings": False}, ""),
        ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_layer": 1}, "mesh"),
        ("LlamaForCausalLM", {"rope_parameters": DYNAMIC, "max_position_embeddings": 10}, ""),
        ("MistralForCausalLM", {"sliding_window": 5}, ""),
        ("Qwen2ForCausalLM", ALTERNATING, "mesh scan beams"),
        ("T5ForConditionalGeneration", {}, ""),
        ("T5ForConditionalGeneration", {"num_layers": 1}, "mesh beams"),
    ],
)
def test_the_tokens_of_a_padded_batch_equal_transformers(architecture, options, how, tmp_path):
    reference = tiny.make(architecture, tmp_path, pad_token_id=0, **options)
    plan = tiny.plan(data=2, model=2) if "mesh" in how else None
    model, params, _ = fn.models.from_pretrained(tmp_path, sharding=plan, scan="scan" in how)
    # A random model repeats one token, which would hide a wrong cache.
    options = {"repetition_penalty": 3.0}
    if "beams" in how:
        options |= {"num_beams": 3, "num_return_sequences": 2, "pad_token_id": 3}
    want = expected(reference, **options)
    assert len(np.unique(want[:, -10:])) > 5
    np.testing.assert_array_equal(generate(model, params, IDS, 14, attention_mask=MASK, **options), want)


@pytest.mark.parametrize("scan", [False, True])
def test_a_windows_cache_holds_only_the_window(scan):
    config = {**tiny.SMALL["qwen2"], **ALTERNATING, "model_type": "qwen2", "vocab_size": 67}
    model = fn.models.from_config(config, scan=scan)
    params = jax.eval_shape(model.init, jax.random.key(0))
    _, cache = jax.eval_shape(lambda p: model.apply(p, IDS, MASK, 50, method="prefill"), params)
    held = sum(leaf.size for leaf in jax.tree.leaves(cache) if leaf.dtype == np.float32)
    assert held == (4 + 50 + 4) * len(IDS) * 2 * 16  # keys and values, 16 wide


@pytest.mark.parametrize("first", [2, 3, 7])
def test_a_cache_with_a_window_keeps_the_last_tokens(first):
    tokens = np.arange(1.0, 10.0).reshape(1, 1, -1, 1)

    @jax.jit
    def filled():
        caches = [fn.models.KVCache(9, window=3).append(tokens[:, :, :first], tokens[:, :, :first])]
        for token in np.split(tokens, 9, axis=2)[first:]:
            caches.append(caches[-1].append(token, token))
        return caches

    for count, cache in enumerate(jax.device_get(filled()), first):
        assert sorted(cache.keys.ravel()[cache.mask.ravel()]) == tokens.ravel()[:count][-3:].tolist()
        assert cache.counts.tolist() == [count]


def test_beams_equal_transformers_under_each_option(llama):
    reference, model, params = llama
    common = np.argsort(-np.bincount(expected(reference, num_beams=3)[:, 7:].ravel()))[:10].tolist()
    rng, seen = np.random.default_rng(0), set()
    for early_stopping, length_penalty in itertools.product([False, True, "never"], [-1.0, 0.0, 1.0, 2.5]):
        options = {
            "num_beams": 3,
            "num_return_sequences": int(rng.integers(1, 4)),
            "early_stopping": early_stopping,
            "length_penalty": length_penalty,
            "eos_token_id": rng.permutation(common)[:6].tolist(),
            "pad_token_id": 3,
            "min_new_tokens": int(rng.integers(1, 4)),
            "forced_eos_token_id": common[0] if rng.integers(2) else None,
            "no_repeat_ngram_size": 3,
        }
        want = expected(reference, **options)
        got = generate(model, params, IDS, 14, attention_mask=MASK, **options)
        np.testing.assert_array_equal(got, want, str(options))
        seen.add(want.shape[1])
    assert len(seen) > 3
    stored = configured(model, **options, renormalize_logits=True)
    np.testing.assert_array_equal(
        generate(stored, params, IDS, 14, attention_mask=MASK),
        expected(reference, **options, renormalize_logits=True),
    )


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7, "num_return_sequences": 3}, {"num_beams": 3, "num_return_sequences": 3}]
)
def test_log_probabilities_are_the_models_own_and_zero_after_the_end(llama, options):
    reference, model, params = llama
    options = {**options, "eos_token_id": expected(reference)[:, 9].tolist(), "rng": jax.random.key(0)}
    tokens, got = generate(model, params, PROMPTS, 14, return_log_probs=True, **options)
    np.testing.assert_array_equal(tokens[:, :7], np.repeat(IDS, 3, axis=0))
    assert len(np.unique(tokens, axis=0)) > 3
    mask = torch.tensor(np.pad(np.repeat(MASK, 3, axis=0), ((0, 0), (0, got.shape[1])), constant_values=1))
    logits = reference(torch.tensor(tokens).long(), attention_mask=mask).logits.detach()
    want = np.take_along_axis(logits.log_softmax(-1).numpy()[:, 6:-1], tokens[:, 7:, None], 2)[..., 0]
    ends = np.isin(tokens[:, 7:], options["eos_token_id"])
    over = ends.cumsum(1) > ends
    assert over.any()
    np.testing.assert_allclose(got, np.where(over, 0, want), atol=1e-4)


def test_padding_on_either_side_or_none_gives_the_same_continuation(llama):
    reference, model, params = llama
    want = expected(reference)
    np.testing.assert_array_equal(generate(model, params, PROMPTS, 14), want)
    right = np.array([row + [-1] * (7 - len(row)) for row in PROMPTS])
    got = generate(model, params, right, 14, attention_mask=right >= 0)
    np.testing.assert_array_equal(got, np.concatenate([right, want[:, 7:]], axis=1))


def test_rows_end_at_their_end_tokens_and_stream_as_they_go(llama):
    reference, model, params = llama
    ends = expected(reference)[[0, 1, 2], [9, 11, 13]].tolist()
    want, steps = expected(reference, eos_token_id=ends, pad_token_id=3), []
    got = generate(
        model, params, IDS, 14, attention_mask=MASK, eos_token_id=ends, pad_token_id=3, stream=steps.append
    )
    assert want.shape[1] <= 14
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.stack(steps, axis=1), want[:, 7:])


def configured(model, **options):
    """The model, as if its folder had these options in its generation file."""
    files = {"generation_config.json": json.dumps(options).encode()}
    return model.with_(config=model.config.with_files(files))


def test_greedy_tokens_obey_the_generation_configuration(llama):
    reference, model, params = llama
    plain = expected(reference)
    early, word = int(plain[0, 9]), plain[1, 8:10].tolist()
    for options in [
        {"eos_token_id": [early], "pad_token_id": 3, "repetition_penalty": 2.0, "max_new_tokens": 14},
        {"do_sample": True, "top_k": 3, "max_new_tokens": 5, "max_length": 30},
        {"max_length": 11, "forced_eos_token_id": 4},
        {"eos_token_id": early, "min_new_tokens": 5, "max_new_tokens": 14},
        {"eos_token_id": early, "min_length": 10, "max_new_tokens": 14},
        {"no_repeat_ngram_size": 1, "max_new_tokens": 30},
        {"no_repeat_ngram_size": 2, "max_new_tokens": 30},
        {"bad_words_ids": [word, [early]], "max_new_tokens": 14},
        {"suppress_tokens": [early], "begin_suppress_tokens": plain[:, 7].tolist(), "max_new_tokens": 14},
    ]:
        options = {"pad_token_id": 0, "eos_token_id": 1, **options}
        greedy = transformers.GenerationConfig(**options)
        inputs = torch.tensor(IDS[:1] if "no_repeat_ngram_size" in options else IDS)
        want = reference.generate(inputs, greedy, attention_mask=inputs != 0, do_sample=False)
        got = generate(configured(model, **options), params, inputs, attention_mask=inputs != 0)
        np.testing.assert_array_equal(got, want, str(options))
        assert not np.array_equal(got, plain)
        if not options.keys() & {"max_length", "min_length"}:
            got = generate(model, params, inputs, attention_mask=inputs != 0, **options)
            np.testing.assert_array_equal(got, want, str(options))


def test_an_encoder_decoder_starts_as_the_generation_configuration_says(tmp_path):
    reference, model, params = tiny.pair("T5ForConditionalGeneration", tmp_path, num_layers=1)
    for options in [{"decoder_start_token_id": 9}, {"decoder_start_token_id": 9, "forced_bos_token_id": 8}]:
        got = generate(configured(model, pad_token_id=0, max_length=6, **options), params, IDS)
        np.testing.assert_array_equal(got, expected(reference, 5, **options))


@pytest.mark.parametrize(
    "option", [{"suppress_tokens": ["2"]}, {"bad_words_ids": [2]}, {"eos_token_id": [1.5]}]
)
def test_lists_of_tokens_that_hold_something_else_raise(llama, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} in generation_config.json to hold"):
        generate(configured(llama[1], **option), llama[2], PROMPTS)


def test_the_checkpoints_length_stops_at_the_models(llama):
    _, model, params = llama
    assert generate(configured(model, max_new_tokens=500), params, [[5] * 60]).shape == (1, 64)
    with pytest.raises(ValueError, match=r"max_length of 5\. Pass max_new_tokens"):
        generate(configured(model, max_length=5), params, PROMPTS)


@pytest.mark.parametrize(
    ("pad", "ids", "mask"),
    [
        (0, IDS, MASK),
        (0, [[5, 9, 0, 0], [0, 4, 0, 8]], [[1, 1, 0, 0], [0, 1, 0, 1]]),
        (1, [[1, 1, 5, 1], [4, 1, 6, 7]], [[0, 0, 1, 1], [1, 1, 1, 1]]),
        (1, [[1, 1, 5], [1, 4, 6]], [[0, 1, 1], [1, 1, 1]]),
    ],
    ids=["left", "anywhere", "the end token", "the start token"],
)
def test_the_mask_is_inferred_from_the_padding_token(llama, pad, ids, mask):
    _, model, params = llama
    want = generate(model, params, ids, 14, attention_mask=mask, pad_token_id=pad)
    np.testing.assert_array_equal(generate(model, params, ids, 14, pad_token_id=pad), want)
    as_text = generate(model, params, ids, 14, attention_mask=np.ones_like(mask), pad_token_id=pad)
    assert not np.array_equal(as_text, want)


@pytest.mark.parametrize("has_file", [True, False], ids=["generation_config.json", "config.json alone"])
def test_overridden_generation_options_apply_and_survive_an_export(llama, has_file, tmp_path):
    reference = llama[0]
    reference.save_pretrained(tmp_path / "in")
    if not has_file:
        (tmp_path / "in" / "generation_config.json").unlink()
    options = {"repetition_penalty": 2.0, "eos_token_id": int(expected(reference)[0, 7])}
    want = expected(reference, **options)
    assert not np.array_equal(want, expected(reference))
    loaded = fn.models.from_pretrained(tmp_path / "in", config=options)
    fn.models.save_pretrained(tmp_path / "out", *loaded)
    for model, params, _ in (loaded, fn.models.from_pretrained(tmp_path / "out")):
        np.testing.assert_array_equal(generate(model, params, IDS, 14, attention_mask=MASK), want)
    np.testing.assert_array_equal(expected(tiny.reopen(tmp_path / "out", "LlamaForCausalLM")), want)


@pytest.mark.parametrize("option", [{"stop_strings": ["."]}, {"num_beam_groups": 2}, {"typical_p": 0.5}])
def test_options_that_generate_lacks_raise_until_they_are_overridden(llama, option, tmp_path):
    llama[0].save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, **option}))
    (name,) = option
    with pytest.raises(NotImplementedError, match=f"sets {name}.*config={{'{name}': None}}"):
        generate(*fn.models.from_pretrained(tmp_path)[:2], PROMPTS, 0, rng=jax.random.key(0))
    model, params, _ = fn.models.from_pretrained(tmp_path, config={name: None})
    assert generate(model, params, PROMPTS, 0, rng=jax.random.key(0)).shape == IDS.shape


@pytest.mark.parametrize(("top_k", "top_p"), [(5, None), (None, 0.6), (20, 0.9), (None, 1e-6), (500, 0.999)])
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(top_k, top_p):
    logits = 3 * np.random.default_rng(0).standard_normal((16, 300), np.float32)
    want = torch.tensor(logits)
    want = transformers.TopKLogitsWarper(top_k)(None, want) if top_k else want
    want = transformers.TopPLogitsWarper(top_p)(None, want) if top_p else want
    np.testing.assert_array_equal(jax.jit(truncated, static_argnums=1)(logits, top_k, top_p), want)


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([5, 6], {}, ValueError, r"shape \(batch, length\).*pass \[ids\]"),
        ([[]], {}, ValueError, "at least one token"),
        ([[5], []], {}, ValueError, "row 1 is empty"),
        ([["Hello"]], {}, TypeError, "tokenizer"),
        ([[5], [6], [67]], {}, IndexError, "67"),
        ([[5, 6]], {"attention_mask": [1, 1]}, ValueError, "attention_mask"),
        ([[5] * 60], {}, ValueError, "60 tokens and 14 new ones are longer than the 64"),
        ([[1, 1, 5]], {"pad_token_id": 1}, ValueError, "Pass an attention_mask"),
        ([[5]], {"temperature": 1.0}, ValueError, "Pass rng="),
        ([[5]], {"temperature": -1.0}, ValueError, "temperature"),
        ([[5]], {"top_k": -1}, ValueError, "top_k"),
        ([[5]], {"top_p": 1.5}, ValueError, "top_p"),
        ([[5]], {"do_sample": False, "top_p": 0.5}, ValueError, "top_p is for sampling"),
        ([[5]], {"num_beams": 0}, ValueError, "num_beams to be 1 or more"),
        ([[5]], {"num_beams": 2, "early_stopping": "soon"}, ValueError, "early_stopping"),
        ([[5]], {"length_penalty": 2}, ValueError, "length_penalty is for a beam search"),
        ([[5]], {"num_return_sequences": 2}, ValueError, "needs at least as many beams"),
        ([[5]], {"bad_words_ids": [5]}, ValueError, "lists of token ids"),
        ([[5]], {"forced_eos_token_id": 67}, IndexError, "forced_eos_token_id"),
    ],
)
def test_bad_arguments_raise(llama, ids, options, error, message):
    with pytest.raises(error, match=message):
        generate(*llama[1:], ids, 14, **options)
