"""The tree of modules carries over, and the result is an ordinary funcnn model."""

import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from funcnn.core import Wrapper
from funcnn.core.paths import flatten
from tests.interop.torch_import.helpers import Net, arrays, check, data, expected, nn, run, torch

KEY = jax.random.key(0)
utils = nn.utils


def inner(self, x):
    return self.inner(self.fc(x))


def hooked():
    module = Net(inner, inner=nn.Linear(4, 4))
    module.inner.register_forward_pre_hook(lambda _, args: args[0].sin())
    module.inner.register_forward_hook(lambda layer, args, out: out * layer.bias * module.fc.bias)
    module.register_forward_hook(lambda _, args, kwargs, out: out + args[0], with_kwargs=True)
    return module


def tied():
    module = Net(lambda self, x: self.inner(self.again(self.fc(x))) @ self.fc.weight, inner=nn.Linear(4, 4))
    module.inner.weight, module.again = module.fc.weight, module.fc
    return module


def frozen_parts():
    module = Net(inner, inner=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4)))
    module.inner[:2].eval()
    module.fc.bias.requires_grad_(False)
    return module


def reserved_names():
    module = Net(lambda self, x: self.init(self.state(x, train=2.0, rng=1.0)) * self.with_ * self.rng(x))
    module.state = Net(lambda self, x, train, rng: x * train + rng)
    module.init, module.rng, module.with_ = nn.Linear(4, 4), nn.Tanh(), nn.Parameter(data(4))
    return module


def containers():
    def forward(self, x):
        for layer, scale in zip(self.list[::-1], self.scales, strict=True):
            x = self.dict["init"](layer(x)) * scale if isinstance(layer, nn.Linear) else layer(x)
        return x * self.plain * self.unregistered[0](x)

    module = Net(forward, list=nn.ModuleList([nn.Linear(4, 4), nn.GELU()]), plain=data(4))
    module.scales, module.dict = nn.ParameterList([data(4), data(1)]), nn.ModuleDict({"init": nn.Tanh()})
    module.unregistered = [module.fc]
    return module


def called_twice():
    scaled = Net(lambda self, x, *, scale: self.fc(x) * scale)
    return Net(lambda self, x: self.inner(x, scale=2) + self.inner(x[:1], scale=-3), inner=scaled)


def changed_by_forward():
    def forward(self, x):
        self.act.negative_slope = 0.5
        return self.norm.eval()(self.act(self.fc(x)))

    return Net(forward, act=nn.LeakyReLU(), norm=nn.BatchNorm1d(4))


MODULES = {
    "changed by forward": changed_by_forward,
    "hooks": hooked,
    "ties": tied,
    "frozen parts": frozen_parts,
    "reserved names": reserved_names,
    "containers": containers,
    "called twice": called_twice,
    "weight norm": lambda: Net(inner, inner=utils.parametrizations.weight_norm(nn.Linear(4, 4))),
    "spectral norm": lambda: Net(inner, inner=utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "spectral norm by a hook": lambda: Net(inner, inner=utils.spectral_norm(nn.Linear(4, 4))),
    "statistics read by the parent": lambda: Net(
        lambda self, x: self.inner(x) + self.inner.running_var, inner=nn.BatchNorm1d(4, momentum=None)
    ),
    "lstm": lambda: Net(inner, inner=nn.LSTM(4, 3)),
    "transformer": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODULES)
def test_equals_pytorch_and_its_state_dict_goes_back(name):
    torch.manual_seed(0)
    module = MODULES[name]()
    # A copy of a module shares its closures with the original, so the reference is built anew.
    torch.manual_seed(0)
    reference = MODULES[name]()
    model, params, state = check(module, data(), reference=expected(reference, (data(),), {}))
    tensors = {
        key: torch.tensor(np.array(v)) for key, v in fn.checkpoint.state_dict(model, params, state).items()
    }
    assert all(torch.equal(tensors[key], value) for key, value in module.state_dict().items())
    module.load_state_dict(tensors, strict=True)


def test_layers_that_funcnn_has_become_those_layers():
    layers = (
        nn.Conv2d(2, 2, 3),
        nn.BatchNorm2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(2, 3, False),
    )
    model, _, _ = fn.interop.from_torch(nn.Sequential(*layers))
    assert model == fn.Sequential(
        fn.Conv2d(2, 2, 3), fn.BatchNorm2d(2), fn.ReLU(), fn.Flatten(), fn.Linear(2, 3, False)
    )
    assert type(fn.interop.from_torch(MODULES["transformer"]())[0]) is fn.TransformerEncoder


def test_the_mode_comes_from_the_call_unless_train_is_overridden():
    class Backbone(Net):
        def train(self, mode=True):
            super().train(mode).held.eval()
            return self

    module = Backbone(lambda self, x: self.held(self.free(x)), held=nn.BatchNorm1d(4), free=nn.BatchNorm1d(4))
    model, params, state = fn.interop.from_torch(module.eval())
    _, state = model.apply_with_state(params, state, data().numpy(), train=True)
    assert (state["free"]["num_batches_tracked"], state["held"]["num_batches_tracked"]) == (1, 0)


def test_an_argument_that_apply_keeps_is_passed_by_position_or_refused():
    class Flagged(nn.Module):
        def forward(self, x, state, train=True):
            return x + state * train

    model, params, _ = fn.interop.from_torch(Flagged())
    assert model.apply(params, jnp.ones(()), jnp.ones(()), False) == 1
    with pytest.raises(TypeError, match="declares `train`"):
        model.apply(params, jnp.ones(()), jnp.ones(()), train=False)


@pytest.mark.parametrize(
    "hook", [lambda m: m.fc.register_full_backward_hook(print), lambda m: m.fc.bias.register_hook(torch.neg)]
)
def test_backward_hooks_are_refused(hook):
    module = Net(inner)
    hook(module)
    with pytest.raises(fn.interop.TracingError, match=r"^fc.*hook"):
        fn.interop.from_torch(module)


def test_a_model_compares_pickles_and_keeps_no_weights():
    module = hooked()
    weight = weakref.ref(module.fc.weight)
    model, params, state = fn.interop.from_torch(module)
    wanted = module(data()).detach()
    module.fc.weight.data.zero_()
    del module
    gc.collect()
    assert weight() is None
    np.testing.assert_allclose(model.apply(params, data().numpy(), state=state), wanted, atol=1e-6)

    first, second, other = (fn.interop.from_torch(Net(inner, inner=nn.ELU(), size=n))[0] for n in (1, 1, 2))
    assert first == second == pickle.loads(pickle.dumps(first)) == copy.deepcopy(first) != other
    assert hash(first) == hash(second) and first.size == 1 and repr(first).startswith("Net(")


def test_a_module_on_the_meta_device_gives_shapes():
    with torch.device("meta"):
        module = Net(inner, inner=nn.Linear(4, 2))
    model, params, state = fn.interop.from_torch(module, dtype=jnp.bfloat16)
    out = jax.eval_shape(lambda p, s: model.apply(p, jnp.ones((5, 4), jnp.bfloat16), state=s), params, state)
    assert (out.shape, out.dtype) == ((5, 2), jnp.bfloat16)


@dataclasses.dataclass
class Result:
    value: object
    label: str
    extra: object = None


def test_objects_come_out_as_pytrees_and_go_back_in():
    def forward(self, x):
        return Result(self.fc(x.value if isinstance(x, Result) else x), "done")

    module = Net(forward)
    model, params, state = fn.interop.from_torch(module)
    call = jax.jit(lambda x: model.apply(params, x, state=state))
    out = call(call(data().numpy()))
    assert out.label == "done" and out.extra is None and out[0] is out["value"] is out.value
    np.testing.assert_allclose(out.value, module(module(data())).value.detach(), atol=1e-6)
    exported = jax.export.export(call)(jax.ShapeDtypeStruct((3, 4), jnp.float32))
    with pytest.raises(fn.interop.TracingError, match="symbolic shape"):
        jax.export.export(call)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), jnp.float32))
    pytest.importorskip("flatbuffers")
    again = jax.export.deserialize(exported.serialize()).call(data().numpy())
    assert again.label == "done" and (again.value == call(data().numpy()).value).all()


def test_threads_trace_at_once_and_leave_pytorch_as_it_was():
    module = Net(lambda self, x: self.fc(x) + torch.arange(len(x))[:, None])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: (run(module, data(n, 4)), module(data(n, 4))), range(1, 9)))
    for ours, theirs in results:
        assert type(theirs) is torch.Tensor and theirs.grad_fn is not None
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


def test_a_parent_that_reads_a_weight_sees_the_adapter():
    x = data().numpy()
    outputs = []
    for forward in (lambda self, x: self.fc(x), lambda self, x: x @ self.fc.weight.T + self.fc.bias):
        model, params, state = fn.interop.from_torch(Net(forward))
        adapted = fn.lora(model, "fc", rank=2)
        params = adapted.init(KEY, reuse=params)
        params["fc"]["lora_B"]["weight"] += 1
        outputs.append(jax.value_and_grad(lambda p: adapted.apply(p, x, state=state).sum())(params))  # noqa: B023
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *outputs)
    assert flatten(outputs[1][1])["fc.lora_A.weight"].any()


def test_a_replaced_or_wrapped_child_is_what_runs():
    class Doubled(Wrapper):
        def forward(self, x):
            return 2 * self.module(x)

    module = Net(inner, inner=Net(lambda self, x: self.fc(x).tanh()))
    module.inner.register_forward_hook(lambda *call: call[2] + 1)
    model, params, state = fn.interop.from_torch(module)
    changed = fn.replace(fn.replace(model, Doubled, "inner"), lambda _: fn.Identity(), "fc")
    out = changed.apply({"inner": params["inner"]}, arrays(data()), state=state)
    np.testing.assert_allclose(out, 2 * module.inner(data()).detach(), atol=1e-6)


def test_bags_patches_and_losses_become_funcnns_own_layers():
    def forward(self, x, ids):
        y = self.own["pair"](self.own["bag"](ids.flatten(), torch.tensor([0, 2, 2])), x)
        y = self.own["fold"](self.own["unfold"](y[None]))[0]
        near = self.own["triplet"](y, x, -x) + self.by_function(y, x, -x) + self.by_module(y, x, -x)
        ctc = self.own["ctc"](y.log_softmax(-1), ids[0], (3,), (2,))
        return near, ctc, self.own["margin"](y, ids[:, 0]), self.own["normal"](y, x, 0.5)

    own = {
        "bag": nn.EmbeddingBag(4, 2, mode="max", padding_idx=3),
        "pair": nn.Bilinear(2, 4, 4, bias=False),
        "unfold": nn.Unfold(2, padding=(1, 0)),
        "fold": nn.Fold((3, 4), 2, padding=(1, 0)),
        "triplet": nn.TripletMarginWithDistanceLoss(swap=True),
        "ctc": nn.CTCLoss(),
        "margin": nn.MultiMarginLoss(2, weight=data(4)),
        "normal": nn.GaussianNLLLoss(full=True),
    }
    module = Net(
        forward,
        own=nn.ModuleDict(own),
        by_function=nn.TripletMarginWithDistanceLoss(distance_function=torch.cdist),
        by_module=nn.TripletMarginWithDistanceLoss(distance_function=Net(lambda self, a, b: self.fc(a) * b)),
    )
    model, _, _ = fn.interop.from_torch(module)
    assert [type(model.own[name]) for name in own] == [
        getattr(fn, type(each).__name__) for each in own.values()
    ]
    check(module, data(), torch.tensor([[1, 2], [0, 3], [2, 2]]))
