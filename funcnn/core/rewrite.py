"""Rewrites: each returns a new model, leaves the old one alone, and keeps ties."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.typing import DTypeLike

from funcnn.core.leaves import Leaf, Param
from funcnn.core.module import Module
from funcnn.core.node import Mode, altered, children, own_leaves, seal, walk, walk_leaves
from funcnn.core.paths import layer_names
from funcnn.core.selection import Where, select

M = TypeVar("M", bound=Module)


def rebuild(model: Module, visit: Callable[[Any, Any], Any]) -> Any:
    """Rebuilds from the inside out. `visit(old, new)` gets each module once, `new` with its rebuilt children."""
    done: dict[int, Module] = {}

    def build(module: Module) -> Module:
        if id(module) not in done:
            changed = {name: new for name, old in children(module) if (new := build(old)) is not old}
            done[id(module)] = visit(module, altered(module, changed) if changed else module)
        return done[id(module)]

    return build(model)


def swap_leaves(model: M, swaps: Mapping[int, Leaf]) -> M:
    """A model with `swaps[id(leaf)]` in place of a declaration, at every alias."""

    def visit(_: Module, module: Module) -> Module:
        changed = {name: swaps[id(leaf)] for name, leaf in own_leaves(module) if id(leaf) in swaps}
        return altered(module, changed) if changed else module

    return rebuild(model, visit)


def replace(model: Module, build: Callable[[Any], Module], where: Where) -> Any:
    """A new model with `build(module)` wherever `where` holds.

    A tied module is built once. When a new module has a `Param` of the same name and shape as the old one,
    it takes the old one's place at every alias, unless `build` only moved one of the two to another name.

    Args:
        model: The model, which does not change.
        build: Makes the new module from the old one.
        where: A predicate `(module, dotted_name)`, whose nested matches are built from the inside out; or a
            glob or list of globs, which do not match again inside a match.
    """
    chosen = {id(module): module for _, module in select(model, where, root=False)}
    if not callable(where):
        chosen = _outermost(model, chosen)
    # Groups of declarations that must end as one, with that one first. The lists also keep the ids alive.
    groups: dict[int, list[Leaf]] = {}

    def visit(old: Module, module: Module) -> Module:
        if id(old) not in chosen:
            return module
        new = build(module)
        if not isinstance(new, Module):
            raise TypeError(
                f"build must return a Module, got {type(new).__name__} for a {type(old).__name__}."
            )
        seal(new)
        for previous, leaf in _successions(module, new):
            _succeed(groups, previous, leaf)
        wraps = any(inner is module for _, inner in walk(new))
        return (
            new if wraps or new._fn_mode != Mode() or old._fn_mode == Mode() else _in_mode(new, old._fn_mode)
        )

    result = rebuild(model, visit)
    return swap_leaves(result, {key: group[0] for key, group in groups.items()})


def _outermost(module: Module, chosen: dict[int, Module]) -> dict[int, Module]:
    if id(module) in chosen:
        return {id(module): module}
    return {key: found for _, child in children(module) for key, found in _outermost(child, chosen).items()}


def _successions(old: Module, new: Module) -> Iterator[tuple[Leaf, Leaf]]:
    """The same-named, same-shaped declarations. One that only moved to another name replaces nothing."""
    before, after = ({layer_names(path)[0]: leaf for path, leaf in walk_leaves(m)} for m in (old, new))
    changed = {name: leaf for name, leaf in after.items() if before.get(name) is not leaf}
    moved = set(map(id, before.values())) & set(map(id, changed.values()))
    for name, leaf in changed.items():
        previous: Any = before.get(name)
        if (
            type(previous) is type(leaf)
            and previous.shape == leaf.shape
            and not moved & {id(previous), id(leaf)}
        ):
            yield previous, leaf


def _succeed(groups: dict[int, list[Leaf]], old: Leaf, new: Leaf) -> None:
    """Records that `new` replaces `old`. If something has replaced `old` already, that stands for both."""
    group = groups.setdefault(id(old), [old])
    group.insert(0 if group[0] is old else len(group), new)
    groups[id(new)] = group


def _in_mode(module: M, mode: Mode) -> M:
    # A bound module has its mode in its scope. A slice of one is not bound itself, but its members are.
    def rebound(_: Module, part: Module) -> Module:
        scope = vars(part).get("_fn_scope")
        return altered(part, {"_fn_scope": scope.enter((), mode).enter((), part._fn_mode)}) if scope else part

    return rebuild(altered(module, {"_fn_mode": mode}), rebound)


def set_mode(model: M, where: Where, **changes: Any) -> M:
    """A model whose chosen modules have these fields of their `Mode` changed."""
    chosen = {id(module) for _, module in select(model, where)}
    return rebuild(
        model, lambda old, new: _in_mode(new, new._fn_mode._replace(**changes)) if id(old) in chosen else new
    )


def freeze(model: M, where: Where) -> M:
    """A model with the same trees, whose chosen parameters get no gradient, moments or weight decay.

    `where` chooses modules, and globs can also name parameters, as in `"*.bias"`. Buffers still update
    while training: `eval_mode` stops that.
    """
    leaves: list[Leaf] = []
    for _, item in select(model, where, leaves=True):
        leaves += [leaf for _, leaf in walk_leaves(item)] if isinstance(item, Module) else [item]
    frozen = {id(leaf): leaf.with_(trainable=False) for leaf in leaves if isinstance(leaf, Param)}
    return swap_leaves(model, frozen)


def eval_mode(model: M, where: Where = "") -> M:
    """A model with the same trees, whose chosen modules and their children never see `training` as True.

    By default that is the whole model. It may be a bound one, inside a loss: `fn.eval_mode(model.generator)(z)`.
    """
    return set_mode(model, where, pinned=True)


def autocast(model: M, dtype: DTypeLike) -> M:
    """A model with the same trees, whose matmuls and convolutions compute in `dtype`.

    It applies to the products in `funcnn.functional`, whether a layer or your own `forward` calls them, and
    not to a bare `x @ w`. An `autocast` submodule keeps its own dtype.
    """
    if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize < 2:
        raise TypeError(
            f"autocast takes a floating-point dtype of 16 bits or more, got {jnp.dtype(dtype)}. "
            "For float8, see fn.fp8.convert_to_float8_training."
        )
    return set_mode(model, lambda module, _: module is model, autocast=jnp.dtype(dtype))
