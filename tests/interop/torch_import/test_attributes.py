"""What a module keeps in plain attributes reaches whatever reads it in PyTorch, or is refused."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.core.paths import flatten
from tests.interop.torch_import.helpers import Net, arrays, check, data, expected, nn, run, torch


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.kl, self.terms, self.scale = nn.Linear(4, 4), 0, [], 1.0

    def forward(self, x):
        y = self.fc(x) * self.scale
        self.kl = y.square().mean()
        self.terms.append(y.sum())
        return y

    def condition(self, x):
        self.scale = x.mean()

    def penalty(self):
        return sum(self.terms)


@pytest.mark.parametrize("remat", [False, True])
def test_a_loss_reads_what_earlier_calls_left(remat):
    def loss(model, x):
        model.inner.condition(x)
        return model(model(x)).sum() + 3 * model.inner.kl + model.inner.penalty() + model.inner.terms[0]

    module = Net(lambda self, x: self.inner(x), inner=Encoder())
    model, params, state = fn.interop.from_torch(module)
    model = fn.replace(model, fn.Remat, "inner") if remat else model
    value, grads = jax.jit(jax.value_and_grad(lambda p, x: model.apply(p, x, state=state, method=loss)))(
        params, arrays(data())
    )
    wanted = loss(module, data())
    wanted.backward()
    np.testing.assert_allclose(value, wanted.item(), rtol=1e-5)
    np.testing.assert_allclose(flatten(grads)["inner.fc.weight"], module.inner.fc.weight.grad, atol=1e-5)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: setattr(self, "kept", torch.distributions.Normal(x, 1.0, False)),
        lambda self, x: setattr(self, "kept", x if x.sum() > 0 else -x),
    ],
)
def test_what_cannot_be_handed_on_is_refused(forward):
    model, params, state = fn.interop.from_torch(Net(forward, kept=0))
    with pytest.raises(fn.interop.TracingError, match=r"attribute 'kept'.*run_torch"):
        jax.jit(lambda x: model.apply(params, state=state, method=lambda m: (m(x), m.kept)))(arrays(data()))


def list_that_a_hook_fills():
    module = Net(lambda self, x: self.seen.clear() or self.fc(x) + sum(self.seen), seen=[])
    seen = module.seen
    module.fc.register_forward_hook(lambda layer, args, out: seen.append(out.sin()))
    return module


class Saver:
    def __init__(self, layer):
        self.features, self.handle = 0, layer.register_forward_hook(self.save)

    def save(self, layer, args, out):
        self.features = out


def object_that_holds_its_hook():
    layer = nn.Linear(4, 4)
    reader = Net(lambda self, x: x * self.saver.features, saver=Saver(layer))
    return Net(lambda self, x: self.reader(self.layer(x)), reader=reader, layer=layer)


def blocks_that_share_a_dict():
    shared = {"scale": 1.0}
    writer = Net(lambda self, x: self.shared.update(scale=self.fc(x)) or x, shared=shared)
    return nn.Sequential(writer, Net(lambda self, x: x * self.shared["scale"], shared=shared))


@pytest.mark.parametrize(
    "make", [list_that_a_hook_fills, object_that_holds_its_hook, blocks_that_share_a_dict]
)
def test_what_is_shared_stays_shared(make):
    torch.manual_seed(0)
    module = make()
    torch.manual_seed(0)
    check(module, data(), reference=expected(make(), (data(),), {}))


def test_a_modules_own_train_changes_settings_and_drops_caches():
    class Switching(Net):
        def train(self, mode=True):
            self.scale, self.cache = 2.0 if mode else 3.0, None if mode else self.cache
            return super().train(mode)

    def forward(self, x):
        if self.cache is None and not self.training:
            self.cache = self.fc.bias.detach() + 0
        return x * self.scale + (0 if self.training else self.cache)

    module, x = Switching(forward, cache=None).eval(), arrays(data())
    module(data())
    model, params, state = fn.interop.from_torch(module)
    params["fc"]["bias"] = np.ones(4, np.float32)
    np.testing.assert_allclose(model.apply(params, x, state=state), 3 * x + 1, rtol=1e-6)
    np.testing.assert_allclose(model.apply(params, x, state=state, train=True), 2 * x)
    assert module.scale == 3.0 and module.cache is not None


def test_an_alias_of_a_parameter_is_not_frozen():
    module = Net(lambda self, x: x @ self.alias)
    module.alias = module.fc.weight.data.t()
    with pytest.raises(fn.interop.TracingError, match="shares a parameter's memory"):
        run(module, data())


@dataclasses.dataclass(frozen=True)
class Batch:
    extra: object


def test_arrays_go_in_inside_objects_and_a_named_tuple_unpacks():
    model, params, state = fn.interop.from_torch(Net(lambda self, batch: batch.extra["x"].max(1)))
    batch = Batch(collections.UserDict(x=data().numpy()))
    values, indices = out = model.apply(params, batch, state=state)
    assert (values == data().amax(1).numpy()).all() and out.values is values and out.indices is indices
    assert type(batch.extra["x"]) is np.ndarray
