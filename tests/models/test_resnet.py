"""ResNets against the same networks in torch.nn, and against transformers' own."""

import json

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.models import tiny
from tests.models.resnet_reference import resnet
from tests.models.tiny import torch, transformers

from safetensors.torch import load_file, save_file  # isort: skip

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 40, 36), np.float32)


def unsettle(reference):
    """Moves the norms' weights and statistics off their starting values."""
    for module in reference.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data += 0.3 * torch.rand_like(tensor) - 0.15
    return reference


def timm_folder(folder, config, **options):
    torch.manual_seed(0)
    reference = unsettle(resnet([1, 1, 1, 1], classes=5, **options))
    save_file(reference.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"num_classes": 5, "pretrained_cfg": {}, **config}))
    return reference


@pytest.mark.parametrize(
    ("config", "options", "meshed"),
    [
        ({"architecture": "resnet10t"}, {"tiered": True}, False),
        (
            {"architecture": "resnext50_2x8d", "model_args": {"layers": [1, 1, 1, 1]}},
            {"bottleneck": True, "groups": 2, "width": 8},
            True,
        ),
    ],
)
def test_logits_and_gradients_match_and_the_export_loads_strictly(config, options, meshed, tmp_path):
    reference = timm_folder(tmp_path, config, **options)
    plan = tiny.plan(data=2, model=2) if meshed else None
    model, params, state = fn.models.from_pretrained(tmp_path, sharding=plan)
    assert params["layer4"]["0"]["conv2"]["weight"].is_fully_replicated != meshed
    cotangent = np.random.default_rng(1).standard_normal((2, 5), np.float32)
    want = reference(torch.tensor(IMAGES))
    want.backward(torch.tensor(cotangent))

    @jax.jit
    def run(params, state, images):
        logits, pull = jax.vjp(lambda params: model.apply(params, images, state=state), params)
        return logits, pull(cotangent)[0]

    logits, grads = run(params, state, plan.shard_batch(IMAGES) if meshed else IMAGES)
    tiny.assert_near(logits, want)
    grads = fn.checkpoint.state_dict(model, grads)
    for name, parameter in reference.named_parameters():
        tiny.assert_near(grads[name], parameter.grad, 1e-3, name)

    fn.models.save_pretrained(tmp_path / "out", model, params, state)
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), reference.state_dict())
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == json.loads(
        (tmp_path / "config.json").read_text()
    )


@pytest.mark.parametrize(("labels", "width"), [(3, 3), (0, 512)])
def test_num_labels_replaces_or_removes_the_classifier(labels, width, tmp_path):
    reference = timm_folder(tmp_path, {"architecture": "resnet10", "label_names": list("abcde")})
    model, params, state = fn.models.from_pretrained(tmp_path, num_labels=labels)
    assert jax.eval_shape(model.apply, params, IMAGES, state=state).shape == (2, width)
    assert model.config.num_classes == labels and "label_names" not in model.config
    np.testing.assert_array_equal(params["conv1"]["weight"], reference.conv1.weight.detach())


def test_transformers_resnet_loads_and_reopens(tmp_path):
    config = transformers.ResNetConfig(
        depths=[2, 1, 1, 1], layer_type="basic", hidden_sizes=[64, 128, 256, 512]
    )
    reference = unsettle(transformers.ResNetForImageClassification(config).eval())
    reference.save_pretrained(tmp_path / "in")
    model, params, state = fn.models.from_pretrained(tmp_path / "in")
    tiny.assert_near(
        jax.jit(model.apply)(params, IMAGES, state=state), reference(torch.tensor(IMAGES)).logits
    )
    fn.models.save_pretrained(tmp_path / "out", model, params, state)
    again = tiny.reopen(tmp_path / "out", "ResNetForImageClassification")
    torch.testing.assert_close(again.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("name", "millions"),
    [("resnet34", 21.80), ("resnet50d", 25.58), ("wide_resnet50_2", 68.88), ("resnext50_32x4d", 25.03)],
)
def test_named_networks_have_their_published_sizes(name, millions):
    params = jax.eval_shape(fn.models.from_config({"architecture": name}).init, jax.random.key(0))
    assert round(sum(leaf.size for leaf in jax.tree.leaves(params)) / 1e6, 2) == millions


@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "resnet18", "global_pool": "max"},
        {"architecture": "resnet18", "model_args": {"output_stride": 16}},
        {"architecture": "resnet18", "model_args": {"act_layer": "silu"}},
        {"model_type": "resnet", "downsample_in_bottleneck": True},
        {"model_type": "resnet", "layer_type": "preactivation"},
    ],
)
def test_variants_that_are_not_implemented_raise(config):
    with pytest.raises(NotImplementedError, match="not implemented"):
        fn.models.from_config(config)
