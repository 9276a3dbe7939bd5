"""The masks that every form of attention is tested with."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import funcnn as fn
import funcnn.functional as F
from tests.data import normal

attend = partial(F.scaled_dot_product_attention, enable_gqa=True)


def padding(*rows):
    return np.stack(rows)[:, None, None]


def documents(n):
    """Two rows of ids. The first has a document of one token, and the second an id that comes back."""
    at = np.arange(n)
    return np.stack([np.searchsorted([1, n // 3, n - 4], at, "right"), 7 - (at // (n // 3)) % 2])


# From the number of queries to that of the keys, and the options.
CASES = {
    "causal": lambda n: (n, {"is_causal": True}),
    "right padding": lambda n: (
        n,
        {"is_causal": True, "attn_mask": padding(np.arange(n) < n // 3, np.arange(n) < 0)},
    ),
    "left padding and holes": lambda n: (
        n,
        {"is_causal": True, "attn_mask": padding(np.arange(n) > n * 2 // 3, np.arange(n) % 3 > 0)},
    ),
    "padded keys of another length": lambda n: (
        n + 6,
        {"attn_mask": padding(np.arange(n + 6) < n // 2, np.arange(n + 6) < n + 6)},
    ),
    "packed": lambda n: (n, {"is_causal": True, "segment_ids": documents(n)}),
    "window": lambda n: (n, {"is_causal": True, "window": n // 7}),
    "window on both sides": lambda n: (n, {"window": n // 7}),
    "prefill into a longer cache": lambda n: (2 * n, {"is_causal": True}),
    "later tokens of a cache": lambda n: (
        2 * n,
        {
            "is_causal": True,
            "window": n // 5,
            "query_offset": n // 2,
            "segment_ids": (documents(2 * n)[:, n // 2 : n // 2 + n], documents(2 * n)),
        },
    ),
    "all at once": lambda n: (
        n,
        {
            "is_causal": True,
            "window": n // 2,
            "softcap": 1.5,
            "segment_ids": documents(n),
            "attn_mask": padding(np.arange(n) < n - 3, np.arange(n) > 1),
        },
    ),
}


def operands(name, length, size=4, heads=(4, 2)):
    """The query, key and value, a cotangent, and the options of a case."""
    keys, options = CASES[name](length)
    shapes = (2, heads[0], length, size), *[(2, heads[1], keys, size)] * 2
    return (
        [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)],
        normal(*shapes[0], seed=3),
        options,
    )


def with_gradients(function):
    """From a cotangent and the arguments to the output and the gradients."""

    def run(g, *arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(g)

    return run


def halved(name, length, *, size=4, heads=(4, 2), dtype=jnp.bfloat16, plan=None, **changes):
    """A case in half precision, `with_gradients`, and its arguments."""
    arrays, g, options = operands(name, length, size, heads)
    options |= changes
    run = under(plan, length, options) if plan else with_gradients(partial(attend, **options))
    return run, [x.astype(dtype) for x in (g, *arrays)]


class Attend(fn.Module):
    def forward(self, tokens, arrays, options):
        return attend(*arrays, **options)


def context_plan(devices=None, **sizes):
    return fn.sharding.Plan(fn.sharding.mesh(devices=devices, **sizes), context_axis="context")


def under(plan, length, options):
    """Attention inside a model whose batch is placed by the plan, `with_gradients`."""
    model, tokens = plan.attach(Attend()), np.zeros((2, length), int)
    return with_gradients(lambda *arrays: model.apply({}, tokens, arrays, options))


def dense_mask(
    length,
    keys,
    *,
    attn_mask=True,
    is_causal=False,
    window=None,
    segment_ids=None,
    query_offset=0,
    softcap=None,
):
    behind = query_offset + np.arange(length)[:, None] - np.arange(keys)
    mask = attn_mask & ((behind >= 0) | (not is_causal)) & (abs(behind) < (window or np.inf))
    if segment_ids is None:
        return mask
    of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
    return mask & (of_queries[:, None, :, None] == of_keys[:, None, None, :])
