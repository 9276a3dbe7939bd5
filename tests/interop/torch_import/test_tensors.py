"""In-place operations, views, autograd's switches and dtypes mean what they mean in PyTorch."""

import jax
import numpy as np
import pytest

import funcnn as fn
from tests.interop.torch_import.helpers import Net, check, data, nn, run, torch

F = nn.functional
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def write_through_nested_views(self, x):
    y = self.fc(x)
    early = y[0]
    y.t()[1:3].unsqueeze(0).mul_(2)
    y[:, ::2] += y[:, 1::2]
    y.diagonal().neg_()
    y.view(-1)[5].zero_()
    return y, early


@case
def copies_do_not_alias(self, x):
    y = self.fc(x)
    y.t().contiguous().add_(1)
    y.t().reshape(-1).add_(2)
    y.contiguous().add_(3)
    y.reshape(-1).add_(4)
    y.float().add_(5)
    F.dropout(y, 0.5, training=False).add_(6)
    return y


@case
def constant_filled_with_traced_values(self, x):
    out = torch.zeros(3, 4)
    row = out[2]
    out[0] = 1.0
    for i in (1, 2):
        out[i] = self.fc(x[i] + out[i - 1])
    out[out > 0.5] = 0.25
    return out, row


@case
def shape_changed_in_place(self, x):
    y = self.fc(x)
    z = y[:]
    z.unsqueeze_(0).transpose_(1, 2)[0, 0] = 7
    return y, z


@case
def no_grad_and_detach(self, x):
    y = self.fc(x)
    with torch.no_grad():
        z = self.fc(y) * self.fc.bias
        w = y[0]
    return y * z + y.detach() * y.data + w.detach()


@case
def writes_that_autograd_does_not_see(self, x):
    y = self.fc(x) + 0
    y.data.mul_(3)
    with torch.no_grad():
        y.clamp_(-1, 1)
    return y * y


@case
def a_detached_tensor_takes_the_gradient_of_what_is_written_to_it(self, x):
    y = self.fc(x)
    with torch.no_grad():
        table = torch.arange(12.0).view(3, 4).detach()
    table += y
    base = y + 1
    own = base.detach()
    own[1:] += y[1:] * y[1:]
    own[2] = 0
    base.mul_(2)
    return table.sin(), own.sin(), base.sin()


@case
def buffer_changed_in_place_and_read(self, x):
    y = self.fc(x) * self.total.clone()
    self.total[1:].mul_(0.5).add_(y.detach().mean())
    return y + self.total


@case
def buffer_replaced(self, x):
    old = self.total
    self.total = old + self.fc(x).detach().sum(0)
    return self.fc(x) * old * self.total


@case
def out_argument(self, x):
    torch.add(self.total, 1, out=self.total)
    return torch.mul(x, 2, out=torch.empty(0)) * self.fc(x)


@case
def indices_are_int64(self, x):
    y = self.fc(x)
    best = y.argmax(1)
    assert best.dtype == torch.int64
    return y.gather(1, best[:, None]), F.one_hot(best, 4) * y, y[:, best[0]], y[best[1] % 3, 1:], best / 2


@case
def a_hash_has_64_bits(self, x):
    ids = (x.abs() * 1000).long()
    mixed = (ids * 2654435761 + torch.tensor([2**40, 1, 2, 3])) ^ (ids << 35)
    mixed[0] *= 31
    mixed[1] = 5
    return self.fc(x)[mixed.sum(1) % 3], mixed > 2**41, mixed / 2**40, mixed % 1009


@case
def branches_on_constants(self, x):
    sizes = torch.arange(x.shape[0]) + 1
    if sizes.sum() > 5 and sizes.tolist() == [1, 2, 3] and torch.ones_like(x).all():
        x = x[sizes > 1].repeat_interleave(sizes[1:], 0)
    return self.fc(x) * float(sizes[-1]) * torch.tensor([sizes[0], sizes[1], x[0, 0], 2.0])


@case
def strided_view(self, x):
    return self.fc(x).t()[1:].as_strided((2, 2), (2, 4))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, g):
        return -ctx.scale * g, None


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, g: g)


class Two(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y = (x * weight).round()
        ctx.save_for_backward(x, y)
        return y, x.sign()

    @staticmethod
    def backward(ctx, g, h):
        x, y = ctx.saved_tensors
        return g * y + h, (g * x).sum(0)


@case
def custom_backward(self, x):
    a, b = Two.apply(Reversed.apply(self.fc(x), 0.5), self.fc.bias)
    return Reversed.apply(a, 2.0), b * a


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x + 1, x * 2))
    backward = staticmethod(lambda ctx, g, h: (g + h).clamp(-0.5, 0.5))


@case
def custom_backward_that_is_not_linear(self, x):
    return Clipped.apply(self.fc(x))


@case
def a_list_updated_at_once_and_a_parameter_frozen(self, x):
    self.total, self.fc.bias.requires_grad = self.total.flip(0), False
    torch._foreach_mul_([self.total], 2.0)
    return self.fc(x) + self.total


@case
def custom_backward_between_writes(self, x):
    y = torch.zeros(3, 4)
    y[1:] = self.fc(x)[1:]
    z = Reversed.apply(y * 1, 2.0) + Reversed.apply(y, 3.0)
    w = self.fc(x)
    rounded = Rounded.apply(w)
    w.mul_(5)
    return z, rounded, w


@case
def old_constructors(self, x):
    sizes = torch.arange(4)
    made = torch.Tensor([sizes[1], 2, 3, 4]) * torch.LongTensor([1, 2, 3, sizes[2]]) + x.new([1.0])
    return self.fc(x) * made * x.new(4).fill_(2) * torch.from_numpy(np.asarray(sizes) + 1)


@case
def a_layer_changed_by_forward(self, x):
    return torch.func.functional_call(self.fc, {"weight": self.fc.weight.t()}, x) + self.fc(x)


@case
def a_layer_moved_to_where_it_is(self, x):
    self.fc = self.fc.to(x.device, torch.float32)
    return self.fc(x)


@case
def checkpoint(self, x):
    return torch.utils.checkpoint.checkpoint(self.fc, self.fc(x), use_reentrant=False)


@pytest.mark.parametrize("name", CASES)
def test_equals_pytorch(name):
    check(Net(CASES[name]), data())


@pytest.mark.parametrize("name", ["write_through_nested_views", "buffer_replaced", "custom_backward"])
def test_equals_pytorch_under_remat_and_without_jit(name):
    module = Net(lambda self, x: self.inner(self.fc(x)), inner=Net(CASES[name]))
    check(module, data(), rewrite=lambda model: fn.replace(model, fn.Remat, "inner"), jit=lambda f: f)


def test_a_child_changes_its_argument_even_under_remat():
    def forward(self, x):
        y = self.fc(x)
        self.inner(y[1:])
        self.relu(y[0])
        return y

    module = Net(forward, relu=nn.ReLU(inplace=True), inner=Net(lambda self, x: x.add_(self.fc.bias)))
    check(module, data())
    check(module, data(), rewrite=lambda model: fn.replace(model, fn.Remat, "inner"))


OUTSIDE = nn.Parameter(torch.ones(4))
REFUSED = {
    "changes a parameter": lambda self, x: self.fc.weight.data.clamp_(0, 1),
    "hook on a tensor": lambda self, x: self.fc(x).register_hook(torch.neg),
    "no parameter of the imported module": lambda self, x: x * OUTSIDE,
    "calls PyTorch's autograd": lambda self, x: torch.autograd.grad(self.fc(x).sum(), x),
    "use_reentrant=False": lambda self, x: torch.utils.checkpoint.checkpoint(self.fc, x, use_reentrant=True),
    "needs the values": lambda self, x: x[x > 0],
    "jax_enable_x64": lambda self, x: (x, torch.tensor([2**40])),
    "torch.Generator": lambda self, x: torch.rand(3, generator=torch.Generator()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_kept_is_refused(message):
    with pytest.raises(fn.interop.TracingError, match=message):
        run(Net(REFUSED[message]), data())


def test_an_unknown_operator_names_itself_and_can_be_registered():
    @torch.library.custom_op("funcnn_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() ** 3)

    cube.register_fake(torch.empty_like)
    module = Net(lambda self, x: self.inner(x), inner=Net(lambda self, x: cube(x)))
    with pytest.raises(
        fn.interop.TracingError, match=r"(?s)^inner: .*funcnn_tests.cube.*register_op.*cube\(x\)"
    ):
        run(module, data())
    fn.interop.register_operator(cube)(lambda x: x**3)
    np.testing.assert_allclose(run(module, data()), data() ** 3, rtol=1e-6)


@pytest.mark.parametrize(
    "draw",
    [
        lambda self, x: F.dropout(x, 0.5, self.training),
        lambda self, x: F.dropout(x.clone(), 0.5, self.training, inplace=True),
        lambda self, x: torch.randn(x.shape),
        lambda self, x: x.new_empty(x.shape).bernoulli_(0.5),
        lambda self, x: torch.empty(x.shape).normal_(),
        lambda self, x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
    ],
)
def test_randomness_comes_from_rng(draw):
    model, params, state = fn.interop.from_torch(Net(lambda self, x: (draw(self, x), draw(self, x))))
    before = torch.get_rng_state()
    call = jax.jit(lambda key: model.apply(params, data(16, 4).numpy(), state=state, train=True, rng=key))
    (a, b), (again, _), (other, _) = (call(jax.random.key(seed)) for seed in (0, 0, 1))
    assert (a == again).all() and (a != b).any() and (a != other).any()
    assert torch.equal(before, torch.get_rng_state())
