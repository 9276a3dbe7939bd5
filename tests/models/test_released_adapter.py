"""An adapter that the first release wrote, with the model folder that it trained on and its logits."""

from pathlib import Path

import jax
import numpy as np

import funcnn as fn

FOLDER = Path(__file__).parents[1] / "released" / "adapter"


def test_a_released_adapter_opens_whole_and_gives_the_same_logits():
    base, params, _ = fn.models.from_pretrained(FOLDER / "base")
    model, params = fn.models.load_adapter(FOLDER / "lora", base, params)
    tensors = fn.checkpoint.state_dict(model, params)
    for key, stored in fn.checkpoint.read(FOLDER / "lora").items():
        np.testing.assert_array_equal(tensors[key.removeprefix("base_model.model.")], stored)
    assert model.lm_head.weight is model.transformer.wte.weight
    logits = jax.jit(model.apply)(params, np.array([[3, 1, 4, 1, 5]]))
    np.testing.assert_allclose(logits, np.load(FOLDER / "logits.npy"), atol=1e-5)
