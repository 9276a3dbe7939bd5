import jax
import numpy as np
import pytest

import funcnn as fn
from tests.oracle import torch

SMALL, LARGE = np.array([2, 3], np.int32), np.array([2, 2**20], np.int32)


class Square(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, ids):
        return ids * ids, ids * self.scale


class IsSquare(torch.nn.Module):
    def forward(self, ids):
        return torch.isin(ids * ids, ids)


@pytest.mark.parametrize(
    ("module", "transform"), [(Square, lambda f: f), (Square, jax.vmap), (IsSquare, lambda f: f)]
)
def test_an_integer_that_does_not_fit_raises_under_jit(module, transform):
    model, params, _ = fn.interop.from_torch(twin := module())
    forward = jax.jit(transform(lambda ids: model.apply(params, ids)))
    expected = jax.tree.map(lambda tensor: tensor.detach().numpy(), twin(torch.tensor(SMALL).long()))
    jax.tree.map(np.testing.assert_array_equal, forward(SMALL), expected)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="does not fit in int32"):
        jax.block_until_ready(forward(LARGE))
    jax.tree.map(np.testing.assert_array_equal, forward(SMALL), expected)
    jax.effects_barrier()


def test_a_step_skips_such_a_batch_and_reports_it():
    (model, params, _), opt = fn.interop.from_torch(Square()), fn.optim.sgd(0.1)
    step = fn.train_step(model, lambda model, ids: model(ids)[1].sum(), opt)
    run = fn.TrainState.create(params, opt)
    with pytest.raises(ValueError, match="1099511627776 does not fit in int32"):
        for _ in range(50):
            run, _ = jax.block_until_ready(step(run, LARGE))
    assert run.params["scale"] == 1


class Labels(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(4, 3)
        self.register_buffer("ids", torch.tensor([3, 1, 0, 2]))

    def forward(self, ids):
        positions = (ids != 0).cumsum(0) * (ids != 0)
        return self.embed(self.ids.gather(0, positions)).argmax(-1), positions


def test_labels_and_masked_positions_need_no_host_and_so_export():
    model, params, state = fn.interop.from_torch(twin := Labels())
    exported = jax.export.export(jax.jit(lambda ids: model.apply(params, ids, state=state)))(SMALL)
    np.testing.assert_array_equal(exported.call(SMALL), torch.stack(twin(torch.tensor(SMALL).long())))
