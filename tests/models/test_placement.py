"""The families on meshes of either kind: the same numbers, with the batch and the cache split."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import funcnn as fn
from funcnn.models.generation_steps import compiled_steps
from funcnn.sharding import Plan, collectives, mesh
from tests.models.tiny import assert_near, batch, make

_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
PROMPTS = [[5, 6, 7, 8], [9, 10], [11, 12, 13]]


def saved(architecture, folder):
    """A tiny model in `folder`. Gemma is imported."""
    if architecture != "GemmaForCausalLM":
        return make(architecture, folder)
    import transformers

    transformers.set_seed(0)
    config = transformers.GemmaConfig(
        vocab_size=67, num_key_value_heads=2, head_dim=8, initializer_range=1.0, **_SIZES
    )
    return transformers.GemmaForCausalLM(config).save_pretrained(folder)


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("LlamaForCausalLM", AxisType.Auto),
        ("GPT2LMHeadModel", AxisType.Explicit),
        ("T5ForConditionalGeneration", AxisType.Explicit),
        ("GemmaForCausalLM", AxisType.Explicit),
    ],
)
def test_logits_and_tokens_equal_one_devices(architecture, kind, tmp_path):
    inputs = batch(saved(architecture, tmp_path), length=8)

    def results(plan):
        model, params, state = fn.models.from_pretrained(tmp_path, sharding=plan)
        logits = jax.jit(model.apply)(params, state=state, **(plan.shard_batch(inputs) if plan else inputs))
        tokens = fn.models.generate(model, params, PROMPTS, 3, eos_token_id=(), pad_token_id=0, state=state)
        return np.asarray(logits)[inputs["attention_mask"] == 1], tokens

    expected, grid = (
        results(None),
        jax.make_mesh((2, 2), ("dp", "tp"), (kind,) * 2, devices=jax.devices()[:4]),
    )
    with jax.set_mesh(grid) if kind == AxisType.Explicit else contextlib.nullcontext():
        logits, tokens = results(Plan(grid, fsdp="dp", batch_axis="dp", model_axis="tp"))
    assert_near(logits, expected[0])
    np.testing.assert_array_equal(tokens, expected[1])


@pytest.mark.parametrize(
    ("architecture", "sizes", "rows", "share", "scan"),
    [
        ("LlamaForCausalLM", {"data": 4, "model": 2}, 3, 8, True),
        ("LlamaForCausalLM", {"context": 4, "model": 2}, 1, 8, False),
        ("GemmaForCausalLM", {"data": 4}, 4, 4, False),
    ],
)
def test_each_device_holds_its_share_of_the_cache_and_none_of_it_moves(
    architecture, sizes, rows, share, scan, tmp_path
):
    saved(architecture, tmp_path)
    axis = next(iter(sizes))
    plan = Plan(mesh(**sizes), fsdp=axis, context_axis=axis if axis == "context" else None)
    model, params, state = fn.models.from_pretrained(tmp_path, sharding=plan, scan=scan)
    prefill, decode = compiled_steps(model, params, rows)
    ids = np.ones((rows, 8), np.int32)
    _, cache = prefill(params, state, ids, ids > 0, 2**14, None)
    step = decode.lower(params, state, ids[:, 0], cache).compile()
    for held in cache, step(params, state, ids[:, 0], jax.tree.map(jax.numpy.copy, cache))[1]:
        large = [leaf for leaf in jax.tree.leaves(held) if leaf.dtype.kind == "f" and leaf.size >= 2**14]
        assert {leaf.size // leaf.addressable_shards[0].data.size for leaf in large} == {share}
    assert sum(kind.bytes for kind in collectives(step).values()) < large[0].nbytes / share


@pytest.mark.parametrize("rows", [1, 3])
def test_generating_gathers_the_logits_and_not_a_split_head(rows):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 4096}
    plan = Plan(mesh(data=2, model=2))
    model = fn.models.from_config(config | _SIZES | {"hidden_size": 256})
    model = fn.sharding.parallelize(model, plan.mesh, {"lm_head": "vocab"})
    params = plan.shard(jax.eval_shape(model.init, jax.random.key(0)), model)
    ids = np.ones((rows, 2), np.int32)
    step = compiled_steps(model, params, rows)[0].lower(params, None, ids, ids > 0, 4, None).compile()
    assert sum(kind.bytes for kind in collectives(step).values()) < 16 * 4096 * 4
