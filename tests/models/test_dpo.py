"""`disable_lora`, and the manual's DPO against peft."""

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.models import tiny
from tests.models.tiny import torch
from tests.test_docs import ROOT, blocks

KEY = jax.random.key(0)


def test_the_manuals_dpo_takes_the_steps_of_pytorch(tmp_path):
    peft, page = pytest.importorskip("peft"), {}
    exec(next(code for code in blocks(ROOT / "docs/chat.md", "python") if "def dpo" in code), page)
    plain = tiny.make("LlamaForCausalLM", tmp_path)
    base, params, _ = fn.models.from_pretrained(tmp_path, scan=True, remat=True)
    model, opt = fn.lora(base, ["*.v_proj", "lm_head"], rank=2), fn.optim.sgd(1.0)
    run = fn.TrainState.create(model.init(KEY, reuse=params), opt, model=model)
    fn.models.save_adapter(tmp_path / "adapter", model, run.params)
    reference = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter", is_trainable=True)

    ids = np.random.default_rng(0).integers(3, tiny.VOCABULARY, (2, 3, 10))
    labels = np.where(
        (np.arange(10) >= 3) & (np.arange(10) < [[[10], [6], [8]], [[5], [10], [9]]]), ids, -100
    )
    batch = {
        side: {"input_ids": ids[i], "labels": labels[i]} for i, side in enumerate(("chosen", "rejected"))
    }

    def odds():
        logits = reference(torch.tensor(ids).flatten(0, 1)).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(
            logits, torch.tensor(labels).flatten(0, 1)[:, 1:], reduction="none"
        )
        return losses[3:].sum(1) - losses[:3].sum(1)

    step, sgd = fn.train_step(model, page["dpo"], opt), torch.optim.SGD(reference.parameters(), 1.0)
    for _ in range(3):
        with torch.no_grad(), reference.disable_adapter():
            before = odds()
        sgd.zero_grad()
        (want := -torch.nn.functional.logsigmoid(0.1 * (odds() - before)).mean()).backward()
        sgd.step()
        run, metrics = step(run, batch)
        tiny.assert_near(metrics["loss"], want)
    assert want < np.log(2) - 0.02
    tiny.assert_same_outputs(reference, model, run.params)
    with reference.disable_adapter():
        tiny.assert_same_outputs(reference, fn.disable_lora(model), run.params)


class Reader(fn.Module):
    def __init__(self):
        self.fc = fn.Linear(3, 3)

    def forward(self, x):
        return self.fc(x) @ self.fc.weight


def test_a_disabled_adapter_is_not_read_and_merges_to_the_base():
    base, x = Reader(), np.ones((2, 3), np.float32)
    params, model = base.init(KEY), fn.lora(base, "fc", rank=2)
    adapted, off = model.init(KEY, reuse=params), fn.disable_lora(model)
    adapted["fc"]["lora_B"]["weight"] += 1
    np.testing.assert_array_equal(fn.merge_lora(off, adapted)[1]["fc"]["weight"], params["fc"]["weight"])
    adapted["fc"]["lora_B"]["weight"] *= np.nan
    np.testing.assert_array_equal(off.apply(adapted, x), base.apply(params, x))


def test_it_refuses_a_model_whose_base_is_not_in_its_parameters():
    with pytest.raises(ValueError, match="has no adapters"):
        fn.disable_lora(Reader())
    with pytest.raises(ValueError, match=r"fc\.bias' train beside the adapters"):
        fn.disable_lora(fn.lora(Reader(), "fc", trainable="*.bias"))
