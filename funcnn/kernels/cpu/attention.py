"""Attention that skips hidden keys in short inputs too, with the products' gradients that XLA:CPU runs fastest.

The keys' and the values' gradients sum over queries. XLA would read the large matrix of weights transposed, in a
kernel of half the speed. Here the small operand is transposed instead, and then the result.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.kernels import attention_tiles
from funcnn.kernels.cpu import fusion
from funcnn.ops.attention import TILE, broadcast_attention, is_long, over_spans, product, spans
from funcnn.ops.attention_masks import Masks, Settings
from funcnn.ops.dispatch import differentiated

# With this many keys in a single span, transposing for the gradients costs more than the faster kernel saves.
_PLAIN_KEYS = range(65, 384)


def _attend(q: Array, k: Array, v: Array, masks: Masks, rng: Array | None, *, settings: Settings) -> Array:
    ranges = spans(q, masks, settings)
    if len(ranges) > 1:
        # Fused with its readers, the sum over the spans would be a kernel full of branches.
        q, k, v = map(fusion.store_gradient, (q, k, v))
        # Cores share out the spans, and finish together if the longest starts first.
        ranges.reverse()
    return over_spans(ranges, _product, q, k, v, masks, rng, settings)


def _over_queries(large: Array, small: Array, shape: tuple[int, ...]) -> Array:
    """`large.mT @ small`, summed to `shape`."""
    if shape[-3:-2] == (1,) and small.shape[:-1] == large.shape[:-1] and small.ndim > 2:
        # The heads that share these keys count as further queries.
        small, large = (jnp.expand_dims(lax.collapse(x, -3, -1), -3) for x in (small, large))
    turned = product(fusion.transposed(small), large, False)
    return fusion.transposed(attention_tiles.summed(turned, (*shape[:-2], shape[-1], shape[-2])))


def _gradients(transposed: bool, operands: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (a, b), g = operands, g if transposed else fusion.computed_once(g)
    (g_a,) = jax.linear_transpose(lambda a: product(a, b, transposed), a)(g)
    small, large = (a, g) if transposed else (g, a)
    return g_a, _over_queries(large.astype(a.dtype), small.astype(a.dtype), b.shape).astype(b.dtype)


_product = jax.custom_vjp(product, nondiff_argnums=(2,))
_product.defvjp(lambda a, b, transposed: (product(a, b, transposed), (a, b)), _gradients)


def _pays(q: Array, k: Array, _: Array, masks: Masks, __: Any, *, settings: Settings) -> bool:
    keys = k.shape[-2]
    if q.shape[-2] == 0 or keys == 0 or is_long(q, k):
        return False
    return keys not in _PLAIN_KEYS or len(spans(q, masks, settings)) > 1


broadcast_attention.register("cpu", when=_pays, **differentiated(_attend))
attention_tiles.register("cpu", attention_tiles.Products(TILE, _over_queries))
