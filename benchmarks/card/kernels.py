"""Each GPU kernel's result and gradients, under a random cotangent, against a reference."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import funcnn as fn
import funcnn.functional as F
from funcnn.ops.grouped import grouped_product
from funcnn.ops.routing import Routes, routed
from funcnn.ops.wide import wide_linear

CUDNN = "__cudnn$fmha"
# A fault in a few rows, such as those at the edge of a tile, vanishes in an array's norm. So rows are compared too.
ROW_ALLOWANCE = 10
# A reference runs once, so timing candidates for its kernels would be most of its cost.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Check(NamedTuple):
    """A function of arrays of these shapes. Its reference is itself in float32, with funcnn's kernels turned off.

    Attributes:
        tolerance: Of the error's norm, as a share of the reference's.
        call: What a GPU's compiled program must call.
        on_cpu: Whether the CPU computes the reference, because what is checked is a choice of XLA's.
    """

    function: Callable
    shapes: list
    dtype: str = "bfloat16"
    tolerance: float = 0.02
    call: str = ""
    on_cpu: bool = False


def _attention(n):
    """Checks at length `n`. With 64 heads in a batch, cuDNN's tiles have 1,024 tokens."""
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    causal, place, heads = partial(attend, is_causal=True), np.arange(n), min(32, n // 9 * 2)
    fused = partial(Check, call=CUDNN)

    def shapes(queries=n, keys=n, size=64, groups=heads // 4):
        return [(2, heads, queries, size), *[(2, groups, keys, size)] * 2]

    def padding(*rows):
        return np.stack(rows)[:, None, None]

    def looped(q, k, v):
        layer = jax.checkpoint(lambda q, _: (q + causal(q, k, v), None), prevent_cse=False)
        return jax.lax.scan(layer, q, length=2)[0]

    def rectangular(q, k, v):
        return attend(q, k, v, jax.random.bernoulli(jax.random.key(0), 0.5, (n, n)))

    documents = np.stack([place // (n // 7 + 1), place > n // 2]).astype(np.int32)
    window = n // 23 + 2
    return {
        "causal": fused(causal, shapes()),
        "float16, no groups": fused(causal, shapes(groups=heads), "float16"),
        "across, odd lengths": fused(attend, shapes(n // 2 + 1, n - 1)),
        "causal, odd length and head": fused(causal, shapes(n - 1, n - 1, 20)),
        "head of 128": fused(causal, shapes(size=128)),
        "head of 256": Check(causal, shapes(size=256)),
        "right padding": fused(partial(causal, attn_mask=padding(place < n // 3, place < n)), shapes()),
        "a row of padding": fused(partial(attend, attn_mask=padding(place < 0, place < n - 5)), shapes()),
        "left padding": fused(partial(causal, attn_mask=padding(place > n // 2, place > 2)), shapes()),
        "window": fused(partial(causal, window=window), shapes()),
        "packed": fused(partial(causal, segment_ids=documents), shapes()),
        "packed, window": fused(partial(causal, segment_ids=documents, window=window), shapes()),
        "one document": fused(partial(causal, segment_ids=0 * documents), shapes()),
        "after a cache": fused(partial(causal, query_offset=n - n // 3), shapes(n // 3)),
        "any mask": fused(rectangular, shapes()),
        "scan and remat": fused(looped, shapes()),
        "soft cap": Check(partial(causal, softcap=2.0), shapes()),
        "bias, dropout": Check(partial(causal, dropout_p=0.25, rng=jax.random.key(0)), [*shapes(), (n, n)]),
        "float32": Check(causal, shapes(), "float32", 1e-4),
    }


def _products(n):
    def fp8(recipe, x, weight):
        layer = fn.fp8.FP8Linear(n, 2 * n, bias=False, recipe=recipe)
        return layer.apply({"weight": weight}, x, state=layer.init_state())

    def grouped(ends, x, weights):
        return grouped_product(x, weights, ends)

    def expert(weight, _, rows, __):
        return F.silu(F.linear(rows, weight))

    def experts(x, shares, weights):
        # Uneven loads, and an expert without any.
        first = np.random.default_rng(0).choice(3, len(x), p=[0.7, 0.29, 0.01])
        routes = Routes(np.int32([first, first + 1]).T, shares)
        return routed(x, routes, weights, None, expert=expert, among=len(weights))

    def loss(x, weight):
        return F.linear_cross_entropy(x / 8, weight, np.arange(len(x)) % len(weight))

    on_cpu, shapes = partial(Check, on_cpu=True), [(4 * n, n), (2 * n, n)]
    recipes = "tensorwise", "rowwise", "blockwise", "delayed"
    return {
        **{f"FP8, {recipe}": on_cpu(partial(fp8, recipe), shapes, tolerance=0.01) for recipe in recipes},
        "grouped product": Check(partial(grouped, np.int32([n, n, 3 * n - 1])), [(4 * n, n), (3, n, n)]),
        "float32 weight gradient": Check(lambda x, w: wide_linear(x, w.astype(jnp.float32), None), shapes),
        "routed experts": Check(experts, [(4 * n, n), (4 * n, 2), (5, n, n)]),
        "chunked loss": on_cpu(loss, shapes),
        # TF32 would be off by 3e-4.
        "float32 linear": on_cpu(F.linear, shapes, "float32", 2e-5),
        "float32 convolution": on_cpu(F.conv2d, [(2, n // 8, 16, 16), (32, n // 8, 3, 3)], "float32", 2e-5),
    }


def checks(tiny):
    attention = {f"attention, {name}": check for name, check in _attention(18 if tiny else 2304).items()}
    return attention | _products(16 if tiny else 512)


def passes(function, g, *arrays):
    y, pullback = jax.vjp(function, *arrays)
    return y, *pullback(g.astype(y.dtype))


def error_of(actual, expected):
    """The error's share of the norm, or that of the worst row over its allowance. It is NaN if an element is."""
    actual, expected = (np.atleast_1d(np.asarray(x).astype(np.float32)) for x in (actual, expected))
    errors, norms = (np.linalg.norm(x, axis=-1).astype(float) for x in (actual - expected, expected))
    whole, usual = (np.sqrt(np.mean(x**2)) for x in (errors, norms))
    return float(np.maximum(whole / usual, np.max(errors / (norms + usual)) / ROW_ALLOWANCE))


def run(check):
    rng = np.random.default_rng(0)

    def draw(shape):
        return rng.standard_normal(shape, np.float32).astype(jnp.dtype(check.dtype))

    arrays = [draw(shape) for shape in check.shapes]
    arrays.insert(0, draw(jax.eval_shape(check.function, *arrays).shape))
    both = jax.jit(partial(passes, check.function))
    compiled = both.lower(*arrays).compile()
    actual = jax.device_get(compiled(*arrays))
    device = jax.devices("cpu" if check.on_cpu else None)[0]
    with fn.reference_kernels():
        wide = jax.device_put([x.astype(np.float32) for x in arrays], device)
        expected = both.lower(*wide).compile(UNTUNED)(*wide)
    error = float(np.max([error_of(*pair) for pair in zip(actual, expected, strict=True)]))
    result = {"difference": error, "tolerance": check.tolerance}
    if not error <= check.tolerance:
        result["error"] = "it differs from its reference"
    elif jax.default_backend() == "gpu" and check.call not in compiled.as_text():
        result["error"] = f"it is right, but does not call {check.call}"
    return result
