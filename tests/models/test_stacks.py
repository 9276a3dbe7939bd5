"""`scan=`, `remat=` and `inputs_embeds`: the decoders stay the same models."""

from functools import partial

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.models import tiny
from tests.models.tiny import assert_near, torch

MIXED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1, "num_hidden_layers": 3}
DECODERS = [
    ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}),
    ("Qwen2ForCausalLM", MIXED),
]
CONFIG = {"model_type": "llama", "vocab_size": tiny.VOCABULARY, **tiny.SMALL["llama"]}


@pytest.mark.parametrize(("architecture", "options"), DECODERS)
def test_layers_that_differ_load_generate_and_export_under_a_scan(architecture, options, tmp_path):
    reference = tiny.make(architecture, tmp_path / "in", **options)
    model, params, _ = fn.models.from_pretrained(tmp_path / "in", scan=True, remat=True)
    tiny.assert_same_outputs(reference, model, params)

    ids, mask = (array[[0, 2], :7] for array in tiny.batch().values())
    want = reference.generate(
        torch.tensor(ids),
        attention_mask=torch.tensor(mask),
        max_new_tokens=6,
        eos_token_id=-1,
        pad_token_id=0,
    )
    got = fn.models.generate(model, params, ids, 6, attention_mask=mask, eos_token_id=())
    np.testing.assert_array_equal(got, want)

    fn.models.save_pretrained(tmp_path / "out", model, params)
    exported = tiny.reopen(tmp_path / "out", architecture).state_dict()
    assert all(torch.equal(exported[key], value) for key, value in reference.state_dict().items())


def test_an_export_notices_a_changed_window_under_a_scan(tmp_path):
    model = fn.models.from_config({**CONFIG, **MIXED, "model_type": "qwen2"}, scan=True)
    changed = fn.replace(model, lambda layer: layer.with_(window=(None, 3, 5)), "*.self_attn.attend")
    with pytest.raises(ValueError, match=r"layers\.2\.self_attn\.attend\.window is 5, not 3"):
        fn.models.save_pretrained(tmp_path, changed, jax.eval_shape(changed.init, jax.random.key(0)))


def test_a_scan_refuses_blocks_that_differ():
    def uneven(config):
        model = fn.models.from_config(config)
        return fn.replace(model, lambda _: fn.ReLU(), "model.layers.1.mlp.act_fn")

    with pytest.raises(NotImplementedError, match="block 1 differs"):
        fn.models.from_config(CONFIG, architecture=uneven, scan=True)


def test_a_scan_has_the_same_initial_values_and_dropout():
    config = {"model_type": "gpt2", "vocab_size": tiny.VOCABULARY, **tiny.SMALL["gpt2"]}
    key, ids = jax.random.key(0), tiny.batch()["input_ids"]
    plain, stacked = fn.models.from_config(config), fn.models.from_config(config, scan=True, remat=True)
    want, got = (
        jax.jit(lambda key, m=m: m.apply(m.init(key), ids, train=True, rng=key))(key)
        for m in (plain, stacked)
    )
    assert_near(got, want, 1e-5)


def test_a_policy_decides_what_is_computed_again():
    def products(remat):
        model = fn.models.from_config(CONFIG, scan=True, remat=remat)
        loss = jax.grad(lambda params: model.apply(params, np.ones((2, 8), int), method="loss"))
        lowered = jax.jit(loss).lower(jax.eval_shape(model.init, jax.random.key(0)))
        return lowered.cost_analysis()["flops"]

    assert products(jax.checkpoint_policies.dots_saveable) < 0.9 * products(True)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert", **tiny.SMALL["bert"]},
        {"model_type": "t5", **tiny.SMALL["t5"], "num_layers": 1},
        {"architecture": "resnet10t"},
    ],
    ids=["bert", "t5", "resnet"],
)
def test_the_other_families_compute_their_blocks_again(config):
    inputs = {"input_ids": np.ones((2, 8), int)}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if "d_model" in config else {}
    args, inputs = ((np.ones((1, 3, 32, 32), np.float32),), {}) if "architecture" in config else ((), inputs)

    def kept(model):
        def pullback(key):
            call = partial(model.apply, state=model.init_state(), **inputs)
            return jax.vjp(lambda params: call(params, *args), model.init(key))[1]

        return len(jax.tree.leaves(jax.eval_shape(pullback, jax.random.key(0))))

    plain, lean = (fn.models.from_config(config, remat=remat) for remat in (False, True))
    assert kept(lean) < kept(plain)


def test_fp8_gives_the_same_loss_and_tokens_under_a_scan(tmp_path):
    tiny.make("GPT2LMHeadModel", tmp_path)
    ids = tiny.batch()["input_ids"][:, :6]

    def outcome(**stack):
        model, params, _ = fn.models.from_pretrained(tmp_path, **stack)
        model = fn.fp8.convert_to_float8_training(model, recipe="delayed", weight_dtype=np.float16)
        params, state = model.init(jax.random.key(0), reuse=params), model.init_state()
        loss = jax.jit(partial(model.apply, method="loss"))(params, ids, state=state)
        return loss, fn.models.generate(model, params, ids, 4, eos_token_id=(), state=state)

    (got, got_tokens), (want, want_tokens) = outcome(scan=True, remat=True), outcome()
    assert_near(got, want)
    np.testing.assert_array_equal(got_tokens, want_tokens)


def test_an_adapter_moves_between_a_tensor_parallel_scan_and_the_plain_model(tmp_path):
    tiny.make("LlamaForCausalLM", tmp_path / "base")
    plan, key, inputs = tiny.plan(data=4, model=2), jax.random.key(0), tiny.batch()
    model, params, _ = fn.models.from_pretrained(tmp_path / "base", sharding=plan, scan=True, remat=True)
    model = fn.lora(model, ["*.q_proj", "*.down_proj"], rank=2)
    params = jax.tree.map_with_path(
        lambda path, leaf: (
            leaf + 0.1 * np.sin(np.arange(leaf.size)).reshape(leaf.shape) if "lora_B" in str(path) else leaf
        ),
        model.init(key, sharding=plan, reuse=params),
    )
    fn.models.save_adapter(tmp_path / "adapter", model, params)
    want = tiny.outputs(model, params, inputs)[0]
    for scan in (False, True):
        loaded, values, _ = fn.models.from_pretrained(tmp_path / "adapter", scan=scan)
        assert_near(tiny.outputs(loaded, values, inputs)[0], want)
    prompts = [[5, 6, 7], [8], [9, 10]]
    np.testing.assert_array_equal(
        *(fn.models.generate(*pair, prompts, 4) for pair in ((model, params), (loaded, values)))
    )


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForSequenceClassification"])
def test_embeddings_stand_in_for_ids(architecture, tmp_path):
    reference, model, params = tiny.pair(architecture, tmp_path, pad_token_id=0)
    ids = tiny.batch()["input_ids"]
    embeddings = np.asarray(model.apply(params, ids, method="embed"))
    assert_near(embeddings, reference.get_input_embeddings()(torch.tensor(ids)))
    tiny.assert_same_outputs(reference, model, params, {"inputs_embeds": embeddings + 0.1})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "got neither"),
        ({"input_ids": np.ones((1, 2), int), "inputs_embeds": np.ones((1, 2, 32))}, "got both"),
        ({"inputs_embeds": np.ones((1, 2, 31))}, r"\(batch, length, 32\)"),
        ({"inputs_embeds": np.ones((1, 65, 32))}, "at most 64 tokens"),
        ({"inputs_embeds": np.ones((1, 2, 32)), "method": "loss"}, "needs labels"),
        (
            {"input_ids": np.ones((1, 3), int), "labels": np.ones((1, 2), int), "method": "loss"},
            "shifts them",
        ),
    ],
)
def test_wrong_inputs_raise(inputs, message):
    model = fn.models.from_config(CONFIG)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda key: model.apply(model.init(key), **inputs), jax.random.key(0))


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        ("bert", {"scan": True}, NotImplementedError),
        ("llama", {"scan": 2}, TypeError),
        ("llama", {"remat": "dots"}, TypeError),
    ],
)
def test_options_that_cannot_be_honoured_raise(kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        fn.models.from_config({"model_type": kind, **tiny.SMALL[kind]}, **options)
