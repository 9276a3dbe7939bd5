"""Operators give PyTorch's values and gradients, above all where JAX's own would differ.

`python -m benchmarks.scoreboard.operators` runs PyTorch's own samples of every operator.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from tests.interop.torch_import.helpers import Net, arrays, check, data, nn, run, torch

F, L, S = nn.functional, torch.linalg, torch.special
rnn = nn.utils.rnn
NAN, INF = math.nan, math.inf

TIES = torch.tensor([[1.0, 0, 1, -2], [0, 0, 0, 0], [3, -2, -2, 3]])
GAPS = torch.tensor([[1.0, NAN, -INF, 2], [0.5, 3, -1, INF], [-NAN, 4, 2, 1]])
IDS = torch.tensor([[2, 0, 2, 1], [2, 1, 0, 1], [0, 0, 2, 1]])
SIGNED = torch.tensor([[-7, 7, -1, 0], [5, -5, 1, 2], [3, -3, 9, -8]])
X, SQUARE, IMAGE = data(), data(2, 4, 4), data(2, 2, 4, 5)
POSITIVE = SQUARE @ SQUARE.mT + torch.eye(4)
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def ctc(x, labels, steps, lengths):
    log_probs = x.log_softmax(-1)
    return (
        F.ctc_loss(x, labels, steps, lengths, zero_infinity=True),
        F.ctc_loss(log_probs, labels.flatten()[:6], steps, lengths, reduction="none", zero_infinity=True),
    )


def bags(x, ids):
    starts = torch.tensor([0, 2, 2, 7])
    return [F.embedding_bag(ids.flatten(), x, starts, mode=mode) for mode in ("sum", "mean", "max")]


# A function, and its arguments. Floating-point ones get gradients, and all are traced.
CASES = {
    "promotion": (lambda x, n: (n / 2, n * 0.5, n + (n > 0), n.sqrt(), n == 2.5, x.half() * n), X, SIGNED),
    "half times a large number": (lambda n: (n.half() / 1e5, n.half() / 64 * 1e5), SIGNED),
    "integer division": (lambda n: (n // -2, n % -3, n.fmod(3), n.div(2, rounding_mode="trunc")), SIGNED),
    "integer powers": (
        lambda n, i: (n ** (i - 1), 2**i, n.gcd(i), n.relu(), F.hardtanh(n, -2, 3)),
        SIGNED,
        IDS,
    ),
    "places in 64-bit products": (
        lambda n: ((n * 2**40).argmax(1), (n * n).min(0), (n * n).mode().values, (n * 2).diagonal()),
        SIGNED,
    ),
    "hermitian pseudo-inverse": (lambda a: L.pinv(a + 3 * torch.eye(4), hermitian=True), SQUARE),
    "division by zero": (lambda x: (x.detach() // 0.0, x.detach() % 0.0, x % 1.5), TIES),
    "gradients at zero": (
        lambda x: (x.abs(), x.sinc(), x.copysign(-x), x.xlogy(x.detach().abs()), x.sgn()),
        TIES,
    ),
    "zero to the zero": (lambda x: x.abs() ** x.abs(), TIES),
    "gradients at bounds": (lambda x: (x.clamp(0, 1), x.maximum(x.flip(1)), x.fmin(x.flip(1))), TIES),
    "lengths of zero": (lambda x: [x.norm(p, dim=1) for p in (0.5, 1, 2, 3, INF)] + [x.std(1)], TIES),
    "distances of zero": (lambda x: (torch.cdist(x, x), torch.cdist(x, x, 1), F.pdist(x[[0, 0, 2]])), TIES),
    "tied extremes": (lambda x: (x.max(), x.amax(1), x.min(1), x.cummax(1), x.cummin(0)), TIES),
    "tied ranks": (lambda x: (x.sort(1, descending=True), x.median(), x.median(1), x.mode(1)), TIES),
    "NaN is largest": (lambda x: (x.sort(1), x.topk(2), x.topk(2, largest=False), x.kthvalue(4)), GAPS),
    "NaN in extremes": (lambda x: (x.max(1), x.cummin(1), x.median(1), x.nanmedian(1), x.sign()), GAPS),
    "running totals": (lambda x: (x.cumprod(1), x.logcumsumexp(1), x.prod(1), torch.var_mean(x, 0)), TIES),
    "searching": (
        lambda x, n: (
            torch.searchsorted(x.sort()[0], x, right=True),
            torch.bucketize(n, n[0, 2:]),
            torch.isin(n, n[0] * 3),
        ),
        TIES,
        SIGNED,
    ),
    "counting": (
        lambda x, i: (x.histc(3).detach(), i.float().histc(3, 0, 2), i.nonzero_static(size=11)),
        TIES,
        IDS,
    ),
    "repeats": (lambda x, i: x.repeat_interleave(i[0], 1, output_size=5), X, IDS),
    "negative indices": (
        lambda x, i: (x[-i], x.take(-i), x.index_put([-i[0, :2]], x[1:]), x.index_fill(1, -i[0], 2)),
        X,
        IDS,
    ),
    "repeated places": (
        lambda x, i: (x.scatter(0, i, 2 * x), x.index_add(1, i[0], x, alpha=2), x.gather(0, i)),
        X,
        IDS,
    ),
    "scattered reductions": (
        lambda x, i: [x.scatter_reduce(0, i, x.flip(1), how) for how in REDUCTIONS],
        TIES,
        IDS,
    ),
    "reductions without self": (
        lambda x, i: [x.scatter_reduce(1, i, x.flip(0), how, include_self=False) for how in REDUCTIONS],
        TIES,
        IDS,
    ),
    "masks": (lambda x, i: (x.masked_scatter(i > 0, 2 * x), x.index_put([i > 1], x[0, 0], True)), X, IDS),
    "bags": (bags, TIES, IDS),
    "empty tensors": (
        lambda x, i: (
            x[:0].sum(0),
            x[:0].mean(),
            x[:0].sort(0),
            x.gather(0, i[:0]),
            x[:0][i[:0]],
            x[:0].cumsum(0),
        ),
        X,
        IDS,
    ),
    "scalars": (lambda x: (x.sort(), x.cumsum(0), x.max(0), x.argmax(0), x.softmax(0), x.median(0)), X[0, 0]),
    "transforms": (
        lambda x: (torch.fft.irfft2(torch.fft.rfft2(x) ** 2), torch.fft.ifft(x, norm="ortho").abs()),
        X,
    ),
    "spectrogram": (
        lambda x: x.flatten().stft(8, window=torch.hann_window(8), return_complex=True).abs(),
        SQUARE,
    ),
    "gamma functions": (lambda x: (x.digamma(), x.polygamma(2), S.erfcx(x.abs()), S.i1(x)), X * 9),
    "polynomials": (
        lambda x, n: (S.legendre_polynomial_p(x.detach(), n), S.chebyshev_polynomial_u(x.detach(), n)),
        X,
        SIGNED,
    ),
    "systems": (
        lambda a: (L.solve(a, a[0].T), L.inv(a), L.slogdet(a), L.solve_triangular(a, a, upper=True)),
        SQUARE,
    ),
    "factors": (lambda a: (L.qr(a[:, :3]), L.lu(a), L.svdvals(a), L.pinv(a[:, :3]), L.matrix_exp(a)), SQUARE),
    "one triangle": (
        lambda a: (L.cholesky(a.tril()), L.eigvalsh(a.triu(), "U"), L.cholesky_ex(a.detach() - 3).info),
        POSITIVE,
    ),
    "grids": (
        lambda x, grid: [
            F.grid_sample(x, grid, mode, padding, padding == "border")
            for mode, padding in (("bilinear", "zeros"), ("bilinear", "border"), ("bicubic", "reflection"))
        ],
        IMAGE,
        data(2, 3, 3, 2, seed=1),
    ),
    "patches": (
        lambda x: (
            F.fold(F.unfold(x, 2) ** 2, (4, 5), 2),
            F.max_unpool2d(*F.max_pool2d(x, 2, 1, return_indices=True), 2, 1),
        ),
        IMAGE,
    ),
    "ctc": (ctc, data(5, 3, 3), IDS[:, 1:] % 2 + 1, torch.tensor([5, 4, 2]), torch.tensor([3, 0, 3])),
}


def as_module(function, *args):
    floats = {i: nn.Parameter(arg.clone()) for i, arg in enumerate(args) if arg.is_floating_point()}

    def forward(self, *args):
        return function(*(self.floats[str(i)] if i in indices else arg for i, arg in enumerate(args)))

    indices = set(floats)
    return Net(forward, floats=nn.ParameterDict({str(i): value for i, value in floats.items()}))


@pytest.mark.parametrize("name", CASES)
def test_an_operator_equals_pytorch(name):
    function, *args = CASES[name]
    check(as_module(function, *args), *args)


class Recurrent(nn.LSTM):
    """A subclass, so that PyTorch's own forward runs."""


def test_recurrent_operators_equal_pytorch():
    def forward(self, x):
        packed = rnn.pack_padded_sequence(x, [2, 4], batch_first=True, enforce_sorted=False)
        output, state = self.lstm(packed)
        cell = torch.gru_cell(x[0], x[1], x.flatten(0, 1).repeat(2, 1)[:12], x[0].repeat(3, 1))
        return self.lstm(x), rnn.pad_packed_sequence(output, total_length=5)[0], state, cell

    check(Net(forward, lstm=Recurrent(4, 3, 2, batch_first=True, bidirectional=True, proj_size=2)), SQUARE)


def test_a_mask_keeps_its_gradient_without_jit():
    check(as_module(lambda x: x.masked_select(x > 0), X), X, jit=lambda function: function)


BAD_INDICES = {
    "index": (lambda x, i: x[i[0] - 4], -4),
    "gather": (lambda x, i: x.gather(0, i - 1), -1),
    "index_select": (lambda x, i: x.index_select(0, i[0] - 1), -1),
    "integers": (lambda x, i: i[i[0] + 1].float(), 3),
    "index_put": (lambda x, i: x.index_put([i[0] + 1], x[0]), 3),
    "scatter": (lambda x, i: x.scatter(0, i - 1, x), -1),
    "index_add": (lambda x, i: x.index_add(1, i[0] + 2, x), 4),
    "index_fill": (lambda x, i: x.index_fill(0, i[0] + 1, 0), 3),
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_out_of_range_raises_or_under_jit_gives_nan(name):
    function, index = BAD_INDICES[name]
    module = Net(lambda self, x, i: function(x, i))
    with pytest.raises(IndexError, match=f"expected indices in .* got {index}"):
        run(module, X, IDS, jit=lambda function: function)
    assert jnp.isnan(run(module, X, IDS)).any()


def test_a_constant_index_out_of_range_raises_under_jit():
    with pytest.raises(IndexError, match=r"\[-3, 3\) for dimension 0, got 3"):
        run(Net(lambda self, x: x[[0, 3]]), X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x + 1 // i, "divided by 0"),
        (lambda x, i: L.inv(x[:, :3] * 0), "singular"),
        (lambda x, i: L.cholesky(-x @ x.T), "positive definite"),
        (lambda x, i: x.masked_scatter(i > 0, x[0]), "4 values for 8 places"),
        (lambda x, i: x.multinomial(1).float(), "weights of at least 0"),
    ],
)
def test_what_pytorch_refuses_raises_or_under_jit_gives_nan(function, message):
    module = Net(lambda self, x, i: function(x, i))
    with pytest.raises(ValueError, match=message):
        run(module, X, IDS, jit=lambda function: function)
    assert jnp.isnan(run(module, X, IDS)).all()


@pytest.mark.parametrize(
    "function", [torch.nonzero, torch.unique, lambda i: i.flatten().bincount(minlength=3)]
)
def test_a_shape_that_depends_on_values_is_refused_under_jit(function):
    module = Net(lambda self, i: function(i))
    with pytest.raises(fn.interop.TracingError, match="needs the values"):
        run(module, IDS)
    np.testing.assert_array_equal(run(module, IDS, jit=lambda function: function), function(IDS))


DRAWS = {
    "multinomial": lambda x: (x[:, None] * torch.arange(4.0)).multinomial(2)[:, 1].float(),
    "multinomial with replacement": lambda x: torch.arange(4.0).multinomial(len(x), True).float(),
    "normal": lambda x: torch.normal(x, 2 * x),
    "poisson": lambda x: torch.poisson(3 * x),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "randint_like": lambda x: torch.randint_like(x, 2, 6),
    "gamma": lambda x: torch._standard_gamma(2 * x),
    "rrelu": lambda x: F.rrelu(-x, training=True),
}


def test_random_operators_have_the_distributions_of_pytorch():
    module = Net(lambda self, x: {name: draw(x) for name, draw in DRAWS.items()})
    x = torch.ones(8000)
    ours, theirs = run(module, x), jax.device_get(arrays(module(x)))
    for name in DRAWS:
        moments = [(values.mean(), values.std()) for values in (np.asarray(ours[name]), theirs[name])]
        np.testing.assert_allclose(*moments, atol=0.1 * theirs[name].std(), err_msg=name)
