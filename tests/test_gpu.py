"""What only a card shows: PyTorch's CUDA tensors, and arrays that are not in the host's memory."""

import jax
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def test_a_cuda_module_trains_on_cuda_batches_and_goes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(144, 3)
    module = nn.Sequential(*layers).cuda()
    loader = [(torch.randn(rows, 1, 8, 8).cuda(), torch.randint(3, (rows,)).cuda()) for rows in (8, 8, 5)]

    model, params, state = fn.interop.from_torch(module)
    opt, twin = fn.optim.sgd(0.1, 0.9), torch.optim.SGD(module.parameters(), 0.1, 0.9)
    run = fn.TrainState.create(params, opt, state=state)
    step = fn.train_step(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), opt)
    for batch, (x, y) in zip(fn.data.batches(loader), loader, strict=True):
        run, _ = step(run, batch)
        twin.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        twin.step()

    with fn.checkpoint.Manager(tmp_path / "run") as manager:
        manager.save(3, run)
    run = fn.checkpoint.Manager(tmp_path / "run").restore(run)
    assert {leaf.device.platform for leaf in jax.tree.leaves(run.params)} == {"gpu"}
    fn.checkpoint.save(tmp_path / "model.safetensors", model, run.params, run.state)
    saved = pytest.importorskip("safetensors.numpy").load_file(tmp_path / "model.safetensors")
    for key, tensor in module.state_dict().items():
        np.testing.assert_allclose(saved[key], tensor.cpu(), atol=1e-5, err_msg=key)
