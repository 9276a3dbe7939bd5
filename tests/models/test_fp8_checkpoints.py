"""Block-scaled FP8 checkpoints, against transformers and the format's definition."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnn as fn
from tests.models import tiny
from tests.models.tiny import torch, transformers

files = pytest.importorskip("safetensors.torch")
LLAMA, FP8, KEY = "LlamaForCausalLM", jnp.float8_e4m3fn, jax.random.key(0)
DOWN = "model.layers.0.mlp.down_proj.weight"
IDS = tiny.batch()["input_ids"]


def publish(folder, architecture=LLAMA, block=(8, 8), skip=("lm_head",), scales=torch.float32, **options):
    """Writes an FP8 checkpoint in `folder / "fp8"`. Returns transformers' model of the numbers that it stands for."""
    tiny.make(architecture, folder / "plain", **options)
    plain, stored = files.load_file(folder / "plain/model.safetensors"), {}
    for key, weight in plain.items():
        stored[key] = weight.clone()
        if weight.ndim < 2 or "embed" in key or any(f"{name}." in key for name in skip):
            continue
        grid = [-(-size // width) for size, width in zip(weight.shape, block, strict=True)]
        stored[key], scale = torch.zeros_like(weight, dtype=torch.float8_e4m3fn), torch.zeros(grid)
        for row, column in np.ndindex(*grid):
            at = (
                slice(row * block[0], (row + 1) * block[0]),
                slice(column * block[1], (column + 1) * block[1]),
            )
            # With room to spare, so that quantising again would give other bytes.
            scale[row, column] = (weight[at].abs().max() / 300).to(scales).float()
            stored[key][at] = (weight[at] / scale[row, column]).clamp(-448, 448).to(torch.float8_e4m3fn)
            weight[at] = stored[key][at].float() * scale[row, column]
        stored[f"{key}_scale_inv"] = scale.to(scales)
    files.save_file(plain, folder / "plain/model.safetensors")
    shutil.copytree(folder / "plain", folder / "fp8")
    files.save_file(stored, folder / "fp8/model.safetensors")
    edit(folder / "fp8", quant_method="fp8", weight_block_size=block, modules_to_not_convert=skip)
    return tiny.reopen(folder / "plain", architecture)


def edit(folder, **options):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | options
    (folder / "config.json").write_text(json.dumps(config))


def weights(folder):
    return files.load_file(folder / "model.safetensors")


def assert_same_files(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert torch.equal(tensor.float(), second[key].float()), key
        assert "scale" in key or tensor.dtype == second[key].dtype, key


def assert_same_weights(reference, model, params):
    found = fn.checkpoint.state_dict(model, params)
    for key, tensor in reference.state_dict().items():
        np.testing.assert_array_equal(found[key], tensor, key)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return folder / "fp8", publish(folder)


def test_it_dequantises_as_transformers_does_and_is_a_plain_model_then(published, tmp_path):
    folder, _ = published
    model, params, _ = fn.models.from_pretrained(folder)
    assert_same_weights(tiny.reopen(folder, LLAMA), model, params)
    assert model == fn.models.from_pretrained(folder.parent / "plain")[0]
    fn.models.save_pretrained(tmp_path, model, params)
    assert_same_files(tmp_path, folder.parent / "plain")
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("scales", [torch.bfloat16, torch.float8_e8m0fnu])
def test_cut_blocks_and_a_padded_head_are_kept_and_written_bit_for_bit(scales, tmp_path):
    reference = publish(tmp_path, block=(10, 7), skip=(), scales=scales)
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, model=2), fsdp="data")
    for keep in (False, True):
        model, params, _ = fn.models.from_pretrained(
            tmp_path / "fp8", sharding=plan, scan=True, keep_fp8=keep
        )
        assert_same_weights(reference, model, params)
    fn.models.save_pretrained(tmp_path / "out", model, model.init(KEY, sharding=plan, reuse=params))
    assert_same_files(tmp_path / "out", tmp_path / "fp8")


def loss(model, ids):
    return model.loss(ids)


def test_lora_on_a_kept_base_takes_pefts_step_on_a_mesh_and_everything_reopens(published, tmp_path):
    peft = pytest.importorskip("peft")
    folder, _ = published
    plan = fn.sharding.Plan(fn.sharding.mesh(data=2, model=2), fsdp="data")
    base, params, _ = fn.models.from_pretrained(folder, sharding=plan, scan=True, keep_fp8=True)
    model = fn.lora(base, ["*.q_proj", "*.down_proj"], rank=2)
    opt = fn.optim.sgd(0.5)
    run = fn.TrainState.create(model.init(KEY, sharding=plan, reuse=params), opt, model=model)
    fn.models.save_adapter(tmp_path / "start", model, run.params)
    run, metrics = fn.train_step(model, loss, opt)(run, plan.shard_batch(IDS))
    kept = run.params["model"]["layers"]["mlp"]["down_proj"]["weight"]
    assert kept.dtype == FP8 and kept.value.addressable_data(0).size == kept.size // 4

    plain = tiny.reopen(folder.parent / "plain", LLAMA)
    reference = peft.PeftModel.from_pretrained(plain, tmp_path / "start", is_trainable=True)
    (want := reference(torch.tensor(IDS), labels=torch.tensor(IDS)).loss).backward()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    tiny.assert_near(metrics["loss"], want)

    with fn.checkpoint.Manager(tmp_path / "run") as manager:
        manager.save(1, run)
        run = manager.restore(like=run)
    fn.models.save_adapter(tmp_path / "adapter", model, run.params)
    assert all("lora" in key for key in fn.checkpoint.read(tmp_path / "adapter/adapter_model.safetensors"))
    tiny.assert_same_outputs(reference, *fn.models.from_pretrained(tmp_path / "adapter", keep_fp8=True)[:2])
    # By default the adapter is not rounded away.
    fn.models.save_pretrained(tmp_path / "merged", model, run.params)
    merged = reference.merge_and_unload().state_dict()
    for key, tensor in weights(tmp_path / "merged").items():
        tiny.assert_near(tensor, merged[key], 1e-5, key)


def test_a_kept_base_computes_in_its_dtype_and_the_backward_pass_holds_no_decoded_weight(published):
    base, params, _ = fn.models.from_pretrained(published[0], dtype=jnp.bfloat16, keep_fp8=True)
    assert jax.eval_shape(base.apply, params, IDS).dtype == jnp.bfloat16
    model = fn.lora(base, "*.q_proj", rank=2)
    params = jax.eval_shape(lambda params: model.init(KEY, reuse=params), params)
    held = jax.eval_shape(lambda params: jax.vjp(lambda p: model.apply(p, IDS), params)[1], params)
    assert {x.dtype for x in jax.tree.leaves(held) if x.shape in ((24, 32), (32, 24))} == {jnp.dtype(FP8)}


def test_a_kept_base_stays_in_fp8_through_other_rewrites(published, tmp_path):
    model, params, _ = fn.models.from_pretrained(published[0], keep_fp8=True)
    scanned = fn.models.from_pretrained(published[0], keep_fp8=True, scan=True)[0]
    rounded = fn.fp8.convert_to_float8_training(scanned, "*.mlp", recipe="blockwise")
    fn.models.save_pretrained(tmp_path, rounded, rounded.init(KEY, reuse=params))
    assert_same_files(tmp_path, published[0])
    opt = fn.optim.adamw(1e-3)  # Without model=, a run has moments for frozen weights too.
    run = jax.eval_shape(lambda params: fn.TrainState.create(params, opt), params)
    assert fn.train_step(model, loss, opt).lower(run, IDS)


def test_a_stack_of_fp8_and_other_layers_is_dequantised_with_a_warning(tmp_path):
    reference = publish(tmp_path, skip=("lm_head", "model.layers.0.mlp.up_proj"))
    with pytest.warns(UserWarning, match="cannot apply to 'model.layers.mlp.up_proj.weight',"):
        model, params, _ = fn.models.from_pretrained(tmp_path / "fp8", scan=True, keep_fp8=True)
    assert_same_weights(reference, model, params)


def test_each_experts_tensors_are_kept_on_its_device_and_exported(tmp_path):
    reference = publish(tmp_path, "Qwen3MoeForCausalLM", skip=("lm_head", "mlp.gate"))
    options = {"sharding": tiny.plan(data=1, expert=2), "scan": True, "keep_fp8": True}
    model, params, _ = fn.models.from_pretrained(tmp_path / "fp8", **options)
    kept = params["model"]["layers"]["mlp"]["experts"]["up_proj"]["weight"]
    assert kept.dtype == FP8 and kept.value.addressable_data(0).size == kept.size // 2
    tiny.assert_same_outputs(reference, model, params, {"input_ids": IDS})
    fn.models.save_pretrained(tmp_path / "out", model, params)
    assert_same_files(tmp_path / "out", tmp_path / "fp8")


def test_an_imported_model_is_kept_and_exported(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.SMALL, "olmo", tiny.SMALL["llama"])
    reference = publish(tmp_path, "OlmoForCausalLM", num_hidden_layers=1)
    model, params, state = fn.models.from_pretrained(tmp_path / "fp8", keep_fp8=True)
    tiny.assert_near(jax.jit(model.apply)(params, IDS, state=state), reference(torch.tensor(IDS)).logits)
    fn.models.save_pretrained(tmp_path / "out", model, params)
    assert_same_files(tmp_path / "out", tmp_path / "fp8")
    fn.models.save_pretrained(tmp_path / "out", model, params, dtype=jnp.bfloat16)
    assert {tensor.dtype for tensor in weights(tmp_path / "out").values()} == {torch.bfloat16}


def test_any_model_exports_as_transformers_would_quantise_it(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    sizes = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "tie_word_embeddings": True,
    }
    reference, model, params = tiny.pair(LLAMA, tmp_path / "plain", **sizes)
    fn.models.save_pretrained(tmp_path / "fp8", model, params, dtype=FP8)
    found, config = weights(tmp_path / "fp8"), json.loads((tmp_path / "fp8/config.json").read_text())
    quantizer = Fp8Quantize(type("", (), {"quantization_config": transformers.FineGrainedFP8Config()}))
    for key, want in quantizer.convert({DOWN: reference.state_dict()[DOWN]}).items():
        assert found[key].dtype == want.dtype
        tiny.assert_near(found[key].float(), want.float(), 1e-6 if "scale" in key else 1e-3)
    # The keys and values have 64 rows, which is half a block.
    narrow = [f"model.layers.0.self_attn.{name}_proj" for name in "kv"]
    assert config["quantization_config"]["modules_to_not_convert"] == [
        "lm_head",
        "model.embed_tokens",
        *narrow,
    ]
    assert_same_weights(
        tiny.reopen(tmp_path / "fp8", LLAMA), *fn.models.from_pretrained(tmp_path / "fp8")[:2]
    )


def test_training_far_smaller_than_fp8s_steps_survives_an_fp8_export(tmp_path):
    _, model, params = tiny.pair(LLAMA, tmp_path, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    fn.models.save_pretrained(tmp_path, model, params, dtype=FP8)
    model, params, _ = fn.models.from_pretrained(tmp_path)
    layer = params["model"]["layers"]["0"]["mlp"]["down_proj"]
    start = np.asarray(layer["weight"])
    change = 5e-4 * np.random.default_rng(0).choice(np.float32([-1, 1]), start.shape)
    layer["weight"] = start + change
    fn.models.save_pretrained(tmp_path / "out", model, params, dtype=FP8)
    moved = tiny.reopen(tmp_path / "out", LLAMA).state_dict()[DOWN].numpy() - start
    assert np.vdot(moved, change) / np.vdot(change, change) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "change", "error", "message"),
    [
        ({"quant_method": "gptq"}, None, NotImplementedError, "quantization_config"),
        ({"activation_scheme": "static"}, None, NotImplementedError, "activation_scheme"),
        ({"expert_dtype": "fp4"}, None, NotImplementedError, "expert_dtype"),
        ({"weight_block_size": None}, None, NotImplementedError, "Only block-scaled"),
        ({"weight_block_size": [8]}, None, ValueError, "two positive sizes"),
        ({"weight_block_size": [16, 8]}, None, ValueError, "in blocks of .16, 8."),
        ({}, lambda found: found.pop(f"{DOWN}_scale_inv"), NotImplementedError, "has no model.*_scale_inv"),
        ({}, lambda found: found.update({DOWN: found[DOWN].float()}), NotImplementedError, "it is float32"),
    ],
)
def test_other_forms_are_refused(options, change, error, message, published, tmp_path):
    folder = shutil.copytree(published[0], tmp_path / "fp8")
    edit(folder, **options)
    if change:
        change(found := weights(published[0]))
        files.save_file(found, folder / "model.safetensors")
    with pytest.raises(error, match=message):
        fn.models.from_pretrained(folder)


def test_fp8_is_not_pretended(published, tmp_path):
    plain = published[0].parent / "plain"
    with pytest.raises(ValueError, match="needs a block-scaled FP8 checkpoint"):
        fn.models.from_pretrained(plain, keep_fp8=True)
    with pytest.raises(ValueError, match="no layer to write in FP8"):
        fn.models.save_pretrained(tmp_path, *fn.models.from_pretrained(plain), dtype=FP8)
    with pytest.raises(ValueError, match="scale_inv"):
        fn.models.from_pretrained(published[0], config={"quantization_config": None})


def test_an_export_has_the_dtype_asked_for_or_is_refused(published, tmp_path):
    model, params, _ = fn.models.from_pretrained(published[0], keep_fp8=True)
    fn.models.save_pretrained(tmp_path, model, params, dtype=jnp.bfloat16)
    params["model"]["norm"]["weight"] = np.full(32, 1e5, np.float32)
    for dtype, message in (
        (jnp.float16, "model.norm.weight has values beyond"),
        (jnp.int8, "one of float32"),
    ):
        with pytest.raises(ValueError, match=message):
            fn.models.save_pretrained(tmp_path, model, params, dtype=dtype)
    assert tiny.reopen(tmp_path, LLAMA).dtype == torch.bfloat16
    for key, tensor in weights(tmp_path).items():
        assert (
            torch.equal(tensor, published[1].state_dict()[key].bfloat16()) and tensor.dtype == torch.bfloat16
        )


def test_kept_experts_take_adapters_and_every_export_reopens(tmp_path):
    moe = "Qwen3MoeForCausalLM"
    reference = publish(
        tmp_path, moe, (16, 16), ("lm_head", "mlp.gate"), num_hidden_layers=1, moe_intermediate_size=16
    )
    base, params, _ = fn.models.from_pretrained(tmp_path / "fp8", scan=True, keep_fp8=True)
    fn.models.save_pretrained(tmp_path / "same", base, params)
    assert_same_files(tmp_path / "same", tmp_path / "fp8")

    model, opt = fn.lora(base, "*.experts.*_proj", rank=2), optax.sgd(1.0)
    run = fn.TrainState.create(model.init(KEY, reuse=params), opt, model=model)
    run, metrics = fn.train_step(model, loss, opt)(run, IDS)
    ids = torch.tensor(IDS)
    before = reference(ids, labels=ids).loss
    tiny.assert_near(metrics["loss"], before, 1e-5)

    fn.models.save_pretrained(tmp_path / "merged", model, run.params)
    merged = tiny.reopen(tmp_path / "merged", moe)
    assert merged(ids, labels=ids).loss < before
    tiny.assert_same_outputs(merged, model, run.params, {"input_ids": IDS})
