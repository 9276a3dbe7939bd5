"""The decoders' `loss`, and training steps with it, against transformers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.models import tiny
from tests.models.tiny import assert_near, torch

KEY = jax.random.key(0)
DOCUMENTS = [(5, 11), (16,), (1, 8, 7), (3, 4, 2, 7)]
MIXED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
CONFIG = {"model_type": "llama", "vocab_size": tiny.VOCABULARY, **tiny.SMALL["llama"], "num_hidden_layers": 1}


def packed_batch():
    rng = np.random.default_rng(0)
    ids = rng.integers(3, tiny.VOCABULARY, (4, 16))
    positions = np.stack([np.concatenate([np.arange(n) for n in row]) for row in DOCUMENTS])
    labels = np.where(rng.random(ids.shape) < [[0.1], [0.1], [0.6], [0.4]], -100, ids)
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


def loss_of_each_document(reference, batch):
    """The mean over all labels, with every document in a call of its own."""
    total = count = 0
    for row, lengths in enumerate(DOCUMENTS):
        for start, stop in itertools.pairwise(np.cumsum([0, *lengths])):
            ids, labels = (
                torch.tensor(batch[name][row : row + 1, start:stop]) for name in ("input_ids", "labels")
            )
            if labelled := int((labels[:, 1:] != -100).sum()):
                total, count = total + labelled * reference(ids, labels=labels).loss, count + labelled
    return total / count


def plan(fsdp=None, context_axis=None, **axes):
    return fn.sharding.Plan(fn.sharding.mesh(**axes), fsdp=fsdp, context_axis=context_axis)


STEPS = {
    "one device": ("GPT2LMHeadModel", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, None, 2),
    "FSDP and a split vocabulary": (
        "MistralForCausalLM",
        {"sliding_window": 4},
        {"data": 4, "model": 2, "fsdp": "data"},
        1,
    ),
    "a split sequence": (
        "Qwen2ForCausalLM",
        {**MIXED, "tie_word_embeddings": True},
        {"data": 2, "context": 4, "fsdp": ("data", "context"), "context_axis": "context"},
        1,
    ),
    "a split sequence in microbatches": (
        "LlamaForCausalLM",
        {},
        {"data": 2, "context": 2, "model": 2, "context_axis": "context"},
        2,
    ),
}


@pytest.mark.parametrize(("architecture", "options", "axes", "accumulate"), STEPS.values(), ids=STEPS)
def test_a_packed_step_matches_transformers(architecture, options, axes, accumulate, tmp_path):
    reference, batch = tiny.make(architecture, tmp_path, **options), packed_batch()
    want = loss_of_each_document(reference, batch)
    want.backward()

    where = axes and plan(**axes)
    model, params, _ = fn.models.from_pretrained(tmp_path, sharding=where, scan=True, remat=True)
    step = fn.train_step(model, lambda model, b: model.loss(**b), optax.sgd(1.0), accumulate=accumulate)
    run = fn.TrainState.create(params, optax.sgd(1.0), rng=KEY)
    run, metrics = step(run, where.shard_batch(batch) if where else batch)

    assert_near(metrics["loss"], want, 1e-5)
    after = fn.checkpoint.state_dict(model, run.params)
    for name, weight in reference.named_parameters():
        assert_near(weight.detach().numpy() - after[name], weight.grad, 2e-4, name)


def test_a_long_packed_loss_holds_no_square_mask_and_moves_its_head_once():
    where = plan(data=2, context=2, model=2, fsdp=("data", "context"), context_axis="context")
    tokens = where.shard_batch(jax.ShapeDtypeStruct((4, 16384), np.int32))

    def compiled(vocabulary):
        sizes = {"model_type": "mistral", "vocab_size": vocabulary, "sliding_window": 64}
        model = fn.models.from_config(CONFIG | sizes, scan=True, remat=True)
        model = fn.sharding.parallelize(model, where.mesh, {"lm_head": "vocab"})
        params = where.shard(jax.eval_shape(model.init, KEY), model)

        def loss(head, params, ids, mask, positions):
            return model.apply(params | {"lm_head": head}, ids, None, mask, positions, method="loss")

        return jax.jit(jax.grad(loss)).lower(params["lm_head"], params, *[tokens] * 3).compile()

    large, small = compiled(2**16 - 1), compiled(2**15 - 1)
    # A device has 2 x 8192 tokens. A byte for each of their keys, or of their logits, would be 256 MiB.
    assert small.memory_analysis().temp_size_in_bytes < 2**27
    more, less = map(fn.sharding.collectives, (large, small))
    # Its half of the head grows by 2 MiB, which is gathered once and summed once.
    assert sum(more[kind].bytes - less[kind].bytes for kind in more) == 2 * 2**21
    # All rows' embeddings would be 8 MiB.
    assert less["all-gather"].bytes < 2**23


def test_labels_and_padding(tmp_path):
    reference, model, params = tiny.pair("LlamaForCausalLM", tmp_path, num_hidden_layers=1)
    ids, mask = tiny.batch().values()
    loss = jax.jit(lambda *inputs: model.apply(params, *inputs, method="loss"))
    labels = np.where(mask, ids, -100)
    want = reference(torch.tensor(ids), torch.tensor(mask), labels=torch.tensor(labels))
    assert_near(loss(ids, labels, mask), want.loss, 1e-5)

    # Without labels, the padding plays no part: not even as what a row's first token follows.
    labels[2, 3] = -100
    each = torch.nn.functional.cross_entropy(
        want.logits[:, :-1].mT, torch.tensor(labels[:, 1:]), reduction="none"
    )
    got = jax.jit(lambda: model.apply(params, ids, None, mask, reduction="none", method="loss"))()
    assert_near(got, torch.nn.functional.pad(each, (1, 0)), 1e-5)


class Capped(fn.Linear):
    def forward(self, x):
        return jnp.tanh(super().forward(x))


HEADS = {
    "LoRA with dropout on a padded vocabulary": lambda m: fn.lora(
        fn.sharding.parallelize(m, fn.sharding.mesh(data=4, model=2), {"lm_head": "vocab"}),
        "lm_head",
        dropout=0.3,
    ),
    "delayed FP8": lambda m: fn.fp8.convert_to_float8_training(m, "lm_head", recipe="delayed"),
    "LoRA on rowwise FP8": lambda m: fn.lora(
        fn.fp8.convert_to_float8_training(m, "lm_head", recipe="rowwise"), "lm_head"
    ),
    "a forward of its own": lambda m: fn.replace(m, lambda _: Capped(32, tiny.VOCABULARY), "lm_head"),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_loss_is_that_of_the_logits_for_any_head(name):
    model, ids = HEADS[name](fn.models.from_config(CONFIG)), packed_batch()["input_ids"]
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, KEY)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)

    def of_logits(model, ids):
        return F.cross_entropy(model(ids)[:, :-1].reshape(-1, tiny.VOCABULARY), ids[:, 1:].ravel())

    def outcome(method):
        def loss(head):
            arrays = params | {"lm_head": head}
            return model.apply_with_state(arrays, model.init_state(), ids, method=method, train=True, rng=KEY)

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(params["lm_head"])

    (got, got_grads), (want, want_grads) = outcome("loss"), outcome(of_logits)
    jax.tree.map(lambda a, b: assert_near(a, b, 1e-5), got, want)
    # Each chunk rounds its gradient to float8 with a scale of its own.
    tolerance = 0.1 if name == "delayed FP8" else 1e-4
    jax.tree.map(lambda a, b: assert_near(a, b, tolerance), got_grads, want_grads)
