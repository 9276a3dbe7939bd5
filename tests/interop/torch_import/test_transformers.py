"""Models of transformers and diffusers, tiny and random."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from funcnn.core.paths import flatten
from tests.interop.torch_import.helpers import arrays, check, data, expected, torch

transformers = pytest.importorskip("transformers")

from benchmarks.scoreboard import tiny  # noqa: E402
from benchmarks.scoreboard.check import close, close_gradients, leaves  # noqa: E402

KEY = jax.random.key(0)
TYPES = """roberta distilbert deberta-v2 modernbert mpnet qwen3 gemma3_text phi3 gpt_neox opt mixtral mamba bart
    whisper wav2vec2 vit dinov2 swin convnext clip"""
ONE_LAYER = {"num_hidden_layers": 1}
SMALLER = dict.fromkeys(
    ["roberta", "distilbert", "deberta-v2", "mpnet", "phi3", "gpt_neox", "opt", "mixtral", "vit"], ONE_LAYER
) | {
    "bart": {"encoder_layers": 1, "decoder_layers": 1},
    "whisper": {"encoder_layers": 1, "decoder_layers": 1},
    "swin": {"depths": [2, 1], "num_heads": [2, 2], "image_size": 16},
    "convnext": {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2, "out_features": None},
    "wav2vec2": ONE_LAYER | {"conv_dim": [8, 8], "conv_kernel": [10, 8], "conv_stride": [10, 8]},
}


@pytest.mark.parametrize("model_type", TYPES.split())
def test_a_training_step_gives_pytorchs_outputs_and_gradients(model_type):
    module, inputs = tiny.build(model_type, **SMALLER.get(model_type, {}))
    model, params, state = fn.interop.from_torch(module)
    outputs, cotangents, gradients, _ = expected(module, (), inputs)

    def loss(model, batch):
        out = leaves(model(**batch))
        total = sum((out[name] * cotangent).sum() for name, cotangent in arrays(cotangents).items())
        return total, {name: out[name] for name in cotangents}

    # One program does it all: without dropout, and with a step so long that it shows the gradient.
    opt = fn.optim.sgd(1024.0)
    run = fn.TrainState.create(params, opt, state=state, rng=KEY)
    run, metrics = fn.train_step(fn.eval_mode(model, ""), loss, opt)(run, arrays(inputs))
    close(metrics, {name: outputs[name] for name in cotangents}, 1e-4, "")
    steps = jax.tree.map(lambda old, new: (np.asarray(old) - np.asarray(new)) / 1024, params, run.params)
    close_gradients(flatten(steps), gradients, 1e-3)

    trained = jax.eval_shape(lambda: model.apply(params, **arrays(inputs), state=state, train=True, rng=KEY))
    assert trained[0].shape == outputs[next(iter(outputs))].shape


@pytest.mark.parametrize(
    ("model_type", "head", "labels"),
    [
        ("deberta-v2", "DebertaV2ForSequenceClassification", [1, -1]),
        ("wav2vec2", "Wav2Vec2ForCTC", [[3, 4, -100], [5, -100, -100]]),
    ],
)
def test_a_head_whose_loss_selects_its_labels(model_type, head, labels):
    module, inputs = tiny.build(model_type, head, **SMALLER[model_type])
    check(module, **inputs, labels=torch.tensor(labels))


@pytest.mark.parametrize("model_type", ["encodec", "rwkv", "t5gemma2"])
def test_settings_in_buffers_rescaled_weights_and_mapped_masks_trace(model_type):
    module, inputs = tiny.build(model_type, shallow=True)
    model, params, state = fn.interop.from_torch(module)
    out = jax.eval_shape(
        lambda state, inputs: model.apply(params, **inputs, state=state), state, arrays(inputs)
    )
    assert out[0].shape == module(**inputs)[0].shape


def test_a_unet_equals_pytorch():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    module = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=6,
        attention_head_dim=2,
    )
    check(module, data(2, 4, 6, 6), torch.tensor([3, 500]), encoder_hidden_states=data(2, 3, 6))


@pytest.fixture(scope="module")
def decoder():
    module, inputs = tiny.build("qwen3", "Qwen3ForCausalLM")
    return module, inputs | {"labels": inputs["input_ids"]}


def test_one_model_takes_any_shape_and_its_cache_goes_back_in(decoder):
    module, inputs = decoder
    model, params, state = fn.interop.from_torch(module)
    call = jax.jit(lambda ids, cache: model.apply(params, ids, past_key_values=cache, state=state))
    ids = inputs["input_ids"][:1, :5]
    cache = next(
        value for value in call(arrays(ids[:, :4]), None).values() if isinstance(value, fn.interop.Output)
    )
    close({"": call(arrays(ids[:, 4:]), cache).logits}, {"": module(ids).logits[:, 4:]}, 1e-5, "logits")


def test_remat_keeps_the_cache_and_what_hooks_collect(decoder):
    module, inputs = decoder

    def rewrite(model):
        return fn.replace(model, fn.Remat, ["model.layers.*", "model.embed_tokens"])

    module = copy.deepcopy(module)
    module.config.output_hidden_states = True
    check(module, rewrite=rewrite, **inputs)


def loss_and_gradients(model, params, state, batch):
    def loss(params):
        return model.apply_with_state(params, state, **batch, train=True)[0].loss

    return jax.jit(jax.value_and_grad(loss))(params)


def test_rewrites_work_together_on_a_mesh_and_a_run_is_saved(decoder, tmp_path):
    module, inputs = decoder
    model, params, _ = fn.interop.from_torch(module)
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, model=2, devices=jax.devices()[:4]), fsdp="data")
    styles = {"*.[qkv]_proj": "column", "*.o_proj": "row", "lm_head": "vocab"}
    model = fn.sharding.parallelize(model, plan.mesh, styles)
    model = fn.lora(fn.replace(model, fn.Remat, "model.layers.*"), "*.q_proj", rank=2, trainable="*norm")
    model = fn.freeze(model, "model.norm")
    opt = fn.optim.adamw(1e-2)
    start = model.init(KEY, reuse=params, sharding=plan)
    run = fn.TrainState.create(start, opt, state=model.init_state(sharding=plan), rng=KEY)
    step = fn.train_step(model, lambda model, batch: model(**batch).loss, opt)
    run, metrics = step(run, plan.shard_batch(arrays(inputs)))
    np.testing.assert_allclose(metrics["loss"], module(**inputs).loss.item(), rtol=1e-5)
    moved = {name for name, leaf in flatten(run.params).items() if (leaf != flatten(start)[name]).any()}
    assert {name.split(".")[-2] for name in moved} >= {"lora_B", "input_layernorm"}
    assert not any(name.endswith(("proj.weight", "model.norm.weight")) for name in moved)
    with fn.checkpoint.Manager(tmp_path) as manager:
        manager.save(1, run)
        jax.tree.map(np.testing.assert_array_equal, manager.restore(like=run).params, run.params)
    assert "model.layers.1.self_attn.q_proj.lora_A.weight" in fn.summary(model)


@pytest.mark.parametrize(
    "rewrite", [lambda model: fn.autocast(model, jnp.bfloat16), fn.fp8.convert_to_float8_training]
)
def test_low_precision_gives_nearly_the_same_loss_and_gradients(decoder, rewrite):
    module, inputs = decoder
    model, params, state = fn.interop.from_torch(module)
    loss, grads = loss_and_gradients(rewrite(model), params, state, arrays(inputs))
    wanted = module(**inputs).loss
    gradients = torch.autograd.grad(wanted, list(module.parameters()))
    assert 1e-7 < abs(loss / wanted.item() - 1) < 1e-2
    close(flatten(grads), dict(zip(dict(module.named_parameters()), gradients, strict=True)), 0.3, "")


def test_capture_gives_what_a_hook_sees(decoder):
    module, inputs = decoder
    model, params, state = fn.interop.from_torch(module)
    model = fn.capture(
        fn.replace(model, fn.Remat, "model.layers.0"), ["model.layers.0", "*.0.mlp", "lm_head"]
    )
    out, captured = jax.jit(lambda batch: model.apply(params, **batch, state=state))(arrays(inputs))
    wanted = module(**inputs, output_hidden_states=True)
    assert captured.keys() == {"model.layers.0", "model.layers.0.mlp", "lm_head"}
    close(captured, {"model.layers.0": wanted.hidden_states[1], "lm_head": wanted.logits}, 1e-5, "")
    assert (out.logits == captured["lm_head"]).all()


QUIET = dict.fromkeys(("hidden_dropout", "attention_dropout", "activation_dropout", "mask_time_prob"), 0.0)
AUDIO = SMALLER["wav2vec2"] | QUIET | {"num_hidden_layers": 2, "do_stable_layer_norm": True}


@pytest.mark.parametrize(
    ("model_type", "stack", "config"),
    [("opt", "decoder", {"dropout": 0.0, "use_cache": False}), ("wav2vec2", "encoder", AUDIO)],
)
def test_layer_drop_skips_each_layer_at_its_rate(model_type, stack, config):
    module, inputs = tiny.build(model_type, layerdrop=0.3, **config)
    stack = getattr(module, stack)
    model, params, state = fn.interop.from_torch(module)
    layers, outcomes = list(stack.layers), []
    for kept in ([], layers[:1], layers[1:], layers):
        stack.layers = torch.nn.ModuleList(kept)
        outcomes.append(module(**inputs)[0].detach().numpy())
    call = jax.vmap(lambda key: model.apply(params, **arrays(inputs), state=state, train=True, rng=key)[0])
    distances = np.abs(jax.jit(call)(jax.random.split(KEY, 400))[:, None] - np.stack(outcomes)).max((2, 3, 4))
    assert distances.min(1).max() < 1e-4
    np.testing.assert_allclose(np.bincount(distances.argmin(1)) / 400, [0.09, 0.21, 0.21, 0.49], atol=0.06)


def test_spec_augment_masks_as_transformers_does_and_evaluation_needs_no_key():
    module, inputs = tiny.build("wav2vec2", **SMALLER["wav2vec2"], mask_time_prob=0.4, mask_time_length=3)
    model, params, state = fn.interop.from_torch(module)
    jax.eval_shape(lambda: model.apply(params, **arrays(inputs), state=state))
    hidden, mask = torch.zeros(2000, 20, 32), (torch.arange(20) < 15).expand(2000, 20)

    @jax.jit
    def masked(hidden, mask):
        options = {"train": True, "rng": KEY, "method": "_mask_hidden_states", "attention_mask": mask}
        return model.apply(params, hidden, state=state, **options)

    np.random.seed(0)
    theirs = module.train()._mask_hidden_states(hidden.clone(), attention_mask=mask).any(-1).float().mean(0)
    np.testing.assert_allclose(masked(*arrays((hidden, mask))).any(-1).mean(0), theirs, atol=0.05)
