"""Experts that see only their own tokens, on every platform. The plain function shows every token to every expert.

So does `lax.ragged_dot`, on a CPU and on a GPU. Here each expert's tokens are cut into tiles of one height, and a loop
runs for as many tiles as there turn out to be. Its length is not known to JAX, so the gradient is a loop of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn.core.precision import accumulator
from funcnn.ops.routing import Expert, Routes, count_of, routed


class Tiling(NamedTuple):
    """The tiles' heights, of which a lower one takes what a higher one leaves, and how many run side by side."""

    heights: tuple[int, ...]
    lanes: int = 1


def _for_cpu(tokens: int, mean: int, experts: int, size: int) -> Tiling:
    """Each tile copies its weights, which costs as much as some dozens of rows. So there are few tiles."""
    if mean < 128:
        return Tiling((min(tokens, _rounded(mean + mean // 4, 8)),))
    height = min(_rounded(mean, 32), 1024)
    return Tiling((height, height // 4))


def _for_accelerator(tokens: int, mean: int, experts: int, size: int) -> Tiling:
    """A round must outlast the launches of its kernels, so small experts share one."""
    height, lanes = min(tokens, _rounded(mean, 128), 4096), max(1, min(experts, 2**26 // size))
    return Tiling((height, height // 4) if height >= 512 else (height,), lanes)


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Work:
    """One call. A pick is the index of one choice of one token; the picks that pad a tile are past the last."""

    def __init__(
        self,
        policy: Callable[..., Tiling],
        x: Array,
        routes: Routes,
        *weights: Any,
        expert: Expert,
        among: int,
    ) -> None:
        self.x, self.weights, self.expert = x, weights, expert
        self.choices, self.count = routes.chosen.shape[1], count_of(weights)
        self.chosen, self.shares, self.seeds = jax.tree.map(lambda part: lax.collapse(part, 0, 2), routes)
        size = sum(stack.size for stack in jax.tree.leaves(weights)) // self.count
        picks = len(self.chosen)
        self.tiling = policy(len(x), -(-picks // among), min(self.count, picks), max(size, 1))
        # A part of the experts would need room for all picks, and use little of it.
        self.keeps = among == self.count

    def loop(self, step: Callable[[Any, Array, Array], Any], carry: Any) -> Any:
        """Repeats `carry = step(carry, owners, picks)`, with `(lanes,)` experts and their `(lanes, height)` picks."""
        is_here = (self.chosen >= 0) & (self.chosen < self.count)
        order = jnp.argsort(jnp.where(is_here, self.chosen, self.count))
        left = (self.chosen[:, None] == jnp.arange(self.count)).sum(0)
        firsts = jnp.cumsum(left) - left
        heights = self.tiling.heights
        for height, lower in zip(heights, (*heights[1:], 0), strict=True):
            sizes = jnp.minimum(left, (left + lower) // height * height) if lower else left
            carry = self._tiles(step, carry, order, firsts, sizes, height)
            firsts, left = firsts + sizes, left - sizes
        return carry

    def _tiles(self, step: Any, carry: Any, order: Array, firsts: Array, sizes: Array, height: int) -> Any:
        lanes, tiles = self.tiling.lanes, -(-sizes // height)
        ends = jnp.cumsum(tiles)

        def body(turn: Array, carry: Any) -> Any:
            tile = turn * lanes + jnp.arange(lanes)
            owners = (tile[:, None] >= ends[:-1]).sum(1)
            within = (tile - (ends - tiles)[owners])[:, None] * height + jnp.arange(height)
            picks = order.at[firsts[owners, None] + within].get(mode="clip")
            return step(carry, owners, jnp.where(within < sizes[owners, None], picks, len(order)))

        rounds = -(-ends[-1] // lanes)
        return lax.fori_loop(jnp.zeros_like(rounds), rounds, body, carry)

    def each(self, function: Callable[..., Any], owners: Array, picks: Array, *more: Any) -> Any:
        """`function(learned, fixed, rows, seeds, *more)` of each lane."""
        weights = jax.tree.map(lambda stack: _owned(stack, owners), self.weights)
        arrays = *weights, _rows(self.x, picks // self.choices), _rows(self.seeds, picks), *more
        if len(owners) > 1:
            return jax.vmap(function)(*arrays)
        return jax.tree.map(lambda y: y[None], function(*jax.tree.map(lambda lanes: lanes[0], arrays)))

    def linearized(self, learned: Any, fixed: Any, rows: Array, seeds: Any) -> tuple[Array, Any, list[int]]:
        """One tile's output, its pullback, and the places of the products' results among the pullback's leaves."""
        expert = jax.checkpoint(self.expert, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
        y, pullback = jax.vjp(lambda learned, rows: expert(learned, fixed, rows, seeds), learned, rows)
        given = set(map(id, jax.tree.leaves((learned, fixed, rows, seeds))))
        leaves = enumerate(jax.tree.leaves(pullback))
        return (
            y,
            pullback,
            [i for i, leaf in leaves if id(leaf) not in given and leaf.shape[:-1] == y.shape[:1]],
        )

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Inside `shard_map`, they vary as the operands do."""
        return jnp.zeros_like(self.x, dtype, shape)


def _rows(tree: Any, indices: Array) -> Any:
    return jax.tree.map(lambda array: array.at[indices].get(mode="fill", fill_value=0), tree)


def _owned(stack: Array, owners: Array) -> Array:
    if len(owners) > 1:
        return stack.at[owners].get(mode="promise_in_bounds")
    return lax.dynamic_slice_in_dim(_bits(stack), owners[0], 1).view(stack.dtype)


def _bits(array: Array) -> Array:
    """XLA:CPU widens all of a narrow floating-point array to read or write a part of it."""
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4
    return array.view(f"uint{8 * array.itemsize}") if is_narrow else array


def _added(stack: Array, parts: Array, owners: Array) -> Array:
    if len(owners) > 1:
        return stack.at[owners].add(parts.astype(stack.dtype), mode="promise_in_bounds")
    return lax.dynamic_update_slice_in_dim(stack, _owned(stack, owners) + parts, owners[0], 0)


def _forward(work: _Work, keeps: bool) -> tuple[Array, list[Array]]:
    """The result, and if it `keeps` them, the expert's output and its products' results for each pick."""

    def tile(*arrays: Any) -> tuple[Array, list[Array]]:
        if not keeps:
            return work.expert(*arrays), []
        y, pullback, places = work.linearized(*arrays)
        return y, [_bits(y), *(_bits(jax.tree.leaves(pullback)[place]) for place in places)]

    def step(carry: Any, owners: Array, picks: Array) -> Any:
        (total, saved), (y, new) = carry, work.each(tile, owners, picks)
        terms = (y * _rows(work.shares, picks)[..., None]).astype(total.dtype)
        saved = [old.at[picks].set(part, mode="drop") for old, part in zip(saved, new, strict=True)]
        return total.at[picks // work.choices].add(terms, mode="drop"), saved

    picks = work.zeros((1, work.tiling.heights[0]), jnp.int32)
    y, parts = jax.eval_shape(functools.partial(work.each, tile), picks[:, 0], picks)
    saved = [work.zeros((len(work.chosen), part.shape[-1]), part.dtype) for part in parts]
    total, saved = work.loop(step, (work.zeros(work.x.shape, accumulator(y.dtype)), saved))
    return total.astype(y.dtype), saved


def _backward(work: _Work, saved: list[Array], g: Array) -> tuple[Any, ...]:
    def tile(learned: Any, fixed: Any, rows: Array, seeds: Any, g: Array, shares: Array, kept: Any) -> Any:
        y, pullback, places = work.linearized(learned, fixed, rows, seeds)
        if kept:  # Nothing then reads the products above, and XLA drops them.
            leaves, tree = jax.tree.flatten(pullback)
            for place, bits in zip(places, kept[1:], strict=True):
                leaves[place] = bits.view(leaves[place].dtype)
            y, pullback = kept[0].view(y.dtype), jax.tree.unflatten(tree, leaves)
        g_shares = (g.astype(shares.dtype) * y.astype(shares.dtype)).sum(1)
        return *pullback((g * shares[:, None]).astype(y.dtype)), g_shares

    def step(sums: Any, owners: Array, picks: Array) -> Any:
        tokens = picks // work.choices
        more = _rows(g, tokens), *_rows((work.shares, saved), picks)
        g_learned, g_rows, g_shares = work.each(tile, owners, picks, *more)
        return (
            jax.tree.map(functools.partial(_added, owners=owners), sums[0], g_learned),
            sums[1].at[tokens].add(g_rows.astype(sums[1].dtype), mode="drop"),
            sums[2].at[picks].set(g_shares.astype(sums[2].dtype), mode="drop"),
        )

    moving = work.weights[0], work.x, work.shares
    zeros = jax.tree.map(lambda array: work.zeros(array.shape, accumulator(array.dtype)), moving)
    g_learned, g_x, g_shares = work.loop(step, zeros)
    return g_x, Routes(None, g_shares.reshape(-1, work.choices)), g_learned, None  # type: ignore[arg-type]


def _has_tokens(x: Array, *_: Any, **__: Any) -> bool:
    return isinstance(x.size, int) and x.size > 0


def _register(platform: str, policy: Callable[..., Tiling]) -> None:
    def forward(*arrays: Any, **settings: Any) -> Array:
        return _forward(_Work(policy, *arrays, **settings), keeps=False)[0]

    def keep(*arrays: Any, **settings: Any) -> tuple[Array, list[Array]]:
        work = _Work(policy, *arrays, **settings)
        return _forward(work, work.keeps)

    def backward(saved: list[Array], g: Array, *arrays: Any, **settings: Any) -> tuple[Any, ...]:
        return _backward(_Work(policy, *arrays, **settings), saved, g)

    routed.register(platform, forward=forward, keep=keep, backward=backward, when=_has_tokens)


_register("cpu", _for_cpu)
_register("cuda", _for_accelerator)
_register("tpu", _for_accelerator)
