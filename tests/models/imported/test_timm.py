"""timm's models. `make test` installs timm without torchvision."""

import importlib.util
import json
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.models import from_config, from_pretrained, save_pretrained
from tests.models.tiny import assert_near, torch

_TORCHVISION = ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional")
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype(np.float32)
SMALL = {
    "vit_tiny_patch16_224": {"img_size": 32, "depth": 1, "embed_dim": 12},
    "convnext_atto": {"depths": [1, 1, 1, 1], "dims": [8, 8, 8, 8]},
    "seresnet18": {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8]},
}


@pytest.fixture(scope="module")
def timm():
    if importlib.util.find_spec("timm") is None:
        pytest.skip("needs timm")
    if importlib.util.find_spec("torchvision") is None:
        # timm imports it for data loading, and for one class that these models do not use.
        stand_ins = {f"torchvision{name}": mock.MagicMock() for name in _TORCHVISION}
        stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (torch.nn.Module,), {})
        sys.modules.update(stand_ins)
        try:
            importlib.import_module("timm")
        finally:
            for name in stand_ins:
                del sys.modules[name]
    return importlib.import_module("timm")


def make(timm, name, folder):
    torch.manual_seed(0)
    reference = timm.create_model(name, num_classes=5, **SMALL[name]).eval()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    timm.models._hub.save_for_hf(reference, folder, model_args=SMALL[name], safe_serialization=True)
    return reference


def assert_same(reference, model, params, state):
    assert_near(jax.jit(model.apply)(params, IMAGES, state=state), reference(torch.tensor(IMAGES)))


@pytest.mark.parametrize("name", SMALL)
def test_a_model_loads_and_timm_opens_it_with_a_new_head(timm, name, tmp_path):
    assert_same(make(timm, name, tmp_path / "in"), *from_pretrained(tmp_path / "in"))
    model, params, state = from_pretrained(
        tmp_path / "in", num_labels=3, config={"drop_path_rate": 0.5}, remat=True
    )
    save_pretrained(tmp_path / "out", model, params, state)
    reopened = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert reopened.num_classes == 3
    assert json.loads((tmp_path / "out/config.json").read_text())["model_args"]["drop_path_rate"] == 0.5
    assert_same(reopened, model, params, state)


def test_no_labels_leave_the_pooled_features(timm, tmp_path):
    reference = make(timm, "vit_tiny_patch16_224", tmp_path)
    reference.reset_classifier(0)
    assert_same(reference, *from_pretrained(tmp_path, num_labels=0))


def test_from_config_draws_timms_initial_values(timm):
    model = from_config({"architecture": "convnext_atto", "num_classes": 400, **SMALL["convnext_atto"]})
    drawn = fn.checkpoint.state_dict(model, model.init(jax.random.key(0)))
    assert abs(drawn["head.fc.weight"].std() - 0.02) < 0.001
    np.testing.assert_allclose(drawn["stages.0.blocks.0.gamma"], 1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"drop_path_rte": 0.1}, TypeError, "drop_path_rte"),
        ({"architecture": "local-dir:elsewhere"}, ValueError, "has no architecture"),
        ({"checkpoint_path": "elsewhere.pt"}, TypeError, "checkpoint_path"),
        ({"depth": 2}, ValueError, "blocks.1"),
    ],
)
def test_an_override_that_cannot_be_honoured_raises(timm, changes, error, message, tmp_path):
    make(timm, "vit_tiny_patch16_224", tmp_path)
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path, config=changes)
