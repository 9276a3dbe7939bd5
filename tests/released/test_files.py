"""A weights file and a model folder from funcnn 0.1.0. Never write them again: they stand for users' files."""

import shutil
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

import funcnn as fn
from tests.checkpoint.helpers import Net, assert_identical

HERE = Path(__file__).parent
# What the model gave for the last of the ids 3, 0, 5, 2 when it was saved.
LOGITS = [7.130862, 2.943482, -0.65375, -3.643219, -2.749572, -3.484985]


def test_a_weights_file_opens_whole():
    tensors = fn.checkpoint.state_dict(Net(), *fn.checkpoint.load(HERE / "net.safetensors", Net()))
    assert_identical(jax.tree.map(np.asarray, tensors), load_file(HERE / "net.safetensors"))


def test_a_model_folder_opens_whole_and_can_be_saved_over(tmp_path):
    folder = shutil.copytree(HERE / "model_folder", tmp_path / "model")
    for _ in range(2):
        model, params, _ = fn.models.from_pretrained(folder)
        logits = jax.jit(model.apply)(params, np.array([[3, 0, 5, 2]]))
        np.testing.assert_allclose(logits[0, -1], LOGITS, atol=1e-4)
        assert model.config.files["chat_template.jinja"] == b"{{ messages }}"
        fn.models.save_pretrained(folder, model, params)
    assert sorted(path.name for path in folder.iterdir()) == [
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
